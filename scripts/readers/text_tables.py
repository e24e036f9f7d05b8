"""Reads CSV and other text tables, leaving each cell as it was written."""

import csv
import functools
import io
import itertools
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from fusetape.scripts.readers.decoding import convert_to_utf8
from fusetape.scripts.readers.files import read_or_map_bytes
from fusetape.scripts.readers.header import MAX_TITLE_ROWS
from fusetape.scripts.readers.layout import SEPARATORS, WHITESPACE, Layout, create_csv_reader, find_layout
from fusetape.scripts.readers.table import ExpectedSchema, Table, check_column_count
from fusetape.scripts.readers.table_builder import build_table
from fusetape.scripts.readers.totals import has_total_label

_HEAD_BYTES = 2**22
_ARROW_BLOCK_BYTES = 2**22
_ROWS_PER_BLOCK = 10_000


def read_text_table(path: Path, stream: IO[bytes], schema: ExpectedSchema, encoding: str | None) -> Table:
    """Returns the table in `stream` whose header matches `schema`. `encoding` is the value of --encoding."""
    first_line = b"".join(stream.read(_HEAD_BYTES).splitlines()[:1])
    check_column_count(max(map(first_line.count, SEPARATORS.encode())) + 1)
    content = convert_to_utf8(path, read_or_map_bytes(path, stream), encoding, schema.encoding)
    head = io.StringIO(content[:_HEAD_BYTES].decode(errors="ignore"), newline="")
    head_lines = list(itertools.islice(head, MAX_TITLE_ROWS))
    layout = find_layout(path, head_lines, schema)

    # An offset is used instead of a slice, which would copy the file.
    data_offset = sum(len(line.encode()) for line in head_lines[: layout.first_data_line])
    if layout.separator == WHITESPACE:
        content = _collapse_whitespace(content[data_offset:])
        data_offset = 0
    if content[-3:].endswith((b"\n\n", b"\n\r\n")):  # trailing blank lines are not rows
        content = content[:].rstrip(b"\r\n") + b"\n"

    def locate_row(row: int) -> str:
        return f"{path}, line {layout.first_data_line + row + 1}"

    columns = _parse_with_arrow(content, data_offset, layout)
    if columns is None:
        table = _RowParser(path, content[data_offset:], layout).parse_table(schema)
    else:
        table = build_table(layout.names, columns, locate_row, schema.categories)
    table.notes += layout.notes
    table.separator = layout.separator
    if encoding and not encoding.lower().startswith("utf"):
        table.encoding = encoding
    return table


def _collapse_whitespace(content: bytes) -> bytes:
    """Returns `content` with one space between cells, and none at either end of a line."""
    codes = np.frombuffer(content.replace(b"\t", b" ") + b"\n", np.uint8)
    is_redundant = (codes[:-1] == ord(" ")) & (codes[1:] <= ord(" "))
    collapsed = codes[:-1][~is_redundant].tobytes()
    return collapsed.replace(b"\n ", b"\n").removeprefix(b" ")


def _parse_with_arrow(content: bytes | mmap.mmap, offset: int, layout: Layout) -> list[Any] | None:
    """Returns the columns from `offset` on, or None unless each line is exactly one complete row."""
    quotes_end = content.rfind(b'"', offset) + 1
    if content.find(f'{layout.separator} "'.encode(), offset, quotes_end) >= 0:
        return None  # Arrow does not recognize a quote after a space
    names = [str(index) for index in range(len(layout.names))]
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(content)[offset:],
            pyarrow.csv.ReadOptions(column_names=names, block_size=_ARROW_BLOCK_BYTES),
            pyarrow.csv.ParseOptions(delimiter=layout.separator, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    if quotes_end:  # a quoted cell may span lines
        line_count = content[offset:].count(b"\n")
        if content[-1:] != b"\n":
            line_count += 1
        if table.num_rows != line_count:
            return None
    return list(table.columns)


class _RowParser:
    """The slow path, for files with ragged or multi-line rows. It tracks each row's first line."""

    def __init__(self, path: Path, body: bytes, layout: Layout) -> None:
        self._path = path
        self._body = body
        self._separator = layout.separator
        self._first_data_line = layout.first_data_line
        self._names = list(layout.names)
        while not self._names[-1].strip():
            self._names.pop()
        self._line_offsets = [0]  # of each row, from the first data line
        # A ragged row below a total may be a footnote, so its error is raised only if the row is kept.
        self._deferred_errors: dict[int, ValueError] = {}

    def parse_table(self, schema: ExpectedSchema) -> Table:
        """Returns the table, or raises ValueError for a data row with the wrong number of cells."""
        chunks_by_column: list[list[pa.Array]] = [[] for _ in self._names]
        rows = self._iter_rows()
        while block := list(itertools.islice(rows, _ROWS_PER_BLOCK)):
            for chunks, cells in zip(chunks_by_column, zip(*block, strict=True), strict=True):
                chunks.append(pa.array(cells, pa.string()))
        columns = [pa.chunked_array(chunks, pa.string()) for chunks in chunks_by_column]
        table = build_table(self._names, columns, self._locate_row, schema.categories)
        for row, error in self._deferred_errors.items():
            if table.row_mask is None or table.row_mask[row]:
                raise error
        return table

    def _iter_rows(self) -> Iterator[list[str]]:
        """Yields each row with exactly one cell for each name."""
        reader = self._create_reader()
        width = len(self._names)
        is_below_total = False
        for row, cells in enumerate(reader):
            spans_lines = reader.line_num > self._line_offsets[row] + 1
            if spans_lines and self._has_unbalanced_quote:
                raise ValueError(f"{self._locate_row(row)} opens a quote that is not closed in its row.")
            if _is_ragged(cells, width):
                text = self._separator.join(cells)
                error = ValueError(
                    f"{self._locate_row(row)} has {len(cells)} cells, but the header has {width}: "
                    f"{text[:80]!r}."
                )
                if not is_below_total:
                    raise error
                self._deferred_errors[row] = error
                cells = [text]
            is_below_total = is_below_total or has_total_label(cells)
            self._line_offsets.append(reader.line_num)
            yield cells[:width] + [""] * (width - len(cells))

    @functools.cached_property
    def _has_unbalanced_quote(self) -> bool:
        try:
            for _ in self._create_reader(strict=True):
                pass
        except csv.Error:
            return True
        return False

    def _create_reader(self, strict: bool = False) -> Any:
        lines = io.TextIOWrapper(io.BytesIO(self._body), encoding="utf-8", newline="")
        return create_csv_reader(lines, self._separator, strict)

    def _locate_row(self, row: int) -> str:
        offset = row if row < 0 else self._line_offsets[row]
        return f"{self._path}, line {self._first_data_line + offset + 1}"


def _is_ragged(cells: list[str], width: int) -> bool:
    """Returns whether a row that is not blank has too few cells, or has text beyond `width` cells."""
    if len(cells) >= width:
        cells = cells[width:]
    return bool("".join(cells).strip())
