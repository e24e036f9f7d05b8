"""Reads a table from a Parquet file."""

from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet

from fusetape.scripts.readers.files import check_size
from fusetape.scripts.readers.table import (
    Column,
    ExpectedSchema,
    Table,
    check_column_count,
    create_missing_column_error,
    normalize_text,
)

MAX_PARQUET_CELLS = 10**9


def read_parquet_table(path: Path, stream: IO[bytes], schema: ExpectedSchema) -> Table:
    """Returns the numeric columns as numbers, and the others as text if Arrow can cast them."""
    try:
        file = pyarrow.parquet.ParquetFile(stream, page_checksum_verification=True)
        _check_limits(path, file.metadata)
        arrow_table = file.read()
    except (pa.ArrowException, OSError) as error:  # a checksum mismatch is a plain OSError
        raise ValueError(f"{path} cannot be read as Parquet: {error}") from None
    if not schema.names:
        raise create_missing_column_error(None, arrow_table.column_names)

    def locate_row(row: int) -> str:
        return f"{path}, row {row + 1}"

    columns = []
    notes = []
    for name, cells in zip(arrow_table.column_names, arrow_table.columns, strict=True):
        try:
            columns.append(Column(normalize_text(name), _cast_cells(cells), locate_row))
        except pa.ArrowException:
            notes.append(f"Left out {name!r}: it holds {cells.type}.")
    if not columns or not arrow_table.num_rows:
        raise ValueError(f"{path} has no rows of numbers or text.")
    return Table(columns, notes, is_typed=True)


def _check_limits(path: Path, metadata: Any) -> None:
    check_column_count(metadata.num_columns)
    row_groups = map(metadata.row_group, range(metadata.num_row_groups))
    check_size(path, sum(group.total_byte_size for group in row_groups))
    cell_count = metadata.num_columns * metadata.num_rows
    if cell_count > MAX_PARQUET_CELLS:
        raise ValueError(f"{path} has {cell_count:,} cells, and the limit is {MAX_PARQUET_CELLS:,}.")


def _cast_cells(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
        return cells
    if pa.types.is_decimal(cells.type) and cells.type.scale:
        return cells.cast(pa.float64())
    return cells.cast(pa.string())
