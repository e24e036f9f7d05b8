"""Validates data and arguments in NumPy, because XLA drops assertions and clamps invalid indices."""

import mmap
import numbers
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

from fusetape.kernels.types import Nest
from fusetape.layers.core.inputs import map_arrays

_BLOCK_BYTES = 2**23
_MAX_THREADS = 8
# The dtype of an array that was a float64 tensor. Its metadata survives slicing, batching and streaming.
KEPT_FLOAT64 = np.dtype(np.float64, metadata={"was_tensor": True})


def validate_integer(name: str, value: Any, minimum: int) -> int:
    """Returns the argument `name` as an int.

    Raises:
        TypeError: `value` is not an integer, or is a bool.
        ValueError: `value` is less than `minimum`.
    """
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer. Received: {name}={value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}. Received: {name}={value}.")
    return int(value)


def validate_row_indices(name: str, value: Any, row_count: int) -> np.ndarray:
    """Returns the argument `name`, which is row indices or a boolean mask, as int64 row indices.

    Raises:
        ValueError: `value` selects no row, or is neither indices below `row_count` nor a mask of that length.
    """
    indices = np.asarray(value)
    if indices.dtype == bool and indices.shape == (row_count,):
        indices = np.flatnonzero(indices)
    if not indices.size:
        raise ValueError(f"{name} has no rows. It must select at least one.")
    if indices.ndim != 1 or indices.dtype.kind not in "iu":
        received = f"an array of dtype {indices.dtype} and shape {indices.shape}"
    elif indices.min() < 0 or indices.max() >= row_count:
        received = f"indices from {indices.min()} to {indices.max()}"
    else:
        return indices.astype(np.int64)
    raise ValueError(
        f"{name} must be row indices from 0 to {row_count - 1}, or a mask of {row_count} booleans. "
        f"Received: {received}."
    )


def to_arrays(data: Nest) -> Any:
    """Returns `data` with NumPy arrays of numbers or strings as leaves. Arrays and tensors are not copied."""
    return map_arrays(_to_array, data)


def iter_named_arrays(data: Any, name: str = "data") -> Iterator[tuple[str, np.ndarray]]:
    """Yields each array in `data` after its path, such as `data[0]`. A named tuple's field starts a path."""
    if hasattr(data, "_fields"):
        for field, item in data._asdict().items():
            yield from iter_named_arrays(item, field)
    elif isinstance(data, Mapping):
        for key, item in data.items():
            yield from iter_named_arrays(item, f"{name}[{key!r}]")
    elif isinstance(data, list | tuple):
        for index, item in enumerate(data):
            yield from iter_named_arrays(item, f"{name}[{index}]")
    elif data is not None:
        yield name, data


def count_rows(data: Nest, name: str = "data") -> int:
    """Returns the length of the arrays in `data`.

    Raises:
        ValueError: An array is a scalar, the lengths differ, or they are 0.
    """
    lengths = {}
    for path, array in iter_named_arrays(data, name):
        if not array.ndim:
            raise ValueError(f"{path} is a scalar. It must have a leading axis of rows.")
        lengths[path] = len(array)
    if len(set(lengths.values())) > 1:
        formatted_lengths = ", ".join(f"{path} has {length}" for path, length in lengths.items())
        raise ValueError(f"The arrays must have the same number of rows, but {formatted_lengths}.")
    if not any(lengths.values()):
        raise ValueError("The data has no rows.")
    return max(lengths.values())


def check_all_finite(data: Nest, name: str = "data") -> None:
    """Raises ValueError for the first row of `data` with a NaN or an infinity."""
    for path, array in iter_named_arrays(data, name):
        if array.dtype.kind in "iubO":
            continue
        row_index = find_first_invalid_row(array, _is_nonfinite)
        if row_index is not None:
            description = "NaN" if np.isnan(array[row_index]).any() else "an infinite value"
            raise ValueError(
                f"{path} holds {description} in row {row_index}. Impute the value, drop the row, or pass "
                "`check_finite=False`."
            )


def find_first_invalid_row(array: np.ndarray, is_invalid: Callable[[np.ndarray], np.ndarray]) -> int | None:
    """Returns the index of the first row with an element for which `is_invalid` is True, or None.

    It searches block by block, so that temporary arrays stay small.
    """
    row_bytes = max(1, array[:1].nbytes)
    rows_per_block = max(1, _BLOCK_BYTES // row_bytes)

    def search_block(start: int) -> int | None:
        invalid_mask = is_invalid(array[start : start + rows_per_block])
        release_mapped_pages(array)
        if not invalid_mask.any():
            return None
        return start + int(np.argwhere(invalid_mask)[0, 0])

    if len(array) <= rows_per_block:
        return search_block(0)
    thread_count = min(_MAX_THREADS, os.cpu_count() or 1)
    with ThreadPoolExecutor(thread_count) as executor:
        row_indices = executor.map(search_block, range(0, len(array), rows_per_block))
        return next((row_index for row_index in row_indices if row_index is not None), None)


def is_memory_mapped(array: np.ndarray) -> bool:
    """Returns whether `array` is a view of a memory-mapped file."""
    return isinstance(array, np.memmap) and array.filename is not None


def release_mapped_pages(array: Any) -> None:
    """Drops the resident pages of a memory-mapped array, so that reading it does not grow the process."""
    # In copy-on-write mode, "c", that would discard the user's modifications.
    if is_memory_mapped(array) and array.mode != "c" and hasattr(mmap, "MADV_DONTNEED"):
        array._mmap.madvise(mmap.MADV_DONTNEED)


def _is_nonfinite(block: np.ndarray) -> np.ndarray:
    is_finite = np.isfinite(block)
    return np.logical_not(is_finite, out=is_finite)


def _to_array(value: Any) -> np.ndarray:
    if isinstance(value, tf.RaggedTensor | tf.SparseTensor):
        raise TypeError(
            f"The data must be dense arrays. Received: a {type(value).__name__}. Convert it first."
        )
    if np.ma.is_masked(value):
        raise ValueError("The data is a masked array with missing values. Impute them, or drop those rows.")
    array = value if isinstance(value, np.memmap) else np.asarray(value)
    if tf.is_tensor(value) and array.dtype == np.float64:
        return array.view(KEPT_FLOAT64)
    if array.dtype == object and _is_numeric_dataframe(value):
        array = value.to_numpy(float, na_value=np.nan)  # its columns mix booleans with numbers
    if _is_string_array(array):
        return array.astype(object, copy=False)
    if array.dtype.kind not in "biufc" and array.dtype != tf.bfloat16.as_numpy_dtype:
        raise TypeError(
            "The data must be arrays of numbers or of strings. "
            f"Received: a {type(value).__name__} of dtype {array.dtype}."
        )
    return array


def _is_numeric_dataframe(value: Any) -> bool:
    return hasattr(value, "columns") and all(dtype.kind in "biuf" for dtype in value.dtypes)


def _is_string_array(array: np.ndarray) -> bool:
    if array.dtype == object:
        return set(map(type, array.flat)) <= {str, bytes}
    return array.dtype.kind in "SU"
