"""A change to TensorFlow's process-wide state that lasts while any thread needs it."""

import threading
from collections.abc import Callable


class SharedPatch:
    """A reentrant context manager. The first entry calls `apply`, and the last exit calls `revert`."""

    def __init__(self, apply: Callable[[], None], revert: Callable[[], None]) -> None:
        self._apply = apply
        self._revert = revert
        self._entry_count = 0
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if not self._entry_count:
                self._apply()
            self._entry_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if not self._entry_count:
                self._revert()
