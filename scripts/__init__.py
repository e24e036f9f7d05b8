"""The `fusetape` command-line tool, and `run_app`, which gives a user's script the same commands."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fusetape.scripts.app import run_app
    from fusetape.scripts.experiment import Experiment

__all__ = ["Experiment", "run_app"]

_MODULE_NAMES = {"Experiment": "experiment", "run_app": "app"}


def __getattr__(name: str) -> Any:
    """Imports a public name on first use, since `fusetape` checks its flags before it needs TensorFlow."""
    if name not in _MODULE_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_NAMES[name]}"), name)
