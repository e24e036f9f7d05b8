"""Rejects amounts whose scale varies between cells, such as $1.5M and $100K, which are not categories."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fusetape.scripts.preprocessing import units
from fusetape.scripts.readers.table import Column, normalize_casefold

_SAMPLE_SIZE = 1000
_MAX_CODES = 20
_CURRENCY = "|".join([*map(re.escape, units.CURRENCY_CODES), "[$€£¥₹₽₩円元]"])
_AMOUNT = re.compile(
    rf"[(<>~≈+−-]? ?(?P<prefix>{_CURRENCY})?\.? ?[(−-]?(?P<number>[.,]?\d[\d.,'’]*( \d{{3}})*)"
    rf"( ?(?P<suffix>[^\W\d_]{{1,9}}?)\.?)?? ?(?P<currency>{_CURRENCY})?\)?\+?"
    r"( ?(/|per )\w+)?"
)


def check_no_scaled_amounts(column: Column, missing_markers: Sequence[str], remedy: str) -> None:
    """Raises ValueError if a column that is not numeric contains amounts with multipliers or several units.

    Args:
        column: Cells that `NumberReader.try_read_column` could not read.
        missing_markers: The markers of a missing value.
        remedy: The clause that names the flags to give instead of correcting the cells.
    """
    if not pa.types.is_string(column.cells.type):
        return
    distinct = pc.unique(column.cells).drop_null()
    indices = np.linspace(0, len(distinct), min(len(distinct), _SAMPLE_SIZE), endpoint=False, dtype=int)
    sample = distinct.take(indices).to_pylist()
    cells = [cell for cell in sample if normalize_casefold(cell) not in missing_markers]
    matches = {cell: _AMOUNT.fullmatch(normalize_casefold(cell)) for cell in cells}
    amounts = {cell: match for cell, match in matches.items() if match}
    if 2 * len(amounts) <= len(cells):
        return
    suffixed = {cell: match for cell, match in amounts.items() if match["suffix"]}
    scaled = {cell: match for cell, match in suffixed.items() if _is_multiplier(match["suffix"])}
    if _are_multiplied_amounts(list(scaled.values()), len(suffixed), len(cells)):
        cell = next(iter(scaled))
        problem = "is an amount with a multiplier. Write every amount in full"
    elif _are_mixed_units(list(suffixed.values()), len(cells)):
        cell = next(iter(suffixed))
        problem = "has a unit that most other cells lack. Write all in one unit"
    else:
        return
    raise column.create_cell_error(pc.index(column.cells, cell).as_py(), f"{problem}, or {remedy}.")


def _is_multiplier(suffix: str) -> bool:
    return suffix.removesuffix("s") in (*units.MULTIPLIERS, *units.AMBIGUOUS_MULTIPLIERS)


def _are_multiplied_amounts(scaled: Sequence[re.Match[str]], suffixed_count: int, value_count: int) -> bool:
    """Returns whether the suffixes of `scaled` are multipliers, and not parts of codes."""
    if value_count <= _MAX_CODES and any(match[0].startswith(("<", ">")) for match in scaled):
        return False  # the bounds of ranges, such as <$50K and >$50K
    if any(match["prefix"] or match["currency"] for match in scaled):
        return True
    if len(scaled) < 0.9 * suffixed_count:
        return False  # other letters occur too, as in 12A, 12B and 12K
    if any(re.search(r"[.,]\d", match["number"]) for match in scaled):
        return True
    # A few distinct integers, such as 5K and 10K, are codes.
    return value_count > _MAX_CODES and 4 * len(scaled) > value_count


def _are_mixed_units(suffixed: Sequence[re.Match[str]], value_count: int) -> bool:
    """Returns whether there are many distinct values, and most of them have a unit of measurement."""
    unit_count = sum(match["suffix"] in units.COMMON_UNITS for match in suffixed)
    return value_count > _MAX_CODES and 2 * unit_count > value_count
