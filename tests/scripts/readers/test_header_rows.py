"""A header's copies are skipped, and a second header row or a units row is an error that says so."""

import numpy as np
import pytest

HEADER = ["mass", "rooms", "color", "y"]
ROWS = [[i * 1.5, i % 3, ["red", "green"][i % 2], "abc"[i % 3]] for i in range(30)]
SECOND_HEADER = "looks like a second header row or a units row"


@pytest.mark.parametrize("name", ["table.csv", "table.xlsx"])
@pytest.mark.parametrize("copy", [HEADER, ["\ufeffMASS", " rooms ", "Color", "y"]])
def test_copies_of_the_header_are_skipped(write_table, prepare_training_file, transform_new_rows, name, copy):
    expected = prepare_training_file(write_table([HEADER, *ROWS], "plain.csv"))
    path = write_table([HEADER, copy, *ROWS[:10], copy, *ROWS[10:20], copy, *ROWS[20:]], name)
    data = prepare_training_file(path)
    np.testing.assert_array_equal(data.inputs, expected.inputs)
    assert data.preprocessor.target.labels == ["a", "b", "c"]
    assert data.row_indices[[0, 9, 10, 20]].tolist() == [1, 10, 12, 23]
    np.testing.assert_array_equal(transform_new_rows(expected, path), expected.inputs)


@pytest.mark.parametrize("copy", [["rooms", "mass", "color", "y"], ["weight", "rooms", "color", "y"]])
def test_copy_with_other_columns_is_an_error(write_table, prepare_training_file, copy):
    with pytest.raises(ValueError, match="line 32 is a second header row, whose columns differ"):
        prepare_training_file(write_table([HEADER, *ROWS, copy, *ROWS]))


@pytest.mark.parametrize(("header", "values"), [("xy", "xyz"), ("01", "012")])
def test_data_that_equals_the_header_is_kept(write_table, prepare_training_file, header, values):
    rows = [[first, second] for first in values for second in values] * 4
    assert len(prepare_training_file(write_table([header, *rows]), f"--target={header[1]}").inputs) == 36


@pytest.mark.parametrize("name", ["table.csv", "table.xlsx"])
@pytest.mark.parametrize(
    "labels",
    [
        [["kg", "", "", ""]],
        [["[m]", "[-]", "", ""]],
        [["%", "1", "name", "class"]],
        [["Masse", "Zimmer", "Farbe", "Klasse"], ["(kg)", "", "", ""]],
    ],
)
def test_second_header_is_reported(write_table, prepare_training_file, name, labels):
    with pytest.raises(ValueError, match=f"(line|row) 2 {SECOND_HEADER}"):
        prepare_training_file(write_table([HEADER, *labels, *ROWS], name))


def test_second_header_above_text_alone_is_reported(write_table, prepare_training_file):
    rows = [row[2:] for row in [HEADER, ["", "", "Farbe", "Klasse"], *ROWS]]
    with pytest.raises(ValueError, match=f"{SECOND_HEADER}: it has 'Farbe' in column 'color'"):
        prepare_training_file(write_table(rows))


def test_units_row_in_each_concatenated_file_is_reported(write_table, prepare_training_file):
    rows = [row[1:] for row in [HEADER, ["", "count", "", ""], *ROWS] * 3]
    with pytest.raises(ValueError, match="line 2 is a second header row or a units row"):
        prepare_training_file(write_table(rows))


def test_units_row_in_new_data_is_reported(write_table, prepare_training_file, transform_new_rows):
    data = prepare_training_file(write_table([HEADER, *ROWS]))
    with pytest.raises(ValueError, match=f"{SECOND_HEADER}: it has 'kg' in column 'mass'"):
        transform_new_rows(data, write_table([HEADER, ["kg", "", "", ""], ROWS[0]], "new.csv"))


@pytest.mark.parametrize("first_row", [["NA", "-", "red", "a"], [2.5, 1, "blue", "d"]])
def test_first_row_with_missing_or_rare_categories_is_data(write_table, prepare_training_file, first_row):
    assert len(prepare_training_file(write_table([HEADER, first_row, *ROWS])).inputs) == 31


def test_typo_in_the_first_row_is_not_reported_as_a_header(write_table, prepare_training_file):
    with pytest.raises(ValueError, match="the cell 'l.5' is not a number"):
        prepare_training_file(write_table([HEADER, ["l.5", 1, "red", "a"], *ROWS]))
