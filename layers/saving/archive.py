"""The file format of models and checkpoints: an uncompressed zip of a JSON manifest and raw arrays."""

import contextlib
import json
import math
import os
import re
import uuid
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from fusetape.layers.saving import model_keys as keys

FORMAT_VERSION = 2
MAX_MANIFEST_BYTES = 256 * 2**20

# The zip header of the first entry, which is the manifest, followed by the manifest's format item.
_HEADER_PATTERN = re.compile(
    rf'PK.{{28}}{re.escape(keys.MANIFEST_ENTRY)}\{{"{keys.FORMAT}": "{keys.FORMAT_PREFIX}(\w+)"'.encode(),
    re.DOTALL,
)
_HEADER_BYTES = 100
# What zipfile, json and NumPy raise for malformed content.
_READ_ERRORS = (zipfile.BadZipFile, LookupError, ValueError, TypeError, EOFError, RuntimeError, OSError)


class DamagedFileError(ValueError):
    """A file is truncated, corrupted, or not in this format."""


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which is synced and renamed to `path` if the block succeeds."""
    if path.is_symlink():
        path = path.resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the directory {path.parent} does not exist.")
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:  # whose filename is the temporary path, or missing
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        temporary_path.unlink(missing_ok=True)


def detect_file_kind(path: Path) -> str | None:
    """Returns "model" or "checkpoint" according to the file's header, or None. The rest may be damaged."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        match = _HEADER_PATTERN.match(file.read(_HEADER_BYTES))
    return match[1].decode() if match else None


def write_archive(path: Path, kind: str, content: dict[str, Any], arrays: Sequence[np.ndarray]) -> None:
    """Atomically writes a file of the given `kind`, whose manifest includes the items of `content`."""
    header = {
        keys.FORMAT: keys.FORMAT_PREFIX + kind,
        keys.VERSION: FORMAT_VERSION,
        keys.ARRAY_LAYOUTS: [[array.dtype.name, array.shape] for array in arrays],
    }
    manifest = json.dumps(header | content)
    if len(manifest) > MAX_MANIFEST_BYTES:
        raise ValueError(
            f"The manifest of this {kind} has {len(manifest):,} bytes, which exceeds the limit of "
            f"{MAX_MANIFEST_BYTES >> 20} MB for loading. Store large arrays as weights."
        )
    with write_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        archive.writestr(keys.MANIFEST_ENTRY, manifest)
        for index, array in enumerate(arrays):
            raw_bytes = np.ascontiguousarray(array).reshape(-1).view("uint8")
            archive.writestr(keys.ARRAY_ENTRY_TEMPLATE.format(index=index), raw_bytes.data)


def read_archive(path: Path, kind: str) -> tuple[dict[str, Any], list[np.ndarray]]:
    """Returns the manifest and the arrays, without allocating more than the size of the file.

    Raises:
        DamagedFileError: The file is damaged, or is not of the given `kind`.
        ValueError: The file has a later format version.
    """
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                manifest = _read_manifest(archive, path.stat().st_size, kind)
                if manifest[keys.VERSION] <= FORMAT_VERSION:
                    layouts = enumerate(manifest[keys.ARRAY_LAYOUTS])
                    return manifest, [_read_array(archive, index, *layout) for index, layout in layouts]
        except _READ_ERRORS as error:
            raise DamagedFileError(f"{path} is damaged, or is not a fusetape {kind}: {error}") from None
    raise ValueError(
        f"{path} has format version {manifest[keys.VERSION]}, and this fusetape reads up to "
        f"{FORMAT_VERSION}. Upgrade fusetape to open it."
    )


def _read_manifest(archive: zipfile.ZipFile, file_size: int, kind: str) -> dict[str, Any]:
    if archive.getinfo(keys.MANIFEST_ENTRY).file_size > MAX_MANIFEST_BYTES:
        raise ValueError(f"its manifest exceeds the limit of {MAX_MANIFEST_BYTES >> 20} MB")
    if sum(entry.file_size for entry in archive.infolist()) > file_size:
        raise ValueError(f"it would unpack to more than its own size of {file_size:,} bytes")
    manifest: dict[str, Any] = json.loads(archive.read(keys.MANIFEST_ENTRY))
    if manifest[keys.FORMAT] != keys.FORMAT_PREFIX + kind:
        raise ValueError(f"it is a {manifest[keys.FORMAT]}")
    return manifest


def _read_array(archive: zipfile.ZipFile, index: int, dtype_name: str, shape: list[int]) -> np.ndarray:
    data = archive.read(keys.ARRAY_ENTRY_TEMPLATE.format(index=index))
    dtype = tf.as_dtype(dtype_name)
    expected_size = math.prod(shape) * dtype.size
    if len(data) != expected_size:
        raise ValueError(f"array {index} has {len(data)} bytes, but its shape {shape} needs {expected_size}")
    return np.frombuffer(data, dtype.as_numpy_dtype).reshape(shape)
