"""The kernel of Winograd's F(2 × 2, 3 × 3). `winograd.py` emits it.

A tile is 2 × 2 outputs, which read 4 × 4 pixels. Each block of tiles is transformed into 16 matrices of tiles
by channels, which stay in the cache between the transforms and their 16 matmuls.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fusetape.kernels.native.builtin.launch import VECTOR_LENGTH
from fusetape.kernels.native.builtin.matmul import matmul
from fusetape.kernels.native.builtin.vector_code import (
    Array,
    Field,
    Value,
    iterate,
    iterate_vectors,
    load,
    select,
    store,
    vector_function,
    view_matrix,
)
from fusetape.kernels.native.builtin.vectors import CACHE_LINE_SIZE, fill_memory, get_address

POSITION_COUNT = 16


class _Block(NamedTuple):
    """A range of tiles, which are numbered by image, row and column."""

    start: Field
    stop: Field
    row_count: Field  # of tiles in an image
    column_count: Field


class _Matrices(NamedTuple):
    """The 16 matrices of a block. Strides are in bytes."""

    address: Field
    matrix_stride: Field
    row_stride: Field
    spare_row: Field  # the address of a row of zeros, which stands for each pixel outside an image


def convolve_tiles(task: np.ndarray, images: np.ndarray, kernel: np.ndarray, outputs: np.ndarray) -> None:
    """Fills the outputs of a range of tiles. `kernel` has the shape (16, channels, filters)."""
    start, stop, block_size, top, left, _ = task
    _, channel_count, filter_count = kernel.shape
    memory, inputs, products = _allocate_matrices(block_size, channel_count, filter_count)
    for first in range(start, stop, block_size):
        block = _create_block(first, min(stop, first + block_size), outputs)
        _transform_images(block, images, top, left, inputs)
        for position in range(POSITION_COUNT):
            a = _view_position(inputs, position, block, channel_count)
            c = _view_position(products, position, block, filter_count)
            matmul(a, _view_kernel(kernel, position), c, False)
        _restore_outputs(block, products, outputs)
    memory[0] = 0  # keeps it allocated until here


def correlate_tiles(task: np.ndarray, images: np.ndarray, upstream: np.ndarray, sums: np.ndarray) -> None:
    """Fills a task's part of `sums`, the transformed kernel gradient (tasks · 16, channels, filters)."""
    start, stop, block_size, top, left, task_index = task
    _, channel_count, filter_count = sums.shape
    memory, inputs, gradients = _allocate_matrices(block_size, channel_count, filter_count)
    for first in range(start, stop, block_size):
        block = _create_block(first, min(stop, first + block_size), upstream)
        _transform_images(block, images, top, left, inputs)
        _transform_gradients(block, upstream, gradients)
        for position in range(POSITION_COUNT):
            a = _view_position(inputs, position, block, channel_count)
            b = _view_position(gradients, position, block, filter_count)
            matmul(a.T, b, _view_kernel(sums, task_index * POSITION_COUNT + position), first > start)
    memory[0] = 0  # keeps it allocated until here


def _allocate_matrices(
    block_size: int, channel_count: int, filter_count: int
) -> tuple[np.ndarray, _Matrices, _Matrices]:
    """Returns the memory, and in it the matrices of the channels and those of the filters."""
    channel_stride = -(-channel_count // VECTOR_LENGTH) * CACHE_LINE_SIZE
    filter_stride = -(-filter_count // VECTOR_LENGTH) * CACHE_LINE_SIZE
    # The extra cache line keeps the 16 matrices from competing for the same cache sets.
    matrix_stride = block_size * (channel_stride + filter_stride) + CACHE_LINE_SIZE
    memory = np.empty((POSITION_COUNT + 1) * matrix_stride, np.uint8)
    address = -(-get_address(memory) // CACHE_LINE_SIZE) * CACHE_LINE_SIZE
    spare_row = address + POSITION_COUNT * matrix_stride
    fill_memory(spare_row, 0, channel_stride + filter_stride)
    channels = _Matrices(address, matrix_stride, channel_stride, spare_row)
    filters_address = address + block_size * channel_stride
    return (
        memory,
        channels,
        _Matrices(filters_address, matrix_stride, filter_stride, spare_row + channel_stride),
    )


def _create_block(start: int, stop: int, outputs: np.ndarray) -> _Block:
    return _Block(start, stop, (outputs.shape[1] + 1) // 2, (outputs.shape[2] + 1) // 2)


def _view_position(matrices: _Matrices, position: int, block: _Block, width: int) -> np.ndarray:
    address = matrices.address + position * matrices.matrix_stride
    return view_matrix(address, block.stop - block.start, width, matrices.row_stride)


def _view_kernel(kernel: np.ndarray, index: int) -> np.ndarray:
    address = get_address(kernel) + index * kernel.strides[0]
    return view_matrix(address, kernel.shape[1], kernel.shape[2], kernel.strides[1])


@vector_function
def _transform_images(block: _Block, images: Array, top: Value, left: Value, matrices: _Matrices) -> None:
    _fill_matrices(lambda a, b, c, d: [a - c, b + c, c - b, b - d], block, images, matrices, 4, (top, left))


@vector_function
def _transform_gradients(block: _Block, upstream: Array, matrices: _Matrices) -> None:
    """The transpose of `_restore_outputs`."""
    _fill_matrices(lambda a, b: [a, a + b, a - b, -b], block, upstream, matrices, 2, (0, 0))


def _fill_matrices(
    transform: Callable[..., list[Value]],
    block: _Block,
    images: Array,
    matrices: _Matrices,
    size: int,
    padding: tuple[Value | int, ...],
) -> None:
    """Applies the 1D `transform` along both axes of each tile's `size`² pixels."""
    for pixels, rows in _iterate_tiles(block, images, matrices, size, padding):
        for offset, mask in iterate_vectors(images.shape[3]):
            values = [load(pixel + offset, mask) for pixel in pixels]
            for row, result in zip(rows, _transform_axes(transform, values, size), strict=True):
                store(row + offset, result)


@vector_function
def _restore_outputs(block: _Block, matrices: _Matrices, outputs: Array) -> None:
    """An output beyond an odd size is written to the spare row."""
    for pixels, rows in _iterate_tiles(block, outputs, matrices, size=2):
        for offset, mask in iterate_vectors(outputs.shape[3]):
            values = [load(row + offset, mask) for row in rows]
            results = _transform_axes(lambda a, b, c, d: [a + b + c, b - c - d], values, 4)
            for pixel, result in zip(pixels, results, strict=True):
                store(pixel + offset, result, mask)


def _iterate_tiles(
    block: _Block, images: Array, matrices: _Matrices, size: int, padding: tuple[Value | int, ...] = (0, 0)
) -> Iterator[tuple[list[Value], list[Value]]]:
    """Emits a loop, and yields the addresses of each tile's `size`² pixels and of its 16 matrix rows."""
    for tile in iterate(block.start, block.stop):
        image_row, tile_column = divmod(tile, block.column_count)
        image, tile_row = divmod(image_row, block.row_count)
        pixels = []
        for y, x in np.ndindex(size, size):
            row = tile_row * 2 - padding[0] + y
            column = tile_column * 2 - padding[1] + x
            is_inside = (row >= 0) & (row < images.shape[1]) & (column >= 0) & (column < images.shape[2])
            address = images.get_row_address(image) + row * images.strides[1] + column * images.strides[2]
            pixels.append(select(is_inside, address, matrices.spare_row))
        first_row = matrices.address + (tile - block.start) * matrices.row_stride
        yield pixels, [first_row + matrices.matrix_stride * position for position in range(POSITION_COUNT)]


def _transform_axes(transform: Callable[..., list[Value]], values: Sequence[Value], size: int) -> list[Value]:
    """Applies a 1D `transform` along both axes of a square, whose `values` are in row-major order."""
    columns = [transform(*values[column::size]) for column in range(size)]
    return [value for row in zip(*columns, strict=True) for value in transform(*row)]
