"""The differences between a saved run and the run that resumes it, and how they are reported."""

import itertools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

logger = logging.getLogger(__name__)


class Difference(NamedTuple):
    """One entry in which two runs differ.

    Attributes:
        key: The key of a signature entry, or the name of a group of variables.
        saved: The value in the checkpoint.
        current: The value in the run that resumes.
        is_fatal: Whether `allow_changes` cannot apply the change either.
        consequence: What resuming does about it, if that is more than to use `current`.
    """

    key: str
    saved: object
    current: object
    is_fatal: bool = False
    consequence: str = ""

    def __str__(self) -> str:
        saved = self.saved
        current = self.current
        if isinstance(saved, list) and isinstance(current, list):
            pairs = itertools.zip_longest(saved, current)
            saved, current = next(pair for pair in pairs if pair[0] != pair[1])
        name = self.key.partition(" (#")[0]  # the key of the computation ends in a digest of the library
        return f"{name}: {saved} in the checkpoint, {current} in this run"


def check_differences(differences: Sequence[Difference], directory: Path, allow_changes: bool) -> None:
    """Raises ValueError for a fatal difference, and for any other unless `allow_changes` is set."""
    for difference in differences:
        if difference.is_fatal:
            raise ValueError(
                f"{directory} holds a different run. Mismatch in {difference}. `allow_changes` does not "
                "cover this. Pass another `checkpoint_dir`; `loops.restore_weights` can load these weights."
            )
    if differences and not allow_changes:
        raise ValueError(
            f"{directory} holds a different run. Mismatch in {differences[0]}. Pass another "
            "`checkpoint_dir`, or `allow_changes=True` to continue the saved run with this change."
        )


def log_differences(differences: Sequence[Difference], directory: Path) -> None:
    """Logs one warning that lists all `differences`, if there are any."""
    if differences:
        lines = [f"\n  {difference}. {difference.consequence}".rstrip() for difference in differences]
        logger.warning("The run in %s continues with these changes:%s", directory, "".join(lines))
