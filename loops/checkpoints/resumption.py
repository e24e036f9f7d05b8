"""Decides what a run takes from the checkpoint that it resumes, given what differs between the two runs."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from fusetape.layers.saving import checkpoint_keys as keys
from fusetape.layers.saving import migrations, plain_values
from fusetape.loops.checkpoints import variable_layout
from fusetape.loops.checkpoints.callback_states import (
    StatefulCallback,
    check_callback_states,
    discard_outdated_states,
)
from fusetape.loops.checkpoints.differences import check_differences
from fusetape.loops.checkpoints.manager import Checkpoint
from fusetape.loops.checkpoints.run_signature import RunSignature, format_hyperparameter
from fusetape.loops.checkpoints.variable_layout import VariableEntry, VariableMatch
from fusetape.loops.data.run_state import RunState
from fusetape.loops.engine.program import Program
from fusetape.loops.engine.variables import get_state_variables

# If one of these differs, the saved position in the data does not apply.
_POSITION_KEYS = frozenset(
    {keys.STEPS_PER_EPOCH, keys.ROW_COUNT, keys.BATCH_SIZE, keys.SHUFFLE, keys.DATA, keys.SOURCES}
)


class Resumption:
    """Compares a run with a checkpoint. Nothing is modified before `restore`.

    Args:
        checkpoint: The checkpoint, as it was read.
        signature: The signature of the run that resumes.
        program: Its traced step.
        layout: The description of the program's variables.
        callbacks: Its stateful callbacks, by key.
        directory: The checkpoint directory, for messages.
        allow_changes: Whether to accept differences that alter training.
        counts_steps: Whether the run is counted in steps, so that its epochs are only intervals of reports.

    Attributes:
        differences: The accepted differences.
        run_state: The counters and history to continue from.
        changed_variables: The hyperparameter variables, such as learning rates, that keep a new value.

    Raises:
        ValueError: The checkpoint belongs to a different run.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        signature: RunSignature,
        program: Program,
        layout: Sequence[VariableEntry],
        callbacks: Mapping[str, StatefulCallback],
        directory: Path,
        *,
        allow_changes: bool,
        counts_steps: bool,
    ) -> None:
        self._manifest, self._arrays = checkpoint
        self._signature = signature
        self._variables = program.get_variables()
        self._callbacks = callbacks
        self._directory = directory
        migrations.migrate_checkpoint(self._manifest, signature.initial_entries, program.state)
        migrations.remove_replica_copies(
            self._manifest, self._arrays, len(get_state_variables(program.state))
        )
        self.run_state = RunState.from_json(self._manifest[keys.RUN_STATE])
        self._match = self._match_variables(layout, program.state)

        # An unseeded run may be resumed with the seed that it drew.
        self._saved_entries = self._manifest[keys.SIGNATURE] | {keys.SEED: self.run_state.seed}
        if counts_steps and isinstance(self._saved_entries.get(keys.STEPS_PER_EPOCH), int):
            self._saved_entries[keys.STEPS_PER_EPOCH] = None  # `report_every` may differ
        if allow_changes:
            self._add_unrecorded_learning_rates()
        saved_changes = self._manifest[keys.CHANGED_SETTINGS][0]
        self.differences = signature.find_differences(self._saved_entries, saved_changes)
        self.differences += self._match.differences
        check_differences(self.differences, directory, allow_changes)
        callback_objects = {key: stateful.callback for key, stateful in callbacks.items()}
        check_callback_states(
            self._manifest[keys.CALLBACK_STATES], callback_objects, directory, allow_changes
        )

        self._changed_keys = {difference.key for difference in self.differences}
        self._has_same_weight_order = variable_layout.has_same_weight_order(layout, self._match)
        hyperparameters = signature.get_hyperparameter_variables()
        self.changed_variables = [hyperparameters[key] for key in hyperparameters.keys() & self._changed_keys]
        self._new_values = [np.array(variable.numpy()) for variable in self.changed_variables]
        self._update_run_state(self._has_same_reports(program, layout))

    def commit(self) -> None:
        """Makes the signature and the callbacks those of the continued run. Called once, before `restore`."""
        saved_changes = self._manifest[keys.CHANGED_SETTINGS][0]
        self._signature.adopt_entries(self._saved_entries, saved_changes, self._changed_keys)
        callback_states = self._manifest[keys.CALLBACK_STATES]
        changed_keys = set(self._changed_keys)
        if not self._has_same_weight_order:  # a callback stores its best weights by position
            changed_keys.add(keys.WEIGHTS_GROUP)
        discard_outdated_states(callback_states, self._callbacks, changed_keys)

    def restore(self, validation_state: Sequence[tf.Variable]) -> None:
        """Sets the settings, variables and callbacks to their saved values, other than the changed ones."""
        arrays = self._arrays
        saved_changes, packed_values, start, stop = self._manifest[keys.CHANGED_SETTINGS]
        saved_values = plain_values.unpack_value(packed_values, arrays[start:stop])
        self._signature.restore_changes(
            _omit_keys(saved_changes, self._changed_keys),
            _omit_keys(saved_values, self._changed_keys),
            self._directory,
        )

        for index, saved_index in self._match.saved_indices.items():
            self._variables[index].assign(arrays[saved_index])

        _, start, stop = self._manifest[keys.VALIDATION_STATE]
        if stop - start == len(validation_state):
            for variable, array in zip(validation_state, arrays[start:stop], strict=True):
                variable.assign(array)

        for key, (state, start, stop) in self._manifest[keys.CALLBACK_STATES].items():
            if key in self._callbacks:
                self._callbacks[key].set_state(state, arrays[start:stop])

        # Last, because a Population restores its members' variables as the state of a callback.
        for variable, value in zip(self.changed_variables, self._new_values, strict=True):
            variable.assign(value)

    def _match_variables(self, layout: Sequence[VariableEntry], state: object) -> VariableMatch:
        if keys.VARIABLE_LAYOUT in self._manifest:
            saved_layout = [VariableEntry(*fields) for fields in self._manifest[keys.VARIABLE_LAYOUT]]
            return variable_layout.match_variables(saved_layout, layout)
        saved_specs = self._manifest[keys.SIGNATURE][keys.VARIABLE_SPECS]
        return variable_layout.match_unnamed_variables(saved_specs, layout, state)

    def _add_unrecorded_learning_rates(self) -> None:
        """Takes a learning rate that the saved signature lacks from its variable, to detect a new one."""
        saved_indices = {
            id(self._variables[index]): saved_index
            for index, saved_index in self._match.saved_indices.items()
        }
        for key, variable in self._signature.get_hyperparameter_variables().items():
            is_unrecorded = key.endswith("learning_rate") and self._saved_entries.get(key) is None
            if is_unrecorded and id(variable) in saved_indices:
                self._saved_entries[key] = format_hyperparameter(self._arrays[saved_indices[id(variable)]])

    def _has_same_reports(self, program: Program, layout: Sequence[VariableEntry]) -> bool:
        """Returns whether the totals and metric variables of a partial epoch apply to this run's values."""
        totals = self.run_state.epoch_totals
        reported_names = self._signature.initial_entries[keys.REPORTED_NAMES]
        metric_indices = {index for index, entry in enumerate(layout) if entry.group == keys.METRICS_GROUP}
        return (
            self._saved_entries.get(keys.REPORTED_NAMES) in (None, reported_names)
            and self._manifest.get(keys.SCALAR_NAMES, program.scalar_names) == program.scalar_names
            and (totals is None or len(totals) == len(program.scalar_names))
            and metric_indices <= self._match.saved_indices.keys()
        )

    def _update_run_state(self, has_same_reports: bool) -> None:
        run_state = self.run_state
        has_new_position = not self._changed_keys.isdisjoint(_POSITION_KEYS)
        if self.differences:
            run_state.is_stopped = False
        if has_new_position or not has_same_reports:
            run_state.epoch_totals = None  # which also resets the metrics
            run_state.epoch_row_count = 0
        if has_new_position:
            run_state.step_in_epoch = 0
            # Epochs that continue across passes start a new pass, in an order that no earlier pass had.
            run_state.batch_offset = -run_state.total_steps
            run_state.shuffle_offset = run_state.get_shuffle_offset() + run_state.total_steps


def _omit_keys(entries: Mapping[str, Any], omitted_keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in entries.items() if key not in omitted_keys}
