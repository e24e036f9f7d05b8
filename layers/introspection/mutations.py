"""Detects whether any object that is reachable from some roots has been mutated."""

import itertools
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from fusetape.layers.introspection import fingerprints, object_graph

_MISSING = object()


class ObjectGraphSnapshot:
    """Every reference under `roots`, flattened so that one pass in C confirms that none has changed."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        parents: dict[int, _ParentSnapshot] = {}
        self._array_fingerprints: dict[int, tuple[Any, str]] = {}
        self._sets: list[tuple[set[object], set[object]]] = []  # each with a copy
        for path, parent, value in object_graph.walk_object_graph(roots):
            if id(parent) not in parents:
                parents[id(parent)] = _ParentSnapshot(parent)
            parents[id(parent)].children[path[-1]] = value
            if type(value) in object_graph.SCALAR_TYPES:
                continue
            if isinstance(value, set):
                self._sets.append((value, set(value)))
            elif isinstance(value, np.ndarray) or fingerprints.is_dataframe(value):
                self._array_fingerprints[id(value)] = value, fingerprints.compute_fingerprint(value)
            elif isinstance(value, (dict, *object_graph.SEQUENCE_TYPES)):  # an empty one is nobody's parent
                container = object_graph.unwrap_container(value)
                parents.setdefault(id(container), _ParentSnapshot(container))
        self._parents = [parent for parent in parents.values() if not isinstance(parent.value, tuple)]
        self._views = [view for parent in self._parents for view in parent.create_views()]
        self._record_references()

    def has_changed(self) -> bool:
        """Returns whether a reference, a set or an array's content differs from the snapshot."""
        if any(itertools.starmap(operator.ne, self._sets)):
            return True
        for array, fingerprint in self._array_fingerprints.values():
            if fingerprints.compute_fingerprint(array) != fingerprint:
                return True
        references = itertools.chain.from_iterable(self._views)
        has_same_lengths = list(map(len, self._views)) == self._lengths
        if has_same_lengths and all(map(operator.is_, references, self._references)):
            return False
        if any(parent.has_changed() for parent in self._parents):
            return True
        self._record_references()  # only bookkeeping changed, or a value was replaced by an equal one
        return False

    def _record_references(self) -> None:
        self._lengths = list(map(len, self._views))
        self._references = list(itertools.chain.from_iterable(self._views))


class _ParentSnapshot:
    """An object, and the children that the traversal visited. Iterating it yields their current values."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.children: dict[Any, Any] = {}

    def create_views(self) -> list[Any]:
        """Returns live views of the object's references, built-in ones where possible, and records them."""
        value = self.value
        self._has_all_children = len(self.children) == len(object_graph.get_children(value))
        self._views: list[Any] = [self]
        if isinstance(value, dict):
            self._views = [value.keys(), value.values()]
        elif isinstance(value, object_graph.SEQUENCE_TYPES):
            self._views = [value]
        elif self._has_all_children and object_graph.stores_children_in_dict(value):
            self._views = [vars(value).values()]
        self._references = list(itertools.chain(*self._views))
        return self._views

    def has_changed(self) -> bool:
        previous = self._references
        current = list(itertools.chain(*self._views))
        self._references = current
        if len(previous) == len(current) and all(map(operator.is_, previous, current)):
            return False
        children = object_graph.get_children(self.value)
        if self._has_all_children and list(children) != list(self.children):
            return True
        return not all(
            _is_equivalent(child, children.get(key, _MISSING)) for key, child in self.children.items()
        )

    def __len__(self) -> int:
        return len(self.children)

    def __iter__(self) -> Iterator[Any]:
        children = object_graph.get_children(self.value)
        return (children.get(key, _MISSING) for key in self.children)


def _is_equivalent(previous: object, current: object) -> bool:
    if previous is current:
        return True
    if type(previous) in object_graph.SCALAR_TYPES:
        return type(current) is type(previous) and current == previous
    # A tensor that `call` leaves on its layer, such as attention weights, is an output and not a setting.
    if not object_graph.is_traced_output(previous):
        return False
    return all(isinstance(leaf, tf.Tensor) for leaf in tf.nest.flatten(current))
