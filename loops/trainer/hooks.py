"""The hooks of `Trainer.fit`: validation, Keras callbacks, and the callbacks that receive a `Report`."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import keras

from fusetape.layers.core.layer import Layer
from fusetape.layers.introspection.keras_versions import get_keras_module
from fusetape.layers.introspection.tracking import Module
from fusetape.loops.callbacks import Callback
from fusetape.loops.checkpoints.session import RunSpec, Session
from fusetape.loops.data.run_state import Logs
from fusetape.loops.engine.run import Run
from fusetape.loops.engine.trace_cache import TraceCache
from fusetape.loops.epochs import Hooks
from fusetape.loops.keras_hooks import FitHooks, Validation
from fusetape.loops.reporting import ReportingHooks
from fusetape.loops.trainer.model_proxy import ModelProxy
from fusetape.loops.trainer.runners import TrainerRunners
from fusetape.loops.trainer.updater import Updater

KerasCallback: TypeAlias = keras.callbacks.Callback  # which also annotates that of tf-keras


def create_hooks(
    runners: TrainerRunners,
    updater: Updater,
    spec: RunSpec,
    callbacks: Sequence[Callback | KerasCallback] | None,
    create_proxy: Callable[[], ModelProxy],
    verbose: int,
    validate_ema: bool,
) -> Hooks:
    """Returns the hooks for the run `spec`. `create_proxy` returns the model of any Keras callbacks.

    Raises:
        ValueError: `validate_ema` is set without `use_ema`, or a Keras callback is unsupported.
    """
    if validate_ema and not updater.uses_moving_averages:
        raise ValueError("`validate_ema=True` requires an optimizer with `use_ema=True`.")
    report_callbacks, keras_callbacks = _partition_callbacks(callbacks, updater.model, validate_ema)
    validate = None
    validation = None
    if spec.validation_feed is not None:
        validate = functools.partial(runners.evaluate_feed, spec.validation_feed)
        validation = Validation(runners.test, spec.validation_feed, frequency=1)
    compiler = runners.train.compiler
    reporting = ReportingHooks(
        runners.train.create_report,
        spec.epochs,
        [*updater.get_callbacks(), *report_callbacks],
        verbose,
        validate,
        enter_epoch_end=updater.swap_in_moving_averages if validate_ema else contextlib.nullcontext,
    )
    if not keras_callbacks:
        return reporting
    return _KerasCallbackHooks(
        create_proxy(), keras_callbacks, reporting, compiler.trace_cache, validation, spec
    )


class _KerasCallbackHooks(FitHooks):
    """Calls Keras callbacks as `Model.fit` does. After each epoch, `reporting` follows them.

    Args:
        model: The callbacks' `self.model`.
        callbacks: At least one Keras callback.
        reporting: The hooks of the other callbacks and of the progress display.
        trace_cache: The Trainer's cache.
        validation: The test runner and its data, or None.
        spec: The run.
    """

    def __init__(
        self,
        model: ModelProxy,
        callbacks: Sequence[KerasCallback],
        reporting: ReportingHooks,
        trace_cache: TraceCache,
        validation: Validation | None,
        spec: RunSpec,
    ) -> None:
        keras_module = get_keras_module(callbacks[0])
        super().__init__(
            keras_module,
            model,
            callbacks,
            trace_cache,
            validation,
            range(spec.epochs),
            spec.feed.steps_per_epoch,
            verbose=0,
        )
        self._reporting = reporting
        self.stateful_callbacks = [*reporting.stateful_callbacks, *self.stateful_callbacks]
        self.summary_writer = reporting.summary_writer

    @contextlib.contextmanager
    def enter_run(self, session: Session) -> Iterator[None]:
        self._begin_training(session)
        with self._reporting.enter_run(session):
            yield

    def on_call_end(self, run: Run) -> None:
        self._model._train_counter.assign(run.state.total_steps)  # the step of tf-keras's TensorBoard
        super().on_call_end(run)
        self._reporting.on_call_end(run)

    def on_epochs_end(self, run: Run, epoch_logs: list[Logs]) -> None:
        with self._reporting.enter_epoch_end():
            super().on_epochs_end(run, epoch_logs)
            self._reporting.report_epoch(run, epoch_logs[-1])

    def _finalize_weights(self, run: Run) -> None:
        self._reporting.on_run_end(run)  # its first callback assigns any moving averages


def _partition_callbacks(
    callbacks: Sequence[Callback | KerasCallback] | None, model: Module, validate_ema: bool
) -> tuple[list[Callback], list[KerasCallback]]:
    """Returns the callbacks that receive a `Report`, and those of Keras.

    Raises:
        ValueError: The Keras callbacks are of both versions, or one cannot work with the other arguments.
    """
    report_callbacks = []
    keras_callbacks = []
    for callback in callbacks or ():
        if isinstance(callback, get_keras_module(callback).callbacks.Callback):
            _check_keras_callback(callback, model, validate_ema)
            keras_callbacks.append(callback)
        else:
            report_callbacks.append(callback)
    if len(set(map(get_keras_module, keras_callbacks))) > 1:
        raise ValueError("`callbacks` has callbacks of both Keras 3 and tf-keras. Use those of one version.")
    return report_callbacks, keras_callbacks


def _check_keras_callback(callback: KerasCallback, model: Module, validate_ema: bool) -> None:
    keras_callbacks = get_keras_module(callback).callbacks
    if isinstance(callback, keras_callbacks.BackupAndRestore):
        raise ValueError("A Trainer does not support BackupAndRestore. Pass `checkpoint_dir` instead.")
    if validate_ema and isinstance(callback, keras.callbacks.SwapEMAWeights):
        raise ValueError("Pass `validate_ema=True` or a SwapEMAWeights callback, not both.")
    if isinstance(callback, keras_callbacks.ModelCheckpoint):
        if callback.save_weights_only:
            can_save = hasattr(model, "save_weights")
        else:
            can_save = hasattr(model, "save") or isinstance(model, Layer)
        if not can_save:
            raise ValueError(
                f"ModelCheckpoint with save_weights_only={callback.save_weights_only} cannot save a "
                f"{type(model).__name__}. Pass `checkpoint_dir`, and load it with `loops.restore_weights`."
            )
