"""Restores a run from its latest checkpoint, and saves it between compiled calls."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fusetape.kernels.types import Json
from fusetape.layers.saving import checkpoint_keys as keys
from fusetape.layers.saving import plain_values
from fusetape.loops.checkpoints import dry_run
from fusetape.loops.checkpoints.callback_states import StatefulCallback, assign_callback_keys, get_monitor
from fusetape.loops.checkpoints.computation import describe_computation
from fusetape.loops.checkpoints.differences import log_differences
from fusetape.loops.checkpoints.interrupts import DeferredInterrupts
from fusetape.loops.checkpoints.manager import Checkpoint, CheckpointManager, lock_directory
from fusetape.loops.checkpoints.resumption import Resumption
from fusetape.loops.checkpoints.run_signature import (
    RunSignature,
    describe_monitored_metrics,
    get_callback_settings,
)
from fusetape.loops.checkpoints.variable_layout import VariableEntry, describe_variables
from fusetape.loops.checkpoints.weights import describe_models
from fusetape.loops.data.chunks import Feed
from fusetape.loops.data.run_state import RunState
from fusetape.loops.engine.program import Program
from fusetape.loops.engine.run import Run

logger = logging.getLogger(__name__)

# A callback with one of these settings sets the learning rate: LearningRateScheduler and ReduceLROnPlateau.
_LEARNING_RATE_SETTINGS = frozenset({"schedule", "factor"})


class RunSpec(NamedTuple):
    """The data and the length of one run, and what its checkpoints must record.

    Attributes:
        metadata: Further entries of the run's signature, by checkpoint key.
        roots: Objects that the step depends on but does not reference, by checkpoint key.
        hyperparameters: Settings of `roots` that the step reads from variables, so that its graph omits them.
        validation_state: The variables from which validation samples its random numbers.
        allow_changes: Whether the run may resume a checkpoint from which it differs.
    """

    feed: Feed
    epochs: int
    validation_feed: Feed | None = None
    stateful_callbacks: Sequence[StatefulCallback] = ()
    metadata: Mapping[str, Any] = MappingProxyType({})
    roots: Mapping[str, object] = MappingProxyType({})
    hyperparameters: Sequence[object] = ()
    validation_state: Sequence[tf.Variable] = ()
    allow_changes: bool = False

    def count_remaining_epochs(self, run_state: RunState) -> int:
        """Returns the epochs left, including the current one. It is negative if the run is past its end."""
        steps_per_epoch, total_steps, _ = self.feed.epoch_length
        if total_steps is None or steps_per_epoch is None:
            started_epochs = run_state.epoch + bool(run_state.step_in_epoch)
            if started_epochs > self.epochs:
                return -1
            return self.epochs - run_state.epoch
        if run_state.total_steps >= total_steps:
            return total_steps - run_state.total_steps
        epoch_count = -(-total_steps // steps_per_epoch)
        return epoch_count - run_state.total_steps // steps_per_epoch


class Session:
    """A run without checkpoints, and the interface of one with them.

    Attributes:
        changed_variables: The hyperparameter variables that keep a new value instead of the checkpoint's.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        self.changed_variables: Sequence[tf.Variable] = ()

    def restore(self) -> None:
        """Sets the variables, settings and callbacks to those of the checkpoint that was resumed, if any."""

    def handle_safe_point(self) -> None:
        """Saves a checkpoint if one is due, and delivers a deferred signal. Called between compiled calls."""

    def finish_run(self, finish_callbacks: Callable[[], None]) -> None:
        """Calls `finish_callbacks` after the last checkpoint, and records the weights that it assigns.

        They are stored for `restore_weights`. A resumed run continues from the weights of the last step.
        """
        finish_callbacks()


@contextlib.contextmanager
def open_checkpointed_session(
    run: Run, program: Program, spec: RunSpec, directory: Path, is_chief: bool
) -> Iterator[Session]:
    """Resumes `run` from `directory` if that has a checkpoint, and saves a final one after the block.

    Args:
        run: The run to restore and save.
        program: Its traced step, which determines the variables to save.
        spec: Its data, length and callbacks.
        directory: The checkpoint directory.
        is_chief: Whether this worker locks and writes `directory`. Other workers only read it.

    Raises:
        ValueError: The step updates an untracked variable, or `directory` is locked, holds a different run,
            or holds one that is past the end of `spec`.
    """
    if any(tf.raw_ops.VarIsInitializedOp(resource=handle) for handle in program.untracked_handles):
        raise ValueError(
            "The step updates a variable that would be missing from checkpoints. Add it to `state`."
        )
    with contextlib.ExitStack() as stack:
        if is_chief:
            stack.enter_context(lock_directory(directory))
        session = _CheckpointedSession(run, program, spec, directory, is_chief)
        dry_run.stop_if_active()
        with session.interrupts:
            yield session
            session.handle_safe_point(force=True)


class _CheckpointedSession(Session):
    def __init__(
        self,
        run: Run,
        program: Program,
        spec: RunSpec,
        directory: Path,
        is_chief: bool,
    ) -> None:
        super().__init__(run)
        self.interrupts = DeferredInterrupts()
        self._spec = spec
        self._directory = directory
        self._is_chief = is_chief
        self._variables = program.get_variables()
        self._callbacks = assign_callback_keys(spec.stateful_callbacks)
        self._manager = CheckpointManager(directory)
        layout = describe_variables(program, spec.roots)
        self._constant_sections = {
            keys.VARIABLE_COUNT: len(self._variables),
            keys.VARIABLE_LAYOUT: layout,
            keys.SCALAR_NAMES: program.scalar_names,
            keys.MODELS: describe_models(program.state, self._variables),
        }
        checkpoint = self._manager.load_latest()
        self._signature = self._create_signature(program, layout, checkpoint)
        self._resumption: Resumption | None = None
        self._has_final_values = False  # whether the latest checkpoint has that section
        if checkpoint is not None:
            self._has_final_values = keys.FINAL_VALUES in checkpoint.manifest
            self._resumption = Resumption(
                checkpoint,
                self._signature,
                program,
                layout,
                self._callbacks,
                directory,
                allow_changes=spec.allow_changes,
                counts_steps=spec.feed.epoch_length.total_steps is not None,
            )
            self._resume_run(self._resumption)
        self._last_saved_step = run.state.total_steps

    def restore(self) -> None:
        if self._resumption is not None:
            self._resumption.restore(self._spec.validation_state)

    def finish_run(self, finish_callbacks: Callable[[], None]) -> None:
        if not self._is_chief or self._has_final_values or not self.run.state.total_steps:
            finish_callbacks()
            return
        manifest, arrays = self._create_checkpoint()
        finish_callbacks()
        start = len(arrays)
        weight_indices = {index for model in manifest[keys.MODELS] for index in model.weight_indices.values()}
        changed_indices = []
        for index in sorted(weight_indices):
            final_value = np.asarray(self._variables[index].read_value())
            if not np.array_equal(final_value, arrays[index]):
                changed_indices.append(index)
                arrays.append(final_value)
        if changed_indices:
            manifest[keys.FINAL_VALUES] = changed_indices, start, len(arrays)
            with lock_directory(self._directory):
                self._manager.save(lambda: Checkpoint(manifest, arrays))

    def handle_safe_point(self, force: bool = False) -> None:
        self._resumption = None
        is_due = self._manager.is_due()
        # Read once: a signal that arrives later must not stop the run without a checkpoint.
        is_interrupted = self.interrupts.pending_signal is not None
        has_unsaved_steps = self.run.state.total_steps != self._last_saved_step
        if (force or is_interrupted or is_due) and self._is_chief and has_unsaved_steps:
            self._manager.save(self._create_checkpoint)
            self._last_saved_step = self.run.state.total_steps
            self._has_final_values = False
        if is_interrupted:
            self.interrupts.deliver_signal()

    def _create_signature(
        self, program: Program, layout: Sequence[VariableEntry], checkpoint: Checkpoint | None
    ) -> RunSignature:
        spec = self._spec
        saved_entries = {}
        if checkpoint is not None:
            saved_entries = checkpoint.manifest[keys.SIGNATURE]
        validation_entries = _compute_validation_signature(
            spec.validation_feed, saved_entries.get(keys.VALIDATION_DATA)
        )
        callback_settings = {
            key: get_callback_settings(stateful.callback) for key, stateful in self._callbacks.items()
        }
        learning_rate_callbacks = [
            key for key, settings in callback_settings.items() if settings.keys() & _LEARNING_RATE_SETTINGS
        ]
        metadata = {
            **spec.metadata,
            keys.STEPS_PER_EPOCH: spec.feed.epoch_length.steps or "all",
            keys.REPORTED_NAMES: sorted([*program.scalar_names, *program.result_shapes]),
            **spec.feed.compute_signature(saved_entries.get(keys.DATA)),
            **validation_entries,
            keys.VARIABLE_SPECS: [entry.spec for entry in layout],
            keys.LEARNING_RATE_CALLBACKS: learning_rate_callbacks,
        }
        monitors = set()
        for key, stateful in self._callbacks.items():
            monitor = get_monitor(stateful.callback)
            if monitor is not None and "patience" in callback_settings[key]:  # unlike ModelCheckpoint
                monitors.add(monitor)
                metrics = spec.roots.get(stateful.key_prefix + keys.METRICS)
                metadata |= describe_monitored_metrics(key, monitor, metrics)
        computation = describe_computation(program, spec.hyperparameters, monitors)
        return RunSignature(metadata, spec.roots, callback_settings, computation)

    def _resume_run(self, resumption: Resumption) -> None:
        """Completes the checks, and only then restores anything."""
        self._check_not_past_end(resumption.run_state)
        dry_run.stop_if_active()
        if self._is_chief:
            self._log_resumption(resumption.run_state)
            log_differences(resumption.differences, self._directory)
        resumption.commit()
        self.restore()
        self.run.state = resumption.run_state
        self.changed_variables = resumption.changed_variables

    def _check_not_past_end(self, run_state: RunState) -> None:
        if self._spec.count_remaining_epochs(run_state) >= 0:
            return
        unit = "step"
        end = self._spec.feed.epoch_length.total_steps
        if end is None:
            unit = "epoch"
            end = self._spec.epochs
        raise ValueError(
            f"The run in {self._directory} is already past {unit} {end}, and cannot be rolled back. "
            f"Increase `{unit}s`, or pass another `checkpoint_dir`."
        )

    def _log_resumption(self, run_state: RunState) -> None:
        if run_state.is_stopped or not self._spec.count_remaining_epochs(run_state):
            status = "is already finished"
        elif self._spec.feed.epoch_length.total_steps is None:
            status = f"resumes in epoch {run_state.epoch + 1}"
        else:
            status = "resumes"
        logger.warning(
            "The run in %s %s, after %s steps.", self._directory, status, f"{run_state.total_steps:,}"
        )

    def _create_checkpoint(self) -> Checkpoint:
        arrays = [np.asarray(variable.read_value()) for variable in self._variables]

        def append_section(state: Json, section_arrays: Sequence[np.ndarray]) -> tuple[Any, int, int]:
            """Returns `state`, with the start and stop index of `section_arrays` in the checkpoint."""
            start = len(arrays)
            arrays.extend(section_arrays)
            return state, start, len(arrays)

        changed_entries, changed_values = self._signature.get_changes()
        callback_states = {}
        for key, stateful in self._callbacks.items():
            callback_states[key] = append_section(*stateful.get_state())
        changes = append_section(*plain_values.pack_value(changed_values))
        validation_arrays = [variable.numpy() for variable in self._spec.validation_state]
        validation_state = append_section(None, validation_arrays)
        manifest = {
            keys.SIGNATURE: self._signature.initial_entries,
            **self._constant_sections,
            keys.RUN_STATE: self.run.state.to_json(),
            keys.CALLBACK_STATES: callback_states,
            keys.CHANGED_SETTINGS: (changed_entries, *changes),
            keys.VALIDATION_STATE: validation_state,
        }
        return Checkpoint(manifest, arrays)


def _compute_validation_signature(feed: Feed | None, saved_checksum: str | None) -> dict[str, object]:
    """Returns the signature entries of the validation data. Its batching may change between runs."""
    if feed is None:
        return {keys.VALIDATION_DATA: "none"}
    feed_entries = feed.compute_signature(saved_checksum)
    entries = {keys.VALIDATION_DATA: feed_entries[keys.DATA]}
    if keys.SOURCES in feed_entries:
        entries[keys.VALIDATION_SOURCES] = feed_entries[keys.SOURCES]
    return entries
