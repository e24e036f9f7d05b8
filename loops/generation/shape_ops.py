"""Emits, for a few positions, the ops whose inputs include a shape or a range that depends on the length.

A range of the length, and a table sliced to the length, become the rows for those positions.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.graph.blocks import Node
from fusetape.kernels.xla import private
from fusetape.loops.generation.sizes import get_sizes
from fusetape.loops.generation.values import (
    Chunk,
    Operand,
    Sizes,
    convert_to_sizes,
    create_length_error,
    create_op_error,
    get_constant,
    get_tensor,
)


def _emit_reshape(node: Node, inputs: Sequence[Operand], positions: Tensor) -> Chunk:
    x = inputs[0]
    if not isinstance(x, Chunk):
        raise create_length_error(node)
    sizes = convert_to_sizes(node, inputs[1])
    if not sizes.coefficient.any() and -1 in sizes.constant:
        axis = sizes.constant.tolist().index(-1)
    else:
        axis = _find_length_axis(node, sizes)
    y = tf.reshape(x.tensor, sizes.evaluate_at(positions.shape[0]))
    # A reshape keeps the distance in memory between two consecutive positions.
    element_stride = x.stride * math.prod(x.tensor.shape[x.axis + 1 :])
    stride, remainder = divmod(element_stride, math.prod(y.shape[axis + 1 :]))
    if remainder or y.shape[axis] % (stride * positions.shape[0]):
        raise create_op_error(node)
    return Chunk(y, axis, stride)


def _emit_fill(node: Node, inputs: Sequence[Operand], positions: Tensor) -> Chunk:
    return _emit_broadcast(node, inputs[::-1], positions)


def _emit_broadcast(node: Node, inputs: Sequence[Operand], positions: Tensor) -> Chunk:
    x = inputs[0]
    tensor = get_tensor(node, x)
    sizes = convert_to_sizes(node, inputs[1])
    axis = _find_length_axis(node, sizes)
    shape = sizes.evaluate_at(positions.shape[0])
    input_axis = axis - len(shape) + tensor.shape.rank
    if isinstance(x, Chunk):
        if x.axis != input_axis or tensor.shape[input_axis] != shape[axis]:
            raise create_op_error(node)
        return Chunk(tf.broadcast_to(tensor, shape), axis, x.stride)
    if input_axis >= 0 and tensor.shape[input_axis] != 1:
        raise create_length_error(node)
    return Chunk(tf.broadcast_to(tensor, shape), axis)


def _find_length_axis(node: Node, shape: Sizes) -> int:
    """Returns the only axis that depends on the length. Its size must be a multiple of the length."""
    axes = np.flatnonzero(shape.coefficient)
    if len(axes) > 1:
        raise create_op_error(node)
    if len(axes) == 0 or shape.constant[axes[0]]:
        raise create_length_error(node)
    return int(axes[0])


def _emit_range(node: Node, inputs: Sequence[Operand], positions: Tensor) -> Chunk:
    start = get_constant(node, inputs[0])
    limit = convert_to_sizes(node, inputs[1])
    if get_constant(node, inputs[2]) != 1 or limit.coefficient != 1 or limit.constant != start:
        raise create_length_error(node)
    return Chunk(tf.cast(positions, node.outputs[0].dtype) + start, 0)


def _emit_slice(node: Node, inputs: Sequence[Operand], positions: Tensor) -> Chunk:
    x = inputs[0]
    begin = get_constant(node, inputs[1]).copy()
    size = convert_to_sizes(node, inputs[2])
    axis = x.axis if isinstance(x, Chunk) else _find_length_axis(node, size)
    if np.delete(size.coefficient, axis).any():
        raise create_length_error(node)
    count = None
    if size.coefficient[axis] or size.constant[axis] != -1:
        count = Sizes(size.constant[axis], size.coefficient[axis])
    chunk = _slice_positions(node, x, axis, begin[axis], count, positions)
    begin[axis] = 0
    return chunk._replace(tensor=tf.slice(chunk.tensor, begin, size.evaluate_at(positions.shape[0])))


def _emit_strided_slice(node: Node, inputs: Sequence[Operand], positions: Tensor) -> Chunk:
    x = inputs[0]
    begin = get_constant(node, inputs[1]).copy()
    end = convert_to_sizes(node, inputs[2])
    strides = get_constant(node, inputs[3])
    entries, output_axes = _parse_strided_slice(node, len(begin), get_tensor(node, x).shape.rank)
    length_entries = np.flatnonzero(end.coefficient).tolist()
    axis = x.axis if isinstance(x, Chunk) else entries.index(length_entries[0])
    entry = entries[axis]
    if length_entries not in ([], [entry]):
        raise create_length_error(node)
    if axis not in output_axes or (entry is not None and strides[entry] != 1):
        raise create_op_error(node)
    start = 0
    count = None
    new_end = end.evaluate_at(positions.shape[0])
    if entry is not None:
        if not _has_bit(node, "begin_mask", entry):
            start = begin[entry]
        if not _has_bit(node, "end_mask", entry):
            count = Sizes(end.constant[entry] - start, end.coefficient[entry])
        begin[entry] = 0
        new_end[entry] -= start
    chunk = _slice_positions(node, x, axis, start, count, positions)
    (y,) = private.copy_op(node.op, [chunk.tensor, *map(tf.constant, (begin, new_end, strides))])
    return Chunk(y, output_axes.index(axis), chunk.stride)


def _parse_strided_slice(
    node: Node, entry_count: int, rank: int
) -> tuple[list[int | None], list[int | None]]:
    """Returns the entry of `begin` for each input axis, and the input axis for each output axis, or None."""
    new_axis_count = node.get_attr("new_axis_mask").bit_count()
    entries: list[int | None] = []
    output_axes: list[int | None] = []

    def keep_axes(count: int) -> None:
        output_axes.extend(range(len(entries), len(entries) + count))
        entries.extend([None] * count)

    for entry in range(entry_count):
        if _has_bit(node, "ellipsis_mask", entry):
            keep_axes(rank - (entry_count - new_axis_count - 1))
        elif _has_bit(node, "new_axis_mask", entry):
            output_axes.append(None)
        else:
            if not _has_bit(node, "shrink_axis_mask", entry):
                output_axes.append(len(entries))
            entries.append(entry)
    keep_axes(rank - len(entries))
    return entries, output_axes


def _has_bit(node: Node, mask_name: str, entry: int) -> bool:
    return bool(node.get_attr(mask_name) >> entry & 1)


def _slice_positions(
    node: Node, x: Operand, axis: int, start: int, count: Sizes | None, positions: Tensor
) -> Chunk:
    """Returns `count` indices of `axis` from `start`, or all from there if `count` is None.

    They must be all indices of a chunk, or one index of an invariant for each position.
    """
    if isinstance(x, Chunk):
        full_count = Sizes(*(array[axis] for array in get_sizes(x, positions.shape[0])))
        if start or count not in (None, full_count):
            raise create_op_error(node)
        return x
    if start < 0 or count is None or count.constant or count.coefficient != 1:
        raise create_length_error(node)
    return Chunk(tf.gather(x, positions + int(start), axis=axis), axis)


# Each function receives the node, its inputs and the vector of the positions, and returns the node's output.
EMITTERS: dict[str, Callable[[Node, Sequence[Operand], Tensor], Chunk]] = {
    "BroadcastTo": _emit_broadcast,
    "Fill": _emit_fill,
    "Range": _emit_range,
    "Reshape": _emit_reshape,
    "Slice": _emit_slice,
    "StridedSlice": _emit_strided_slice,
}
