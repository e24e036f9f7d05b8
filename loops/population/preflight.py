"""Checks that run before any member trains, so that a later group cannot reject a partly finished `fit`."""

import contextlib
import operator
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from fusetape.kernels.types import Nest
from fusetape.layers.core.inputs import map_arrays
from fusetape.loops.callbacks import EarlyStopping, TensorBoard, get_monitor_sign
from fusetape.loops.checkpoints import dry_run
from fusetape.loops.data import checks
from fusetape.loops.population.job import DataSplit, FitJob
from fusetape.loops.population.members import Member, trace_step
from fusetape.loops.trainer.updater import MovingAverageCallback


def check_finite(members: Sequence[Member], split: DataSplit) -> None:
    """Checks the examples of each member that has `check_finite`, unless the first member has checked all."""
    if members[0].trainer.check_finite:
        return
    for member in members:
        if member.trainer.check_finite:
            indices = split.row_indices[member.index]
            checks.check_all_finite(map_arrays(operator.itemgetter(indices), split.data))


def check_steps(members: Sequence[Member], job: FitJob) -> None:
    """Traces each distinct training step once, which rejects a weight without a gradient, for example."""
    step_keys = set()
    for member in members:
        compiler = member.trainer.loop.compiler
        if compiler.options.run_eagerly:
            continue
        batch_spec = job.get_first_batch_spec(member)
        step_key = member.get_step_key(batch_spec)
        if step_key not in step_keys:
            step_keys.add(step_key)
            trace_step(member.trainer.train_step, batch_spec, compiler)


def check_callbacks(members: Sequence[Member], job: FitJob) -> None:
    """Raises ValueError if an EarlyStopping monitors a value that is not reported, or needs a `mode`."""
    for member in members:
        for callback in job.callbacks[member.index]:
            if isinstance(callback, MovingAverageCallback | TensorBoard):
                continue
            # Any other callback may add values to the report, and an eager step may not be traceable.
            if type(callback) is not EarlyStopping or member.trainer.loop.compiler.options.run_eagerly:
                break
            _check_early_stopping(callback, member, job)


@contextlib.contextmanager
def start_dry_run(first_member: Member, job: FitJob) -> Iterator[FitJob]:
    """Yields a job whose training exits the block once its checkpoint directory has passed the checks.

    Args:
        first_member: The first member of the group, after which the directory is named.
        job: The real job.
    """
    loop = first_member.trainer.loop
    history = loop.history
    with contextlib.ExitStack() as stack:
        directory = job.get_group_directory(first_member)
        if directory is not None and not directory.exists():  # a rejected call must not create it
            temporary_directory = stack.enter_context(tempfile.TemporaryDirectory())
            job = job._replace(checkpoint_dir=Path(temporary_directory))
        try:
            with dry_run.stop_after_checks():
                yield job
        finally:
            loop.history = history


def _check_early_stopping(callback: EarlyStopping, member: Member, job: FitJob) -> None:
    metrics = member.trainer.metric_collection.metrics
    monitored_names = {callback.monitor, callback.tie_break or callback.monitor}
    reported_names = _add_validation_names(["loss", *metrics], job)
    if not monitored_names.issubset(reported_names):  # trace only if the known names do not suffice
        reported_names = _add_validation_names(_trace_value_names(member, job), job)
    missing_names = monitored_names.difference(reported_names)
    if missing_names:
        raise ValueError(
            f"EarlyStopping monitors {min(missing_names)!r}, but member {member.index} reports only "
            f"{', '.join(reported_names)}."
        )
    get_monitor_sign(callback.monitor, callback.mode, metrics)


def _add_validation_names(names: list[str], job: FitJob) -> list[str]:
    if job.validation is None:
        return names
    return names + [f"val_{name}" for name in names]


def _trace_value_names(member: Member, job: FitJob) -> list[str]:
    """Returns the names in a member's history, including each output's loss and a dict metric's keys."""
    trainer = member.trainer
    values = {}

    def run_step(*batch: Nest) -> None:
        values.update(trainer.test_step(*batch))
        values.update(trainer.metric_collection.result())

    trace_step(run_step, job.get_first_batch_spec(member), trainer.test_loop.compiler)
    return list(values)
