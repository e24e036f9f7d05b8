"""The environment variables and paths that several benchmarks use."""

import os
import sys
from pathlib import Path

from harness import Implementation

SEED = int(os.environ.get("FUSETAPE_SEED", 0))  # from which model sizes are sampled
CLI_PATH = str(Path(sys.executable).with_name("fusetape"))


def remove_skipped(implementations: dict[str, Implementation]) -> dict[str, Implementation]:
    """Returns `implementations` without the names in the comma-separated `FUSETAPE_SKIP`."""
    skipped_names = os.environ.get("FUSETAPE_SKIP", "").split(",")
    return {name: value for name, value in implementations.items() if name not in skipped_names}


def add_examples_to_path() -> None:
    """Makes the programs in examples/ importable."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
