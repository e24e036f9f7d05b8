"""Reads the table or the arrays that --data names."""

import dataclasses
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
from absl.flags import FlagValues

from fusetape.scripts.readers.array_files import read_arrays
from fusetape.scripts.readers.files import check_size
from fusetape.scripts.readers.table import Column, ExpectedSchema, Table
from fusetape.scripts.readers.table_files import read_table

DIGITS_PATH = Path(__file__).parents[1] / "data" / "digits.npz"

_BLOCK_BYTES = 2**24


@dataclasses.dataclass
class DataSource:
    """A table, or an array of inputs with its labels as a table of one column, "label"."""

    table: Table
    array: np.ndarray | None = None
    test_row_count: int = 0  # the trailing rows that the file itself marks as the test split

    def __len__(self) -> int:
        if self.array is None:
            return len(self.table)
        return len(self.array)

    @property
    def file_row_count(self) -> int:
        """The number of rows in the file, including skipped ones."""
        if self.table.row_mask is None:
            return len(self)
        return len(self.table.row_mask)

    @property
    def row_indices(self) -> np.ndarray:
        """The index of each row among the rows of the file."""
        if self.table.row_mask is None:
            return np.arange(len(self))
        return np.flatnonzero(self.table.row_mask)


def get_data_path(flags: FlagValues) -> Path:
    """Returns the path in --data, or that of the bundled digits."""
    if flags.data is None:
        return DIGITS_PATH
    return Path(flags.data).expanduser()


def is_array_path(path: Path) -> bool:
    """Returns whether `path` names images or other arrays instead of a table."""
    return path.is_dir() or path.suffix.lower() == ".npz"


def read_pipe(path: Path) -> bytes | None:
    """Returns the content of `path` if it is a pipe, which can be read only once, and None otherwise."""
    if path.is_file() or path.is_dir():
        return None
    content = bytearray()
    with path.open("rb") as pipe:
        while block := pipe.read(_BLOCK_BYTES):
            content += block
            check_size(path, len(content))
    return bytes(content)


def read_source(
    flags: FlagValues, schema: ExpectedSchema, for_training: bool, piped: bytes | None = None
) -> DataSource:
    """Reads --data.

    Args:
        flags: The parsed flags.
        schema: What is known of a table before it is read.
        for_training: If False, only the test split is read of arrays that have one.
        piped: The result of `read_pipe`, if the caller has already consumed the pipe.
    """
    path = get_data_path(flags)
    check_size(path, path.stat().st_size)
    if is_array_path(path):
        return _read_array_source(path, for_training)
    if piped is None:
        piped = read_pipe(path)
    table = read_table(path, schema, flags.encoding, flags.sheet, piped)
    if schema.normalizes_width:
        table.normalize_cells()
    return DataSource(table)


def compute_checksum(path: Path, piped: bytes | None = None) -> str:
    """Returns the CRC-32 of a file, of the IDX files in a directory, or of the `piped` content."""
    checksum = zlib.crc32(piped or b"")
    files = [path]
    if path.is_dir():
        files = sorted(path.glob("*[iI][dD][xX]*"))
    for file in filter(Path.is_file, files):
        check_size(file, file.stat().st_size)
        with file.open("rb") as stream:
            while block := stream.read(_BLOCK_BYTES):
                checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x}"


def _read_array_source(path: Path, for_training: bool) -> DataSource:
    splits_by_name = read_arrays(path)
    splits = [splits_by_name[name] for name in ("train", "test") if name in splits_by_name]
    if not for_training:
        splits = splits[-1:]
    shapes = [split["x"].shape[1:] for split in splits]
    if shapes[0] != shapes[-1]:
        raise ValueError(
            f"The training rows of {path} have shape {shapes[0]}, but the test rows {shapes[1]}."
        )
    columns = []
    if all("y" in split for split in splits):
        labels = np.concatenate([_flatten_labels(path, split["y"]) for split in splits])
        columns.append(Column("label", pa.chunked_array([labels]), lambda row: f"{path}, row {row + 1}"))
    inputs = np.concatenate([split["x"] for split in splits])
    if inputs.ndim == 1:
        inputs = inputs[:, None]
    source = DataSource(Table(columns), inputs)
    if len(splits) > 1:
        source.test_row_count = len(splits[1]["x"])
    return source


def _flatten_labels(path: Path, labels: np.ndarray) -> np.ndarray:
    """Returns one value for each row, in a dtype that Arrow accepts. One-hot rows become class indices."""
    if labels.size == len(labels):
        if labels.dtype.kind in "bSU":
            return labels.ravel().astype(str)
        return labels.ravel().astype(labels.dtype.newbyteorder("="))
    if labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        return np.asarray(labels.argmax(1))
    raise ValueError(
        f"The labels in {path} have shape {labels.shape}, but each must be one value or one one-hot vector."
    )
