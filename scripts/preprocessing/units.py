"""Finds the unit that a column's numbers are written with, as in 12 kg or CHF 12."""

import collections
import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

# The only words that are a unit before a number. Any other makes the cell a name, as in Room 12.
CURRENCY_CODES = """aed ars aud brl cad chf clp cny cop czk dkk egp eur gbp hkd huf idr ils inr jpy krw mxn
myr ngn nok nzd php pkr pln rmb ron rub sar sek sgd thb try twd uah usd vnd zar fr kr rp rs r$ us$ a$ c$
hk$""".split()  # noqa: SIM905
MULTIPLIERS = "k m mn mio b bn mrd tsd thousand million billion lakh crore cr".split()  # noqa: SIM905
# Some of these are units too, so a bare number beside them is accepted.
AMBIGUOUS_MULTIPLIERS = "t tn trillion mm mil mln bln bil l тыс млн млрд 千 万 億 亿 兆".split()  # noqa: SIM905
COMMON_UNITS = """mg g kg t oz lb lbs mm cm m km in ft mi ml l cc sqm sqft m² ms s sec min h hr hrs hours days
weeks months years w kw kwh hp rpm hz khz mhz ghz kb mb gb tb kcal mah""".split()  # noqa: SIM905

_NUMBER = r"[+−–-]?[.,]?\d[\d.,'’\s]*(?<=\d)"
_UNIT_PREFIX = re.compile(rf"({'|'.join(map(re.escape, CURRENCY_CODES))})\.?\s*{_NUMBER}", re.IGNORECASE)
# Excludes one capital without a space (the code 12A), ordinals (1st) and exponents (1e5).
_UNIT_SUFFIX = re.compile(
    rf"{_NUMBER}(?![A-Z]$|(?:st|nd|rd|th)$|[eE]\d)\s*((?:[^\W\d_]|[°/])(?:[^\W_]|[°/^ .]){{0,11}})"
)
_YEAR_AND_SUFFIX = re.compile(r"(18|19|20)\d\d(?![.,]?\d)\s*(?P<suffix>.*)")
# Units in which letter case distinguishes milli from mega, or bits from bytes.
_CASE_SENSITIVE_UNIT = re.compile(r"m(|w|wh|v|hz|j|pa|b|bp|b/s)|[kgt]b(p|/s)?", re.IGNORECASE)


def detect_unit(cells: pa.ChunkedArray, missing_markers: Sequence[str]) -> str | None:
    """Returns the unit that most of `cells` have, or None."""
    texts = [text.strip() for text in cells.to_pylist() if text]
    texts = [text for text in texts if text.casefold() not in missing_markers]
    counts: collections.Counter[str] = collections.Counter()
    for text in texts:
        match = _UNIT_PREFIX.fullmatch(text) or _UNIT_SUFFIX.fullmatch(text)
        if match:
            counts[_singularize_unit(match[1])] += 1
    if not counts:
        return None
    unit, _ = counts.most_common(1)[0]
    pattern = re.compile(_build_unit_pattern(unit))
    unit_count = sum(count for spelling, count in counts.items() if pattern.fullmatch(spelling))
    if 2 * unit_count <= len(texts) or _are_year_codes(texts, unit):
        return None
    return unit


def strip_unit(texts: pa.Array, unit: str) -> pa.Array:
    """Returns `texts` without `unit`. Any other unit remains, so that its cell fails to parse."""
    if unit.casefold() in MULTIPLIERS:
        # Beside 1.2k, a bare 900 has another scale. The appended "?" makes it fail too.
        texts = pc.replace_substring_regex(texts, r"^([^\pL]*[1-9][^\pL]*)$", r"\1?")
    pattern = _build_unit_pattern(unit)
    return pc.replace_substring_regex(texts, rf"^{pattern}\pZ*([^\pL])|(\d)\pZ*{pattern}$", r"\1\2")


def _are_year_codes(cells: Sequence[str], unit: str) -> bool:
    """Returns whether `cells` are years whose suffixes differ, such as 1984FAIL and 1984PASS."""
    is_letter_suffix = len(unit) == 1 and not any(f" {unit}" in cell for cell in cells)  # as in 1984b
    if unit.casefold() in (*COMMON_UNITS, *MULTIPLIERS, *CURRENCY_CODES) and not is_letter_suffix:
        return False
    suffixes = set()
    for cell in cells:
        match = _YEAR_AND_SUFFIX.fullmatch(cell)
        if match:
            suffixes.add(match["suffix"].casefold())
        elif _UNIT_SUFFIX.fullmatch(cell):
            return False
    return len(suffixes) > 1


def _singularize_unit(unit: str) -> str:
    unit = unit.rstrip(". ")
    if re.fullmatch(r"(?i)[a-z]{2,}s", unit):
        return unit[:-1]
    return unit


def _build_unit_pattern(unit: str) -> str:
    """Returns a regex, valid in `re` and in Arrow, for `unit` with an optional plural and final period."""
    pattern = re.sub(r"[$.^]", r"\\\g<0>", unit)
    if len(unit) > 1 and unit.isalpha():
        pattern += "s?"
    if _CASE_SENSITIVE_UNIT.fullmatch(unit):
        return rf"(?:{pattern})\.?"
    return rf"(?i:{pattern})\.?"
