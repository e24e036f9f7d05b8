"""The separator and the column names of text tables, with and without a header."""

import pytest

NUMBERS = [(i % 7, i) for i in range(30)]
HEADERLESS_CSV = "".join(f"{i}.5,{i % 7},b\n" for i in range(30))


@pytest.mark.parametrize(
    "template", ["{},{}.5,b", "{};{},5;b", "{}\t{}.5\t1,2,3,4", "{},{}.5,3 4 5 mix", '{}   {}.5\t"b c"']
)
def test_separator_is_inferred_without_a_header(prepare_content, template):
    content = "\n".join(template.format(*pair) for pair in NUMBERS)
    data = prepare_content(content, "--noheader", "--target=column_2", name="table.data")
    assert list(zip(data.inputs[:, 0], data.targets - 0.5, strict=True)) == NUMBERS


def test_workbook_is_read_without_a_header(write_table, prepare_training_file):
    path = write_table([[x, y + 0.5, "b"] for x, y in NUMBERS], "table.xlsx")
    data = prepare_training_file(path, "--noheader", "--target=column_2")
    assert list(zip(data.inputs[:, 0], data.targets - 0.5, strict=True)) == NUMBERS


def test_new_rows_without_a_header_have_the_columns_of_training(
    prepare_content, write_table, transform_new_rows
):
    data = prepare_content(HEADERLESS_CSV, "--noheader", "--target=column_1")
    assert transform_new_rows(data, write_table([[9, 3, "b"]])).tolist() == [[3]]
    assert transform_new_rows(data, write_table([[4, "b"]])).tolist() == [[4]]
    with pytest.raises(ValueError, match="ends in an empty cell"):
        transform_new_rows(data, write_table([[4, "b", ""]]))
    with pytest.raises(ValueError, match="needs 3, or 2 without the target"):
        transform_new_rows(data, write_table([[1, 2, 3, 4]]))


def test_new_rows_without_a_header_have_the_separator_of_training(
    prepare_content, transform_new_rows, tmp_path
):
    content = "".join(f"{i},5;{i % 7},5\n" for i in range(30))
    data = prepare_content(content, "--noheader", "--target=column_1")
    (tmp_path / "new.csv").write_text("2,25\n")
    assert transform_new_rows(data, tmp_path / "new.csv").tolist() == [[2.25]]


def test_numeric_header_suggests_noheader(prepare_content):
    with pytest.raises(ValueError, match="give --noheader"):
        prepare_content(HEADERLESS_CSV, "--target=column_1")


@pytest.mark.parametrize("content", ["x\tprice\n1\t2\t3\n2\t5\t6\n", '"x","price"\n1,2,5\n2,3,5\n'])
def test_extra_cell_is_a_row_name_only_if_quoted_as_in_r(prepare_content, content):
    with pytest.raises(ValueError, match="line 2 has 3 cells, but the header has 2"):
        prepare_content(content)


def test_spaces_in_names_and_cells_are_not_separators(prepare_content):
    with pytest.raises(ValueError, match="Its columns are 'unit price', 'n'"):
        prepare_content("unit price\tn\n" + "12 kg\t3\n" * 30)
