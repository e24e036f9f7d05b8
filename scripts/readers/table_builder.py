"""Builds a Table from the cells below a header, without the rows and columns that are not data."""

from collections.abc import Callable, Container
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fusetape.scripts.readers.repeated_headers import find_repeated_headers
from fusetape.scripts.readers.table import Column, Table, normalize_text
from fusetape.scripts.readers.totals import count_footer_rows


def build_table(
    header: list[str], columns: list[Any], locate_row: Callable[[int], str], categories: Container[str]
) -> Table:
    """Returns the table without empty rows, copies of the header, totals and empty unnamed columns.

    Args:
        header: The column names, as written.
        columns: The text cells below them.
        locate_row: Returns a row's location in the file. Row -1 is the header.
        categories: The categories of training, which are data even where they resemble a name or a total.
    """
    kept_rows, notes = _select_data_rows(header, columns, locate_row, categories)
    if not kept_rows.size:
        raise ValueError(f"{locate_row(-1)} is a header with no rows below it.")

    def locate_kept_row(row: int) -> str:
        return locate_row(int(kept_rows[row]))

    names = [normalize_text(name) for name in header]
    last_named_index = max(index for index, name in enumerate(names) if name)
    kept_columns = []
    for index, (name, all_cells) in enumerate(zip(names, columns, strict=True)):
        cells = _take_rows(all_cells, kept_rows)
        column = Column(name or f"Unnamed: {index}", cells, locate_kept_row)
        if not name:
            first_filled_row = pc.index(_is_blank(cells), False).as_py()
            if first_filled_row < 0:
                continue
            if index > last_named_index:
                problem = "lies beyond the header's last column. Is a separator not quoted?"
                raise column.create_cell_error(first_filled_row, problem)
        kept_columns.append(column)
    row_mask = np.zeros(len(columns[0]), bool)
    row_mask[kept_rows] = True
    return Table(kept_columns, notes, row_mask=row_mask)


def _select_data_rows(
    header: list[str], columns: list[Any], locate_row: Callable[[int], str], categories: Container[str]
) -> tuple[np.ndarray, list[str]]:
    """Returns the indices of the data rows, and a note on each kind of row that was skipped."""
    notes = []
    empty_rows = _find_empty_rows(columns)
    rows = np.delete(np.arange(len(columns[0])), empty_rows)
    if empty_rows.size:
        noun = "rows" if empty_rows.size > 1 else "row"
        notes.append(f"Skipped {empty_rows.size:,} empty {noun}.")

    header_rows = find_repeated_headers(header, columns, locate_row, categories)
    if header_rows.size:
        rows = rows[~np.isin(rows, header_rows)]
        notes.append(f"Skipped {header_rows.size:,} of the rows, which repeat the header.")

    footer_count = count_footer_rows(columns, rows, categories)
    if footer_count:
        note = f"Skipped {locate_row(int(rows[-footer_count]))}, which is a total"
        if footer_count > 1:
            note += f", and the {footer_count - 1} below it"
        notes.append(f"{note}.")
        rows = rows[:-footer_count]
    return rows, notes


def _find_empty_rows(columns: list[Any]) -> np.ndarray:
    rows = np.arange(len(columns[0]))
    for cells in columns:
        if not rows.size:
            break
        is_blank = _is_blank(_take_rows(cells, rows))
        rows = rows[np.asarray(is_blank)]
    return rows


def _take_rows(cells: pa.ChunkedArray, sorted_rows: np.ndarray) -> Any:
    """Returns the cells at `sorted_rows`, without a copy if those are the leading rows."""
    if sorted_rows[-1] == len(sorted_rows) - 1:
        return cells[: len(sorted_rows)]
    return cells.take(sorted_rows)


def _is_blank(cells: pa.ChunkedArray) -> Any:
    return pc.equal(pc.utf8_trim_whitespace(cells), "")
