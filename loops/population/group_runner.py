"""Trains a group of members on one vectorized step, with a separate history and callbacks for each."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fusetape.kernels.types import Json
from fusetape.layers.saving import checkpoint_keys as keys
from fusetape.loops.callbacks import EarlyStopping, Report, Resumable, TensorBoard, finish_callbacks
from fusetape.loops.checkpoints.callback_states import StatefulCallback
from fusetape.loops.checkpoints.session import RunSpec, Session
from fusetape.loops.data.run_state import Logs, RunState
from fusetape.loops.engine.run import Run
from fusetape.loops.epochs import Hooks
from fusetape.loops.population.feed import MembersFeed
from fusetape.loops.population.job import DataSplit, FitJob
from fusetape.loops.population.members import Member
from fusetape.loops.population.stacked_variables import StackedVariables
from fusetape.loops.population.step_template import TracedPass
from fusetape.loops.runner import Runner
from fusetape.loops.trainer.updater import MovingAverageCallback

# These need only the members' weights, and change nothing that the next epoch of a running member reads.
_NON_MUTATING_CALLBACKS = (MovingAverageCallback, EarlyStopping, TensorBoard)


class _Phase(NamedTuple):
    """The runner and the feed of the training or the validation."""

    runner: Runner
    feed: MembersFeed


class GroupRunner(Hooks):
    """Runs `job` for the members of `variables`.

    The vectorized step keeps updating a member that has stopped or failed, but its results are discarded.
    A member's `slot` is its index in the group, and so along the first axis of the stacked values.
    """

    checkpoint_key = keys.POPULATION_GROUP_CALLBACK
    needs_every_epoch = True

    def __init__(self, variables: StackedVariables, job: FitJob) -> None:
        self._variables = variables
        self._template = variables.template
        self._members = variables.members
        self._job = job
        self._callbacks = [job.callbacks[member.index] for member in self._members]
        callback_types = {type(callback) for callbacks in self._callbacks for callback in callbacks}
        self._callbacks_may_mutate = not callback_types.issubset(_NON_MUTATING_CALLBACKS)
        self.stateful_callbacks = self._collect_stateful_callbacks()
        self._run_states = [member.trainer.loop.create_run_state() for member in self._members]
        self._training = self._create_phase(self._template.train_pass, job.training, job.shuffle)
        self._validation: _Phase | None = None
        if job.validation is not None:
            self._validation = self._create_phase(self._template.test_pass, job.validation, shuffle=False)

    def fit(self) -> None:
        """Trains the group, in the example order of its first member."""
        first_member = self._members[0]
        runner = self._training.runner
        runner.set_counters(first_member.trainer.loop.get_counters())
        runner.run_with_hooks(self._create_run_spec(), self, self._job.get_group_directory(first_member))

    @contextlib.contextmanager
    def enter_run(self, session: Session) -> Iterator[None]:
        if self._job.allow_changes:
            self._variables.reload_hyperparameters(session.changed_variables)
        was_stopped = all(run_state.is_stopped for run_state in self._run_states)
        if was_stopped and not session.run.state.is_stopped:  # a change continues the stopped run
            for member, run_state in zip(self._members, self._run_states, strict=True):
                run_state.is_stopped = member.index in self._job.failures
        try:
            yield
        finally:  # the members also keep the completed epochs of an interrupted run
            self._variables.copy_to_members()
            for member, run_state in zip(self._members, self._run_states, strict=True):
                member.trainer.loop.record_run(run_state)

    def on_call_end(self, run: Run) -> None:
        epoch_fraction = run.state.step_in_epoch / (run.feed.steps_per_epoch or 1)
        self._job.show_progress(run.state.epoch + epoch_fraction, None)

    def on_epochs_end(self, run: Run, epoch_logs: list[Logs]) -> None:
        (logs,) = epoch_logs  # each value has one entry per member
        self._pop_failures(logs, self._template.train_pass, run.state.epoch)
        if self._validation is not None:
            logs |= self._run_validation(self._validation, run.state.epoch)
        is_running = np.array([not run_state.is_stopped for run_state in self._run_states])
        running_slots = np.flatnonzero(is_running).tolist()
        self._variables.update_snapshot(is_running)
        for slot in running_slots:
            self._record_epoch(slot, run.state, logs)
        if any(self._callbacks):
            self._run_callbacks(running_slots)
        run.state.is_stopped = all(run_state.is_stopped for run_state in self._run_states)
        self._job.show_progress(run.state.epoch, _compute_medians(logs, is_running))

    def on_run_end(self, run: Run) -> None:
        for slot, callbacks in enumerate(self._callbacks):
            finish_callbacks(callbacks, self._create_report(slot))

    def _collect_stateful_callbacks(self) -> list[StatefulCallback]:
        """Returns the members' resumable callbacks, and then this object, which saves their run states."""
        stateful_callbacks = []
        for member in self._members:
            callbacks: Sequence[object] = self._job.callbacks[member.index]
            key_prefix = keys.format_member_prefix(member.index)
            stateful_callbacks += [
                StatefulCallback(callback, callback.get_state, callback.set_state, key_prefix)
                for callback in callbacks
                if isinstance(callback, Resumable)
            ]
        return [*stateful_callbacks, StatefulCallback(self, self._get_state, self._set_state)]

    def _create_phase(self, traced_pass: TracedPass, split: DataSplit, shuffle: bool) -> _Phase:
        row_indices = [split.row_indices[member.index] for member in self._members]
        first = row_indices[0]
        shares_batch = all(indices is first or np.array_equal(indices, first) for indices in row_indices)
        if shares_batch:
            row_indices = [first]
        feed = MembersFeed(split.data, np.stack(row_indices), split.batch_size, shuffle)
        return _Phase(self._variables.get_runner(traced_pass, shares_batch), feed)

    def _create_run_spec(self) -> RunSpec:
        """Returns a RunSpec with each member's seed and settings, which the vectorized step hides."""
        member_entries = []
        roots = {}
        for member in self._members:
            member_entries.append(keys.format_member_entry(member.index, member.trainer.loop.user_seed))
            key_prefix = keys.format_member_prefix(member.index)
            for name, root in member.roots.items():
                roots[key_prefix + name] = root
        hyperparameters = [
            self._template.get_hyperparameter_values(member).tolist() for member in self._members
        ]
        validation_feed = None if self._validation is None else self._validation.feed
        return RunSpec(
            self._training.feed,
            self._job.epochs,
            validation_feed,
            metadata={keys.MEMBERS: member_entries},
            roots=roots,
            hyperparameters=hyperparameters,
            allow_changes=self._job.allow_changes,
        )

    def _run_validation(self, validation: _Phase, epoch: int) -> Logs:
        """Returns the validation logs, with the prefix "val_", and stops any member whose check fails."""
        history = validation.runner.run_feed(validation.feed)
        logs = {name: values[0] for name, values in history.items()}
        # A validation loss that is not finite does not count as divergence.
        logs[keys.MEMBER_IS_FINITE] = np.ones(len(self._members))
        self._pop_failures(logs, self._template.test_pass, epoch)
        return {f"val_{name}": values for name, values in logs.items()}

    def _pop_failures(self, logs: Logs, traced_pass: TracedPass, epoch: int) -> None:
        """Removes the finiteness flags and check statuses from `logs`, and stops the members that failed."""
        is_finite = logs.pop(keys.MEMBER_IS_FINITE)
        check_statuses = logs.pop(keys.MEMBER_CHECK_STATUS)
        for slot, member in enumerate(self._members):
            if self._run_states[slot].is_stopped:
                continue
            check_status = check_statuses[slot]
            if check_status[0]:
                description = traced_pass.check_registry.describe_status(check_status)
                cause = f"A check failed in epoch {epoch}: {description}"
            elif not is_finite[slot] and member.trainer.loop.stop_on_divergence:
                cause = f"Training diverged in epoch {epoch}"
            else:
                continue
            self._job.failures[member.index] = (
                f"{cause}. The member keeps its weights from before that epoch."
            )
            self._run_states[slot].is_stopped = True

    def _record_epoch(self, slot: int, group_state: RunState, logs: Logs) -> None:
        """Appends one member's entries of `logs` to its history."""
        name_map = self._map_metric_names(self._members[slot])
        member_logs = {}
        for name, values in logs.items():
            value = values[slot] if values.ndim > 1 else float(values[slot])
            member_logs[name_map.get(name, name)] = value
        run_state = self._run_states[slot]
        run_state.epoch = group_state.epoch
        run_state.total_steps = group_state.total_steps
        run_state.record_epoch(member_logs)

    def _map_metric_names(self, member: Member) -> dict[str, str]:
        """Maps the template's metric names to those of `member`, since Keras numbers default names."""
        template_metrics = self._template.member.trainer.metric_collection.metrics
        name_map = {}
        for template_name, name in zip(
            template_metrics, member.trainer.metric_collection.metrics, strict=True
        ):
            name_map[template_name] = name
            name_map[f"val_{template_name}"] = f"val_{name}"
        return name_map

    def _run_callbacks(self, running_slots: list[int]) -> None:
        self._variables.copy_to_members(weights_only=not self._callbacks_may_mutate)
        for slot in running_slots:
            report = self._create_report(slot)
            for callback in self._callbacks[slot]:
                callback(report)
        if self._callbacks_may_mutate:
            for slot in running_slots:
                self._refresh_member(self._members[slot])
            self._variables.copy_from_members()

    def _refresh_member(self, member: Member) -> None:
        """Finds the member's hyperparameters again, and raises ValueError if a callback changed its step."""
        member.trainer.loop.compiler.trace_cache.invalidate_if_mutated()
        refreshed = Member.get_or_create_member(member.index, member.trainer)
        batch_spec = self._job.get_first_batch_spec(member)
        has_same_step = refreshed.get_step_key(batch_spec) == member.get_step_key(batch_spec)
        if not has_same_step or not self._template.is_compatible(refreshed):
            raise ValueError(
                f"A callback has modified member {member.index}, which can no longer share the traced step "
                "of its group. Make that change between two calls of fit."
            )
        member.hyperparameter_refs = refreshed.hyperparameter_refs

    def _create_report(self, slot: int) -> Report:
        return self._members[slot].trainer.loop.create_report(self._run_states[slot])

    def _get_state(self) -> tuple[object, list[np.ndarray]]:
        run_states = [run_state.to_json() for run_state in self._run_states]
        failures = [self._job.failures.get(member.index) for member in self._members]
        return [run_states, failures], []

    def _set_state(self, state: Json, arrays: Sequence[np.ndarray]) -> None:
        self._variables.copy_to_members()  # the checkpoint has just restored the snapshot
        run_states, failures = state
        self._run_states = [RunState.from_json(run_state) for run_state in run_states]
        for member, cause in zip(self._members, failures, strict=True):
            if cause:
                self._job.failures[member.index] = cause


def _compute_medians(logs: Logs, member_mask: np.ndarray) -> Logs:
    """Returns the median of each scalar in `logs` over the members where `member_mask` is True."""
    if not member_mask.any():
        return {}
    return {name: float(np.median(values[member_mask])) for name, values in logs.items() if values.ndim == 1}
