"""Tracks whether a loop's steps run under XLA and why, and logs each change."""

import logging
from collections.abc import Callable, Collection
from typing import TypeVar

from fusetape.kernels.xla.compile_limit import CompileLimitError
from fusetape.loops.engine import failures
from fusetape.loops.engine.options import EngineOptions
from fusetape.loops.engine.trace_cache import TraceCache

T = TypeVar("T")

logger = logging.getLogger(__name__)


class XlaStatus:
    """The state behind `Loop.jit_compiled`, `jit_reason` and `fallback_ops`.

    Attributes:
        is_enabled: Whether steps are compiled. Under "auto", a compile error makes it False.
    """

    def __init__(self, options: EngineOptions, trace_cache: TraceCache) -> None:
        self.is_enabled = bool(options.jit_compile) and not options.run_eagerly
        self._is_optional = options.jit_compile == "auto"
        self._trace_cache = trace_cache
        self._cache_version = trace_cache.version
        self._fallback_ops: set[str] = set()
        if options.jit_reason is not None:
            self._reason = options.jit_reason
        elif options.run_eagerly:
            self._reason = "run_eagerly is set."
        else:
            self._reason = f"jit_compile is {options.jit_compile!r}."

    @property
    def fallback_ops(self) -> list[str]:
        """The sorted op types that the current traces run on TensorFlow's kernels, between XLA regions."""
        return sorted(self._fallback_ops) if self.is_enabled else []

    @property
    def reason(self) -> str:
        """A sentence that lists the fallback ops, or else explains `is_enabled`."""
        if not self.fallback_ops:
            return self._reason
        return f"These ops run on TensorFlow's kernels, between XLA regions: {', '.join(self.fallback_ops)}."

    def record_fallback_ops(self, op_types: Collection[str]) -> None:
        """Adds the fallback ops of a new trace, and logs them if any is new."""
        if self._cache_version != self._trace_cache.version:  # the earlier traces were invalidated
            self._cache_version = self._trace_cache.version
            self._fallback_ops.clear()
        self._fallback_ops.update(op_types)
        self._log_reason_once(op_types)

    def disable_xla(self, error: Exception) -> bool:
        """Turns XLA off after the compile error `error`, and returns True, if the options allow that."""
        if isinstance(error, CompileLimitError):  # which has been logged already
            self.is_enabled = False
            self._reason = f"XLA is off: {error}"
            return True
        if not (self._is_optional and self.is_enabled):
            return False
        self.is_enabled = False
        self._reason = f"XLA is off: {failures.describe_compile_error(error)}"
        self._log_reason_once(["XLA is off"])
        return True

    def retry_without_xla(self, action: Callable[[], T]) -> T:
        """Returns `action()`, which is called again if a compile error turns XLA off."""
        try:
            return action()
        except (CompileLimitError, *failures.COMPILE_ERRORS) as error:
            if not self.disable_xla(error):
                raise
        return action()

    def _log_reason_once(self, topics: Collection[str]) -> None:
        """Logs `reason`, unless the loops that share the trace cache have logged all of `topics`."""
        logged_topics = self._trace_cache.logged_topics
        if not logged_topics.issuperset(topics):
            logged_topics.update(topics)
            logger.warning(self.reason)
