"""Finds the copies of the header that concatenated files and paginated reports have among their rows."""

from collections.abc import Callable, Container, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fusetape.scripts.readers.table import normalize_name

_SEARCHED_COLUMN_COUNT = 3
_PADDING = ' \t\xa0\u3000\ufeff"'  # after a byte-order mark, a parser keeps the quotes of a name


def find_repeated_headers(
    header: Sequence[str],
    columns: Sequence[pa.ChunkedArray],
    locate_row: Callable[[int], str],
    categories: Container[str],
) -> np.ndarray:
    """Returns the indices of the rows that repeat `header`.

    Args:
        header: The column names, as written.
        columns: The text cells below them.
        locate_row: Returns a row's location in the file.
        categories: The categories of training, which are data even where they equal a name.

    Raises:
        ValueError: A row has most of the names, but in another order or beside other names.
    """
    named_columns = [cells for name, cells in zip(header, columns, strict=True) if name.strip()]
    names = _normalize_cells(pa.array([name for name in header if name.strip()]))
    searched_columns = named_columns[:_SEARCHED_COLUMN_COUNT]
    has_name = [np.asarray(pc.is_in(_normalize_cells(cells), names)) for cells in searched_columns]
    rows = np.flatnonzero(np.any(has_name, axis=0))
    if not rows.size:
        return rows

    # For each column and row, the index of the name that the cell equals, or -1.
    name_indices = np.array([_find_names(cells.take(rows), names) for cells in named_columns])
    is_exact = (name_indices == _find_names(names, names)[:, None]).all(axis=0)
    sorted_indices = np.sort(name_indices, axis=0)
    distinct_counts = np.count_nonzero(np.diff(sorted_indices, axis=0, prepend=-1), axis=0)
    is_header = is_exact | (2 * distinct_counts > len(names))
    rows = rows[is_header]
    if not rows.size or _may_be_data_rows(names, named_columns, rows, categories):
        return rows[:0]
    inexact_rows = rows[~is_exact[is_header]]
    if inexact_rows.size:
        raise ValueError(
            f"{locate_row(int(inexact_rows[0]))} is a second header row, whose columns differ from those of "
            "the first in name or order. Give the rows below it the same columns, and delete it."
        )
    _check_no_units_rows(named_columns, rows, locate_row)
    return rows


def _check_no_units_rows(
    columns: Sequence[pa.ChunkedArray], header_rows: np.ndarray, locate_row: Callable[[int], str]
) -> None:
    """Raises ValueError if the same labels follow each copy of the header, and occur nowhere else."""
    rows = np.union1d([0], header_rows + 1)
    rows = np.setdiff1d(rows[rows < len(columns[0])], header_rows)
    if len(rows) < 2:
        return
    has_label = False
    for cells in columns:
        first_cell, *other_cells = pc.unique(cells.take(rows)).to_pylist()
        if other_cells or first_cell.strip()[:1].isdigit():
            return
        if first_cell.strip() and pc.sum(pc.equal(cells, first_cell)).as_py() == len(rows):
            has_label = True
    if has_label:
        raise ValueError(
            f"{locate_row(int(rows[0]))} is a second header row or a units row: it follows every copy of the "
            "header. Delete it and its copies."
        )


def _may_be_data_rows(
    names: pa.Array, columns: Sequence[pa.ChunkedArray], rows: np.ndarray, categories: Container[str]
) -> bool:
    """Returns whether `rows` may be data, as "0,1,2" is below the names 0, 1 and 2."""
    if 2 * len(rows) > len(columns[0]) + 1:
        return True
    for cells in columns:
        row_values = pc.unique(_normalize_cells(cells.take(rows)))
        is_elsewhere = np.array(pc.is_in(_normalize_cells(cells), row_values))
        is_elsewhere[rows] = False
        words = [name for name in row_values.to_pylist() if any(map(str.isalpha, name))]
        new_words = [word for word in words if normalize_name(word) not in categories]
        if set(new_words).intersection(names.to_pylist()) and not is_elsewhere.any():
            return False
    return True


def _find_names(cells: pa.ChunkedArray, names: pa.Array) -> np.ndarray:
    """Returns the index of each cell in `names`, or -1."""
    return np.asarray(pc.index_in(_normalize_cells(cells), names).fill_null(-1))


def _normalize_cells(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.utf8_lower(pc.utf8_trim(cells, _PADDING))
