"""Plans a float32 tensor contraction as tasks for the microkernel. Matmuls and convolutions are such."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from fusetape.kernels.native.builtin import contraction_task as fields
from fusetape.kernels.native.builtin.launch import (
    FLOPS_PER_ELEMENT,
    choose_task_count,
    emit_kernel,
    split_range,
)

# A task's rows and columns start at multiples of these, which every tile's size divides.
_ROW_MULTIPLE = 24
_COLUMN_MULTIPLE = 48
# A long sum with a small result is split into partial sums. The split depends on the shapes alone.
_MIN_PARTIAL_DEPTH = 1024
_MAX_PARTIAL_COUNT = 16
_MAX_PARTIAL_ELEMENTS = 2**19

# XLA would fuse additions into a loop that broadcasts their result, and repeat them for every element. It
# never does so with a reduction, which is slower for a large result.
_MAX_REDUCED_ELEMENTS = 1024


class Axis(NamedTuple):
    """A loop of a contraction, with each operand's stride in elements. A stride of 0 means independence."""

    size: int
    a_stride: int = 0
    b_stride: int = 0
    c_stride: int = 0


class Contraction(NamedTuple):
    """`c = Σ a · b` over the axes that `c` does not depend on.

    Attributes:
        axes: From the outermost. The one with a `c_stride` of 1 is vectorized, if its `b_stride` is not 0
            and its `a_stride` is 0 or 1.
        offsets: The index of the first element of `a`, `b` and `c`.
    """

    axes: Sequence[Axis]
    offsets: tuple[int, int, int] = (0, 0, 0)


class _Indices(NamedTuple):
    """The axes of a contraction by their role in a batched matmul, each list from the innermost."""

    batch: list[Axis]
    rows: list[Axis]
    depth: list[Axis]
    columns: Axis


def get_strides(shape: Sequence[int]) -> list[int]:
    """Returns the strides of a row-major array, in elements."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def is_supported(contraction: Contraction) -> bool:
    """Returns whether a task can hold the axes of `contraction`."""
    *indices, _ = _group_axes(contraction.axes)
    return all(len(axes) <= fields.MAX_AXIS_COUNT for axes in indices)


def get_matrix_sizes(axes: Sequence[Axis]) -> tuple[int, int, int]:
    """Returns the row count, the depth and the column count of each matmul of a contraction."""
    indices = _group_axes(axes)
    return _count_values(indices.rows), _count_values(indices.depth), indices.columns.size


def emit_contractions(
    contractions: Sequence[Contraction], a: tf.Tensor, b: tf.Tensor, shape: Sequence[int]
) -> tf.Tensor:
    """Returns the `c` of this `shape`, each of whose elements exactly one of `contractions` computes."""
    from fusetape.kernels.native.builtin.contraction_kernel import contract_arrays  # which imports Numba

    element_count = math.prod(shape)
    all_indices = [_group_axes(contraction.axes) for contraction in contractions]
    partial_count = _choose_partial_count(min(_count_values(x.depth) for x in all_indices), element_count)
    flop_count = sum(2 * _count_values(contraction.axes) for contraction in contractions)
    task_count = choose_task_count(flop_count + FLOPS_PER_ELEMENT * (element_count + a.shape.num_elements()))
    part_count = -(-task_count // (partial_count * len(contractions)))
    tasks = []
    for contraction, indices in zip(contractions, all_indices, strict=True):
        a_offset, b_offset, c_offset = contraction.offsets
        depth_ranges = split_range(_count_values(indices.depth), partial_count) or [(0, 0)]
        for partial_index, depth_range in enumerate(depth_ranges):
            offsets = a_offset, b_offset, c_offset + partial_index * element_count
            tasks += _create_tasks(indices, offsets, depth_range, part_count)
    spec = tf.TensorSpec([partial_count, *shape] if partial_count > 1 else shape)
    (c,) = emit_kernel(contract_arrays, np.array(tasks), [a, b], [spec], is_shapeless=True)
    if partial_count == 1:
        return c
    return tf.reduce_sum(c, 0) if element_count <= _MAX_REDUCED_ELEMENTS else tf.add_n(tf.unstack(c))


def _group_axes(axes: Sequence[Axis]) -> _Indices:
    batch: list[Axis] = []
    rows: list[Axis] = []
    depth: list[Axis] = []
    columns: list[Axis] = []
    for axis in reversed(axes):
        if axis.size == 1:
            continue
        if not axis.c_stride:
            _append_axis(depth, axis)
        elif not axis.b_stride:
            _append_axis(rows, axis)
        elif not axis.a_stride or axis.a_stride == axis.c_stride == 1:
            _append_axis(columns, axis)
        else:
            _append_axis(batch, axis)
    contiguous = next((axis for axis in columns if axis.c_stride == 1), Axis(1, 0, 1, 1))
    other_columns = [axis for axis in columns if axis != contiguous]
    return _Indices(other_columns + batch, rows, depth, contiguous)


def _append_axis(axes: list[Axis], outer: Axis) -> None:
    """Appends `outer`, or merges it into the last of `axes` if it continues that one in all operands."""
    if axes and all(x == axes[-1].size * y for x, y in zip(outer[1:], axes[-1][1:], strict=True)):
        axes[-1] = axes[-1]._replace(size=axes[-1].size * outer.size)
    else:
        axes.append(outer)


def _count_values(axes: Sequence[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def _choose_partial_count(depth: int, element_count: int) -> int:
    limit = min(depth // _MIN_PARTIAL_DEPTH, _MAX_PARTIAL_ELEMENTS // element_count, _MAX_PARTIAL_COUNT)
    return 2 ** max(0, limit.bit_length() - 1)


def _create_tasks(
    indices: _Indices, offsets: tuple[int, int, int], depth_range: tuple[int, int], part_count: int
) -> list[list[int]]:
    """Returns about `part_count` tasks. It splits the batch, and then into nearly square blocks."""
    batch_ranges = split_range(_count_values(indices.batch), part_count)
    block_count = -(-part_count // len(batch_ranges))
    row_count = _count_values(indices.rows)
    column_count = indices.columns.size
    divisors = [count for count in range(1, block_count + 1) if block_count % count == 0]
    # Each block of rows reads all of b, and each block of columns all of a.
    row_block_count = min(divisors, key=lambda count: count * column_count + block_count // count * row_count)
    row_ranges = split_range(row_count, row_block_count, _ROW_MULTIPLE)
    column_ranges = split_range(column_count, block_count // row_block_count, _COLUMN_MULTIPLE)

    a_offset, b_offset, c_offset = offsets
    columns = indices.columns
    size = tf.float32.size
    tasks = []
    for batch_range, row_range, (start, stop) in itertools.product(batch_ranges, row_ranges, column_ranges):
        task = [0] * fields.BATCH_INDEX
        task[fields.A_OFFSET] = (a_offset + start * columns.a_stride) * size
        task[fields.B_OFFSET] = (b_offset + start * columns.b_stride) * size
        task[fields.C_OFFSET] = (c_offset + start) * size
        task[fields.COLUMN_COUNT] = stop - start
        task[fields.A_COLUMN_STRIDE] = columns.a_stride * size
        task[fields.B_COLUMN_STRIDE] = columns.b_stride * size
        task += _encode_index(batch_range, indices.batch)
        task += _encode_index(row_range, indices.rows)
        task += _encode_index(depth_range, indices.depth)
        tasks.append(task)
    return tasks


def _encode_index(value_range: tuple[int, int], axes: Sequence[Axis]) -> list[int]:
    words = list(value_range)
    for size, *strides in [*axes, *[Axis(1)] * (fields.MAX_AXIS_COUNT - len(axes))]:
        words += [max(size, 1), *(stride * tf.float32.size for stride in strides)]
    return words
