"""Parses cells as dates and times, under a given order of day, month and year."""

import contextlib
import datetime
import re
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# The orders and the zone kinds are stored in preparation.json.
DAY_ORDERS = ("dmy", "mdy", "ymd")
MONTH_YEAR = "my"  # as in Jan-90, whose two digits are a year and not a day
TIME_ONLY = "time"
ZONE_UTC = "utc"
ZONE_OFFSETS = "offsets"

SECONDS_PER_DAY = 86_400

_DATE_AND_TIME = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?(?P<date>.*?)"
    r"(?:(?:^|t|,? | at )(?P<time>\d\d?:\d\d(?::\d\d)?)(?:[.,](?P<fraction>\d+))?"
    r" ?(?P<meridiem>[ap]m)? ?(?P<zone>z|utc|gmt|(?:utc|gmt)?[+-]\d\d(?::?\d\d)?)?(?: ?[a-z]{2,3}t)?)?$"
)
_MONTH = r"(jan|feb|m[aä]r|mrz|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[a-z]*\.?"
# 2020-01-31, 31JAN2020, 1/31/20, 31st Jan 2020, Jan 31, 2020
_FULL_DATE = re.compile(
    rf"\d{{4}}[-/. ](\d\d?|{_MONTH})[-/. ]\d\d?|\d\d{_MONTH}\d{{4}}"
    rf"|(\d\d?[-/.] ?\d\d?|\d\d?\w{{0,2}}\.?[-/ ]{_MONTH}|{_MONTH}[-/ ]\d\d?\w{{0,2}}),?[-/. ] ?\d\d(\d\d)?"
)
# 20200131, 2020-01, 2020M01, 2020 Jan, Jan 2020, 1/2020, 01.2020
_SHORT_DATE = re.compile(
    rf"(19|20)\d\d(\d{{4}}|[-/m]\d\d|[/m]\d|[-/ ]?{_MONTH})|({_MONTH}[-/,]? ?|\d\d?[-/]|\d\d\.)(19|20)\d\d"
)
# Jan-90, Jan '90, 90-Jan, 01/90
_MONTH_AND_SHORT_YEAR = re.compile(rf"{_MONTH}[-/ ]?['’]?\d\d|\d\d[-/ ]{_MONTH}|\d\d[-/]\d\d")

# Formats for strptime, after a date's fields are separated by spaces and its month name is abbreviated.
_ISO_FORMAT = "%Y %m %d"
_FORMATS_BY_ORDER = {
    "dmy": ("%d %m %Y", "%d %m %y"),
    "mdy": ("%m %d %Y", "%m %d %y"),
    "ymd": ("%y %m %d", "%y %b %d"),
}
_ORDER_INDEPENDENT_FORMATS = (
    "%Y%m%d",
    "%Y %m",
    "%m %Y",
    "%d %b %Y",
    "%b %d %Y",
    "%Y %b %d",
    "%d %b %y",
    "%b %d %y",
    "%b %Y",
    "%Y %b",
)
_MONTH_YEAR_FORMATS = ("%b %y", "%y %b", "%m %y")
_TIME_FORMATS = ("%H:%M:%S", "%H:%M", "%I:%M:%S%p", "%I:%M%p")
_GERMAN_MONTHS = {"mär": "mar", "mrz": "mar", "mai": "may", "okt": "oct", "dez": "dec"}


class DateCells:
    """The cells of a column, split into date, time and zone. Each distinct part is parsed once.

    Attributes:
        date_texts: The distinct date parts, in lowercase.
        zone: `ZONE_OFFSETS` if a cell has a nonzero offset, else `ZONE_UTC` if one has a zone, else None.
        has_dots: Whether a date starts like 31.01.
    """

    def __init__(self, cells: pa.ChunkedArray, missing_markers: Sequence[str]) -> None:
        all_texts = pc.fill_null(cells.cast(pa.string()), "").combine_chunks()
        self._text_indices, distinct_texts = _encode_texts(all_texts)
        texts = _normalize_texts(distinct_texts)
        self._is_text_missing = np.asarray(pc.is_in(texts, pa.array(missing_markers, pa.string())))

        parts = pc.extract_regex(texts, _DATE_AND_TIME)
        self._date_indices, date_texts = _encode_texts(parts.field("date"))
        self.date_texts: list[str] = date_texts.to_pylist()
        self.has_dots = any(re.match(r"\d\d?\. ?\d", text) for text in self.date_texts)

        times = pc.binary_join_element_wise(parts.field("time"), parts.field("meridiem"), "")
        fractions = pc.binary_join_element_wise("0.", parts.field("fraction"), "").cast(pa.float64())
        offsets = _parse_distinct(_parse_zone_offset, parts.field("zone"))
        self._seconds = _parse_distinct(_parse_time, times) + np.asarray(fractions) - offsets
        self.zone = _classify_zones(parts.field("zone"))
        self._timestamps_by_order: dict[str, np.ndarray] = {}

    @property
    def is_missing(self) -> np.ndarray:
        """A mask of the missing cells."""
        return self._is_text_missing[self._text_indices]

    @property
    def has_month_names(self) -> bool:
        """Whether any date spells its month as a word."""
        return any(re.match(_MONTH, text.lstrip("0123456789-/ ")) for text in self.date_texts)

    @property
    def full_date_count(self) -> int:
        """The number of `date_texts` that have a separate day, month and year."""
        return sum(bool(_FULL_DATE.fullmatch(text)) for text in self.date_texts)

    def get_timestamps(self, order: str) -> np.ndarray:
        """Returns each cell's seconds since 1970 under `order`, or NaN if it is missing or invalid."""
        if order not in self._timestamps_by_order:
            days = np.array([_parse_date(text, order) for text in self.date_texts])[self._date_indices]
            timestamps = np.where(self._is_text_missing, np.nan, days * SECONDS_PER_DAY + self._seconds)
            self._timestamps_by_order[order] = timestamps[self._text_indices]
        return self._timestamps_by_order[order]

    def get_invalid_mask(self, order: str) -> np.ndarray:
        """Returns a mask of the cells that are neither missing nor valid under `order`."""
        return np.isnan(self.get_timestamps(order)) & ~self.is_missing

    def is_mostly_valid(self, order: str) -> bool:
        """Returns whether the cells that are invalid under `order` are few enough to be typos."""
        present_count = np.count_nonzero(~self.is_missing)
        return bool(self.get_invalid_mask(order).sum() <= max(1, present_count / 10))

    def compute_time_span(self, order: str) -> float:
        """Returns the seconds between the earliest and the latest cell under `order`."""
        timestamps = self.get_timestamps(order)
        return float(np.fmax.reduce(timestamps) - np.fmin.reduce(timestamps))


def are_full_dates(texts: Sequence[str]) -> bool:
    """Returns whether over 90% of the distinct dates in `texts` have a day, a month and a year."""
    cells = DateCells(pa.chunked_array([[text for text in texts if text]], pa.string()), [])
    return cells.full_date_count > 0.9 * len(cells.date_texts)


def _normalize_texts(texts: pa.Array) -> pa.Array:
    texts = pc.utf8_lower(pc.utf8_trim_whitespace(texts))
    texts = pc.replace_substring_regex(texts, r"[\s\pZ]+", " ")
    texts = pc.replace_substring_regex(texts, r"^(\d{4})年 ?(\d\d?)月 ?(\d\d?)日", r"\1/\2/\3")
    return pc.replace_substring_regex(texts, r"^(\d{4})年 ?(\d\d?)月$", r"\1/\2")


def _classify_zones(zone_texts: pa.Array) -> str | None:
    zones = [text for text in pc.unique(zone_texts).to_pylist() if text]
    if not zones:
        return None
    if any(map(_parse_zone_offset, zones)):
        return ZONE_OFFSETS
    return ZONE_UTC


def _parse_date(text: str, order: str) -> float:
    """Returns the days since 1970, or NaN."""
    if order == TIME_ONLY:
        return np.nan if text else 0.0
    formats: Sequence[str]
    if order == MONTH_YEAR and _MONTH_AND_SHORT_YEAR.fullmatch(text):
        formats = _MONTH_YEAR_FORMATS
    elif _SHORT_DATE.fullmatch(text):
        formats = (_ISO_FORMAT, *_ORDER_INDEPENDENT_FORMATS)
    elif _FULL_DATE.fullmatch(text):
        formats = (_ISO_FORMAT, *_FORMATS_BY_ORDER.get(order, ()), *_ORDER_INDEPENDENT_FORMATS)
    else:
        return np.nan
    fields = map(_abbreviate_month, re.findall(r"\d+|[^\W\d]{3,}", text))
    parsed = _try_formats(" ".join(fields), formats)
    if parsed is None:
        return np.nan
    return (parsed - datetime.datetime(1970, 1, 1)).days


def _abbreviate_month(field: str) -> str:
    """Returns a month name's English abbreviation. A number is returned unchanged."""
    if field.isdigit():
        return field
    return _GERMAN_MONTHS.get(field[:3], field[:3])


def _parse_time(text: str) -> float:
    """Returns the seconds since midnight, or NaN."""
    if not text:
        return 0
    if text in ("24:00", "24:00:00"):
        return SECONDS_PER_DAY
    parsed = _try_formats(text, _TIME_FORMATS)
    if parsed is None:
        return np.nan
    return (parsed - datetime.datetime.min).seconds


def _parse_zone_offset(text: str) -> float:
    """Returns the offset from UTC in seconds, or NaN. Empty text has offset 0."""
    offset_text = text.strip("zutcgm") or "+"
    parsed = _try_formats(offset_text.ljust(5, "0"), ["%z"])
    if parsed is None:
        return np.nan
    return (parsed.utcoffset() or datetime.timedelta()).total_seconds()


def _try_formats(text: str, formats: Sequence[str]) -> datetime.datetime | None:
    for strptime_format in formats:
        with contextlib.suppress(ValueError):
            return datetime.datetime.strptime(text, strptime_format)
    return None


def _parse_distinct(parse_text: Callable[[str], float], texts: pa.Array) -> np.ndarray:
    """Maps `parse_text` over `texts`, with one call for each distinct text."""
    indices, distinct_texts = _encode_texts(texts)
    values = np.array(list(map(parse_text, distinct_texts.to_pylist())), float)
    return values[indices]


def _encode_texts(texts: pa.Array) -> tuple[np.ndarray, pa.Array]:
    encoded = pc.dictionary_encode(texts)
    return np.asarray(encoded.indices), encoded.dictionary
