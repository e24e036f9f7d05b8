"""Reads .npz files and MNIST-style directories of IDX files."""

import gzip
import math
import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np

MAX_ARRAY_BYTES = 8 * 10**9

_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_CORRUPT_FILE_ERRORS = (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, struct.error)

# The words in an array's name that decide its role and its split.
_INPUT_WORDS = {"x", "images", "data", "features"}
_LABEL_WORDS = {"y", "labels", "target", "targets"}
_TEST_WORDS = {"test", "t10k"}
_IGNORED_WORDS = {"names", "val", "valid", "validation"}

ArraySplits = dict[str, dict[str, np.ndarray]]  # "train" and "test", each with "x" and optionally "y"


def read_arrays(path: Path) -> ArraySplits:
    """Returns the inputs and labels of each split that `path` contains."""
    try:
        arrays = _read_idx_directory(path) if path.is_dir() else _read_npz(path)
    except _CORRUPT_FILE_ERRORS as error:
        raise ValueError(f"{path} is corrupt or truncated: {error}.") from None
    splits = _group_by_split(path, arrays)
    if not splits or not all("x" in split for split in splits.values()):
        names = ", ".join(arrays) or "none"
        raise ValueError(
            f"{path} must contain x_train and y_train, x and y, or IDX images and labels. Found: {names}."
        )
    for name, split in splits.items():
        x = split["x"]
        if x.dtype.kind not in "biuf" or not x.ndim or not x.size:
            raise ValueError(
                f"The {name} inputs in {path} must be rows of numbers, but are {x.dtype} of shape {x.shape}."
            )
        if "y" in split and split["y"].shape[:1] != x.shape[:1]:
            raise ValueError(f"{path} has {len(x):,} {name} rows, but labels of shape {split['y'].shape}.")
    return splits


def _group_by_split(path: Path, arrays: dict[str, np.ndarray]) -> ArraySplits:
    splits: ArraySplits = {}
    for name, array in arrays.items():
        words = set(name.lower().replace("-", "_").replace(".", "_").split("_"))
        if words & _IGNORED_WORDS or not words & (_INPUT_WORDS | _LABEL_WORDS):
            continue
        role = "x" if words & _INPUT_WORDS else "y"
        split_name = "test" if words & _TEST_WORDS else "train"
        split = splits.setdefault(split_name, {})
        if role in split and not np.array_equal(split[role], array):
            raise ValueError(f"{path} has two arrays for {role}_{split_name}, one named {name}. Remove one.")
        split[role] = array
    return splits


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(path) as archive:
        _check_array_size(path, sum(entry.file_size for entry in archive.infolist()))
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)
    except ValueError as error:
        raise ValueError(f"{path} must contain plain arrays of numbers or text: {error}.") from None


def _read_idx_directory(directory: Path) -> dict[str, np.ndarray]:
    arrays = {}
    for path in sorted(directory.iterdir()):
        if "idx" in path.name.lower() and path.is_file() and not path.name.startswith("."):
            arrays[path.name] = _read_idx(path)
    return arrays


def _read_idx(path: Path) -> np.ndarray:
    stream = gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # noqa: SIM115
    with stream:
        magic, dtype_code, rank = struct.unpack(">HBB", stream.read(4))
        if magic != 0 or dtype_code not in _IDX_DTYPES:
            raise ValueError(f"{path} is not an IDX file.")
        shape = struct.unpack(f">{rank}I", stream.read(4 * rank))
        dtype = np.dtype(_IDX_DTYPES[dtype_code])
        byte_count = math.prod(shape) * dtype.itemsize
        _check_array_size(path, byte_count)
        content = stream.read(byte_count + 1)
    if len(content) != byte_count:
        raise ValueError(f"{path} is corrupt or truncated: its header declares {byte_count:,} bytes of data.")
    array = np.frombuffer(content, dtype).reshape(shape)
    return array.astype(dtype.newbyteorder("="), copy=False)


def _check_array_size(path: Path, byte_count: int) -> None:
    if byte_count > MAX_ARRAY_BYTES:
        raise ValueError(
            f"{path} contains {byte_count / 1e9:.1f} GB, and the limit is {MAX_ARRAY_BYTES / 1e9:.0f} GB."
        )
