"""Rejects a spreadsheet's serial dates, such as 43831 for 2020-01-01, which have lost their date format."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fusetape.scripts.flag_format import format_column_remedy
from fusetape.scripts.preprocessing.date_parsing import are_full_dates
from fusetape.scripts.readers.table import Column, normalize_casefold, normalize_name

_MIN_SERIAL = 10_000  # in 1927
_MAX_SERIAL = 73_051  # the start of 2100
_SERIAL = r"^\s*[1-7]\d{4}([.,]\d+)?\s*$"
_SAMPLE_SIZE = 1000
_DATE_NAME = re.compile(
    r"\b(dates?|datetime|timestamp|birth(date|day)|dob|deadline|fecha|дата)\b|datum\b|日付|日時|日期|年月"
    r"| (at|on)$|^(day|week|month|period|when|start|end|due|created|updated|joined|born)$"
)


def check_no_serial_dates(column: Column, values: np.ndarray) -> None:
    """Raises ValueError if `column` is named like a date, and all its `values` could be serial dates.

    They are not converted, because nothing shows whether they count from 1900 or from 1904.
    """
    words = re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", column.name)
    if not _DATE_NAME.search(normalize_name(words)):
        return
    rows = np.flatnonzero(~np.isnan(values))
    if rows.size and values[rows].min() >= _MIN_SERIAL and values[rows].max() < _MAX_SERIAL:
        remedy = format_column_remedy("numeric", column.name)
        raise column.create_cell_error(
            int(rows[0]), f"looks like a spreadsheet's serial date. Format the cells as dates, or {remedy}."
        )


def check_no_serials_among_dates(column: Column, missing_markers: Sequence[str]) -> None:
    """Raises ValueError if `column` contains serial dates and, in its other cells, dates."""
    if not pa.types.is_string(column.cells.type):
        return
    distinct = pc.unique(column.cells).drop_null()
    is_serial = pc.match_substring_regex(distinct, _SERIAL)
    if not pc.any(is_serial).as_py():
        return
    others = distinct.filter(pc.invert(is_serial))[:_SAMPLE_SIZE].to_pylist()
    if are_full_dates([cell for cell in others if normalize_casefold(cell) not in missing_markers]):
        row = pc.index(column.cells, distinct.filter(is_serial)[0]).as_py()
        remedy = format_column_remedy("categorical", column.name)
        raise column.create_cell_error(
            row, f"is a spreadsheet's serial date, among dates. Format it as a date, or {remedy}."
        )
