import csv
import shutil
import sys

import numpy as np
import openpyxl
import pytest

from fusetape.scripts import options
from fusetape.scripts.preprocessing.pipeline import Preprocessor, prepare_data
from fusetape.scripts.preprocessing.versions import VERSION


@pytest.fixture(scope="session")
def sample_table_path(tmp_path_factory):
    """A CSV file of 300 rows. "price" is linear in "size" and "colour", and "kind" depends on "size"."""
    rng = np.random.default_rng(0)
    sizes = rng.normal(50, 10, 300).round(1)
    colours = rng.choice(["red", "blue"], 300)
    prices = 1000 * sizes + 9000 * (colours == "red")
    kinds = np.where(sizes > 50, "=1+1", "小")  # a spreadsheet formula, and a non-ASCII label
    path = tmp_path_factory.mktemp("data") / "table.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["size", "colour", "price", "kind"])
        writer.writerows(zip(sizes, colours, prices, kinds, strict=True))
    return path


@pytest.fixture
def sample_table_directory(tmp_path, monkeypatch, sample_table_path):
    """Changes to a temporary directory that contains the sample table as items.csv."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(sample_table_path, "items.csv")


@pytest.fixture
def write_table(tmp_path):
    """Returns a function that writes a dict of columns, or a list of rows, as CSV or as a workbook."""

    def write_file(content, name="table.csv", encoding="utf-8"):
        rows = content
        if isinstance(content, dict):
            rows = [list(content), *zip(*content.values(), strict=True)]
        path = tmp_path / name
        if path.suffix == ".xlsx":
            workbook = openpyxl.Workbook()
            for row in rows:
                workbook.active.append(row)
            workbook.save(path)
        else:
            with path.open("w", encoding=encoding, newline="") as file:
                csv.writer(file).writerows(rows)
        return path

    return write_file


@pytest.fixture
def prepare_training_file():
    """Returns a function that reads a file as `train --target=y` does."""

    def prepare_training_data(path, *arguments, version=VERSION):
        flags = options.define_flags("train")
        flags(["train", f"--data={path}", "--target=y", *arguments])
        return prepare_data(flags, version=version)

    return prepare_training_data


@pytest.fixture
def prepare_column(write_table, prepare_training_file):
    """Returns a function that prepares a table with `cells` in column "a", and numbers in "x" and "y"."""

    def prepare_cells(cells, *arguments, name="a", file_name="table.csv", version=VERSION):
        indices = range(len(cells))
        columns = {name: cells, "x": [i % 7 for i in indices], "y": [i + 0.5 for i in indices]}
        return prepare_training_file(write_table(columns, file_name), *arguments, version=version)

    return prepare_cells


@pytest.fixture
def transform_new_rows():
    """Returns a function that reads a file as `predict` does, from the JSON of prepared training data."""

    def read_file(data, path, *arguments):
        flags = options.define_flags("predict")
        flags(["predict", f"--data={path}", *arguments])
        return Preprocessor.from_json(data.preprocessor.to_json()).read_data(flags)[1]

    return read_file


@pytest.fixture
def import_directory(tmp_path, monkeypatch):
    """Changes to a temporary directory, and afterwards undoes the imports of the files in it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # a cached file may hide an edit in the same second
    previous_names = set(sys.modules)
    yield
    for name in sys.modules.keys() - previous_names:
        if str(tmp_path) in repr(vars(sys.modules[name]).get("__spec__")):
            del sys.modules[name]
