"""Dates and months are read in any common format, and serial dates are an error."""

import datetime

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fusetape.scripts.preprocessing.date_cells import DateFormat, DateReader
from fusetape.scripts.readers.table import Column

EPOCH = datetime.date(1970, 1, 1)


def list_months(first_year):
    return [datetime.date(first_year + i // 12, i % 12 + 1, 1) for i in range(48)]


@pytest.mark.fast_cases("*-2019", "%b-%y-1998")
@pytest.mark.parametrize("first_year", [1998, 2019])
@pytest.mark.parametrize(
    "date_format",
    [
        *("%b-%y", "%B %y", "%b '%y", "%b/%y", "%b%y", "%y-%b", "%m/%y"),
        *("%b/%Y", "%B, %Y", "%b%Y", "%Y %b", "%m-%Y", "%m.%Y", "%YM%m", "%Y年%m月", "%Y年%m月%d日"),
    ],
)
def test_month_and_year_is_a_date(prepare_column, write_table, transform_new_rows, first_year, date_format):
    months = list_months(first_year)
    data = prepare_column([month.strftime(date_format) for month in months])
    np.testing.assert_array_equal(data.inputs[:, 1], [(month - EPOCH).days for month in months])
    new_month = datetime.date(2005, 11, 1)
    new_path = write_table({"a": [new_month.strftime(date_format)], "x": [1]}, "new.csv")
    assert transform_new_rows(data, new_path)[0, 1] == (new_month - EPOCH).days


@pytest.mark.parametrize("day_count", [20, 60, 365])
@pytest.mark.parametrize("date_format", ["%b-%d", "%d-%b", "%m/%d"])
def test_month_and_day_is_not_read_as_a_year(prepare_column, date_format, day_count):
    days = [EPOCH + datetime.timedelta(i) for i in range(day_count)] * 3
    assert "a" in prepare_column([day.strftime(date_format) for day in days]).preprocessor.features.categories


@pytest.mark.parametrize(
    ("cell", "message"), [("Jnu-99", "is not a date like the others"), ("Jan-55", "either century")]
)
def test_invalid_month_is_an_error(prepare_column, cell, message):
    cells = [month.strftime("%b-%y") for month in list_months(1990)]
    with pytest.raises(ValueError, match=f"'{cell}' .*{message}"):
        prepare_column([*cells, cell])


def test_ranges_are_not_months(prepare_column):
    assert "a" in prepare_column(["01-10", "11-20"] * 20).preprocessor.features.categories


def test_version_2_run_resumes_with_months_as_categories(prepare_column):
    cells = [month.strftime("%b-%y") for month in list_months(1990)] * 3
    assert "a" in prepare_column(cells, version=2).preprocessor.features.categories


@pytest.mark.parametrize("file_name", ["table.xlsx", "table.csv"])
@pytest.mark.parametrize("name", ["Date", "order_date", "shipDate", "created_at", "Kaufdatum"])
def test_serial_dates_are_an_error(prepare_column, name, file_name):
    serials = [43831.5 + i * 2.25 for i in range(30)]
    with pytest.raises(ValueError, match=f"'43831.5' looks like a .*serial date.*--numeric={name}"):
        prepare_column(serials, name=name, file_name=file_name)
    data = prepare_column(serials, f"--numeric={name}", name=name, file_name=file_name)
    assert name in data.preprocessor.features.numbers


@pytest.mark.parametrize(("name", "first_value"), [("monthly_income", 43831), ("updates", 43831), ("day", 5)])
def test_other_numbers_are_not_serial_dates(prepare_column, name, first_value):
    data = prepare_column(range(first_value, first_value + 30), name=name, file_name="table.xlsx")
    assert name in data.preprocessor.features.numbers


@pytest.mark.parametrize("serial_count", [10, 40])
def test_serial_dates_among_dates_are_an_error(prepare_column, serial_count):
    cells = [*list_months(2019)[:20], *range(43831, 43831 + serial_count)]
    with pytest.raises(ValueError, match="row 22, column 'a': the cell '43831' is a spreadsheet's serial"):
        prepare_column(cells, file_name="table.xlsx")


@given(
    st.lists(st.datetimes(datetime.datetime(1970, 1, 1), datetime.datetime(2039, 1, 1)), min_size=1),
    st.sampled_from(
        [("dmy", "%d/%m/%y %H:%M:%S.%f"), ("mdy", "%m-%d-%Y %I:%M:%S.%f %p"), (None, "%FT%T,%f")]
    ),
)
def test_datetimes_round_trip_in_any_convention(datetimes, convention):
    order, date_format = convention
    column = Column("x", pa.chunked_array([[format(value, date_format) for value in datetimes]]), str)
    expected = [(value - datetime.datetime(1970, 1, 1)).total_seconds() for value in datetimes]
    days_and_seconds = DateReader(order, []).read_column(column, DateFormat())
    np.testing.assert_allclose(days_and_seconds @ [86_400, 1], expected, rtol=0, atol=1e-5)
