"""Compares a model with a copy recreated from its constructor arguments, so that saving keeps its mutations.

An *edit* is one encoded difference: `[path, value]` assigns an attribute or item, and `[path]` deletes it.
"""

import collections
import copy
import functools
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

import tensorflow as tf

from fusetape.kernels.activations.registry import NamedActivation
from fusetape.layers.core.layer import Layer
from fusetape.layers.introspection import object_graph, tracking
from fusetape.layers.introspection.fingerprints import compute_code_checksum, compute_fingerprint
from fusetape.layers.introspection.object_graph import ObjectPath
from fusetape.layers.saving.config import Decoder, Encoder

_MISSING = object()


class Difference(NamedTuple):
    """The model has `value` at `path`, and its copy has something else."""

    path: ObjectPath
    value: Any


class ModelDiff:
    """Traverses a model and its copy in parallel.

    Attributes:
        differences: The outermost values in which they differ.
        counterparts: The copy's module or variable, by the id of the model's.
        variables: Each tf.Variable of the model that has a counterpart, by path.
    """

    def __init__(self, model: Layer, model_copy: Layer) -> None:
        self.counterparts: dict[int, Any] = {}
        self.variables: dict[ObjectPath, tf.Variable] = {}
        self._paths: dict[int, ObjectPath] = {}
        self.differences = list(self._iter_differences(model, model_copy))

    def encode_difference(self, difference: Difference) -> list[Any]:
        """Returns the edit as JSON. A module or variable with a counterpart is encoded as its path."""
        path, value = difference
        try:
            if not all(isinstance(key, str | int) for key in path):
                raise TypeError("Its key is neither a string nor an integer.")
            if value is _MISSING:
                return [path]
            return [path, Encoder(self._paths).encode(value)]
        except (TypeError, ValueError) as error:
            raise type(error)(f"Cannot save {format_model_path(path)}. {error}") from None

    def _iter_differences(self, model: Layer, model_copy: Layer) -> Iterator[Difference]:
        queue: collections.deque[tuple[ObjectPath, Any, Any]] = collections.deque([((), model, model_copy)])
        visited_pairs: dict[tuple[int, int], object] = {}  # keeps each pair alive, so its ids are not reused
        counterpart_ids: set[int] = set()
        while queue:
            path, original, copied = queue.popleft()
            pair = (object_graph.unwrap_container(original), object_graph.unwrap_container(copied))
            pair_ids = (id(pair[0]), id(pair[1]))
            if pair_ids in visited_pairs or _needs_no_comparison(*pair):
                continue
            has_identity = tracking.is_module(original) or tracking.is_variable(original)
            is_paired_elsewhere = id(original) in self.counterparts or id(copied) in counterpart_ids
            if (has_identity and is_paired_elsewhere) or not _are_shallowly_equal(*pair):
                yield Difference(path, original)
                continue
            visited_pairs[pair_ids] = pair
            if has_identity:
                self.counterparts[id(original)] = copied
                self._paths[id(original)] = path
                counterpart_ids.add(id(copied))
            if isinstance(original, tf.Variable):
                self.variables[path] = original
            queue.extend(_iter_child_pairs(path, *pair))


def apply_edits(model: Layer, edits: list[list[Any]]) -> None:
    """Applies the results of `ModelDiff.encode_difference` to `model`."""
    # All values are decoded first, since their path references are relative to the unedited model.
    values = []
    for _, *encoded_value in edits:
        if encoded_value:
            decoder = Decoder(functools.partial(_get_at_path, model))
            values.append(decoder.decode(encoded_value[0]))
        else:
            values.append(_MISSING)
    for edit, value in zip(edits, values, strict=True):
        _set_at_path(model, tuple(edit[0]), value)


def format_model_path(path: ObjectPath) -> str:
    """Returns a path from the model in Python syntax, such as `model.layers[1].rate`."""
    return object_graph.format_path(("model", *path))


def _get_at_path(model: Layer, path: ObjectPath) -> Any:
    """Returns the setting at `path` or `_MISSING`. Raises ValueError if the path enters code."""
    value = model
    for key in path:
        if isinstance(value, FunctionType | type) or str(key).startswith("__"):
            raise ValueError(f"{format_model_path(path)} is part of the code, which is not saved.")
        value = object_graph.get_children(value, settings_only=True).get(key, _MISSING)
    return value


def _set_at_path(model: Layer, path: ObjectPath, value: object) -> None:
    """Assigns `value` at `path`, or deletes the attribute there if `value` is `_MISSING`."""
    _get_at_path(model, path)  # validates the path
    parent_path = path[:-1]
    parent = _get_at_path(model, parent_path)
    key = path[-1]
    if not (tracking.is_module(parent) or tracking.is_variable(parent)):
        # Any other parent is replaced with a copy, since a constructor may have taken it from a global.
        _set_at_path(model, parent_path, _copy_with_child(parent, key, value))
    elif value is _MISSING:
        delattr(parent, key)
    else:
        setattr(parent, key, value)


def _copy_with_child(parent: Any, key: Any, value: object) -> object:
    if isinstance(parent, tuple):
        items = [value if index == key else item for index, item in enumerate(parent)]
        return parent._make(items) if hasattr(parent, "_make") else tuple(items)
    parent = copy.copy(object_graph.unwrap_container(parent))
    if isinstance(parent, dict | list | collections.deque):
        parent[key] = value
    elif value is _MISSING:
        object.__delattr__(parent, key)  # unlike `delattr` and `setattr`, these work on a frozen dataclass
    else:
        object.__setattr__(parent, key, value)
    return parent


def _iter_child_pairs(
    path: ObjectPath, original: object, copied: object
) -> Iterator[tuple[ObjectPath, Any, Any]]:
    """Yields the path and both values of each setting that either object has."""
    original_children = object_graph.get_children(original, settings_only=True)
    copied_children = object_graph.get_children(copied, settings_only=True)
    for key in {**original_children, **copied_children}:
        if key != "__class__":
            yield (*path, key), original_children.get(key, _MISSING), copied_children.get(key, _MISSING)


def _needs_no_comparison(original: object, copied: object) -> bool:
    if original is copied:
        return True
    # A function that was registered after its layer was constructed is loaded by its registered name.
    if isinstance(copied, NamedActivation) and copied.function is original:
        return True
    return object_graph.is_traced_output(original) or object_graph.is_traced_output(copied)


def _are_shallowly_equal(original: object, copied: object) -> bool:
    """Returns whether two values are equal, apart from their children in the object graph."""
    if original is _MISSING or copied is _MISSING:
        return False
    if compute_fingerprint(original) != compute_fingerprint(copied):
        return False
    if isinstance(original, FunctionType) and isinstance(copied, FunctionType):
        return compute_code_checksum(original) == compute_code_checksum(copied)
    if isinstance(original, tf.Variable) and isinstance(copied, tf.Variable):
        return bool(original.trainable == copied.trainable)
    return isinstance(original, tf.Tensor) == isinstance(copied, tf.Tensor)
