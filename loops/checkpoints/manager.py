"""Lists, loads, writes and deletes the checkpoint files of one run."""

import contextlib
import itertools
import re
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np

from fusetape.layers.saving import archive

# The interval between checkpoints is this multiple of the time that the last one took to save.
_INTERVAL_PER_SAVE_TIME = 40
# The lower bound of that interval.
_MIN_INTERVAL_SECONDS = 0.5

_FILE_NAME = re.compile(r"checkpoint-\d{6,}\.fusetape")


@contextlib.contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Creates and locks `directory`. The operating system releases the lock if the process dies.

    Raises:
        ValueError: Another process holds the lock.
    """
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(directory / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(
            f"Another process is using {directory}. Wait for it to exit, or choose another directory."
        ) from None
    with lock:
        yield


class Checkpoint(NamedTuple):
    """The content of one checkpoint file."""

    manifest: dict[str, Any]
    arrays: list[np.ndarray]


class CheckpointManager:
    """Keeps the two latest checkpoints in a directory, and writes each atomically."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._last_valid_path: Path | None = None
        self._next_save_time = time.monotonic() + _MIN_INTERVAL_SECONDS

    def load_latest(self) -> Checkpoint | None:
        """Returns the latest undamaged checkpoint, or None if the directory has no checkpoint.

        Raises:
            DamagedFileError: Every checkpoint is damaged.
        """
        while True:
            # A reader without the lock lists the files again if the run has just replaced them.
            paths = list_checkpoints(self._directory)
            try:
                return self._load_first_valid(paths[::-1])
            except FileNotFoundError:
                if paths == list_checkpoints(self._directory):
                    raise

    def _load_first_valid(self, paths: list[Path]) -> Checkpoint | None:
        error_messages = []
        for path in paths:
            try:
                checkpoint = Checkpoint(*archive.read_archive(path, "checkpoint"))
            except archive.DamagedFileError as error:
                error_messages.append(str(error))
                continue
            if error_messages:
                warnings.warn(f"{error_messages[0]}. Resuming from {path.name} instead.", stacklevel=2)
            self._last_valid_path = path
            return checkpoint
        if error_messages:
            raise archive.DamagedFileError(
                f"No checkpoint can be read. {error_messages[0]}. Delete {self._directory} to start again."
            )
        return None

    def is_due(self) -> bool:
        """Returns whether the interval since the last checkpoint has elapsed."""
        return time.monotonic() >= self._next_save_time

    def save(self, create_checkpoint: Callable[[], Checkpoint]) -> None:
        """Writes a checkpoint, and only then deletes older ones.

        Args:
            create_checkpoint: Returns the content. Its duration counts towards the interval.
        """
        start_time = time.monotonic()
        previous_paths = list_checkpoints(self._directory)
        path = self._find_unused_path(previous_paths)
        archive.write_archive(path, "checkpoint", *create_checkpoint())
        for stale_path in (*previous_paths, *self._directory.glob(".checkpoint-*.partial")):
            if stale_path != self._last_valid_path:
                stale_path.unlink()
        self._last_valid_path = path
        end_time = time.monotonic()
        interval = max(_MIN_INTERVAL_SECONDS, _INTERVAL_PER_SAVE_TIME * (end_time - start_time))
        self._next_save_time = end_time + interval

    def _find_unused_path(self, previous_paths: list[Path]) -> Path:
        last_index = max(map(_parse_index, previous_paths), default=0)
        indices = itertools.count(last_index + 1)
        paths = (self._directory / f"checkpoint-{index:06}.fusetape" for index in indices)
        return next(path for path in paths if not path.exists())


def list_checkpoints(directory: Path) -> list[Path]:
    """Returns the checkpoint paths, oldest first, without any model that a user saved under such a name."""
    candidates = [path for path in directory.glob("*") if _FILE_NAME.fullmatch(path.name)]
    paths = [path for path in candidates if archive.detect_file_kind(path) != "model"]
    return sorted(paths, key=_parse_index)


def _parse_index(path: Path) -> int:
    return int(path.stem.removeprefix("checkpoint-"))
