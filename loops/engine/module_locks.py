"""Lets one thread at a time trace a module, whose attributes are patched for the duration of a trace."""

import contextlib
import threading
from collections.abc import Iterator

from fusetape.layers.introspection import tracking

_owners: dict[int, int] = {}  # maps the id of a locked module to the id of its thread
_released = threading.Condition()


@contextlib.contextmanager
def lock_modules(state: object) -> Iterator[None]:
    """Waits until no other thread has locked a module of `state`, and locks them all. It is reentrant."""
    thread = threading.get_ident()
    modules = {id(module): module for module in tracking.iter_modules(state)}
    with _released:
        _released.wait_for(lambda: all(_owners.get(key, thread) == thread for key in modules))
        acquired = modules.keys() - _owners.keys()
        _owners.update(dict.fromkeys(acquired, thread))
    try:
        yield
    finally:
        with _released:
            for key in acquired:
                del _owners[key]
            _released.notify_all()
