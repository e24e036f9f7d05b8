"""A cell in new data means what it meant in training, or is rejected."""

import numpy as np
import pytest


def format_csv(cells):
    """Returns a training table with `cells` in column "a"."""
    return "a,y\n" + "".join(f'"{cell}",{i * i}\n' for i, cell in enumerate(cells))


def format_test_id(value):
    """Returns the start of a parameter's text, because a whole table is too long for a test ID."""
    return str(value)[:24]


# A table is the text of a CSV file, or the rows of a workbook.
VALUES = range(1, 100, 3)
INTEGERS = format_csv(VALUES)
PERCENTAGES = format_csv(f"{value}%" for value in VALUES)
FRACTIONS = [["a", "y"], *([value / 100, value * value] for value in VALUES)]
WIDE_RANGE = format_csv([0.5, 2000.25, *VALUES])
THOUSANDS = format_csv(f"{value + 20},100" for value in VALUES)
KILOGRAMS = format_csv(f"{value} kg" for value in VALUES)
DAY_FIRST = format_csv(f"{day}/01/2020" for day in range(1, 30))


@pytest.fixture
def transform_table(write_table, prepare_training_file, transform_new_rows, tmp_path):
    """Returns a function that fits on one table, and returns the features and first input of another."""

    def write_content(content, stem):
        if isinstance(content, list):
            return write_table(content, f"{stem}.xlsx")
        path = tmp_path / f"{stem}.csv"
        path.write_text(content, "utf-8")
        return path

    def fit_and_transform(training, new, training_arguments):
        data = prepare_training_file(write_content(training, "training"), *training_arguments)
        return data.preprocessor.features, transform_new_rows(data, write_content(new, "new"))[:, 0]

    return fit_and_transform


@pytest.mark.parametrize(
    ("training", "new", "arguments", "expected"),
    [
        (PERCENTAGES, "a\n50 %\n0\n", [], [50, 0]),
        (PERCENTAGES, [["a"], [0.5], ["20%"]], [], [50, 20]),
        (FRACTIONS, "a\n50%\n", [], [0.5]),
        (WIDE_RANGE, "a\n1.250\n", [], [1.25]),
        (format_csv([0.5, "2,000.25", *VALUES]), 'a\n"1,250"\n', [], [1250]),
        (THOUSANDS, 'a\n"30,250"\n', ["--decimal=point"], [30250]),
        (THOUSANDS, 'a\n"30,250"\n', ["--decimal=comma"], [30.25]),
        (THOUSANDS, 'a,other\n"30,250","1,2"\n', ["--decimal=point"], [30250]),
        (THOUSANDS, "a;y\n30.250;0,5\n", ["--decimal=point"], [30250]),
        (THOUSANDS, [["a"], [30.125]], ["--decimal=comma"], [30.125]),
        (format_csv([*VALUES, -999]), "a\n-999.0\n", ["--missing=-999"], [np.nan]),
        (KILOGRAMS, "a\n5 KG\n7\n", [], [5, 7]),
        (format_csv(1e12 + value for value in VALUES), "a\n1000000000007\n", [], [1e12 + 7]),
    ],
    ids=format_test_id,
)
def test_numbers_keep_the_conventions_of_training(transform_table, training, new, arguments, expected):
    features, inputs = transform_table(training, new, arguments)
    mean, scale = features.numbers["a"]
    np.testing.assert_allclose(inputs.astype(float) * scale + mean, expected, rtol=1e-12, atol=1e-4)


@pytest.mark.parametrize(
    ("cells", "new", "arguments", "expected"),
    [
        (["Good", "Average"] * 19, "a,b\nGood,1\nGood,2\nAverage,3\n", [], ["good", "good", "average"]),
        (["Good", "Bad"] * 19, "a,b\nGood,9\nBad,2\nTotal SA,3\n", [], ["good", "bad", None]),
        (["AA", "BB"] * 19, "a\nAa\nAA\n", [], [None, "AA"]),
        (["AA", "Aa", "BB", "Yes"] * 9, "a\nAa\naa\nBb\nYES\nNA\n", [], ["Aa", None, None, "yes", None]),
        (["NA", "EU", ""] * 9, "a,b\nNA,1\neu,1\nnull,1\n", [], ["na", "eu", ""]),
        (["02134", "90210"] * 9, [["a"], [2134]], [], ["02134"]),
        (["+44", "+1", "none"] * 9, [["a"], [44]], ["--categorical=a"], ["+44"]),
    ],
)
def test_categories_match_those_of_training(transform_table, cells, new, arguments, expected):
    features, codes = transform_table(format_csv(cells), new, arguments)
    keys_by_code = dict(enumerate(features.categories["a"]))
    assert [keys_by_code.get(int(code)) for code in codes] == expected


@pytest.mark.parametrize(
    ("training", "new", "arguments", "expected"),
    [
        (DAY_FIRST, "a\n01/02/2020\n2020-03-04\n", [], ["2020-02-01", "2020-03-04"]),
        (DAY_FIRST, "a\n01/02/20\n01/13/20\n01/14/20\n", [], ["2020-01-02", "2020-01-13", "2020-01-14"]),
        (
            format_csv(f"20-Jan-{day:02}" for day in range(1, 30)),
            "a\n21-Feb-03\n",
            ["--dates=ymd"],
            ["2021-02-03"],
        ),
    ],
    ids=["same_order", "contradicted_order", "order_from_flag"],
)
def test_dates_keep_the_order_of_training_unless_contradicted(
    transform_table, training, new, arguments, expected
):
    _, days = transform_table(training, new, arguments)
    assert [str(np.datetime64(int(day), "D")) for day in days] == expected


@pytest.mark.parametrize(
    ("training", "new", "arguments", "message"),
    [
        (PERCENTAGES, "a\n50\n", [], "fraction or a percentage"),
        (PERCENTAGES, [["a"], [50]], [], "fraction or a percentage"),
        (PERCENTAGES, [["a"], [1], [2], [2.5]], [], "fraction or a percentage"),
        (FRACTIONS, "a\n1.5%\n", [], "percent sign, which this column lacked"),
        (FRACTIONS, "a\n50\n20\n", [], "may be a percentage"),
        (INTEGERS, "a\n50%\n", [], "percent sign, which this column lacked"),
        (WIDE_RANGE, 'a\n"1,250"\n', [], "could mean 1.25 or 1250"),
        (WIDE_RANGE, "a;b\n1.250;x\n", [], "could mean 1.25 or 1250"),
        (THOUSANDS, "a\n30.250\n", ["--decimal=comma"], "could mean 30.25 or 30250"),
        (format_csv(value / 8 for value in VALUES), "a;b\n1,250;x\n", [], "could mean 1.25 or 1250"),
        (KILOGRAMS, "a\n5 g\n", [], "'5 g' is not a number, in a column of numbers in kg"),
        (format_csv(f"{value} mW" for value in VALUES), "a\n5 MW\n", [], "'5 MW' is not a number"),
        (INTEGERS, "a\n5 kg\n", [], "'5 kg' is not a number"),
        (INTEGERS, "a\n1e30\n", [], "far larger"),
        (format_csv(f"${value}" for value in VALUES), "a\n$4\n€5\n", [], r"'€5' is in €, in a column of \$"),
        (format_csv(f"{value}k" for value in VALUES), "a\n0\n150000\n", [], "'150000' is not a number"),
        (DAY_FIRST, "a\n01/02/2020\n01/13/2020\n", [], "'01/13/2020' is not a date like the others"),
        (DAY_FIRST, "a\n05/02/21\n29/02/21\n", [], "'29/02/21' is not a date"),
        (DAY_FIRST, "a\n05/02/21 10:00-08:00\n", [], "has a time zone, which training lacked"),
        (DAY_FIRST, "a\n43831\n", [], "is not a date"),
        (
            format_csv(f"2020-01-{day} 20:00-08:00" for day in range(1, 30)),
            "a\n2020-01-01 20:00\n",
            [],
            "has no time zone",
        ),
        (format_csv(f"01/{day}/2020" for day in range(1, 30)), "a\n01.02.2021\n", [], "could mean"),
        (format_csv(f"{day}-Jan-20" for day in range(1, 30)), "a\n01/02/2021\n", [], "could mean"),
        (
            format_csv(f"2020-01-{day}" for day in range(1, 30)),
            "a\n01/02/2020\n",
            [],
            "2020-02-01 or 2020-01-02",
        ),
        (format_csv(f"{hour}:30" for hour in range(24)), "a\n2020-01-01 10:30\n", [], "is not a time of day"),
    ],
    ids=format_test_id,
)
def test_ambiguous_or_inconsistent_cell_is_rejected(transform_table, training, new, arguments, message):
    with pytest.raises(ValueError, match=f"new\\..*{message}"):
        transform_table(training, new, arguments)
