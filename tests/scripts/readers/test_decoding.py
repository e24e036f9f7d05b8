"""A Unicode table needs no flag, and one in a code page is rejected until --encoding names it."""

import pytest

ROW_COUNTS = [30, pytest.param(30_000, marks=pytest.mark.slow)]


def build_columns(word, row_count):
    """Returns a table in which only the last row has non-ASCII text."""
    labels = ["Ann", "Bob"] * (row_count // 2) + [word]
    return {"x": [i % 7 for i in range(len(labels))], "y": labels}


@pytest.mark.parametrize("row_count", ROW_COUNTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_unicode_needs_no_flag(write_table, prepare_training_file, encoding, row_count):
    path = write_table(build_columns("José", row_count), encoding=encoding)
    assert prepare_training_file(path).preprocessor.target.labels == ["Ann", "Bob", "José"]


@pytest.mark.parametrize("row_count", ROW_COUNTS)
@pytest.mark.parametrize(
    ("encoding", "word"), [("cp1252", "José"), ("cp1252", "ç"), ("cp1251", "Москва"), ("cp932", "東京")]
)
def test_code_page_requires_the_encoding_flag(write_table, prepare_training_file, encoding, word, row_count):
    path = write_table(build_columns(word, row_count), encoding=encoding)
    with pytest.raises(ValueError, match=f"table.csv is not text in utf-8.*give --encoding.*{encoding}"):
        prepare_training_file(path)
    assert prepare_training_file(path, f"--encoding={encoding}").preprocessor.target.labels == [
        "Ann",
        "Bob",
        word,
    ]


def test_error_for_new_data_suggests_the_encoding_of_training(
    write_table, prepare_training_file, transform_new_rows
):
    path = write_table({"city": ["Brno", "Plzeň"] * 15, "y": range(30)}, encoding="cp1250")
    data = prepare_training_file(path, "--encoding=cp1250")
    assert transform_new_rows(data, write_table({"city": ["Plzeň"]}, "utf8.csv")).tolist() == [[1]]
    new_path = write_table({"city": ["Plzeň"]}, "new.csv", "cp1250")
    with pytest.raises(ValueError, match="Training used --encoding=cp1250"):
        transform_new_rows(data, new_path)
    assert transform_new_rows(data, new_path, "--encoding=cp1250").tolist() == [[1]]


def test_unknown_encoding_is_rejected(write_table, prepare_training_file):
    with pytest.raises(ValueError, match="--encoding=cp0 is not a known text encoding"):
        prepare_training_file(write_table(build_columns("José", 30)), "--encoding=cp0")
