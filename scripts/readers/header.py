"""Finds the header among the first rows of a file, which may start with a title."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fusetape.scripts.readers.table import (
    check_column_count,
    create_missing_column_error,
    normalize_name,
    normalize_text,
)

MAX_TITLE_ROWS = 100


class Header(NamedTuple):
    """A row that may be the header."""

    grid_key: str  # the sheet name or the separator of the grid that contains it
    row_index: int
    cells: list[str]
    match_count: int  # of the expected names among its cells

    @property
    def filled_count(self) -> int:
        """The number of cells that are not blank."""
        return sum(bool(cell.strip()) for cell in self.cells)


def find_header(
    path: Path, grids: Mapping[str, Sequence[list[str]]], expected_names: Sequence[str]
) -> Header:
    """Returns the row that contains most of `expected_names`.

    Args:
        path: The file, for error messages.
        grids: The first rows of each sheet, or of a text file under each possible separator.
        expected_names: The column names that the caller needs.
    """
    expected_keys = set(map(normalize_name, expected_names))
    candidates = []
    for grid_key, rows in grids.items():
        for row_index, cells in enumerate(rows):
            keys = [normalize_name(cell) for cell in cells if cell.strip()]
            if keys:
                candidates.append(Header(grid_key, row_index, cells, len(expected_keys.intersection(keys))))
    if not candidates:
        raise ValueError(f"{path} is empty.")
    max_match_count = max(row.match_count for row in candidates)
    candidates = [row for row in candidates if row.match_count == max_match_count]
    widest = max(candidates, key=lambda row: row.filled_count)
    # A title may contain an expected name too, but it fills few cells.
    min_filled_count = widest.filled_count // 2 + 1
    candidates = [row for row in candidates if row.grid_key == widest.grid_key]
    return next(row for row in candidates if row.filled_count >= min_filled_count)


def check_header(header: Header, expected_names: Sequence[str]) -> None:
    """Raises ValueError if `header` has too many columns, or none of `expected_names`."""
    names = [normalize_text(cell) for cell in header.cells if cell.strip()]
    check_column_count(len(names))
    if not header.match_count:
        raise create_missing_column_error(next(iter(expected_names), None), names)
