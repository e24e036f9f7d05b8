"""Rejects a second header row or a units row, which would otherwise be read as data."""

import collections
import re
from collections.abc import Sequence

import pyarrow as pa

from fusetape.scripts.readers.table import Column, normalize_casefold

_MAX_HEADER_ROWS = 3
_SAMPLE_ROWS = 1000
_SAMPLE_COLUMNS = 200
_MIN_CATEGORY_ROWS = 20
_NUMBER_OR_DATE = re.compile(r"\W*\d[\d\W]*([et][\d\W]+z?)?")
# A digit in a name or a unit, as in co2 or m s-1, follows a letter. In CHF 5 or <5 it is a value.
_VALUE = re.compile(r"(?<![^\W\d_])(?<![^\W\d_][-^])\d|^(true|false)$")


def check_no_second_header(
    columns: Sequence[Column], missing_markers: Sequence[str], has_header: bool, are_numeric: bool = False
) -> None:
    """Raises ValueError if the first row of `columns` contains names or units instead of values.

    Args:
        columns: The columns whose type no flag has set.
        missing_markers: The markers of a missing value.
        has_header: False under --noheader.
        are_numeric: Whether training found numbers or dates in all of `columns`.
    """
    label_columns = []
    number_count = 0
    category_columns = []
    repeated_count = 0
    for column in columns[:_SAMPLE_COLUMNS]:
        if not pa.types.is_string(column.cells.type):
            number_count += column.cells[0].is_valid
            continue
        first_cell = normalize_casefold(column.cells[0].as_py() or "")
        if first_cell in missing_markers:
            continue
        if _NUMBER_OR_DATE.fullmatch(first_cell):
            number_count += 1
            continue
        cells = [normalize_casefold(cell or "") for cell in column.cells[:_SAMPLE_ROWS].to_pylist()]
        if are_numeric or _has_numbers_below(cells, missing_markers):
            if _is_label(first_cell):
                label_columns.append(column)
            else:
                number_count += 1
        elif _is_first_category_unique(cells):
            category_columns.append(column)
        else:
            repeated_count += first_cell in cells[1:]

    if label_columns and len(label_columns) + len(category_columns) > number_count + repeated_count:
        raise _create_header_error(label_columns, has_header)
    if len(category_columns) > 1 and not number_count + repeated_count:
        raise _create_header_error(category_columns, has_header)


def _is_label(cell: str) -> bool:
    return cell.startswith(("[", "(", "1/")) or not _VALUE.search(cell)


def _has_numbers_below(cells: Sequence[str], missing_markers: Sequence[str]) -> bool:
    """Returns whether all of `cells` are numbers or dates, but for a few leading labels."""
    present = [cell for cell in cells if cell not in missing_markers]
    labels = {cell for cell in present[:_MAX_HEADER_ROWS] if not _NUMBER_OR_DATE.fullmatch(cell)}
    values = [cell for cell in present if cell not in labels]
    # A label that repeats is a category beside numbered ones, such as "more" beside 0, 1 and 2.
    is_unique = present.count(present[0]) == 1
    return bool(values) and is_unique and all(map(_NUMBER_OR_DATE.fullmatch, values))


def _is_first_category_unique(cells: Sequence[str]) -> bool:
    """Returns whether the first of `cells` is the only one that does not repeat."""
    counts = collections.Counter(cells)
    unique_cells = [cell for cell, count in counts.items() if count == 1]
    return len(cells) >= _MIN_CATEGORY_ROWS and unique_cells == [cells[0]]


def _create_header_error(columns: Sequence[Column], has_header: bool) -> ValueError:
    examples = [
        f"{column.written_cells[0].as_py()[:40]!r} in column {column.name!r}" for column in columns[:3]
    ]
    kind = "a second header row or a units row"
    remedy = "Delete that row"
    if not has_header:
        kind = "a header row or a units row"
        remedy = "Delete that row or give --header"
    location = columns[0].locate_row(0)
    return ValueError(
        f"{location} looks like {kind}: it has {', '.join(examples)}. {remedy}. If it is data, correct those "
        "cells or list them in --missing."
    )
