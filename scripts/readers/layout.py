"""Finds a text table's separator and header from its first lines.

The header is the row that contains the expected column names, and the separator is the one that yields it.
"""

import contextlib
import csv
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fusetape.scripts.readers.header import Header, check_header, find_header
from fusetape.scripts.readers.table import ExpectedSchema, check_column_count

SEPARATORS = ",;\t|"
WHITESPACE = " "  # as a separator, any run of spaces and tabs

_MAX_LINES_PER_ROW = 10
_NUMBER = re.compile(r"\s*[+-]?[\d.,]*\d\.?(e[+-]?\d+)?\s*", re.IGNORECASE)

Rows = Sequence[list[str]]


class Layout(NamedTuple):
    """How a text file is divided into columns, and where its data starts."""

    separator: str
    names: list[str]
    first_data_line: int  # counted from 0
    notes: Sequence[str] = ()


class _Grid:
    """The first lines of a file under one separator. `rows[i]` is the row that would start on line i."""

    def __init__(self, lines: Sequence[str], separator: str) -> None:
        self.rows: list[list[str]] = []
        self.end_lines: list[int] = []  # exclusive, because a quoted cell can span lines
        for start in range(len(lines)):
            cells, line_count = _parse_row(lines[start : start + _MAX_LINES_PER_ROW], separator)
            self.rows.append(cells)
            self.end_lines.append(start + line_count)

    def get_rows_below(self, header_line: int) -> Rows:
        """Returns the rows after the one that starts on `header_line`, except for empty ones."""
        return _drop_empty_rows(self.rows[self.end_lines[header_line] :])

    def has_table_at(self, header_line: int) -> bool:
        """Returns whether the row on `header_line` has several cells, and most rows below it match."""
        width = _get_trimmed_width(self.rows[header_line])
        rows = self.get_rows_below(header_line)
        matches = (len(row) >= width and _get_trimmed_width(row) <= width + 1 for row in rows)
        return width > 1 and _is_majority(matches)


def find_layout(path: Path, lines: Sequence[str], schema: ExpectedSchema) -> Layout:
    """Returns the layout of the file that starts with `lines`."""
    grids = {separator: _Grid(lines, separator) for separator in SEPARATORS + WHITESPACE}
    header = _find_header_and_separator(path, grids, schema.names)
    if schema.get_headerless_names:
        rows_by_separator = {
            separator: _drop_empty_rows(grid.rows) or [[]] for separator, grid in grids.items()
        }
        return _find_headerless_layout(rows_by_separator, schema.separator, schema.get_headerless_names)
    check_header(header, schema.names)

    grid = grids[header.grid_key]
    layout = Layout(header.grid_key, header.cells, grid.end_lines[header.row_index])
    # R quotes every name, and omits that of the row names. Without quotes, any name could be the absent one.
    data_lines = [line for line in lines[layout.first_data_line :] if line.strip()]
    is_header_quoted = lines[header.row_index].startswith('"')
    is_data_quoted = _is_majority(line.startswith('"') for line in data_lines)
    if is_header_quoted and is_data_quoted and _has_row_names(grid.get_rows_below(header.row_index), header):
        return layout._replace(names=["", *layout.names], notes=["Read each row's first cell as its name."])
    return layout


def create_csv_reader(lines: Iterable[str], separator: str, strict: bool = False) -> Any:
    """Returns a `csv.reader` that has no limit on a cell's size, and skips spaces after a separator."""
    csv.field_size_limit(2**31 - 1)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _find_header_and_separator(
    path: Path, grids: Mapping[str, _Grid], expected_names: Sequence[str]
) -> Header:
    header = find_header(path, {separator: grids[separator].rows for separator in SEPARATORS}, expected_names)
    # Names and cells contain spaces too, so whitespace is the separator only if no other yields a table.
    spaced_header = find_header(path, {WHITESPACE: grids[WHITESPACE].rows}, expected_names)
    separators = [
        separator for separator, grid in grids.items() if grid.has_table_at(spaced_header.row_index)
    ]
    min_match_count = header.match_count
    if grids[header.grid_key].has_table_at(header.row_index):
        min_match_count += 1
    if separators == [WHITESPACE] and spaced_header.match_count >= min_match_count:
        return spaced_header
    return header


def _parse_row(lines: Sequence[str], separator: str) -> tuple[list[str], int]:
    """Returns the cells of the row at the start of `lines`, and the number of lines that it spans."""
    cleaned_lines = lines
    if separator == WHITESPACE:
        # np.savetxt writes "# " before the header.
        cleaned_lines = [line.replace("\t", " ").strip().removeprefix("# ") + "\n" for line in lines]
    reader = create_csv_reader(cleaned_lines, separator, strict=True)
    try:
        return next(reader), reader.line_num
    except csv.Error:
        return next(create_csv_reader(lines[:1], separator)), 1


def _find_headerless_layout(
    rows_by_separator: Mapping[str, Rows],
    training_separator: str | None,
    get_names: Callable[[int], list[str]],
) -> Layout:
    """Returns the layout under `training_separator` if that fits, or else under the inferred separator."""
    if training_separator and _has_uniform_width(rows_by_separator[training_separator]):
        with contextlib.suppress(ValueError):
            names = _assign_names(rows_by_separator[training_separator], get_names)
            return Layout(training_separator, names, 0)
    separator = _infer_separator(rows_by_separator)
    return Layout(separator, _assign_names(rows_by_separator[separator], get_names), 0)


def _infer_separator(rows_by_separator: Mapping[str, Rows]) -> str:
    """Returns tab, or else the separator that yields most numbers. Whitespace is the last resort."""
    number_counts = {}
    for separator in "\t;|, ":
        rows = rows_by_separator[separator]
        if len(rows[0]) > 1 and _has_uniform_width(rows):
            number_counts[separator] = sum(bool(_NUMBER.fullmatch(cell)) for row in rows for cell in row)

    def get_priority(separator: str) -> tuple[bool, bool, int]:
        return separator == "\t", separator != WHITESPACE, number_counts[separator]

    best = max(number_counts, key=get_priority, default=",")
    spaced_number_count = number_counts.get(WHITESPACE, 0)
    if spaced_number_count <= number_counts.get(best, 0):
        return best
    # Either is a sign that `best` leaves several values in one cell.
    is_mostly_numbers = spaced_number_count > 0.75 * sum(map(len, rows_by_separator[WHITESPACE]))
    has_padded_cells = _is_majority(map(_has_inner_padding, rows_by_separator[best]))
    return WHITESPACE if is_mostly_numbers or has_padded_cells else best


def _assign_names(rows: Rows, get_names: Callable[[int], list[str]]) -> list[str]:
    """Returns a name for each cell of a row without a header. Trailing separators get empty names."""
    width = len(rows[0])
    check_column_count(width)
    trimmed_width = min(width, max(map(_get_trimmed_width, rows)))
    # Cells that are empty at the end of every row are either trailing separators or a column.
    candidates = []
    for column_count in (trimmed_width, width):
        with contextlib.suppress(ValueError):
            candidates.append(get_names(column_count) + [""] * (width - column_count))
    if not candidates:
        return get_names(width)  # raises the error that names the expected width
    if candidates[0][:trimmed_width] != candidates[-1][:trimmed_width]:
        raise ValueError(
            "Each row ends in an empty cell, so the target may or may not be there. Add a header."
        )
    return candidates[-1]


def _has_uniform_width(rows: Rows) -> bool:
    return _is_majority(len(row) == len(rows[0]) for row in rows)


def _has_inner_padding(row: Sequence[str]) -> bool:
    return any("  " in cell.strip() for cell in row)


def _has_row_names(rows: Rows, header: Header) -> bool:
    """Returns whether most rows have one cell more than `header`, and a unique first cell."""
    longer_rows = [row for row in rows if len(row) == len(header.cells) + 1]
    are_unique = len({row[0] for row in longer_rows}) == len(longer_rows)
    has_filled_last_cell = any(row[-1].strip() for row in longer_rows)
    return 2 * len(longer_rows) > len(rows) and are_unique and has_filled_last_cell


def _drop_empty_rows(rows: Rows) -> Rows:
    return [row for row in rows if _get_trimmed_width(row)]


def _get_trimmed_width(row: Sequence[str]) -> int:
    """Returns the length of `row` without its trailing blank cells."""
    width = len(row)
    while width and not row[width - 1].strip():
        width -= 1
    return width


def _is_majority(conditions: Iterable[bool]) -> bool:
    values = list(conditions)
    return 2 * sum(values) > len(values)
