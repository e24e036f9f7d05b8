"""Whether a training column becomes a number, a date or a category, is dropped, or is rejected."""

import pytest

from fusetape.scripts.preprocessing import column_kinds


def add_prefix(prefix, cells):
    """Returns `cells` as text, with `prefix` before every fourth."""
    texts = [str(cell) for cell in cells]
    texts[::4] = [prefix + text for text in texts[::4]]
    return texts


@pytest.mark.parametrize(
    ("cells", "description"),
    [
        (add_prefix("A/5 ", range(2000, 2420, 7)), "left out, as it holds IDs"),
        (add_prefix("C", [2000 + i % 25 for i in range(400)]), "category"),
        (["0", "1", "2", "3+"] * 15, "category, 4 values"),
        (["007", "120", "0"] * 20, "category, 3 values"),
        (["0", "10", "0.5"] * 20, "number"),
        (["Room 1", "Room 2"] * 30, "category"),
        (["12A", "13A", "14B"] * 20, "category"),
        (["1 year", "2 years", "3 Years"] * 20, "number in year"),
        (["2 years", "3 years", "10+ years"] * 20, "category"),
        (["2010-11", "2011-12", "2012-13"] * 20, "category"),
        (["1.2.3", "1.10.0"] * 30, "category"),
        (["2020-01", "Feb 2021", "NaT"] * 20, "date, 2020-01-01 to 2021-02-01, 20 missing"),
        (["3. März 2020", "1. Okt. 2020"] * 30, "date, 2020-03-03 to 2020-10-01"),
        (["31/12/20", "01/01/21", "02/01/21"] * 20, "date, 2020-12-31 to 2021-01-02"),
        (["31JAN2020", "01/2021", "2020-06-01 10:00 EST"] * 20, "date, 2020-01-31 to 2021-01-01"),
        (["2020-01-31 10:00Z", "9999-12-31 23:59:59-05:00"] * 30, "date, 2020-01-31 to 10000-01-01"),
        (["1", ""] * 30, "number, 30 missing"),
        (["8:30", "1:15 pm"] * 30, "time of day"),
    ],
)
def test_report_describes_the_inferred_kind(prepare_column, cells, description):
    assert any(line.startswith(f"  a: {description}") for line in prepare_column(cells).report)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([f"{day}/04/2{day % 2}" for day in range(1, 32)] * 2, "'31/04/21' is not a date"),
        ([f"01/13/{year}" for year in range(40, 99)], "'01/13/40' could be in either century"),
        ([*range(10, 60), *(f">{i}" for i in range(70, 80))], "'>70' is not a number"),
        (["900", *(f"1.{i}k" for i in range(59))], "'900' is not a number"),
        (["$1.5", "¥300"] * 30, "one currency"),
        ([*range(100, 159), "1O5"], "'1O5' is not a number"),
        ([*range(100, 150), *["refused"] * 10], "'refused' is not a number"),
        (add_prefix("<", [i + 0.5 for i in range(60)]), "'<0.5' is not a number"),
        ([f"{i} {['g', 'kg', 'kg', 'kg'][i % 4]}" for i in range(60)], "'0 g' is not a number"),
        (["01/02/2020", "01/03/2020"] * 30, "2020-02-01 or 2020-01-02. Give --dates"),
        ([f"20-01-{day}" for day in range(10, 30)] * 3, "Give --dates=dmy or --dates=ymd"),
        ([f"2021-02-{day}" for day in range(1, 30)] * 2, "'2021-02-29' is not a date"),
    ],
)
def test_invalid_or_ambiguous_column_is_rejected(prepare_column, cells, message):
    with pytest.raises(ValueError, match=message):
        prepare_column(cells)


def test_too_many_categories_are_rejected(prepare_column, monkeypatch):
    monkeypatch.setattr(column_kinds, "MAX_CATEGORIES", 2)
    with pytest.raises(ValueError, match="'a' has 3 categories, and the limit is 2"):
        prepare_column(["red", "green", "blue"] * 10)


def test_task_is_inferred_from_the_target_unless_the_flag_is_set(prepare_column):
    cells = [1, 2, 3, 4] * 10
    assert prepare_column(cells, "--target=a").preprocessor.target.labels == ["1", "2", "3", "4"]
    target = prepare_column(cells, "--target=a", "--task=regression").preprocessor.target
    assert target.mean == pytest.approx(2.5, abs=0.4)
