"""Messages between the workers of a strategy, which keep them in step between calls."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from fusetape.loops.sharding.collectives import Group

_CONNECTION_ERRORS = (
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
)
_SHORT_MESSAGE_SIZE = 256  # in bytes: a message up to this size takes one collective op


class Workers:
    """The processes of a strategy. Each must call the same methods in the same order.

    Args:
        group: The first device of each worker.
        device: That of this worker.
        is_chief: Whether this worker writes the checkpoints.

    Attributes:
        count: The number of workers.
    """

    def __init__(self, group: Group, device: str, is_chief: bool) -> None:
        self.count = group.size
        self.is_chief = is_chief
        self._group = group
        self._device = device

    def all_gather_bytes(self, message: bytes) -> list[bytes]:
        """Returns the `message` of each worker."""
        if self.count == 1:
            return [message]
        header = np.int64(len(message)).tobytes()
        rows = self._all_gather_padded(
            header + message[:_SHORT_MESSAGE_SIZE], len(header) + _SHORT_MESSAGE_SIZE
        )
        sizes = [int(np.frombuffer(row, np.int64, 1)[0]) for row in rows]
        rows = [row[len(header) :] for row in rows]
        if max(sizes) > _SHORT_MESSAGE_SIZE:
            rows = self._all_gather_padded(message, max(sizes))
        return [row[:size] for row, size in zip(rows, sizes, strict=True)]

    def all_gather(self, value: Any) -> list[Any]:
        """Returns the `value` of each worker. It is sent as JSON."""
        return list(map(json.loads, self.all_gather_bytes(json.dumps(value).encode())))

    def agree_on_seed(self, seed: int, is_generated: bool) -> int:
        """Returns the first worker's `seed`.

        Raises:
            ValueError: The workers were given different seeds.
        """
        messages = self.all_gather([int(seed), is_generated])
        given_seeds = [None if is_generated else seed for seed, is_generated in messages]
        if len(set(given_seeds)) > 1:
            raise ValueError(f"Every worker must be given the same seed. Received: seeds={given_seeds}.")
        return int(messages[0][0])

    def check_same_step(self, step_count: int) -> None:
        """Raises ValueError unless all workers start a run after the same number of steps."""
        step_counts = self.all_gather(step_count)
        if len(set(step_counts)) > 1:
            raise ValueError(
                f"The workers would resume at steps {step_counts}. They must all see one checkpoint_dir."
            )

    @contextlib.contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Raises ConnectionError in place of TensorFlow's errors for an unreachable worker."""
        try:
            yield
        except _CONNECTION_ERRORS as error:
            if self.count == 1:
                raise
            raise ConnectionError(
                "Another worker has stopped or cannot be reached. Start all of them again with the same "
                "command: with a checkpoint_dir, the run resumes."
            ) from error

    def _all_gather_padded(self, message: bytes, size: int) -> list[bytes]:
        words = np.frombuffer(message.ljust(size + -size % 8, b"\0"), np.int64)
        with tf.device(self._device), self.translate_errors():
            return [row.tobytes() for row in self._group.all_gather(tf.constant(words)).numpy()]
