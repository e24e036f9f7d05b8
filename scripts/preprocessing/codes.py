"""Distinguishes codes that resemble numbers from numbers, with or without typos."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_SAMPLE_SIZE = 256
_DIGITS = r"^\s*\d+\s*$"
_ANNOTATED_NUMBER = r"^\s*([<>≤≥~≈]|\d+(\s*[+*kKM]|\s+\pL+\.?|\p{Ll}{2,})\s*$)"  # >90, 3K, 15 approx


def are_zero_padded(cells: pa.ChunkedArray, values: np.ndarray) -> bool:
    """Returns whether a column's numbers are digits only, some with a leading zero, as postcodes are."""
    if not pa.types.is_string(cells.type) or (values[:_SAMPLE_SIZE] % 1 > 0).any():
        return False
    distinct = pc.unique(cells.filter(np.isfinite(values)))
    return _matches_all(distinct, _DIGITS) and not _matches_all(distinct, r"^\s*(0\s*$|[1-9])")


def are_codes(
    cells: pa.ChunkedArray, is_number: np.ndarray, is_invalid: np.ndarray, unit: str | None
) -> bool:
    """Returns whether the invalid cells among a column's numbers are too regular or varied to be typos."""
    numbers = pc.unique(cells.filter(is_number))
    if not unit and not _matches_all(numbers, _DIGITS):
        return False
    invalid = pc.value_counts(cells.filter(is_invalid))
    invalid_fraction = is_invalid.sum() / (is_invalid | is_number).sum()
    min_repeat_count = np.asarray(invalid.field("counts")).min()
    if len(numbers) + len(invalid) <= 20 and min_repeat_count >= 3 and invalid_fraction >= 0.02:
        return True  # a few values that repeat, such as 0, 1, 2 and 3+
    if unit:
        return False
    has_digit = pc.match_substring_regex(invalid.field("values"), r"\d")
    is_annotated = pc.match_substring_regex(invalid.field("values"), _ANNOTATED_NUMBER)
    code_count = np.count_nonzero(pc.and_not(has_digit, is_annotated))  # such as A/5 2117
    return bool(
        (code_count >= 5 and invalid_fraction >= 0.05) or (code_count >= 20 and invalid_fraction >= 0.01)
    )


def _matches_all(texts: pa.Array, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(texts, pattern), min_count=0).as_py())
