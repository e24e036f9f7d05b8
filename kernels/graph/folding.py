"""Evaluates the constants of a block on TensorFlow's own kernels."""

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.graph.blocks import Node, Value
from fusetape.kernels.xla import private

SHAPE_OPS = ("Rank", "Shape", "ShapeN", "Size")
_SHAPE_FUNCTIONS = {"Rank": len, "Shape": list, "ShapeN": list, "Size": np.prod}


def get_constant(value: Value) -> np.ndarray | None:
    """Returns the elements of `value`, or None if they are not known before the step runs."""
    tensor = _evaluate_value(value)
    return None if tensor is None else np.asarray(tensor.numpy())


def fold_node(node: Node) -> bool:
    """Replaces `node` by its outputs if they are known before the step runs, and returns whether it did."""
    node.is_folded = node.type == "Const" or _evaluate_node(node)
    return node.is_folded


def _evaluate_value(value: Value) -> Tensor | None:
    if not value.is_constant:
        return None
    if value.captured is not None:
        return value.captured
    if value.outer is not None:
        return _evaluate_value(value.outer)
    if value.evaluated is None and value.producer is not None:
        _evaluate_node(value.producer)
    return value.evaluated


def _evaluate_node(node: Node) -> bool:
    """Sets `evaluated` on the node's outputs, and returns whether that was possible."""
    if node.blocks or node.op.op_def.is_stateful or any(y.dtype == tf.variant for y in node.outputs):
        return False
    with tf.init_scope():
        outputs = _evaluate_shape_op(node) if node.type in SHAPE_OPS else _run_kernel(node)
    if outputs is None:
        return False
    for value, tensor in zip(node.outputs, outputs, strict=True):
        value.evaluated = tensor
        value.shape = tensor.shape
    return True


def _evaluate_shape_op(node: Node) -> list[Tensor] | None:
    if not all(x.shape.is_fully_defined() for x in node.inputs):
        return None
    shapes = [_SHAPE_FUNCTIONS[node.type](x.shape.as_list()) for x in node.inputs]  # type: ignore[operator]
    return [tf.constant(np.array(shape, np.int64), node.outputs[0].dtype) for shape in shapes]


def _run_kernel(node: Node) -> list[Tensor] | None:
    if node.type == "Const":
        return [tf.constant(tf.make_ndarray(node.get_attr("value")), node.outputs[0].dtype)]
    # An op on a string may read a file, although it counts as stateless.
    if not all(x.is_constant and x.dtype != tf.string for x in node.inputs):
        return None
    inputs = [_evaluate_value(x) for x in node.inputs]
    if any(x is None for x in inputs):
        return None
    try:
        return private.execute_op(node.op, inputs)
    except tf.errors.OpError:  # raised again at run time, unless the op is in a branch that is not taken
        return None
