"""Builds the block of a traced step in the form that sharding needs: static shapes, and no unused ops."""

import contextlib

import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.graph import folding, placement, schedule
from fusetape.kernels.graph.allowlist import ALLOWLIST
from fusetape.kernels.graph.blocks import Block, Node, Value, build_block
from fusetape.kernels.graph.subgraphs import LOOP_OPS
from fusetape.kernels.native import custom_call
from fusetape.kernels.types import ConcreteFunction
from fusetape.kernels.xla import private
from fusetape.loops.rewrites.checks import arguments, indices
from fusetape.loops.rewrites.optimizations import sparse_division
from fusetape.loops.sharding.batched_nodes import merge_batched_calls

_MAX_SHAPE_OPERAND_SIZE = 64  # a larger constant is no shape, axis list or padding
_OPAQUE_DTYPES = (tf.resource, tf.variant)


def prepare_block(trace: ConcreteFunction, use_xla: bool) -> Block:
    """Returns the placed block of `trace`. Each `Shape` op that can be is folded to the global shape."""
    block = build_block(trace.graph, use_xla, sparse_division.get_static_predicate)
    merge_batched_calls(block)
    placement.place_block(block, use_xla)
    _infer_shapes(block)
    _remove_unused_nodes(block)
    return block


def _infer_shapes(block: Block) -> None:
    """Completes the shapes that depend on constants that TensorFlow did not evaluate while tracing."""
    for node in block.nodes:
        if node.blocks:
            _infer_inner_shapes(node)
        elif node.type in folding.SHAPE_OPS:
            folding.fold_node(node)
        elif not (node.is_folded or all(y.shape.is_fully_defined() for y in node.outputs)):
            _infer_output_shapes(node)


def _infer_inner_shapes(node: Node) -> None:
    for index, outer in enumerate(node.inputs):
        if not placement.is_loop_carried(node, index):
            for _, inner in node.get_inner_inputs(index):
                _merge_shape(inner, outer.shape)
    for block in node.blocks:
        _infer_shapes(block)
    if node.type in LOOP_OPS:
        return
    for index, value in enumerate(node.outputs):
        first, *others = (block.outputs[index].shape for block in node.blocks)
        if all(shape == first for shape in others):
            _merge_shape(value, first)


def _infer_output_shapes(node: Node) -> None:
    if any(value.dtype in _OPAQUE_DTYPES for value in (*node.inputs, *node.outputs)):
        return
    constants = [_get_shape_operand(value) for value in node.inputs]
    with tf.Graph().as_default(), contextlib.suppress(ValueError):  # which is raised again at run time
        inputs = list(map(_create_operand, node.inputs, constants))
        for value, tensor in zip(node.outputs, private.copy_op(node.op, inputs), strict=True):
            _merge_shape(value, tensor.shape)
    for value in node.outputs:  # evaluating a list of axes gives it its length
        _get_shape_operand(value)


def _get_shape_operand(value: Value) -> object:
    if not value.dtype.is_integer or (value.shape.num_elements() or 0) > _MAX_SHAPE_OPERAND_SIZE:
        return None
    return folding.get_constant(value)


def _create_operand(value: Value, constant: object) -> Tensor:
    if constant is None:
        return tf.compat.v1.placeholder(value.dtype, value.shape)
    return tf.constant(constant, value.dtype)


def _merge_shape(value: Value, shape: tf.TensorShape) -> None:
    """Under XLA, a conditional's size of 0 means unknown."""
    if value.shape.is_compatible_with(shape) and shape.num_elements() != 0:
        value.shape = value.shape.merge_with(shape)


def _remove_unused_nodes(block: Block) -> None:
    """An unused op could cost a collective."""
    nodes = [node for node in block.nodes if not node.is_folded]
    used = schedule.find_used_nodes(nodes, block.outputs, roots=filter(_has_effect, nodes))
    block.nodes = [node for node in nodes if node in used]
    for node in block.nodes:
        for inner_block in node.blocks:
            _remove_unused_nodes(inner_block)


def _has_effect(node: Node) -> bool:
    """Returns whether `node` changes any state, or may fail a check."""
    if node.blocks:
        return any(_has_effect(inner) for block in node.blocks for inner in block.nodes)
    if node.type == custom_call.OP_TYPE:
        return not node.skips_checks
    if schedule.is_stateful(node):
        return True
    is_checked = node.is_compiled and (node.type in indices.OPS or node.type in arguments.OPS)
    return is_checked and not node.skips_checks and not ALLOWLIST[node.type].is_exact(node)
