"""Ops that rearrange, repeat, join or divide tensors. They can be split along any axis that they keep."""

import math
from collections.abc import Sequence

import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.graph.blocks import Node, Value
from fusetape.kernels.graph.folding import get_constant
from fusetape.loops.sharding.signature import ShardingRule, Signature, label_axes, read_axes


def _label_reshape(node: Node) -> Signature:
    """Two axes correspond if equally many elements precede them, as in (batch, time) and (batch · time,)."""

    def label_by_offset(value: Value) -> list[int]:
        return [math.prod(value.shape[:axis]) for axis in range(value.shape.rank)]

    return Signature(
        [label_by_offset(node.inputs[0])], [label_by_offset(node.outputs[0])], emit=_emit_reshape
    )


def _emit_reshape(inputs: Sequence[Tensor], shape: list[int]) -> list[Tensor]:
    """Also replaces a squeeze, which would remove the axis of a shard with one example."""
    return [tf.reshape(inputs[0], shape)]


def _label_transpose(node: Node) -> Signature | None:
    permutation = read_axes(node.inputs[1], node.inputs[0].shape.rank)
    if permutation is None:
        return None
    return Signature([label_axes(node.inputs[0])], [permutation])


def _label_broadcast_to(node: Node) -> Signature:
    inputs = [range(-node.inputs[0].shape.rank, 0)]
    return Signature(inputs, [range(-node.outputs[0].shape.rank, 0)], shape_input=1)


def _label_unchanged_axes(node: Node) -> Signature:
    """Tiling and padding, which is never negative, leave an axis as it is if its length stays the same."""
    x, y = node.inputs[0], node.outputs[0]
    labels = label_axes(x, [axis for axis in range(x.shape.rank) if x.shape[axis] != y.shape[axis]])
    return Signature([labels], [labels])


def _label_concat(node: Node) -> Signature | None:
    axes = read_axes(node.inputs[-1], node.outputs[0].shape.rank)
    if axes is None or any(x.shape.rank != node.outputs[0].shape.rank for x in node.inputs[:-1]):
        return None
    labels = label_axes(node.outputs[0], axes)
    return Signature([labels] * (len(node.inputs) - 1), [labels])


def _label_split(node: Node) -> Signature | None:
    x_index, axis_index = (1, 0) if node.type == "Split" else (0, 2)
    axes = read_axes(node.inputs[axis_index], node.inputs[x_index].shape.rank)
    if axes is None:
        return None
    labels = label_axes(node.inputs[x_index], axes)
    return Signature([*[()] * x_index, labels], [labels] * len(node.outputs))


def _label_stack(node: Node) -> Signature:
    stacked = node.outputs[0] if node.type == "Pack" else node.inputs[0]
    stacked_labels = label_axes(stacked, [node.get_attr("axis") % stacked.shape.rank])
    element_labels = [label for label in stacked_labels if label is not None]
    if node.type == "Pack":
        return Signature([element_labels] * len(node.inputs), [stacked_labels])
    return Signature([stacked_labels], [element_labels] * len(node.outputs))


def _label_one_hot(node: Node) -> Signature:
    (y,) = node.outputs
    labels = label_axes(y, [node.get_attr("axis") % y.shape.rank])
    return Signature([[label for label in labels if label is not None]], [labels])


def _label_band_part(node: Node) -> Signature | None:
    if any(get_constant(bound) is None for bound in node.inputs[1:]):
        return None
    labels = range(node.inputs[0].shape.rank - 2)
    return Signature([labels], [labels])


RULES: dict[str, ShardingRule] = {
    **dict.fromkeys(("ExpandDims", "Reshape", "Squeeze"), _label_reshape),
    **dict.fromkeys(("MirrorPad", "MirrorPadGrad", "Pad", "PadV2", "Tile"), _label_unchanged_axes),
    **dict.fromkeys(("Split", "SplitV"), _label_split),
    **dict.fromkeys(("Pack", "Unpack"), _label_stack),
    "BroadcastTo": _label_broadcast_to,
    "ConcatV2": _label_concat,
    "MatrixBandPart": _label_band_part,
    "OneHot": _label_one_hot,
    "Transpose": _label_transpose,
}
