"""Checks the indices of gathers and scatters. Out of range, eager ops raise, but XLA clamps or drops them."""

from typing import NamedTuple

import tensorflow as tf
from tensorflow import Tensor

from fusetape.loops.rewrites.graph_rewriter import RewriteContext, Rule, Tensors
from fusetape.loops.rewrites.optimizations.dynamic_slices import get_indexed_axes

# The first two inputs are a tensor or variable, and indices along one of its axes.
_AXIS_OPS = {
    "Gather",
    "GatherV2",
    "ResourceGather",
    "ResourceScatterAdd",
    "ResourceScatterDiv",
    "ResourceScatterMax",
    "ResourceScatterMin",
    "ResourceScatterMul",
    "ResourceScatterSub",
    "ResourceScatterUpdate",
    "SparseSoftmaxCrossEntropyWithLogits",
}
# The first two inputs are a tensor or variable, and indices whose last axis holds coordinates.
_COORDINATE_OPS = {
    "GatherNd",
    "ResourceScatterNdAdd",
    "ResourceScatterNdMax",
    "ResourceScatterNdMin",
    "ResourceScatterNdSub",
    "ResourceScatterNdUpdate",
    "TensorScatterAdd",
    "TensorScatterMax",
    "TensorScatterMin",
    "TensorScatterSub",
    "TensorScatterUpdate",
}
_SEGMENT_OPS = {"UnsortedSegmentMax", "UnsortedSegmentMin", "UnsortedSegmentProd", "UnsortedSegmentSum"}
_TENSOR_LIST_OPS = {"TensorListGather", "TensorListGetItem", "TensorListSetItem"}
OPS = {
    *_AXIS_OPS,
    *_COORDINATE_OPS,
    *_SEGMENT_OPS,
    *_TENSOR_LIST_OPS,
    "ScatterNd",
    "SparseToDense",
    "StridedSlice",
}


class _IndexBounds(NamedTuple):
    """The indices of an op, which are valid in [min_factor * size, size), or below `size` for None."""

    indices: Tensor
    size: Tensor
    min_factor: int | None = 0


def _check_indices(context: RewriteContext) -> Tensors:
    if context.node.skips_checks or context.get_attr("bad_indices_policy") == "IGNORE":
        return context.apply_next_rule()
    bounds = _get_bounds(context)
    if bounds is None:
        return context.apply_next_rule()

    indices = bounds.indices
    if indices.dtype != tf.int64:  # a narrower dtype may not hold the size
        indices = tf.cast(indices, tf.int32)
    size = tf.cast(bounds.size, indices.dtype)
    min_index = indices.dtype.min if bounds.min_factor is None else bounds.min_factor * size
    is_valid = (indices < size) & (indices >= min_index)
    if size.shape.rank:
        size = tf.broadcast_to(size, tf.shape(indices))
    context.add_check(is_valid, ["The index", indices, "is out of range for a size of", size])
    return context.apply_next_rule()


def _get_bounds(context: RewriteContext) -> _IndexBounds | None:
    """Returns the indices of the op with their bounds, or None if it has no index to check at run time."""
    op_type = context.op.type
    inputs = context.inputs
    if op_type == "StridedSlice":
        return _get_subscript_bounds(context)
    if op_type == "ScatterNd":
        indices, _, shape = inputs
        return _IndexBounds(indices, shape[: tf.shape(indices)[-1]])
    if op_type == "SparseToDense":
        return _IndexBounds(inputs[0], inputs[1])

    operand, indices = inputs[:2]
    if op_type in _TENSOR_LIST_OPS:
        return _IndexBounds(indices, tf.raw_ops.TensorListLength(input_handle=operand))
    if op_type in _SEGMENT_OPS:  # eager TensorFlow also skips a negative segment id
        return _IndexBounds(indices, inputs[2], min_factor=None)
    shape = tf.raw_ops.VariableShape(input=operand) if operand.dtype == tf.resource else tf.shape(operand)
    if op_type in _COORDINATE_OPS:
        return _IndexBounds(indices, shape[: tf.shape(indices)[-1]])
    if op_type == "SparseSoftmaxCrossEntropyWithLogits":
        return _IndexBounds(indices, shape[-1])
    if op_type == "GatherV2":
        return _IndexBounds(indices, shape[inputs[2]])
    return _IndexBounds(indices, shape[context.get_attr("batch_dims", 0)])


def _get_subscript_bounds(context: RewriteContext) -> _IndexBounds | None:
    """Returns the bounds of a computed `i` in `x[i]`. A range such as `x[i:j]` may extend past the end."""
    x, begin = context.inputs[:2]
    if not context.get_attr("shrink_axis_mask") or x.shape.rank is None or context.node.inputs[1].is_constant:
        return None
    axes = get_indexed_axes(context.node, x.shape.rank)
    indices = tf.stack([begin[entry] for entry in axes])
    sizes = tf.stack([tf.shape(x)[axis] for axis in axes.values()])
    return _IndexBounds(indices, sizes, min_factor=-1)


RULE = Rule(OPS, _check_indices)
