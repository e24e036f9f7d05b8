"""Reads a table from an Excel or ODS workbook."""

import itertools
import re
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import python_calamine

from fusetape.scripts.readers.files import check_size
from fusetape.scripts.readers.header import MAX_TITLE_ROWS, check_header, find_header
from fusetape.scripts.readers.table import ExpectedSchema, Table, normalize_name
from fusetape.scripts.readers.table_builder import build_table

_CORRUPT_FILE_ERRORS = (python_calamine.CalamineError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)
_ODS_ROW_SPAN = re.compile(rb'number-rows-spanned="(?!1")')

_Rows = list[list[Any]]


def read_workbook_table(
    path: Path, stream: IO[bytes], schema: ExpectedSchema, sheet_name: str | None
) -> Table:
    """Returns the table on the sheet `sheet_name`, or else on the only sheet that matches `schema`."""
    workbook, sheets = _load_sheets(path, stream, sheet_name)
    grids = {}
    for name, rows in sheets.items():
        grids[name] = [list(map(_format_cell, row)) for row in rows[:MAX_TITLE_ROWS]]
    header = find_header(path, grids, schema.names)
    if schema.get_headerless_names:
        first_data_row = 0
        names = schema.get_headerless_names(len(header.cells))
        matching_sheets = [name for name, rows in grids.items() if rows]
    else:
        check_header(header, schema.names)
        first_data_row = header.row_index + 1
        names = header.cells
        matching_sheets = _find_sheets_with_header(grids, names)
    if len(matching_sheets) > 1:
        raise ValueError(
            f"The sheets {', '.join(matching_sheets)} of {path} all match. Choose one with --sheet."
        )

    rows = sheets[header.grid_key]
    data_rows = rows[first_data_row:]
    # Loading the merged ranges parses the sheet again, so it is skipped where it cannot matter.
    if _has_empty_cell_below_filled(data_rows):
        merged_ranges = _load_merged_ranges(path, stream, workbook, header.grid_key)
        _fill_merged_cells(rows, merged_ranges, first_data_row)
    columns = []
    for index in range(len(names)):
        cells = [_format_cell(row[index]) for row in data_rows]
        columns.append(pa.chunked_array([cells], pa.string()))

    def locate_row(row: int) -> str:
        return f"{path}, sheet {header.grid_key!r}, row {first_data_row + row + 1}"

    table = build_table(names, columns, locate_row, schema.categories)
    table.is_typed = True
    return table


def _load_sheets(
    path: Path, stream: IO[bytes], sheet_name: str | None
) -> tuple[python_calamine.CalamineWorkbook, dict[str, _Rows]]:
    """Returns the workbook, and the rows of the sheet `sheet_name` or, if that is None, of every sheet."""
    sheets: dict[str, _Rows] = {}
    try:
        if zipfile.is_zipfile(stream):
            _verify_archive(path, zipfile.ZipFile(stream))
        stream.seek(0)
        workbook = python_calamine.load_workbook(stream)
        for name in workbook.sheet_names:
            if sheet_name is None or normalize_name(name) == normalize_name(sheet_name):
                sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
                sheets[name] = sheet.to_python(skip_empty_area=False)
    except _CORRUPT_FILE_ERRORS as error:
        raise ValueError(f"{path} cannot be read as a workbook: {error}.") from None
    if not sheets:
        raise ValueError(
            f"{path} has no sheet {sheet_name!r}. Its sheets are {', '.join(workbook.sheet_names)}."
        )
    return workbook, sheets


def _verify_archive(path: Path, archive: zipfile.ZipFile) -> None:
    check_size(path, sum(entry.file_size for entry in archive.infolist()))
    # calamine stops reading an entry before its end, where the CRC would be verified.
    corrupt_entry = archive.testzip()
    if corrupt_entry:
        raise zipfile.BadZipFile(f"{corrupt_entry} does not match its checksum")


def _find_sheets_with_header(grids: Mapping[str, _Rows], header: list[str]) -> list[str]:
    header_keys = set(map(normalize_name, header))
    sheet_names = []
    for name, rows in grids.items():
        if any(set(map(normalize_name, row)) == header_keys for row in rows):
            sheet_names.append(name)
    return sheet_names


def _has_empty_cell_below_filled(rows: _Rows) -> bool:
    for upper_row, lower_row in itertools.pairwise(rows):
        for upper_cell, lower_cell in zip(upper_row, lower_row, strict=True):
            if lower_cell == "" and upper_cell != "":
                return True
    return False


def _load_merged_ranges(
    path: Path, stream: IO[bytes], workbook: python_calamine.CalamineWorkbook, sheet_name: str
) -> list[Any]:
    """Returns the first and the last (row, column) of each merged cell."""
    try:
        return workbook.get_sheet_by_name(sheet_name, load_merged_cells=True).merged_cell_ranges
    except python_calamine.MergedCellsNotSupported:
        if _ODS_ROW_SPAN.search(zipfile.ZipFile(stream).read("content.xml")):
            raise ValueError(
                f"{path} has merged cells, which in ODS cannot be told from empty ones. Save it as .xlsx."
            ) from None
        return []


def _fill_merged_cells(rows: _Rows, merged_ranges: list[Any], first_data_row: int) -> None:
    """Copies each merged cell's value, which only its first row stores, into its other rows."""
    for (first_row, column), (last_row, _) in merged_ranges:
        if first_row >= first_data_row and column < len(rows[0]):
            for row in rows[first_row + 1 : last_row + 1]:
                row[column] = rows[first_row][column]


def _format_cell(cell: object) -> str:
    if not isinstance(cell, float):
        return str(cell)
    text = repr(cell).removesuffix(".0")
    if text[-4:-3] == "." and "e" not in text:
        return text + "0"  # unlike 1.234, 1.2340 cannot be read as 1234
    return text
