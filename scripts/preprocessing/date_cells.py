"""Detects date columns and their order of day, month and year, and reads them as days and seconds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fusetape.scripts.flag_format import format_flag
from fusetape.scripts.preprocessing.date_parsing import (
    DAY_ORDERS,
    MONTH_YEAR,
    SECONDS_PER_DAY,
    TIME_ONLY,
    ZONE_OFFSETS,
    DateCells,
)
from fusetape.scripts.readers.table import Column

_SAMPLE_SIZE = 100
_MAX_INVALID_FRACTION = 0.1
# A two-digit year that parses to this or later could be in either century.
_FIRST_AMBIGUOUS_TIMESTAMP = np.datetime64("2040", "s").astype(float)


class DateFormat(NamedTuple):
    """How a column was written. A field is None if the cells did not determine it."""

    order: str | None = None  # one of DAY_ORDERS, MONTH_YEAR or TIME_ONLY
    zone: str | None = None  # ZONE_UTC or ZONE_OFFSETS


class DatetimeColumn(NamedTuple):
    """A training column as dates."""

    values: np.ndarray  # for each row, the days since 1970 and the seconds since midnight
    format: DateFormat


class DateReader:
    """Reads a column as days and seconds, both NaN for a missing cell. A time with a zone becomes UTC.

    Args:
        order: The value of --dates: one of `DAY_ORDERS`, or None.
        missing_markers: The markers of a missing value.
        reads_short_years: Whether Jan-90 is a date in training.
    """

    def __init__(
        self, order: str | None, missing_markers: Sequence[str], reads_short_years: bool = True
    ) -> None:
        self._orders: tuple[str, ...] = (order,) if order else DAY_ORDERS
        self._missing_markers = [*missing_markers, "nat"]
        self._reads_short_years = reads_short_years

    def try_fit_column(self, column: Column) -> DatetimeColumn | None:
        """Returns the dates of a training column, or None if it contains something else."""
        if _starts_with_numbers(column):
            return None
        distinct = pc.unique(column.cells)
        stride = math.ceil(len(distinct) / _SAMPLE_SIZE)
        sample = DateCells(pa.chunked_array([distinct[::stride]]), self._missing_markers)
        present_count = np.count_nonzero(~sample.is_missing)
        if not present_count:
            return None

        def fits_sample(order: str) -> bool:
            return bool(sample.get_invalid_mask(order).sum() / present_count <= _MAX_INVALID_FRACTION)

        if fits_sample(TIME_ONLY):
            orders: tuple[str, ...] = (TIME_ONLY,)
        elif any(map(fits_sample, DAY_ORDERS)):
            orders = self._orders
        elif self._reads_short_years and fits_sample(MONTH_YEAR):
            return self._try_fit_month_year(column)
        else:
            return None
        cells = DateCells(column.cells, self._missing_markers)
        # 20200131, 2020-01 and 12:30 may be codes or scores, so an invalid cell among them is not a typo.
        if not sample.full_date_count and cells.get_invalid_mask(orders[0]).any():
            return None
        return _convert_cells(column, cells, orders)

    def read_column(self, column: Column, training_format: DateFormat) -> np.ndarray:
        """Returns the dates of new rows, in the order of training unless --dates or the cells differ."""
        cells = DateCells(column.cells, self._missing_markers)
        _check_zone(column, cells, training_format.zone)
        orders = self._get_candidate_orders(cells, training_format.order)
        return _convert_cells(column, cells, orders).values

    def _try_fit_month_year(self, column: Column) -> DatetimeColumn | None:
        """Returns the months of cells such as Jan-90, or None if they are days of a month or codes."""
        cells = DateCells(column.cells, self._missing_markers)
        if not cells.has_month_names:
            # Digits alone may be scores such as 10/12, or a few ranges such as 06-08.
            is_series = len(cells.date_texts) >= 12 and any(text.startswith("0") for text in cells.date_texts)
            if not is_series or cells.get_invalid_mask(MONTH_YEAR).any():
                return None
        if not _are_years_likelier_than_days(cells.get_timestamps(MONTH_YEAR)):
            return None
        return _convert_cells(column, cells, (MONTH_YEAR,))

    def _get_candidate_orders(self, cells: DateCells, training_order: str | None) -> tuple[str, ...]:
        if training_order == TIME_ONLY:
            return (TIME_ONLY,)
        if training_order is None or not cells.is_mostly_valid(training_order):
            return self._orders
        if training_order == MONTH_YEAR:
            return (MONTH_YEAR,)
        if self._orders != DAY_ORDERS:  # --dates is set
            return self._orders
        if training_order == "mdy" and cells.has_dots:
            return ("mdy", "dmy")
        return (training_order,)


def format_date(days: float) -> str:
    """Returns the ISO date that is `days` after 1970-01-01."""
    return str(np.int64(days).astype("datetime64[D]"))


def _starts_with_numbers(column: Column) -> bool:
    """Returns whether the first cells are plain numbers, which rules out dates cheaply."""
    head = column.cells[:_SAMPLE_SIZE].cast(pa.string())
    is_number = pc.match_substring_regex(head, r"^-?\d{1,7}([.,]\d+)?$").fill_null(False)
    has_dotted_month = pc.any(pc.match_substring_regex(head, r"^0[1-9]\.(19|20)\d\d$")).as_py()
    return bool(np.mean(is_number) > _MAX_INVALID_FRACTION and not has_dotted_month)


def _check_zone(column: Column, cells: DateCells, training_zone: str | None) -> None:
    """Raises ValueError if only one of training and `cells` has offsets, and the other has no zone."""
    if {training_zone, cells.zone} != {None, ZONE_OFFSETS} or cells.is_missing.all():
        return
    problem = "has a time zone, which training lacked"
    if training_zone:
        problem = "has no time zone, but those of training had one"
    raise column.create_cell_error(int(cells.is_missing.argmin()), f"{problem}. Write it as in training.")


def _convert_cells(column: Column, cells: DateCells, orders: tuple[str, ...]) -> DatetimeColumn:
    """Returns the days and seconds of `cells`, under the one of `orders` that they determine."""
    order = _select_order(column, cells, orders)
    timestamps = cells.get_timestamps(order or "dmy")
    late_rows = np.flatnonzero(timestamps >= _FIRST_AMBIGUOUS_TIMESTAMP)
    late_cells = column.cells.take(late_rows).cast(pa.string())
    has_century = np.asarray(pc.match_substring_regex(late_cells, r"\d{4}"))
    if not has_century.all():
        row = int(late_rows[has_century.argmin()])
        raise column.create_cell_error(row, "could be in either century. Write its year in full.")
    with np.errstate(invalid="ignore"):
        values = np.stack(np.divmod(timestamps, SECONDS_PER_DAY), -1)
    return DatetimeColumn(values, DateFormat(order, cells.zone))


def _select_order(column: Column, cells: DateCells, orders: tuple[str, ...]) -> str | None:
    """Returns the only one of `orders` under which every cell is valid, or None if several agree."""
    if orders == DAY_ORDERS:
        orders = _get_plausible_orders(cells)
    valid_orders = [order for order in orders if not cells.get_invalid_mask(order).any()]
    if not valid_orders:
        expected = "a date like the others"
        if orders == (TIME_ONLY,):
            expected = "a time of day"
        is_invalid = min(map(cells.get_invalid_mask, orders), key=np.count_nonzero)
        problem = f"is not {expected}. Correct it, empty the cell, or give --dates or --missing."
        raise column.create_cell_error(int(is_invalid.argmax()), problem)
    order, *other_orders = valid_orders
    if not other_orders:
        return order
    for other_order in other_orders:
        _check_orders_agree(column, cells, order, other_order)
    return None


def _get_plausible_orders(cells: DateCells) -> tuple[str, ...]:
    # 31/12/20 could be in 2031, but the column would then spread over decades.
    ymd_span = cells.compute_time_span("ymd")
    orders = list(DAY_ORDERS)
    if any(
        cells.is_mostly_valid(order) and cells.compute_time_span(order) <= ymd_span
        for order in ("dmy", "mdy")
    ):
        orders.remove("ymd")
    # Dates with dots almost never start with the month.
    if cells.has_dots and cells.is_mostly_valid("dmy"):
        orders.remove("mdy")
    return tuple(orders)


def _check_orders_agree(column: Column, cells: DateCells, order: str, other_order: str) -> None:
    timestamps = cells.get_timestamps(order)
    other_timestamps = cells.get_timestamps(other_order)
    differs = np.abs(timestamps - other_timestamps) > 0
    if differs.any():
        row = int(differs.argmax())
        date = format_date(timestamps[row] // SECONDS_PER_DAY)
        other_date = format_date(other_timestamps[row] // SECONDS_PER_DAY)
        flags = f"{format_flag('dates', order)} or {format_flag('dates', other_order)}"
        raise column.create_cell_error(row, f"could mean {date} or {other_date}. Give {flags}.")


def _are_years_likelier_than_days(timestamps: np.ndarray) -> bool:
    """Returns whether the digits in cells such as Jan-20 are years, as `timestamps` assumes, and not days.

    The correct interpretation spans fewer consecutive steps: months in one case, and days in the other.
    """
    months = timestamps[~np.isnan(timestamps)].astype("datetime64[s]").astype("datetime64[M]").astype(int)
    two_digits = (months // 12 + 1970) % 100
    if ((two_digits == 0) | (two_digits > 31)).any():
        return True
    days_of_year = months % 12 * 30.5 + two_digits
    return bool(np.ptp(months) < 0.9 * np.ptp(days_of_year))
