"""Stops compiling before XLA runs out of memory mappings, which would kill the process.

Each compilation keeps up to a few hundred mappings, TensorFlow frees none, and Linux limits their number.
"""

import logging
from pathlib import Path

logger = logging.getLogger(__name__)

_MAX_MAP_COUNT_PATH = Path("/proc/sys/vm/max_map_count")
_MAPS_PATH = Path("/proc/self/maps")
_RESERVED_MAPPINGS = (
    8000  # mappings that are reserved for one large compilation, and for the rest of the program
)

limit_reached = False


class CompileLimitError(Exception):
    """Aborts a compilation, so that its caller continues without XLA."""


def check_mmap_limit() -> None:
    """Raises `CompileLimitError` if another compilation might exceed the limit. Logs a warning once."""
    global limit_reached
    reason = "this process has compiled nearly as many programs as vm.max_map_count allows."
    if not limit_reached and _MAX_MAP_COUNT_PATH.exists():
        mapping_count = _MAPS_PATH.read_bytes().count(b"\n")
        limit_reached = mapping_count > int(_MAX_MAP_COUNT_PATH.read_text()) - _RESERVED_MAPPINGS
        if limit_reached:
            logger.warning("XLA is off for new shapes: %s", reason)
    if limit_reached:
        raise CompileLimitError(reason)
