"""Checks whether a checkpoint directory would be rejected, without restoring or training anything."""

import contextlib
import contextvars
from collections.abc import Iterator

_is_active = contextvars.ContextVar("is_dry_run", default=False)


class _DryRunFinished(BaseException):
    """Ends a dry run. It is not an error, so `except Exception` must not catch it."""


@contextlib.contextmanager
def stop_after_checks() -> Iterator[None]:
    """Exits the block as soon as a run with a `checkpoint_dir` has passed its checks."""
    token = _is_active.set(True)
    try:
        with contextlib.suppress(_DryRunFinished):
            yield
    finally:
        _is_active.reset(token)


def stop_if_active() -> None:
    """Ends a dry run. A session calls this after its checks, and before it changes any state."""
    if _is_active.get():
        raise _DryRunFinished
