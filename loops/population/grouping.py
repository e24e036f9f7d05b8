"""Partitions the members into groups that share a step, and trains each group or single member."""

import logging
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from fusetape.kernels.runtime_checks import CheckError
from fusetape.kernels.xla import compile_limit
from fusetape.layers.core.inputs import map_arrays
from fusetape.layers.introspection import tracking
from fusetape.loops.callbacks import Report, finish_callbacks
from fusetape.loops.data.run_state import RunState
from fusetape.loops.engine.failures import DivergenceError
from fusetape.loops.population import preflight
from fusetape.loops.population.group_runner import GroupRunner
from fusetape.loops.population.job import DataSplit, FitJob
from fusetape.loops.population.members import Member
from fusetape.loops.population.stacked_variables import StackedVariables
from fusetape.loops.population.step_template import StepTemplate
from fusetape.loops.population.vectorizing import VectorizationError
from fusetape.loops.trainer.feeds import Batch

logger = logging.getLogger(__name__)

# A larger member saturates two cores by itself, so vectorizing it gives no speedup.
_MAX_MEMBER_PARAMETERS = 2**18
# A larger group does not fit in the CPU cache.
_MAX_GROUP_PARAMETERS = 2**21
# After one of these, the members fall back to training sequentially.
_FALLBACK_ERRORS = (VectorizationError, compile_limit.CompileLimitError)


class Task(NamedTuple):
    """A group of members that train on the step of `template`, or without a template, a single member."""

    members: list[Member]
    template: StepTemplate | None = None


class Grouping:
    """Plans and runs the tasks of a job, and caches the traces and stacked variables for the next job.

    A pickled Population holds an empty instance, so this class's module, name and attribute names are stored.
    """

    def __init__(self, members: list[Member]) -> None:
        self.members = members
        self._templates: dict[str, StepTemplate] = {}
        self._stacks: dict[tuple[Hashable, ...], StackedVariables] = {}

    def plan_tasks(self, job: FitJob) -> list[Task]:
        """Returns the tasks in training order, without modifying any member.

        Raises:
            ValueError: A task would reject its step, callbacks or checkpoint directory.
        """
        partitions = self._partition_by_step(job)
        if len(partitions) > 1:
            logger.warning(
                "The members' steps or example counts differ, so they train in %d groups.", len(partitions)
            )
        tasks = [task for members in partitions for task in self._create_tasks(members, job)]
        preflight.check_callbacks(self.members, job)
        if len(self.members) == 1:
            return tasks
        if job.checkpoint_dir is not None:
            return self._check_checkpoints(tasks, job)
        # A template is already traced, and the first task raises its errors before anything has trained.
        untraced_members = [task.members[0] for task in tasks[1:] if task.template is None]
        preflight.check_steps(untraced_members, job)
        return tasks

    def run_tasks(self, tasks: list[Task], job: FitJob) -> Iterator[Sequence[Member]]:
        """Yields the members of each task, and trains them when the iterator is advanced."""
        while tasks:
            yield tasks[0].members
            tasks = self._run_first_task(tasks, job)

    def _partition_by_step(self, job: FitJob) -> list[list[Member]]:
        """Partitions the members by step key and example counts. A member without XLA stays by itself."""
        splits = [split for split in (job.training, job.validation) if split is not None]
        partitions: dict[Hashable, list[Member]] = {}
        for member in self.members:
            key: Hashable = member
            if len(self.members) > 1 and member.trainer.jit_compiled:
                row_counts = [len(split.row_indices[member.index]) for split in splits]
                key = (member.get_step_key(job.get_first_batch_spec(member)), *row_counts)
            partitions.setdefault(key, []).append(member)
        return list(partitions.values())

    def _create_tasks(self, members: list[Member], job: FitJob) -> list[Task]:
        """Returns the tasks of the members of one partition."""
        tasks = []
        try:
            while _choose_group_size(members) > 1:
                template = self._get_template(members, job)
                compatible = list(filter(template.is_compatible, members))
                if len(compatible) == 1:
                    raise VectorizationError(
                        "they differ in a hyperparameter that is a constant in their trace"
                    )
                group_size = _choose_group_size(compatible)
                for start in range(0, len(compatible), group_size):
                    tasks.append(Task(compatible[start : start + group_size], template))
                members = [member for member in members if member not in compatible]
        except _FALLBACK_ERRORS as error:
            _log_sequential_fallback(members, error)
        return tasks + [Task([member]) for member in members]

    def _run_first_task(self, tasks: list[Task], job: FitJob) -> list[Task]:
        """Trains the first task, and returns the remaining tasks.

        If vectorizing its step fails, every member of its template remains as a separate task.
        """
        members, template = tasks[0]
        if template is None:
            _train_single_member(members[0], job)
            return tasks[1:]
        try:
            variables = self._get_stacked_variables(template, members)
            variables.copy_from_members()
            GroupRunner(variables, job).fit()
        except _FALLBACK_ERRORS as error:
            members = [member for task in tasks if task.template is template for member in task.members]
            _log_sequential_fallback(members, error)
            other_tasks = [task for task in tasks if task.template is not template]
            return [Task([member]) for member in members] + other_tasks
        return tasks[1:]

    def _check_checkpoints(self, tasks: list[Task], job: FitJob) -> list[Task]:
        """Dry-runs each task, and returns the tasks after any fallbacks to sequential training."""
        checked_tasks: list[Task] = []
        while tasks:
            fallback_tasks = None
            with preflight.start_dry_run(tasks[0].members[0], job) as dry_job:
                # A dry run that passes its checks exits the block, so this returns only after a fallback.
                fallback_tasks = self._run_first_task(tasks, dry_job)
            if fallback_tasks is None:
                checked_tasks.append(tasks[0])
            tasks = fallback_tasks or tasks[1:]
        return checked_tasks

    def _get_template(self, members: Sequence[Member], job: FitJob) -> StepTemplate:
        """Returns the cached template of `members`, traced for each batch size in `job`."""
        train_batch_specs = job.training.get_batch_specs(members[0])
        test_batch_specs = []
        if job.validation is not None:
            test_batch_specs = job.validation.get_batch_specs(members[0])
        key = repr([train_batch_specs, test_batch_specs, [member.index for member in members]])
        if key not in self._templates:
            self._templates[key] = StepTemplate(members, train_batch_specs, test_batch_specs)
        return self._templates[key]

    def _get_stacked_variables(self, template: StepTemplate, members: Sequence[Member]) -> StackedVariables:
        key = (template, *members)
        if key not in self._stacks:
            self._stacks[key] = StackedVariables(template, members)
        return self._stacks[key]


def _log_sequential_fallback(members: Sequence[Member], cause: Exception) -> None:
    logger.warning("%d members train sequentially: %s", len(members), cause)


def _choose_group_size(members: Sequence[Member]) -> int:
    """Returns the size of the fewest groups within the limits, balanced so that they share a compilation."""
    if not members:
        return 1
    weights = tracking.get_weights(members[0].trainer.model)
    parameter_count = sum(int(np.prod(weight.shape)) for weight in weights)
    if parameter_count > _MAX_MEMBER_PARAMETERS:
        return 1
    max_group_size = _MAX_GROUP_PARAMETERS // parameter_count
    group_count = math.ceil(len(members) / max_group_size)
    return math.ceil(len(members) / group_count)


def _train_single_member(member: Member, job: FitJob) -> None:
    """Trains `member` with `Trainer.fit`, and records a divergence or failed check in `job.failures`."""
    trainer = member.trainer
    callbacks = job.callbacks[member.index]
    user_callbacks = callbacks[len(trainer.updater.get_callbacks()) :]  # `fit` adds the optimizer's

    def show_progress(report: Report) -> None:
        job.show_progress(report.epoch, report)

    x, y, sample_weight = _select_examples(job.training, member)
    validation_data = None
    if job.validation is not None:
        validation_data = tuple(_select_examples(job.validation, member))
    try:
        trainer.fit(
            x,
            y,
            epochs=job.epochs,
            batch_size=job.training.batch_size,
            shuffle=job.shuffle,
            validation_data=validation_data,
            sample_weight=sample_weight,
            callbacks=[*user_callbacks, show_progress],
            checkpoint_dir=job.get_group_directory(member),
            verbose=0,
            allow_changes=job.allow_changes,
        )
    except (DivergenceError, CheckError) as error:
        job.failures[member.index] = str(error)
        epoch_count = len(trainer.history.get("loss", ()))
        run_state = RunState(0, 0, epoch=epoch_count, history=trainer.history)
        finish_callbacks(callbacks, trainer.loop.create_report(run_state))


def _select_examples(split: DataSplit, member: Member) -> Batch:
    """Returns the member's examples, without a copy if it uses all of them in order."""
    indices = split.row_indices[member.index]
    row_count = len(tf.nest.flatten(split.data)[0])
    if np.array_equal(indices, np.arange(row_count)):
        return split.data
    return map_arrays(lambda array: array[indices], split.data)
