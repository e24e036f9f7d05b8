"""Selects the reader for a table file by its suffix."""

import io
from pathlib import Path

from fusetape.scripts.readers.files import PARQUET_SUFFIXES, WORKBOOK_SUFFIXES, open_decompressed, read_bytes
from fusetape.scripts.readers.parquet_tables import read_parquet_table
from fusetape.scripts.readers.table import ExpectedSchema, Table
from fusetape.scripts.readers.text_tables import read_text_table
from fusetape.scripts.readers.workbooks import read_workbook_table


def read_table(
    path: Path, schema: ExpectedSchema, encoding: str | None, sheet_name: str | None, piped: bytes | None
) -> Table:
    """Returns the table whose header matches `schema`. `piped` is the content, if `path` is a pipe."""
    if piped is not None:
        return read_text_table(path, io.BytesIO(piped), schema, encoding)
    with open_decompressed(path) as (suffix, stream):
        if suffix not in (*PARQUET_SUFFIXES, *WORKBOOK_SUFFIXES):
            return read_text_table(path, stream, schema, encoding)
        # An uncompressed file stays on disk, so that its metadata can reject it before it is read in full.
        if not isinstance(stream, io.BufferedReader):
            stream = io.BytesIO(read_bytes(path, stream))
        if suffix in PARQUET_SUFFIXES:
            return read_parquet_table(path, stream, schema)
        return read_workbook_table(path, stream, schema, sheet_name)
