"""The kernel that gathers rows."""

import numpy as np

from fusetape.kernels.native.builtin.vectors import copy_memory, get_address, get_words


def copy_rows(task: np.ndarray, indices: np.ndarray, table: np.ndarray, rows: np.ndarray) -> None:
    """Copies the rows for a range of `indices`. An index out of bounds is clamped, as in XLA."""
    start, stop, table_offset, row_count, row_size = task
    for position in range(start, stop):
        index = min(max(get_words(get_address(indices))[position], 0), row_count - 1)
        source = get_address(table) + table_offset + index * row_size
        copy_memory(get_address(rows) + position * row_size, source, row_size)
