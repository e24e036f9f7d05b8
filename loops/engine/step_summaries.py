"""The default writer, step and condition for the `tf.summary` calls in a step."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from fusetape.kernels.xla import private
from fusetape.loops.engine.distribution import disable_distribution


class StepSummaryWriter(tf.summary.SummaryWriter):
    """Records the summaries of every `interval`-th step, under the index of that step.

    A step is traced before its checkpoint directory is checked, so the event file is created only when a
    summary needs it.

    Args:
        get_file_writer: Returns the writer of the event file.
        interval: The number of steps between two that record their summaries.

    Attributes:
        step_index: The default step. The program increments it.
    """

    def __init__(self, get_file_writer: Callable[[], tf.summary.SummaryWriter], interval: int) -> None:
        self._get_file_writer = get_file_writer
        self._file_writer: tf.summary.SummaryWriter | None = None
        self._interval = interval
        with disable_distribution():
            self.step_index = tf.Variable(0, dtype=tf.int64, trainable=False)

    def __getattr__(self, name: str) -> Any:
        """Forwards to the file writer, whose resource `tf.summary.write` reads."""
        if name.startswith("__"):
            raise AttributeError(name)
        if self._file_writer is None:
            with tf.init_scope():
                self._file_writer = self._get_file_writer()
        return getattr(self._file_writer, name)

    @property
    def is_used(self) -> bool:
        """Whether a step has called `tf.summary` with this writer, so that its trace needs the file open."""
        return self._file_writer is not None

    def flush(self) -> None:
        if self._file_writer is not None:
            self._file_writer.flush()

    @contextlib.contextmanager
    def enter_steps(self, first_step_index: int) -> Iterator[None]:
        """Makes this the default writer for the steps that the block traces or runs, unless one is set."""
        default_writer, _, _ = private.get_summary_state()
        if default_writer is not None:
            yield
            return
        self.step_index.assign(first_step_index)
        with self.as_default(self.step_index), tf.summary.record_if(self._should_record):
            yield

    def _should_record(self) -> tf.Tensor | bool:
        default_writer, _, _ = private.get_summary_state()
        if default_writer is not self:  # the step has entered another writer, which records every step
            return True
        return self.step_index % self._interval == 0


def get_used_step_index() -> tf.Variable | None:
    """Returns the step index of the default `StepSummaryWriter`, unless the current trace has not read it."""
    writer, _, _ = private.get_summary_state()
    if not isinstance(writer, StepSummaryWriter):
        return None
    if tf.executing_eagerly():
        return writer.step_index
    captures = tf.compat.v1.get_default_graph().external_captures
    if any(capture is writer.step_index.handle for capture in captures):
        return writer.step_index
    return None
