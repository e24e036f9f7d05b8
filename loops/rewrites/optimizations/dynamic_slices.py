"""Compiles `x[i]` and `tf.slice` once for all indices. XLA's kernels recompile for each index value."""

import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.graph.allowlist import ALLOWLIST
from fusetape.kernels.graph.blocks import Node
from fusetape.kernels.graph.conditions import get_constant_entry
from fusetape.kernels.xla import private
from fusetape.loops.rewrites.graph_rewriter import RewriteContext, Rule, Tensors


def get_indexed_axes(node: Node, rank: int) -> dict[int, int]:
    """Maps each entry of a strided slice that is a single index to the axis that it indexes.

    Args:
        node: A StridedSlice or StridedSliceGrad. An entry is a position in its `begin` vector.
        rank: The rank of the sliced tensor.
    """
    new_axis_entries = _get_masked_entries(node, "new_axis_mask")
    ellipsis_entries = _get_masked_entries(node, "ellipsis_mask")
    entries = range(node.inputs[1].shape[0])
    axis_entries = [entry for entry in entries if entry not in new_axis_entries + ellipsis_entries]
    axes = {}
    for entry in _get_masked_entries(node, "shrink_axis_mask"):
        axes[entry] = axis_entries.index(entry)
        if ellipsis_entries and entry > ellipsis_entries[0]:  # skip the axes that the ellipsis covers
            axes[entry] += rank - len(axis_entries)
    return axes


def _get_masked_entries(node: Node, mask_name: str) -> list[int]:
    mask = node.get_attr(mask_name)
    return [entry for entry in range(node.inputs[1].shape[0]) if mask >> entry & 1]


def _rewrite_slice(context: RewriteContext) -> Tensors:
    node = context.node
    if ALLOWLIST[node.type].is_exact(node):
        return context.apply_next_rule()
    if node.type == "Slice":
        return [private.dynamic_slice(*context.inputs)]

    # Slice a window of size 1 at each computed index, and apply a constant strided slice to that window.
    is_gradient = node.type == "StridedSliceGrad"
    operand = node.outputs[0] if is_gradient else node.inputs[0]
    shape = operand.shape.as_list()
    axes = get_indexed_axes(node, len(shape))
    begin = context.inputs[1]
    starts = [tf.zeros([], begin.dtype)] * len(shape)
    window_shape = list(shape)
    for entry, axis in axes.items():
        starts[axis] = tf.where(begin[entry] < 0, begin[entry] + shape[axis], begin[entry])
        window_shape[axis] = 1
    window_begin = _get_window_bound(node, axes, input_index=1, indexed_bound=0)
    window_end = _get_window_bound(node, axes, input_index=2, indexed_bound=1)
    window_size = tf.constant(window_shape, begin.dtype)
    if is_gradient:
        (window,) = private.copy_op(context.op, [window_size, window_begin, window_end, *context.inputs[3:]])
        return [private.dynamic_update_slice(tf.zeros(shape, window.dtype), window, tf.stack(starts))]
    window = private.dynamic_slice(context.inputs[0], tf.stack(starts), window_size)
    return private.copy_op(context.op, [window, window_begin, window_end, context.inputs[3]])


def _get_window_bound(node: Node, axes: dict[int, int], input_index: int, indexed_bound: int) -> Tensor:
    """Returns the `begin` or `end` input at `input_index`, with `indexed_bound` for each entry in `axes`."""
    bound = node.inputs[input_index]
    values = []
    for entry in range(bound.shape[0]):
        if entry in axes:
            values.append(indexed_bound)
        else:
            values.append(get_constant_entry(bound, entry) or 0)
    return tf.constant(values, bound.dtype)


RULE = Rule({"Slice", "StridedSlice", "StridedSliceGrad"}, _rewrite_slice)
