"""Summarizes values as short strings that are equal for equal values, in any process.

Checkpoints store these strings, so their exact text is part of the file format.
"""

import enum
import sys
from collections.abc import Hashable, Sequence
from types import FunctionType
from typing import Any

import numpy as np
import tensorflow as tf
import xxhash

from fusetape.kernels.types import TensorLike
from fusetape.layers.introspection import code_analysis, object_graph, tracking
from fusetape.layers.introspection.code_origin import has_fusetape_code, is_framework

# A longer text is truncated to its prefix and a hash.
_MAX_TEXT_LENGTH = 60
_TRUNCATED_PREFIX_LENGTH = 30
# A larger array is summarized by its checksum.
_MAX_LISTED_ELEMENTS = 4


def compute_checksum(array: TensorLike) -> str:
    """Returns the dtype and shape of `array`, and a hash of its elements."""
    array = np.asarray(array)
    elements = np.ascontiguousarray(array).reshape(-1)
    if array.dtype.hasobject:
        element_hash = xxhash.xxh3_64_hexdigest(repr(elements.tolist()).encode())
    else:
        element_hash = xxhash.xxh3_64_hexdigest(elements.view("uint8").data)
    return f"{array.dtype}{list(array.shape)} #{element_hash}"


def compute_digest(value: object) -> str:
    """Returns a hash of `repr(value)`, which must describe the value completely."""
    return _hash_text(repr(value))


def compute_fingerprint(value: Any) -> str:
    """Returns a summary of `value` itself. Its children in the object graph have separate fingerprints."""
    value = object_graph.unwrap_container(value)
    if tracking.is_variable(value):
        return f"a variable {tf.as_dtype(value.dtype).name}{list(value.shape)}"
    if tf.is_symbolic_tensor(value):
        return "a traced tensor"
    if isinstance(value, np.generic | np.ndarray | tf.Tensor) or is_dataframe(value):
        array = np.asarray(value)
        if array.size <= _MAX_LISTED_ELEMENTS:
            return repr(array.tolist())
        return compute_checksum(array)
    if isinstance(value, object_graph.SEQUENCE_TYPES):
        if object_graph.has_only_scalars(value):
            return _truncate_text(repr(list(value)))
        return f"a list of {len(value)}"
    if isinstance(value, dict | set | frozenset):
        keys = list(map(compute_fingerprint, value))
        if not isinstance(value, dict):  # code may depend on the order of a dict
            keys.sort()
        return _truncate_text("{" + ", ".join(keys) + "}")
    components = _get_component_tensors(value)
    if components is not None:
        component_fingerprints = list(map(compute_fingerprint, components))
        return f"{type(value).__name__} {compute_fingerprint(component_fingerprints)}"
    if tracking.is_dtype_policy(value):
        return str(value.name)
    if isinstance(value, FunctionType | type):
        return value.__name__
    if _is_described_by_repr(value):
        return _truncate_text(repr(value))
    return str(getattr(value, "__name__", type(value).__name__))


def compute_deep_fingerprint(value: Any) -> str:
    """Returns a summary of `value` and of all settings under it."""
    nodes = object_graph.walk_object_graph({"": value}, settings_only=True)
    return compute_fingerprint([compute_fingerprint(node.value) for node in nodes])


def compute_code_checksum(function: FunctionType) -> str:
    """Returns a hash of a function's bytecode, names and constants, independent of its line numbers."""
    summaries = []
    for code in code_analysis.iter_code_objects(function.__code__):
        constants = [compute_fingerprint(constant) for constant in code.co_consts]
        summaries.append((code.co_code, code.co_names, constants))
    return f"code {compute_digest(summaries)}"


def needs_code_checksum(value: object) -> bool:
    """Returns whether `value` is a function whose code is part of a run's configuration.

    The code of fusetape's wrappers around a user's function is not: it changes between releases.
    """
    if not isinstance(value, FunctionType):
        return False
    return not (is_framework(value.__module__) or has_fusetape_code(value))


def is_dataframe(value: Any) -> bool:
    """Returns whether `value` is a DataFrame or Series, whose elements no attribute references."""
    return hasattr(type(value), "to_numpy")


def _get_component_tensors(value: object) -> Sequence[object] | None:
    """Returns the tensors of a sparse or ragged tensor, a linear operator or a lookup table, or else None."""
    if isinstance(value, tf.SparseTensor | tf.RaggedTensor | tf.IndexedSlices | tf.linalg.LinearOperator):
        return list(tf.nest.flatten(value, expand_composites=True))
    if isinstance(value, tf.lookup.StaticHashTable | tf.lookup.experimental.MutableHashTable):
        with tf.init_scope():
            if not value.size():
                return np.array([]), np.array([])
            keys, values = map(np.asarray, value.export())
        return np.sort(keys), values[np.argsort(keys)]
    return None


def _is_described_by_repr(value: Any) -> bool:
    """Returns whether `value` is an enum member, or an immutable standard object with an informative repr."""
    if isinstance(value, enum.Enum):
        return True
    is_standard_type = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    if not (is_standard_type or isinstance(value, np.dtype | tf.DType | tf.TensorShape)):
        return False
    if object_graph.get_children(value) or not isinstance(value, Hashable | slice):
        return False
    return not repr(value).startswith("<")


def _truncate_text(text: str) -> str:
    if len(text) <= _MAX_TEXT_LENGTH:
        return text
    return f"{text[:_TRUNCATED_PREFIX_LENGTH]}... {_hash_text(text)}"


def _hash_text(text: str) -> str:
    return "#" + xxhash.xxh3_64_hexdigest(text.encode(errors="replace"))
