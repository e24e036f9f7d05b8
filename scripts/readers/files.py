"""Opens a plain or compressed file, and enforces the limit on its size."""

import bz2
import contextlib
import gzip
import io
import lzma
import mmap
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

MAX_FILE_BYTES = 5 * 10**9
PARQUET_SUFFIXES = (".parquet", ".pq")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")

_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".data", ".dat", *PARQUET_SUFFIXES, *WORKBOOK_SUFFIXES)
_DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_DECOMPRESSION_ERRORS = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)
_MAX_UNCHECKED_BYTES = 2**29
_MMAP_THRESHOLD_BYTES = 2**24


@contextlib.contextmanager
def open_decompressed(path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    """Yields the lowercase suffix of the decompressed file, such as ".csv", and a stream of its content."""
    suffix = path.suffix.lower()
    with path.open("rb") as file:
        if suffix not in (".zip", *_DECOMPRESSORS):
            yield suffix, file
            return
        try:
            if suffix == ".zip":
                archive = zipfile.ZipFile(file)
                entry = _find_table_entry(path, archive)
                check_size(path, entry.file_size)
                yield PurePosixPath(entry.filename).suffix.lower(), archive.open(entry)
            else:
                yield Path(path.stem).suffix.lower(), _DECOMPRESSORS[suffix](file)
        except _DECOMPRESSION_ERRORS as error:
            raise ValueError(f"{path} cannot be decompressed: {error}.") from None


def read_bytes(path: Path, stream: IO[bytes]) -> bytes:
    """Returns the whole content of `stream`, or raises ValueError if it exceeds `MAX_FILE_BYTES`."""
    stream.seek(0)
    content = stream.read(_MAX_UNCHECKED_BYTES)
    if len(content) < _MAX_UNCHECKED_BYTES:
        check_size(path, len(content))
        return content
    # A compressed file may not declare its size. Seeking measures it without keeping it in memory.
    stream.seek(MAX_FILE_BYTES)
    check_size(path, MAX_FILE_BYTES + len(stream.read(1)))
    stream.seek(0)
    return stream.read()


def read_or_map_bytes(path: Path, stream: IO[bytes]) -> bytes | mmap.mmap:
    """Returns the whole content of `stream`, memory-mapped if the file is large and not compressed."""
    if isinstance(stream, io.BufferedReader) and path.stat().st_size >= _MMAP_THRESHOLD_BYTES:
        return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    return read_bytes(path, stream)


def check_size(path: Path, byte_count: int) -> None:
    """Raises ValueError if `byte_count` exceeds `MAX_FILE_BYTES`."""
    if byte_count > MAX_FILE_BYTES:
        raise ValueError(f"{path} contains more than the limit of {MAX_FILE_BYTES / 1e9:.0f} GB.")


def _find_table_entry(path: Path, archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    """Returns the only entry with a table's suffix, or else the only entry."""
    entries = []
    for entry in archive.infolist():
        is_hidden = PurePosixPath(entry.filename).name.startswith(".")  # macOS adds such entries
        if not entry.is_dir() and not is_hidden:
            entries.append(entry)
    tables = [entry for entry in entries if entry.filename.lower().endswith(_TABLE_SUFFIXES)] or entries
    if len(tables) != 1:
        names = ", ".join(repr(entry.filename) for entry in tables[:10]) or "nothing"
        raise ValueError(f"{path} must contain one table, but contains {names}. Extract the one to read.")
    return tables[0]
