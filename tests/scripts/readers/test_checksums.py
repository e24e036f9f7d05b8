"""A file whose content fails its own checksum is rejected."""

import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

VALUES = np.arange(40) * 1.5 + 1000.25


@pytest.mark.parametrize("use_dictionary", [False, True])
def test_corrupt_parquet_page_is_rejected(prepare_training_file, tmp_path, use_dictionary):
    path = tmp_path / "table.parquet"
    table = pa.table({"x": VALUES, "y": -VALUES})
    pyarrow.parquet.write_table(
        table, path, write_page_checksum=True, compression="none", use_dictionary=use_dictionary
    )
    np.testing.assert_array_equal(prepare_training_file(path).inputs[:, 0], VALUES)
    path.write_bytes(path.read_bytes().replace(VALUES[7].tobytes(), np.float64(5).tobytes()))
    with pytest.raises(ValueError, match="table.parquet cannot be read as Parquet.*checksum"):
        prepare_training_file(path)


def test_corrupt_workbook_entry_is_rejected(prepare_training_file, write_table, tmp_path):
    original = write_table({"x": VALUES, "y": -VALUES}, "original.xlsx")
    path = tmp_path / "table.xlsx"
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_STORED) as copy:
        for name in source.namelist():
            copy.writestr(name, source.read(name))
    np.testing.assert_array_equal(prepare_training_file(path).inputs[:, 0], VALUES)
    path.write_bytes(path.read_bytes().replace(b">1001.75<", b">9001.75<"))
    with pytest.raises(ValueError, match="table.xlsx cannot be read as a workbook.*checksum"):
        prepare_training_file(path)
