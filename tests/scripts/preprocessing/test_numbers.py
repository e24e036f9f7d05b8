"""Decimal marks, thousands separators and numeric missing markers."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fusetape.scripts.preprocessing.number_cells import NumberReader
from fusetape.scripts.readers.table import Column, Table


@given(
    st.lists(st.integers(-(10**11), 10**11), min_size=1),
    st.sampled_from([",.", ".,", " ,", "'."]),
    st.sampled_from([",.2f", ".2f"]),
)
def test_numbers_round_trip_in_any_convention(cents, marks, format_spec):
    expected = [value / 100 for value in cents]
    cells = [format(value, format_spec).translate(str.maketrans(",.", marks)) for value in expected]
    column = Column("x", pa.chunked_array([cells]), str)
    assert NumberReader(Table([column]), [column], None).read_column(column).tolist() == expected


def test_ambiguous_number_is_resolved_by_a_flag_or_another_column(prepare_training_file, tmp_path):
    path = tmp_path / "table.csv"
    content = "size;y\n" + "".join(f"{i + 1},{i * i + 100};{i * i}\n" for i in range(30))
    path.write_text(content)
    with pytest.raises(ValueError, match="line 2, column 'size': the cell '1,100' could mean 1.1 or 1100"):
        prepare_training_file(path)
    assert prepare_training_file(path, "--decimal=comma").inputs.max() < 100
    path.write_text(content + "2,500;0,5\n")
    assert prepare_training_file(path).inputs.max() < 100


@pytest.mark.parametrize("flag", ["--ignore=options", "--categorical=options"])
def test_non_numeric_column_does_not_decide_the_decimal_mark(write_table, prepare_training_file, flag):
    rows = [[f"{i + 1},100", f"1,{i % 2}", i * i] for i in range(30)]
    with pytest.raises(ValueError, match="could mean 1.1 or 1100"):
        prepare_training_file(write_table([["size", "options", "y"], *rows]), flag)


def test_missing_flag_for_new_data_adds_to_that_of_training(prepare_column, transform_new_rows, tmp_path):
    data = prepare_column([*range(1, 100, 3), -999.9], "--missing=-999.9")
    table = pa.table({"a": pa.array([-999.9, -1, 7], pa.float32()), "x": [0, 0, 0]})
    pyarrow.parquet.write_table(table, tmp_path / "new.parquet")
    inputs = transform_new_rows(data, tmp_path / "new.parquet", "--missing=-1")
    assert np.isnan(inputs[:, 0]).tolist() == [True, True, False]
