"""Caches what was traced over a set of objects, until any of them is mutated."""

import threading
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

from fusetape.kernels.xla import private
from fusetape.layers.introspection.mutations import ObjectGraphSnapshot

T = TypeVar("T")


class TraceCache:
    """A cache of programs. Loops over one model share it, so that one's tracing is no mutation to another.

    Attributes:
        roots: By name, the Python objects that the traces read: models, optimizers, losses and steps.
        logged_topics: The fallback ops and other topics for which the loops have logged a warning.
        version: The number of times that the cache has been invalidated.
    """

    def __init__(self, roots: Mapping[str, object]) -> None:
        self.roots = roots
        self.logged_topics: set[str] = set()
        self.version = 0
        self._entries: dict[Hashable, Any] = {}
        self._snapshot: ObjectGraphSnapshot | None = None
        self._lock = threading.RLock()  # a Dataset is checked against the model on its reader's thread

    def get_or_create(self, key: Hashable, create_value: Callable[[], T]) -> T:
        """Returns the entry for `key`. A change by `create_value`, such as a build, is no mutation."""
        with self._lock:
            if key not in self._entries:
                value = self.create_uncached(create_value)
                self._entries[key] = value
            return self._entries[key]

    def create_uncached(self, create_value: Callable[[], T]) -> T:
        """Returns `create_value()` without storing it. Its changes to the roots invalidate no entry.

        It runs as if on one device, whatever distribution strategy the roots have.
        """
        with self._lock, private.use_primary_copies():
            self.invalidate_if_mutated()  # or the next snapshot would hide a mutation from older entries
            value = create_value()
            self._snapshot = ObjectGraphSnapshot(self.roots)
            return value

    def invalidate_if_mutated(self) -> None:
        """Drops every entry if an object under the roots was mutated since the last one was created."""
        with self._lock:
            if self._snapshot is not None and self._snapshot.has_changed():
                self._entries = {}
                self._snapshot = None
                self.version += 1
