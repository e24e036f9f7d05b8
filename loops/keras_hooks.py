"""Calls Keras callbacks from the engine's hooks, and saves their state in checkpoints."""

import contextlib
import warnings
from collections.abc import Container, Iterator, Sequence
from types import ModuleType
from typing import Any, Literal, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from fusetape.kernels.types import Json
from fusetape.kernels.xla.private import use_primary_copies
from fusetape.layers.introspection.fingerprints import compute_deep_fingerprint
from fusetape.layers.introspection.keras_versions import Model, get_keras_module
from fusetape.layers.saving import plain_values
from fusetape.loops.checkpoints.callback_states import StatefulCallback
from fusetape.loops.checkpoints.run_signature import CALLBACK_SETTINGS
from fusetape.loops.checkpoints.session import RunSpec, Session
from fusetape.loops.data.chunks import Feed
from fusetape.loops.data.run_state import Logs
from fusetape.loops.data.stream_feed import DataExhaustedError
from fusetape.loops.engine.distribution import update_distributed_copies
from fusetape.loops.engine.run import Run
from fusetape.loops.engine.trace_cache import TraceCache
from fusetape.loops.engine.variables import get_local_variables
from fusetape.loops.epochs import Hooks
from fusetape.loops.runner import Runner

Mode = Literal["train", "test"]

_BATCH_HOOK_NAMES = {
    "train": ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end"),
    "test": ("on_test_batch_begin", "on_test_batch_end"),
}


class Validation(NamedTuple):
    """The runner of `test_step`, the validation data, and the `validation_freq` argument of `fit`."""

    runner: Runner
    feed: Feed
    frequency: int | Container[int]


class _BatchHooks(Hooks):
    """Calls the per-batch methods of a CallbackList, if any of its callbacks uses them."""

    def __init__(
        self, mode: Mode, model: Model, callback_list: keras.callbacks.CallbackList, trace_cache: TraceCache
    ) -> None:
        self._mode = mode
        self._model = model
        self._callback_list = callback_list
        self._trace_cache = trace_cache
        if mode == "train":
            self._on_batch_begin = callback_list.on_train_batch_begin
            self._on_batch_end = callback_list.on_train_batch_end
        else:
            self._on_batch_begin = callback_list.on_test_batch_begin
            self._on_batch_end = callback_list.on_test_batch_end
        keras_module = get_keras_module(callback_list)
        self.needs_every_step = any(
            _uses_batch_hooks(callback, mode, keras_module) for callback in callback_list.callbacks
        )

    def on_epoch_begin(self, session: Session) -> None:
        self._train_function = self._model.train_function

    def on_call_begin(self, run: Run) -> None:
        self._batch_index = run.state.step_in_epoch
        self._total_steps_before_call = run.state.total_steps
        if not self.needs_every_step:
            return
        self._on_batch_begin(self._batch_index)
        # A callback that mutates the model signals it to Keras with `make_train_function(force=True)`.
        if self._model.train_function is not self._train_function:
            self._train_function = self._model.train_function
            self._trace_cache.invalidate_if_mutated()

    def on_call_end(self, run: Run) -> None:
        if self.needs_every_step:
            self._on_batch_end(self._batch_index, dict(run.logs))

    def _reset_step_counter(self) -> None:
        counter = get_step_counter(self._model, self._mode)
        if counter is not None:
            counter.assign(0)


class _ValidationHooks(_BatchHooks):
    """The hooks of one pass over the validation data. They leave its results in `logs`."""

    needs_every_epoch = True

    def on_epoch_begin(self, session: Session) -> None:
        vars(self._model)["stop_evaluating"] = False
        self._reset_step_counter()
        self._callback_list.on_test_begin()
        super().on_epoch_begin(session)

    def should_end_epoch(self) -> bool:
        return bool(self._model.stop_evaluating)

    def on_epochs_end(self, run: Run, epoch_logs: list[Logs]) -> None:
        (self.logs,) = epoch_logs
        self._callback_list.on_test_end(self.logs)


class FitHooks(_BatchHooks):
    """The hooks of one call of `fit`, which call the callbacks in the same order as `Model.fit`.

    Args:
        keras_module: The version of Keras that `callbacks` belong to.
        epoch_indices: The index that Keras reports for each epoch of the run, from `initial_epoch` on.
        steps_per_epoch: The length of the progress bar, or None if it is unknown.
    """

    def __init__(
        self,
        keras_module: ModuleType,
        model: Model,
        callbacks: Sequence[keras.callbacks.Callback],
        trace_cache: TraceCache,
        validation: Validation | None,
        epoch_indices: range,
        steps_per_epoch: int | None,
        verbose: int,
    ) -> None:
        keras_callbacks = keras_module.callbacks
        callback_list = keras_callbacks.CallbackList(
            callbacks,
            add_history=True,
            add_progbar=verbose != 0,
            model=model,
            verbose=verbose,
            epochs=epoch_indices.stop,
            steps=steps_per_epoch,
        )
        super().__init__("train", model, callback_list, trace_cache)
        self.needs_every_epoch = bool(callbacks or verbose or validation)
        self._validation = validation
        self._epoch_indices = epoch_indices
        self._last_logs: Logs | None = None

        # A CallbackList may copy the logs, so only its last callback sees what the others have added.
        self._callback_logs: Logs = {}
        callback_list.callbacks.append(
            keras_callbacks.LambdaCallback(on_epoch_end=lambda _, logs: self._callback_logs.update(logs))
        )
        self._progress_bars = [
            callback
            for callback in callback_list.callbacks
            if isinstance(callback, keras_callbacks.ProgbarLogger)
        ]

        # A resumed run replays its earlier epochs to these callbacks instead of restoring their attributes,
        # because a CSVLogger truncates its file unless `append` is set.
        replayed_types = (keras_callbacks.History, keras_callbacks.CSVLogger)
        self._replayed_callbacks = [
            callback
            for callback in callback_list.callbacks
            if isinstance(callback, replayed_types) and not getattr(callback, "append", False)
        ]
        unsaved_types = (*replayed_types, keras_callbacks.ProgbarLogger)
        self._callback_states = [
            _CallbackState(callback) for callback in callbacks if not isinstance(callback, unsaved_types)
        ]
        self.stateful_callbacks = [
            StatefulCallback(state.callback, state.get_state, state.set_state)
            for state in self._callback_states
        ]

    @contextlib.contextmanager
    def enter_run(self, session: Session) -> Iterator[None]:
        self._begin_training(session)
        try:
            yield
        except DataExhaustedError as error:  # `Model.fit` also warns, and keeps the trained weights
            warnings.warn(str(error), stacklevel=2)

    def _begin_training(self, session: Session) -> None:
        """Calls `on_train_begin`, and then, in a resumed run, restores the state that it has reset."""
        self._model.stop_training = False
        self._reset_step_counter()
        self._callback_list.on_train_begin()
        for state in self._callback_states:
            state.record_initial_state()
        session.restore()
        for epoch, logs in enumerate(session.run.state.get_logs_by_epoch(), self._epoch_indices.start):
            for callback in self._replayed_callbacks:
                callback.on_epoch_end(epoch, logs)

    def on_epoch_begin(self, session: Session) -> None:
        run_state = session.run.state
        self._callback_list.on_epoch_begin(self._epoch_indices[run_state.epoch])
        if run_state.step_in_epoch:
            # The run resumes within an epoch, so this was the epoch's second `on_epoch_begin`. Undo its
            # effects, such as a second change of the learning rate.
            session.restore()
        super().on_epoch_begin(session)

    def on_call_end(self, run: Run) -> None:
        super().on_call_end(run)
        step_count = run.state.total_steps - self._total_steps_before_call
        if step_count and not self.needs_every_step:
            for progress_bar in self._progress_bars:
                progress_bar.on_train_batch_end(self._batch_index + step_count - 1, dict(run.logs))

    def should_end_epoch(self) -> bool:
        return bool(self._model.stop_training)

    def on_epochs_end(self, run: Run, epoch_logs: list[Logs]) -> None:
        """Validates, calls `on_epoch_end`, and records the logs with the entries that callbacks added."""
        start = run.state.epoch - len(epoch_logs)
        for epoch, logs in zip(self._epoch_indices[start:], epoch_logs, strict=False):
            if self._validation is not None and self._model._should_eval(epoch, self._validation.frequency):
                logs |= self._run_validation(self._validation)
            self._last_logs = logs
            self._callback_logs.clear()
            self._callback_list.on_epoch_end(epoch, logs)
            serializable_logs = {
                name: value
                for name, value in self._callback_logs.items()
                if plain_values.is_plain_value(value)
            }
            run.state.record_epoch(serializable_logs)
        run.state.is_stopped = self._model.stop_training

    def on_run_end(self, run: Run) -> None:
        self._finalize_weights(run)
        self._callback_list.on_train_end(self._last_logs)

    def _finalize_weights(self, run: Run) -> None:
        if self._epoch_indices.stop > 0 and hasattr(self._model.optimizer, "finalize_variable_values"):
            with use_primary_copies():
                self._model.optimizer.finalize_variable_values(self._model.trainable_weights)
            update_distributed_copies(get_local_variables(self._model.trainable_weights))

    def _run_validation(self, validation: Validation) -> Logs:
        hooks = _ValidationHooks("test", self._model, self._callback_list, self._trace_cache)
        validation.runner.run_with_hooks(RunSpec(validation.feed, epochs=1), hooks)
        return {f"val_{name}": value for name, value in hooks.logs.items()}


class _CallbackState:
    """The serializable attributes that a callback has changed since training began, such as `best`."""

    def __init__(self, callback: keras.callbacks.Callback) -> None:
        self.callback = callback
        self._initial_fingerprints: dict[str, str] = {}
        self._restored_names: set[str] = set()

    def record_initial_state(self) -> None:
        self._initial_fingerprints = {
            name: compute_deep_fingerprint(value) for name, value in self._get_attributes().items()
        }

    def get_state(self) -> tuple[Any, Sequence[np.ndarray]]:
        changed_attributes = {
            name: value for name, value in self._get_attributes().items() if self._has_changed(name, value)
        }
        return plain_values.pack_value(changed_attributes)

    def set_state(self, state: Json, arrays: Sequence[np.ndarray]) -> None:
        attributes = plain_values.unpack_value(state, arrays)
        vars(self.callback).update(attributes)
        self._restored_names.update(attributes)

    def _has_changed(self, name: str, value: object) -> bool:
        if name in self._restored_names:
            return True
        return compute_deep_fingerprint(value) != self._initial_fingerprints.get(name)

    def _get_attributes(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self.callback).items()
            if name not in CALLBACK_SETTINGS and plain_values.is_plain_value(value)
        }


def get_step_counter(model: Model, mode: Mode) -> tf.Variable | None:
    """Returns the step counter that tf-keras keeps for its TensorBoard callback, or None in Keras 3."""
    return getattr(model, f"_{mode}_counter", None)


def _uses_batch_hooks(callback: keras.callbacks.Callback, mode: Mode, keras_module: ModuleType) -> bool:
    """Returns whether `callback` must be called for each batch in `mode`."""
    keras_callbacks = keras_module.callbacks
    # The classes whose batch hooks can be skipped. Some override the hooks even if they do not use them.
    skippable_classes = [
        keras_callbacks.Callback,
        keras_callbacks.ProgbarLogger,
        keras_callbacks.LambdaCallback,
    ]
    if getattr(callback, "save_freq", None) == "epoch":
        skippable_classes.append(keras_callbacks.ModelCheckpoint)
    if (
        isinstance(callback, keras_callbacks.TensorBoard)
        and callback.update_freq == "epoch"
        and not callback.write_steps_per_second
        and not getattr(callback, "_should_trace", False)
    ):
        skippable_classes.append(keras_callbacks.TensorBoard)
    for hook_name in _BATCH_HOOK_NAMES[mode]:
        hook = getattr(callback, hook_name)
        function = getattr(hook, "__func__", hook)
        if not any(function is getattr(cls, hook_name) for cls in skippable_classes):
            return True
    return False
