"""Parses cells as numbers, under a given decimal mark and unit."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fusetape.scripts.preprocessing import units

_CURRENCY_SIGNS = "$€£¥₹₽₩₺₪₫₴₱₦฿"
_THOUSANDS_SEPARATORS = {".": ",", ",": "."}  # by decimal mark
# Regex replacements that remove currency and percent signs, and rewrite (5), −5 and 5- as -5.
_SIGN_REPLACEMENTS = (
    (rf"[{_CURRENCY_SIGNS}%]\pZ*|\pZ+[{_CURRENCY_SIGNS}%]", ""),
    (r"^\((.*)\)$", r"-\1"),
    ("^[−–]", "-"),
    (r"^([\d.,]+)-$", r"-\1"),
)


class ParsedNumbers(NamedTuple):
    """A column under one decimal mark. The arrays have one entry for each cell."""

    values: np.ndarray  # float64, or NaN if the cell is missing or invalid
    is_invalid: np.ndarray
    has_percent: np.ndarray
    is_grouped: bool = False  # whether any cell has a point or a comma as its thousands separator
    unit: str | None = None
    currency_signs: Sequence[str] = ()


def convert_numbers(numbers: pa.ChunkedArray, missing_markers: Sequence[str]) -> ParsedNumbers:
    """Returns cells of a floating-point type, with NaN for a numeric marker such as -999."""
    values = np.asarray(numbers)
    for marker in missing_markers:
        with contextlib.suppress(ValueError):
            sentinel = float(marker)
            if np.isfinite(sentinel):
                values = np.where(values == sentinel, np.nan, values)  # compares in the dtype of `values`
    all_false = np.zeros(len(values), bool)
    return ParsedNumbers(values.astype(float, copy=False), all_false, all_false)


def parse_numbers(
    cells: pa.ChunkedArray, decimal_mark: str, unit: str | None, missing_markers: Sequence[str]
) -> ParsedNumbers:
    """Parses text cells, which may have `unit`, thousands separators, and currency or percent signs."""
    if unit is None:
        with contextlib.suppress(pa.ArrowInvalid):
            return convert_numbers(_cast_plain_numbers(cells, decimal_mark), missing_markers)
    encoded = pc.dictionary_encode(pc.fill_null(cells, "")).combine_chunks()
    texts = pc.utf8_trim_whitespace(encoded.dictionary)
    if unit:
        texts = units.strip_unit(texts, unit)
    texts = pc.utf8_lower(texts)
    is_missing = pc.is_in(texts, pa.array(missing_markers))
    numbers = _parse_formatted_numbers(pc.if_else(is_missing, None, texts), decimal_mark)
    is_invalid = pc.and_not(pc.is_null(numbers), is_missing)
    has_percent = pc.and_not(pc.match_substring(texts, "%"), is_missing)
    is_grouped = pc.and_not(pc.match_substring(texts, _THOUSANDS_SEPARATORS[decimal_mark]), is_missing)
    currency_signs = [sign for sign in _CURRENCY_SIGNS if pc.any(pc.match_substring(texts, sign)).as_py()]
    indices = np.asarray(encoded.indices)
    return ParsedNumbers(
        values=convert_numbers(numbers, missing_markers).values[indices],
        is_invalid=np.asarray(is_invalid)[indices],
        has_percent=np.asarray(has_percent)[indices],
        is_grouped=bool(pc.any(is_grouped).as_py()),
        unit=unit,
        currency_signs=currency_signs,
    )


def _cast_plain_numbers(cells: pa.ChunkedArray, decimal_mark: str) -> pa.ChunkedArray:
    """The fast path, for unformatted numbers and empty cells. Any other cell raises ArrowInvalid."""
    if decimal_mark == ",":
        cells = pc.replace_substring(cells, ".", "x")  # so that a point fails the cast
        cells = pc.replace_substring(cells, ",", ".")
    is_empty = pc.equal(cells, "")
    if pc.any(is_empty).as_py():
        cells = pc.if_else(is_empty, None, cells)
    return cells.cast(pa.float64())


def _parse_formatted_numbers(texts: pa.Array, decimal_mark: str) -> pa.Array:
    """Returns lowercase `texts` as float64, with null for a text that is not a number."""
    for pattern, replacement in _SIGN_REPLACEMENTS:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    separator = rf"[{_THOUSANDS_SEPARATORS[decimal_mark]}'’\pZ]"
    integer = rf"[1-9]\d{{0,2}}({separator}\d{{3}})+|\d+"
    if decimal_mark == ".":
        integer += r"|[1-9]\d?(,\d\d)+,\d{3}"  # Indian grouping, as in 1,23,456
    number = rf"^[+-]?(({integer})([{decimal_mark}]\d*)?|[{decimal_mark}]\d+)(e[+-]?\d+)?$"
    texts = pc.if_else(pc.match_substring_regex(texts, number), texts, None)
    texts = pc.replace_substring_regex(texts, separator, "")
    return pc.replace_substring(texts, decimal_mark, ".").cast(pa.float64())
