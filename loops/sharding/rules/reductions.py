"""Ops that combine the elements along some axes. Only a sum can also be split along those."""

import functools
from collections.abc import Sequence

import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.graph.blocks import Node
from fusetape.kernels.xla import private
from fusetape.loops.sharding.signature import ShardingRule, Signature, label_axes, read_axes


def _label_reduction(node: Node) -> Signature | None:
    x = node.inputs[0]
    axes = read_axes(node.inputs[1], x.shape.rank)
    if axes is None:
        return None
    output = label_axes(x, axes)
    if not node.get_attr("keep_dims"):
        output = [label for label in output if label is not None]
    is_mean = node.type == "Mean" and x.dtype.is_floating
    emit = functools.partial(_emit_mean, node, axes) if is_mean else None
    return Signature([label_axes(x)], [output], is_summed=is_mean or node.type == "Sum", emit=emit)


def _emit_mean(node: Node, axes: Sequence[int], inputs: Sequence[Tensor], _: list[int]) -> list[Tensor]:
    """Weights the shard's mean by its fraction of the reduced elements."""
    (mean,) = private.copy_op(node.op, inputs, "Mean")
    fraction = 1.0
    for axis in set(axes):
        fraction *= inputs[0].shape[axis] / node.inputs[0].shape[axis]
    return [mean if fraction == 1 else mean * tf.constant(fraction, mean.dtype)]


def _label_along_axes(node: Node) -> Signature | None:
    """For an op that keeps the shape, and whose last input lists the axes that it works along."""
    axes = read_axes(node.inputs[-1], node.inputs[0].shape.rank)
    if axes is None:
        return None
    labels = label_axes(node.inputs[0], axes)
    return Signature([labels], [labels])


def _label_along_last_axis(node: Node) -> Signature:
    labels = range(node.inputs[0].shape.rank - 1)
    return Signature([labels], [labels] * len(node.outputs))


def _label_rows(node: Node) -> Signature | None:
    """For an op on a matrix of predictions and the targets of its rows."""
    if node.inputs[0].shape[:1] != node.inputs[1].shape[:1] or node.inputs[0].shape.rank != 2:
        return None
    checks_values = node.type == "SparseSoftmaxCrossEntropyWithLogits"
    return Signature([[0], [0]], [[0]] * len(node.outputs), checks_values=checks_values)


def _label_l2_loss(node: Node) -> Signature:
    return Signature([label_axes(node.inputs[0])], [()], is_summed=True)


RULES: dict[str, ShardingRule] = {
    **dict.fromkeys(
        ("All", "Any", "ArgMax", "ArgMin", "Max", "Mean", "Min", "Prod", "Sum"), _label_reduction
    ),
    **dict.fromkeys(("Cumprod", "Cumsum", "ReverseV2", "Roll"), _label_along_axes),
    **dict.fromkeys(("LogSoftmax", "Softmax", "TopKV2"), _label_along_last_axis),
    **dict.fromkeys(
        ("InTopKV2", "SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits"), _label_rows
    ),
    "L2Loss": _label_l2_loss,
}
