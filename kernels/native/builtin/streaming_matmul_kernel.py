"""The native kernel of a matmul that reads its matrix in memory order. `streaming_matmul.py` emits it."""

import numpy as np

from fusetape.kernels.native.builtin.vector_code import (
    Value,
    iterate_vectors,
    load,
    select,
    store,
    vector_function,
)
from fusetape.kernels.native.builtin.vectors import FLOAT_SIZE, get_address, get_floats

BLOCK_SIZE = 4  # the number of matrix rows that share one pass over the columns


def multiply_rows(task: np.ndarray, x: np.ndarray, matrix: np.ndarray, partial_sums: np.ndarray) -> None:
    """Multiplies a range of the columns of `x` by those rows of `matrix`.

    Args:
        task: That range, its index in `partial_sums`, and the sizes `row_count`, `depth` and `width`.
        x: Of shape (row_count, depth).
        matrix: Of shape (depth, width).
        partial_sums: Of shape (tasks, row_count, width).
    """
    start, stop, index, row_count, depth, width = task
    multiply_in_order(
        get_address(x) + start * FLOAT_SIZE,
        depth * FLOAT_SIZE,
        get_address(matrix) + start * width * FLOAT_SIZE,
        get_address(partial_sums) + index * row_count * width * FLOAT_SIZE,
        (row_count, stop - start, width),
    )


def multiply_in_order(a: int, a_stride: int, b: int, c: int, sizes: tuple[int, int, int]) -> None:
    """Sets `c = a · b`, for the addresses of row-major matrices, and `sizes` of (rows, depth, width)."""
    row_count, depth, width = sizes
    for index in range(row_count * width):
        get_floats(c)[index] = 0
    zero = np.float32(0)
    for start in range(0, depth, BLOCK_SIZE):
        count = depth - start
        for row in range(row_count):
            factors = get_floats(a + row * a_stride + start * FLOAT_SIZE)
            block = (
                factors[0],
                factors[1] if count > 1 else zero,
                factors[2] if count > 2 else zero,
                factors[3] if count > 3 else zero,
            )
            _add_block(block, b, start, depth, width, c + row * width * FLOAT_SIZE)


@vector_function
def _add_block(factors: list[Value], b: Value, start: Value, depth: Value, width: Value, c: Value) -> None:
    rows = get_block_addresses(b, start, depth, width)
    for offset, mask in iterate_vectors(width):
        total = load(c + offset, mask)
        for factor, row in zip(factors, rows, strict=True):
            total += load(row + offset, mask) * factor
        store(c + offset, total, mask)


def get_block_addresses(matrix: Value, start: Value, row_count: Value, width: Value) -> list[Value]:
    """Returns the addresses of a block of rows. A partial block repeats its last row."""
    rows = [select(start + index < row_count, start + index, row_count - 1) for index in range(BLOCK_SIZE)]
    return [matrix + row * width * FLOAT_SIZE for row in rows]
