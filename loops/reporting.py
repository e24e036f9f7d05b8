"""The hooks of `Loop` and `Trainer`: validation, callbacks and the progress display."""

import contextlib
import math
from collections.abc import Callable, Sequence

from fusetape.loops.callbacks import Callback, Report, Resumable, TensorBoard, finish_callbacks
from fusetape.loops.checkpoints.callback_states import StatefulCallback
from fusetape.loops.checkpoints.session import Session
from fusetape.loops.data.run_state import Logs, RunState
from fusetape.loops.engine.run import Run
from fusetape.loops.epochs import Hooks
from fusetape.loops.progress import Progress


class ReportingHooks(Hooks):
    """After each epoch, validates, passes a `Report` to the callbacks, and updates the progress display.

    Args:
        create_report: Returns the callbacks' argument for the latest epoch.
        epoch_count: The total number of epochs.
        callbacks: As for `Loop.run`.
        verbose: As for `Loop.run`.
        validate: As for `Loop.run`.
        enter_epoch_end: Returns a context around the validation and the callbacks of each epoch.
    """

    def __init__(
        self,
        create_report: Callable[[RunState], Report],
        epoch_count: int,
        callbacks: Sequence[Callback] | None,
        verbose: int,
        validate: Callable[[], Logs] | None,
        enter_epoch_end: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        self._create_report = create_report
        self._epoch_count = epoch_count
        self._callbacks = validate_callbacks(callbacks)
        self._verbose = verbose
        self._validate = validate
        self.enter_epoch_end = enter_epoch_end
        self.needs_every_epoch = bool(self._callbacks or validate or verbose == 2)
        self.stateful_callbacks = _get_stateful_callbacks(self._callbacks)
        tensorboards = [callback for callback in self._callbacks if isinstance(callback, TensorBoard)]
        if tensorboards:
            self.summary_writer = tensorboards[0].get_step_writer()

    def enter_run(self, session: Session) -> Progress:
        self._progress = Progress(self._epoch_count, self._verbose, int(_count_completed_epochs(session.run)))
        return self._progress

    def on_call_end(self, run: Run) -> None:
        self._show_progress(run, None)

    def on_epochs_end(self, run: Run, epoch_logs: list[Logs]) -> None:
        with self.enter_epoch_end():
            if self._validate is not None:
                epoch_logs[-1] |= {f"val_{name}": value for name, value in self._validate().items()}
            super().on_epochs_end(run, epoch_logs)
            self.report_epoch(run, epoch_logs[-1])

    def report_epoch(self, run: Run, logs: Logs) -> None:
        """Calls the callbacks, and displays `logs`, for an epoch that is already in the history."""
        if self._callbacks:
            report = self._create_report(run.state)
            for callback in self._callbacks:
                callback(report)
        self._show_progress(run, logs)

    def on_run_end(self, run: Run) -> None:
        finish_callbacks(self._callbacks, self._create_report(run.state))

    def _show_progress(self, run: Run, epoch_logs: Logs | None) -> None:
        total_steps = run.feed.epoch_length.total_steps
        if total_steps is None:
            label = f"Epoch {run.state.epoch}/{self._epoch_count}"
        else:
            label = f"Step {run.state.total_steps:,}/{total_steps:,}"
        self._progress.show_progress(label, _count_completed_epochs(run), epoch_logs)


def _count_completed_epochs(run: Run) -> float:
    """Returns the run's position in epochs of the current length. `report_every` may have changed."""
    steps_per_epoch = run.feed.steps_per_epoch
    if not steps_per_epoch:
        return run.state.epoch
    if run.feed.epoch_length.total_steps is None:
        return run.state.epoch + run.state.step_in_epoch / steps_per_epoch
    if run.state.total_steps == run.feed.epoch_length.total_steps:
        return math.ceil(run.state.total_steps / steps_per_epoch)
    return run.state.total_steps / steps_per_epoch


def validate_callbacks(callbacks: Sequence[Callback] | None) -> list[Callback]:
    """Returns the callbacks as a list, or raises TypeError if one is not callable."""
    callback_list = list(callbacks or ())
    for callback in callback_list:
        if not callable(callback):
            raise TypeError(
                f"Each item of `callbacks` must be callable. Received: {callback!r}. "
                "Only Trainer.fit and loops.keras.fit accept Keras callbacks."
            )
    return callback_list


def _get_stateful_callbacks(callbacks: Sequence[object]) -> list[StatefulCallback]:
    return [
        StatefulCallback(callback, callback.get_state, callback.set_state)
        for callback in callbacks
        if isinstance(callback, Resumable)
    ]
