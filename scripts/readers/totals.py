"""Finds the totals at the end of a table, with the statistics and notes below them."""

import re
from collections.abc import Container, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fusetape.scripts.readers.table import normalize_name

_MAX_FOOTER_ROWS = 20
_MAX_SUMMED_ROWS = 100
_SUM_WORDS = r"(grand |sub-?)?totals?|sum|summe|gesamt(summe)?|итого|всего"
_TOTAL_LABEL = re.compile(rf"({_SUM_WORDS}|average|mean)( \(.*\))?\W*")
_QUALIFIED_TOTAL_LABEL = re.compile(rf"({_SUM_WORDS})\W.*")  # "Total sales", but also a company's name
_NOTE_LABEL = re.compile(
    r"(count|n|min(imum)?|max(imum)?|median|avg|std\.?( ?dev)?|sd|page|source|notes?)\W*|.*:|[*†].*"
)
_NUMBER = re.compile(r"\W*\d[\d\W]*")
# The fraction, and any character that is not a digit. Three digits after a mark count as thousands.
_NON_INTEGER_PART = re.compile(r"[.,](\d\d?|\d{4,})\D*$|(?<=\b0)[.,]\d+|\D")


def has_total_label(cells: Sequence[str]) -> bool:
    """Returns whether the first filled cell of a row starts with a word such as "Total"."""
    label = next((normalize_name(cell) for cell in cells if cell.strip()), "")
    return bool(_TOTAL_LABEL.fullmatch(label) or _QUALIFIED_TOTAL_LABEL.fullmatch(label))


def count_footer_rows(columns: list[pa.ChunkedArray], rows: np.ndarray, categories: Container[str]) -> int:
    """Returns how many of the last `rows` are totals or follow one. No data row follows a total.

    A label marks no total if it is among the `categories` of training, or occurs earlier in its column.
    """
    footer_count = 0
    last_rows = rows[1:][-_MAX_FOOTER_ROWS:].tolist()
    for distance, row in enumerate(reversed(last_rows), 1):
        cells = [column[row].as_py() for column in columns]
        label_index, *value_indices = [index for index, cell in enumerate(cells) if cell.strip()]
        label = normalize_name(cells[label_index])
        numeric_columns = [columns[index] for index in value_indices if _NUMBER.fullmatch(cells[index])]
        is_total = bool(_TOTAL_LABEL.fullmatch(label))
        if not is_total and _QUALIFIED_TOTAL_LABEL.fullmatch(label):
            is_total = any(_is_column_sum(column, row) for column in numeric_columns)
        if is_total and label not in categories and (numeric_columns or distance == 1):
            if pc.index(columns[label_index], cells[label_index]).as_py() == row:
                footer_count = distance
            continue
        is_mostly_filled = 2 * (len(value_indices) + 1) > len(cells)
        has_number = numeric_columns or _NUMBER.fullmatch(label)
        if is_mostly_filled and has_number and not _NOTE_LABEL.fullmatch(label):
            break  # a data row
    return footer_count


def _is_column_sum(column: pa.ChunkedArray, row: int) -> bool:
    """Returns whether the cell at `row` is at least the sum of those above it, under either decimal mark."""
    texts = column[max(0, row - _MAX_SUMMED_ROWS) : row + 1].to_pylist()
    *values_above, value = [float(_NON_INTEGER_PART.sub("", text) or 0) for text in texts]
    return value > max(values_above, default=0) and value >= sum(values_above)
