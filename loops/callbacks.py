"""The callback protocol, and the built-in callbacks.

A callback is any callable that takes each epoch's `Report`. It may also have `finish(report)`, which is
called after the last epoch, and `get_state` and `set_state`, which save its state in checkpoints.
"""

import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import keras
import numpy as np
import tensorflow as tf

from fusetape.kernels.types import Json
from fusetape.layers.introspection import tracking
from fusetape.layers.saving import checkpoint_keys as keys
from fusetape.loops.data.checks import validate_integer
from fusetape.loops.data.run_state import RunState
from fusetape.loops.engine.distribution import update_distributed_copies
from fusetape.loops.engine.step_summaries import StepSummaryWriter
from fusetape.loops.engine.variables import get_local_variables

# The keys of EarlyStopping's state. Checkpoints store them.
_BEST_VALUE_KEY = "best"
_BEST_EPOCH_KEY = "best_epoch"


class Report(dict[str, Any]):
    """The argument of a callback: a dict of one epoch's values by name, such as `report["loss"]`.

    The training loop creates reports.

    Args:
        run_state: The run's counters and history.
        state: The objects being trained.
        metrics: The Keras metrics that compute the values, by name.

    Attributes:
        epoch: The number of epochs that the run has completed.
        step: The number of steps that the run has completed.
        history: The values of every epoch, including this one.
        state: The objects being trained.
        metrics: The Keras metrics that compute the values, by name.

    Example:
        >>> from fusetape import loops
        >>> def stop_after_two_epochs(report):
        ...     if report.epoch == 2:
        ...         report.stop()
        >>> loop = loops.Loop(lambda x: {"loss": x[0]}, run_eagerly=True)
        >>> loop.run([0.5], epochs=10, callbacks=[stop_after_two_epochs], verbose=0)
        {'loss': [0.5, 0.5]}
    """

    def __init__(self, run_state: RunState, state: Json, metrics: Mapping[str, Any]) -> None:
        super().__init__()
        for name, values in run_state.history.items():
            if run_state.missing_epochs.get(name, [])[-1:] != [run_state.epoch - 1]:
                self[name] = values[-1]
        self.epoch = run_state.epoch
        self.step = run_state.total_steps
        self.history = run_state.history
        self.state = state
        self.metrics = metrics
        self._run_state = run_state

    def stop(self) -> None:
        """Ends the run after this epoch."""
        self._run_state.is_stopped = True


Callback = Callable[[Report], object]


@runtime_checkable
class Resumable(Protocol):
    """A callback whose state is saved in checkpoints, as JSON and a list of arrays."""

    def get_state(self) -> tuple[Any, Sequence[np.ndarray]]: ...

    def set_state(self, state: Json, arrays: Sequence[np.ndarray]) -> None: ...


class EarlyStopping:
    """A callback that stops training when a value stops improving, and restores the best epoch's weights.

    Args:
        monitor: The name of the reported value to monitor.
        patience: The number of epochs without improvement after which training stops.
        min_delta: The absolute change that an improvement must exceed.
        mode: "min", "max" or "auto". "auto" minimizes a loss, and follows a Keras metric's own direction.
        restore_best_weights: Whether the run ends with the best epoch's weights. Unlike in Keras, the
            default is True.
        tie_break: The name of a loss, such as "val_loss", that decides between epochs with equal `monitor`.

    Attributes:
        best_epoch: The best epoch so far, counted from 1.

    Raises:
        ValueError: `mode` is invalid.

    Example:
        >>> from fusetape import loops
        >>> early_stopping = loops.EarlyStopping("loss", patience=2)
        >>> loop = loops.Loop(lambda x: {"loss": x[0]}, run_eagerly=True)
        >>> history = loop.run([0.5], epochs=10, callbacks=[early_stopping], verbose=0)
        >>> len(history["loss"]), early_stopping.best_epoch
        (3, 1)
    """

    checkpoint_key = keys.EARLY_STOPPING_CALLBACK

    def __init__(
        self,
        monitor: str = "val_loss",
        patience: int = 0,
        min_delta: float = 0.0,
        mode: str = "auto",
        restore_best_weights: bool = True,
        tie_break: str | None = None,
    ) -> None:
        if mode not in ("auto", "min", "max"):
            raise ValueError(f"`mode` must be 'auto', 'min' or 'max'. Received: mode={mode!r}.")
        self.monitor = monitor
        self.patience = patience
        self.min_delta = abs(min_delta)
        self.mode = mode
        self.restore_best_weights = restore_best_weights
        self.tie_break = tie_break
        self.best_epoch = 0
        self._best_value = np.inf  # multiplied by the monitor's sign, so that lower is better
        self._best_weights: Sequence[np.ndarray] = []

    def __call__(self, report: Report) -> None:
        """Records an improvement, or stops the run after `patience` epochs without one.

        Args:
            report: The values of the epoch that just ended.

        Raises:
            ValueError: `monitor` or `tie_break` is not reported, or `mode` is "auto" and the direction of
                `monitor` is unknown.
        """
        for name in (self.monitor, self.tie_break or self.monitor):
            if name not in report:
                raise ValueError(
                    f"EarlyStopping monitors {name!r}, but the epoch reports only {', '.join(report)}."
                )
        if report.epoch == 1:  # the callback may have been used in an earlier run
            self.reset_state()
        value = get_monitor_sign(self.monitor, self.mode, report.metrics) * report[self.monitor]
        if value < self._best_value - self.min_delta or self._wins_tie(value, report):
            self._best_value = value
            self.best_epoch = report.epoch
            if self.restore_best_weights:
                self._best_weights = [np.array(weight.numpy()) for weight in _get_weights(report)]
        elif report.epoch - self.best_epoch >= self.patience:
            report.stop()

    def finish(self, report: Report) -> None:
        """Restores the best epoch's weights, if `restore_best_weights` is set.

        Args:
            report: The last epoch's report.
        """
        weights = _get_weights(report)
        for weight, best_value in zip(weights, self._best_weights, strict=False):
            weight.assign(best_value)
        update_distributed_copies(weights)

    def get_state(self) -> tuple[dict[str, Any], Sequence[np.ndarray]]:
        """Returns the state for a checkpoint.

        Returns:
            A dict of the best value and its epoch, and that epoch's weights.
        """
        return {_BEST_VALUE_KEY: self._best_value, _BEST_EPOCH_KEY: self.best_epoch}, self._best_weights

    def set_state(self, state: dict[str, Any], arrays: Sequence[np.ndarray]) -> None:
        """Restores the state from a checkpoint.

        Args:
            state: The dict that `get_state` returned.
            arrays: The weights that `get_state` returned.
        """
        self._best_value = state[_BEST_VALUE_KEY]
        self.best_epoch = state[_BEST_EPOCH_KEY]
        self._best_weights = arrays

    def reset_state(self) -> None:
        """Forgets the best epoch."""
        self.set_state({_BEST_VALUE_KEY: np.inf, _BEST_EPOCH_KEY: 0}, [])

    def _wins_tie(self, value: float, report: Report) -> bool:
        # Equal accuracies can differ in their last digits, since each is a mean of per-batch means.
        if self.tie_break is None or not math.isclose(value, self._best_value, rel_tol=1e-6):
            return False
        return bool(report[self.tie_break] < report.history[self.tie_break][self.best_epoch - 1])


class TensorBoard:
    """A callback that writes each epoch's values as TensorBoard scalars, in the layout that Keras uses.

    It also receives the `tf.summary` calls in the training step, which need no writer and no `step`.

    Args:
        log_dir: The directory in which the subdirectories `train` and `validation` are created.
        update_freq: The step's summaries are recorded once in this many steps, starting with step 0.

    Raises:
        ValueError: `update_freq` is not a positive integer.

    Example:
        >>> import os, tempfile
        >>> from fusetape import loops
        >>> loop = loops.Loop(lambda x: {"loss": x[0]}, run_eagerly=True)
        >>> with tempfile.TemporaryDirectory() as log_dir:
        ...     history = loop.run([0.5], callbacks=[loops.TensorBoard(log_dir)], verbose=0)
        ...     os.listdir(log_dir)
        ['train']
    """

    def __init__(self, log_dir: str | os.PathLike[str], update_freq: int = 100) -> None:
        self.log_dir = os.fspath(log_dir)
        self.update_freq = validate_integer("update_freq", update_freq, 1)
        self._writers: dict[str, tf.summary.SummaryWriter] = {}
        self._step_writer: StepSummaryWriter | None = None

    def get_step_writer(self) -> StepSummaryWriter:
        """Returns the writer that the training loop makes the default while it runs steps.

        Returns:
            The same writer on each call. It writes to the subdirectory `train`.
        """
        if self._step_writer is None:
            get_file_writer = functools.partial(self._get_writer, "train")
            self._step_writer = StepSummaryWriter(get_file_writer, self.update_freq)
        return self._step_writer

    def __call__(self, report: Report) -> None:
        """Writes each value under the tag `epoch_<name>`. An array is written as its mean.

        Args:
            report: The values of the epoch that just ended.
        """
        for name, value in report.items():
            split = "validation" if name.startswith("val_") else "train"
            with self._get_writer(split).as_default():
                tf.summary.scalar(f"epoch_{name.removeprefix('val_')}", np.mean(value), report.epoch - 1)
        for writer in self._writers.values():
            writer.flush()

    def finish(self, report: Report) -> None:
        """Closes the event files, except for one that a traced step writes to, since it may run again.

        Args:
            report: The last epoch's report.
        """
        is_used_by_step = self._step_writer is not None and self._step_writer.is_used
        for split in list(self._writers):
            if not (split == "train" and is_used_by_step):
                self._writers.pop(split).close()

    def _get_writer(self, split: str) -> tf.summary.SummaryWriter:
        if split not in self._writers:
            self._writers[split] = tf.summary.create_file_writer(os.path.join(self.log_dir, split))
        return self._writers[split]


def finish_callbacks(callbacks: Sequence[Callback], report: Report) -> None:
    """Calls `finish` on each callback that defines it."""
    for callback in callbacks:
        if hasattr(callback, "finish"):
            callback.finish(report)


def get_monitor_sign(monitor: str, mode: str, metrics: Mapping[str, Any]) -> int:
    """Returns 1 if a lower value of `monitor` is better, and -1 if a higher one is."""
    if mode == "max":
        return -1
    if mode != "auto":
        return 1
    name = monitor.removeprefix("val_")
    direction = getattr(metrics.get(name), "_direction", None) or _infer_direction(name)
    if direction is None:
        raise ValueError(
            f"Cannot infer whether a higher {monitor!r} is better. Pass mode='min' or mode='max'."
        )
    return -1 if direction == "up" else 1


@functools.cache
def _infer_direction(name: str) -> str | None:
    """Returns "down" for a loss, the `_direction` of the Keras metric with this name, or None."""
    if name == "loss" or name.endswith("_loss"):
        return "down"
    if name == "acc":
        name = "accuracy"
    try:
        return getattr(keras.metrics.get(name), "_direction", None)
    except (ValueError, TypeError):
        return None


def _get_weights(report: Report) -> list[Any]:
    """Returns the weights of the modules in the report's state, followed by its plain variables."""
    plain_variables = [leaf for leaf in tracking.iter_leaves(report.state) if tracking.is_variable(leaf)]
    return get_local_variables(tracking.get_weights(report.state) + plain_variables)
