"""A table yields the same inputs in every file format, and in every way that people save it."""

import bz2
import csv
import datetime
import gzip
import io
import lzma
import zipfile

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest

from fusetape.scripts.preprocessing.date_cells import DateFormat
from fusetape.scripts.preprocessing.pipeline import Preprocessor
from fusetape.scripts.readers import files

HEADER = ["area", "id", "rooms", "Stadt", "garden", "sold", "note", "price"]
DATE_FORMATS = (
    *("%d %b %Y", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%y", "%Y-%m-%d 0:00", "%Y/%m/%d", "%Y%m%d", "%d-%b-%y"),
    *("%A, %B %dth, %Y", "%Y-%m-%dT00:00:00.000Z", "%m/%d/%Y 12:00 AM", "%Y-%m-%d 02:30+02:30"),
)


def build_rows():
    rows = [
        [
            1000.25 + 37.5 * (i * 7 % 40),
            100 + i,
            i % 4 + 1,
            ["München", "Köln", "Düsseldorf"][i % 3],
            ["None", "large"][i % 2],
            datetime.date(2020, 1 + i % 12, 1 + i % 28),
            f"viewed by {'abcdefg'[i % 7]}{'hijklm'[i % 6]}, twice",
            250000.5 + 1111 * i,
        ]
        for i in range(40)
    ]
    for row, name in [(3, "area"), (5, "garden"), (9, "price")]:
        rows[row][HEADER.index(name)] = None
    return rows


ROWS = build_rows()


def format_csv(separator=",", format_number=str, format_date=str, missing="", template="{}", header=HEADER):
    def format_cell(value):
        if value is None:
            return missing
        if isinstance(value, float):
            value = format_number(value)
        elif isinstance(value, datetime.date):
            value = format_date(value)
        return template.format(value)

    stream = io.StringIO()
    writer = csv.writer(stream, delimiter=separator, lineterminator="\n")
    writer.writerow(header)
    writer.writerows(map(format_cell, row) for row in ROWS)
    return stream.getvalue()


def reverse_columns(content):
    return "\n".join(";".join(line.split(";")[::-1]) for line in content.splitlines())


def format_german_number(value):
    return f"{value:,}".translate(str.maketrans(",.", ".,"))


def format_with_r_row_names(separator):
    header = separator.join(f'"{name}"' for name in HEADER)
    lines = format_csv(separator, missing="NA").splitlines()[1:]
    named_lines = [f'"{number}"{separator}{line}' for number, line in enumerate(lines, 1)]
    return "\n".join([header, *named_lines])


def build_zip(entries):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in entries.items():
            archive.writestr(name, content)
    return stream.getvalue()


def assert_same_data(actual, expected):
    np.testing.assert_array_equal(actual.inputs, expected.inputs)
    np.testing.assert_array_equal(actual.targets, expected.targets)
    np.testing.assert_array_equal(actual.training_indices, expected.training_indices)
    np.testing.assert_array_equal(actual.validation_indices, expected.validation_indices)
    np.testing.assert_array_equal(actual.test_indices, expected.test_indices)


CLEAN_CSV = format_csv()
VARIANTS = {
    "semicolons and decimal commas": format_csv(";", format_german_number),
    "quoted decimal commas": format_csv(",", lambda value: str(value).replace(".", ",")),
    "tabs": format_csv("\t"),
    "thousands": format_csv(format_number="{:,}".format),
    "spaced thousands and currency": format_csv(
        ";", lambda value: format_german_number(value).replace(".", "\u202f") + " €"
    ),
    "byte-order mark": CLEAN_CSV.encode("utf-8-sig"),
    "utf-16": format_csv("\t").encode("utf-16"),
    "crlf": CLEAN_CSV.replace("\n", "\r\n"),
    "cr": CLEAN_CSV.replace("\n", "\r"),
    "empty rows": CLEAN_CSV.replace("\n", "\n\n,,,,,,,\n \n"),
    "trailing separators": CLEAN_CSV.replace("\n", ",,\n"),
    "trailing separators below the header": CLEAN_CSV.replace("\n", ",\n").replace("price,", "price"),
    "title": "Houses, by\nprice,,,,,,,\n\n" + CLEAN_CSV,
    "total": CLEAN_CSV + "Total,,100,,,,,1e7\n",
    "total above notes": CLEAN_CSV + "\nTotal:,,100,,,,,1e7\nSource: made up,,,,,,,\n* as of 2020\n",
    "total and average": CLEAN_CSV + ",TOTAL,100,,,,,9\n,Average,2.5,,,,,3\n",
    "total above statistics": CLEAN_CSV
    + "Total,,100,,,,,9\nCount,,40,,,,,39\nMax,139,4,,,,,3\nPage,1,,,,,,\n",
    "qualified total": CLEAN_CSV + "Total sales,,100,,,,,1e7\n",
    "two totals": CLEAN_CSV + "Total,,100,,,,,9\nTotal,,100,,,,,9\n",
    "notes with dates and commas": CLEAN_CSV + "Total,,100,,,,,9\nSource:,2020\nAs of May 3, 2020\n",
    "column order": reverse_columns(format_csv(";")),
    "padded cells": format_csv(template=" {} ", header=[f" {name} " for name in HEADER]),
    "space before quotes": CLEAN_CSV.replace(',"', ', "'),
    "letter case": format_csv(header=[name.upper() for name in HEADER]).replace("Köln", "KÖLN", 3),
    **{f"dates as {spec}": format_csv(format_date=f"{{:{spec}}}".format) for spec in DATE_FORMATS},
    "unit": format_csv(format_number="{} m²".format),
    "unit in any case": format_csv(format_number="{}sqm".format).replace("sqm", " SQM", 9),
    "currency code": format_csv(";", lambda value: "CHF " + f"{value:,}".replace(",", "'")),
    "spaces as separator": format_csv(" ", missing="NA"),
    "aligned cells": " " + format_csv(" ", missing="?").replace(" M", " \t M").replace("\n", "  \r\n   "),
    "title above spaces": "Houses by price\n\n# " + format_csv(" ", missing="NA"),
    "line break in a name": format_csv(header=[*HEADER[:-2], "a\nnote", "price"]),
    "line break in the first name": format_csv(header=["area\r\n(m2)", *HEADER[1:]]),
    "row names": format_with_r_row_names(","),
    "row names and spaces": format_with_r_row_names(" "),
    "multi-line cell": CLEAN_CSV.replace(", twice", "\n,,,,,,,twice"),
    **{marker: format_csv(missing=marker) for marker in ["NA", "n/a", "NULL", "NaN", "?", "#DIV/0!"]},
}
COMPRESSORS = {
    "csv.GZ": gzip.compress,
    "csv.bz2": bz2.compress,
    "xz": lzma.compress,
    "zip": lambda content: build_zip({"a/t.csv": content, "__MACOSX/a/._t.csv": "", "README.txt": "About"}),
}


@pytest.fixture
def clean_data(prepare_content):
    return prepare_content(CLEAN_CSV)


def test_clean_table_yields_the_expected_inputs(clean_data):
    features = clean_data.preprocessor.features
    assert features.categories == {
        "Stadt": ["düsseldorf", "köln", "münchen"],
        "garden": ["", "large", "none"],
    }
    assert features.dates == {"sold": DateFormat()}
    np.testing.assert_array_equal(clean_data.inputs[:, 0], np.array([row[0] for row in ROWS], float))
    expected_dates = [[(row[5] - datetime.date(1970, 1, 1)).days, 0] for row in ROWS]
    assert clean_data.inputs[:, -2:].tolist() == expected_dates
    split_rows = [*clean_data.training_indices, *clean_data.validation_indices, *clean_data.test_indices]
    assert sorted(split_rows) == [row for row in range(40) if row != 9]
    report = "\n".join(clean_data.report)
    assert "id: left out, as it is an ID" in report
    assert "sold: date, 2020-01-01 to 2020-12-" in report
    assert "note: left out" in report
    assert "line 11" in report
    json_text = clean_data.preprocessor.to_json()
    assert Preprocessor.from_json(json_text).to_json() == json_text


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_equals_the_clean_table(prepare_content, clean_data, name):
    assert_same_data(prepare_content(VARIANTS[name]), clean_data)


@pytest.mark.fast_cases("title", "empty rows", "utf-16")
@pytest.mark.parametrize("name", VARIANTS)
def test_memory_mapped_variant_equals_the_clean_table(prepare_content, clean_data, monkeypatch, name):
    monkeypatch.setattr(files, "_MMAP_THRESHOLD_BYTES", 1)
    content = VARIANTS[name]
    if isinstance(content, str):
        content = content.translate(str.maketrans("üöÖ", "uoO"))  # ASCII is parsed without a copy
    assert_same_data(prepare_content(content), clean_data)


@pytest.mark.slow
def test_large_file_keeps_leading_zeros(prepare_content):
    zip_codes = ["90210"] * 2000 + ["02134"] * 298_000
    lines = [f"{zip_code},{i % 7},{i}.5\n" for i, zip_code in enumerate(zip_codes)]
    data = prepare_content("zip,x,price\n" + "".join(lines))
    assert data.preprocessor.features.categories == {"zip": ["02134", "90210"]}


def test_workbook_sheet_is_selected_by_its_header_or_by_flag(prepare_training_file, clean_data, tmp_path):
    path = tmp_path / "houses.XLSX"
    workbook = openpyxl.Workbook()
    workbook.active.append(["About this workbook"])
    sheet = workbook.create_sheet("Houses")
    for row in [["Sales"], [], HEADER, *ROWS]:
        sheet.append(row)
    workbook.save(path)
    assert_same_data(prepare_training_file(path, "--target=price"), clean_data)
    workbook.copy_worksheet(sheet)
    workbook.save(path)
    with pytest.raises(ValueError, match="Choose one with --sheet"):
        prepare_training_file(path, "--target=price")
    assert_same_data(prepare_training_file(path, "--target=price", "--sheet=houses"), clean_data)


def test_parquet_equals_the_clean_table(prepare_training_file, clean_data, tmp_path):
    path = tmp_path / "houses.parquet"
    columns = [list(cells) for cells in zip(*ROWS, strict=True)]
    pyarrow.parquet.write_table(pa.table(columns, HEADER), path)
    assert_same_data(prepare_training_file(path, "--target=price"), clean_data)


def test_merged_cell_fills_each_of_its_rows(write_table, prepare_training_file, tmp_path):
    cities = ["Oslo"] * 9 + ["Rome"] * 10 + [None]
    rows = [[city, i**2 / 4, i / 8] for i, city in enumerate(cities)]
    plain_path = write_table([["Sales"], [], ["city", "size", "y"], *rows], "plain.xlsx")
    workbook = openpyxl.load_workbook(plain_path)
    for cell_range in ["A1:C2", "A4:A12", "A13:A22", "F5:F90"]:
        workbook.active.merge_cells(cell_range)
    workbook.save(tmp_path / "merged.xlsx")
    assert_same_data(prepare_training_file(tmp_path / "merged.xlsx"), prepare_training_file(plain_path))


def build_ods(row_span):
    """Returns an ODS file whose fifth "size" is empty, below a cell that spans `row_span` rows."""

    def format_cell(value, span=1):
        attributes = f'office:value-type="string" table:number-rows-spanned="{span}"'
        return f"<table:table-cell {attributes}><text:p>{value}</text:p></table:table-cell>"

    rows = [[format_cell("size"), format_cell("price")]]
    rows += [[format_cell(i**2 / 4), format_cell(i / 8)] for i in range(20)]
    rows[4][0] = format_cell(2.25, row_span)
    rows[5][0] = "<table:covered-table-cell/>"
    body = "".join(f"<table:table-row>{''.join(row)}</table:table-row>" for row in rows)
    return build_zip(
        {
            "mimetype": "application/vnd.oasis.opendocument.spreadsheet",
            "META-INF/manifest.xml": "<manifest:manifest/>",
            "content.xml": f'<table:table table:name="t">{body}</table:table>',
        }
    )


def test_ods_is_rejected_only_if_an_empty_cell_may_be_merged(prepare_content):
    data = prepare_content(build_ods(row_span=1), name="table.ods")
    assert np.flatnonzero(np.isnan(data.inputs)).tolist() == [4]
    with pytest.raises(ValueError, match="merged cells"):
        prepare_content(build_ods(row_span=2), name="table.ods")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1251"])
def test_cyrillic_names_match_in_any_case(prepare_content, encoding):
    content = "площадь;город\n" + "".join(f"{i * i},5;{['Москва', 'Казань'][i % 2]}\n" for i in range(30))
    data = prepare_content(content.encode(encoding), "--target=Город", f"--encoding={encoding}")
    assert data.preprocessor.target.labels == ["Казань", "Москва"]


INVALID_TABLES = {
    "typo": (
        "Title\n\n" + CLEAN_CSV.replace("1262.75", "12x"),
        "line 5, column 'area': the cell '12x' is not a number",
    ),
    "infinity": (CLEAN_CSV.replace("1262.75", "inf"), "line 3, column 'area'.*infinite"),
    "long row": (CLEAN_CSV.replace("1262.75", "1262,75"), "line 3 has 9 cells, but the header has 8"),
    "short row": (CLEAN_CSV + "1,2\n", "line 42 has 2 cells"),
    "short row below a total": ("a,b,price\nx,1,2\nTotal,1,2\ny,3\nz,5,6\n", "line 4 has 2 cells"),
    "unbalanced quote": ('a,price\n1,2\n3,"4\n5,6\n7,8\n', "line 3 opens a quote"),
    "no target": (CLEAN_CSV.replace("price", "cost"), "no column 'price'. Its columns are 'area', 'id'"),
    "duplicate name": (CLEAN_CSV.replace("rooms", "area"), "Two columns are named 'area'"),
    "header only": (CLEAN_CSV.split("\n")[0], "no rows below it"),
    "empty": ("", "is empty"),
    "too many columns": ("x," * 30_000 + "price\n", "limit is 20,000"),
}


@pytest.mark.parametrize("name", INVALID_TABLES)
def test_error_names_the_cause(prepare_content, name):
    content, message = INVALID_TABLES[name]
    with pytest.raises(ValueError, match=message):
        prepare_content(content)


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_size_limit_applies_to_the_decompressed_content(prepare_content, clean_data, monkeypatch, suffix):
    compressed = COMPRESSORS[suffix](CLEAN_CSV.encode())
    name = f"houses.{suffix}"
    monkeypatch.setattr(files, "_MAX_UNCHECKED_BYTES", 100)
    assert_same_data(prepare_content(compressed, name=name), clean_data)
    with pytest.raises(ValueError, match="cannot be decompressed"):
        prepare_content(compressed[:-30], name=name)
    monkeypatch.setattr(files, "MAX_FILE_BYTES", len(CLEAN_CSV) - 1)
    with pytest.raises(ValueError, match="more than the limit"):
        prepare_content(compressed, name=name)


def test_zip_contains_one_table_of_any_format(write_table, prepare_content, clean_data):
    workbook_path = write_table([HEADER, *ROWS], "houses.xlsx")
    archive = build_zip({"houses.xlsx": workbook_path.read_bytes()})
    assert_same_data(prepare_content(archive, name="houses.zip"), clean_data)
    with pytest.raises(ValueError, match="contains 'train.csv', 'test.csv'"):
        prepare_content(build_zip({"train.csv": CLEAN_CSV, "test.csv": CLEAN_CSV}), name="houses.zip")


def test_size_limit_applies_to_the_entries_of_a_workbook(write_table, prepare_training_file, monkeypatch):
    path = write_table([HEADER, *ROWS], "houses.xlsx")
    monkeypatch.setattr(files, "MAX_FILE_BYTES", path.stat().st_size)
    with pytest.raises(ValueError, match="more than the limit"):
        prepare_training_file(path, "--target=price")
