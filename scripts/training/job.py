"""The procedure of every train command: checks, strategy, lock, training and results, in that order."""

import abc
import contextlib
import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl.flags import FlagValues

from fusetape.scripts.run_directory import RunDirectory

if TYPE_CHECKING:
    import tensorflow as tf


class TrainingJob(abc.ABC):
    """What `run_training` trains: the model of `fusetape train`, or the `Experiment` of a user's script."""

    @abc.abstractmethod
    def serialize_flags(self) -> str:
        """Returns the flag file that identifies the run."""

    @abc.abstractmethod
    def is_changeable(self, name: str) -> bool:
        """Returns whether --allow_changes covers a key of `flag_files.find_differences`."""

    @abc.abstractmethod
    def build(self, strategy: "tf.distribute.Strategy | None") -> None:
        """Reads the data, and creates the model in the scope of `strategy`. It writes no file."""

    @abc.abstractmethod
    def train(self, checkpoint_dir: Path, tensorboard_dir: Path | None) -> None:
        """Trains the model, or resumes its training. Every worker calls it."""

    @abc.abstractmethod
    def write_results(self, run_directory: RunDirectory) -> None:
        """Writes the files that make the run a finished one. Only the chief worker calls it."""

    @abc.abstractmethod
    def print_results(self, metrics: dict[str, Any]) -> None:
        """Prints the test results in the content of a finished run's metrics.json."""


def run_training(flags: FlagValues, job: TrainingJob) -> None:
    """Trains a new run or resumes the one in --out, and writes the results there.

    Args:
        flags: Parsed flags that include --out and those of `define_training_flags`.
        job: What to train.

    Raises:
        ValueError: --out contains other files or a different run, or another process is using it.
    """
    run_directory = RunDirectory(flags.out)
    differences = _check_run_directory(run_directory, flags, job)
    if run_directory.is_finished and not (flags.overwrite or differences):
        job.print_results(run_directory.load_metrics())
        print(f"The run in {run_directory.path} is already finished. To train it again, pass --overwrite.")
        return

    strategy = create_strategy(flags.distribute)
    job.build(strategy)
    output_directory = run_directory.staging_directory if flags.overwrite else run_directory
    if strategy is not None and not strategy.extended.should_checkpoint:
        # The chief's summaries may need this worker's values, so it traces them too, and discards its own.
        with tempfile.TemporaryDirectory() as directory:
            job.train(output_directory.checkpoint_dir, Path(directory) if flags.tensorboard else None)
        return

    record_flags = run_directory.stage_replacement if flags.overwrite else run_directory.record_flags
    tensorboard_dir = output_directory.tensorboard_dir if flags.tensorboard else None
    with run_directory.acquire_lock():
        # Another process may have written to the directory since the first check.
        for difference in _check_run_directory(run_directory, flags, job):
            print(f"Continuing a run that had {difference}.", flush=True)
        with record_flags(job.serialize_flags()):
            job.train(output_directory.checkpoint_dir, tensorboard_dir)
            job.write_results(output_directory)
    job.print_results(run_directory.load_metrics())
    message = f"Wrote {run_directory.path}."
    if run_directory.report_path.exists():
        message += f" The curves are in {run_directory.report_path}."
    print(message)


def create_strategy(distribute: str) -> "tf.distribute.Strategy | None":
    """Returns the strategy for --distribute, or None for one device. Only "workers" opens a port."""
    if distribute == "none":
        return None
    import tensorflow as tf  # deferred, so that errors in the data are reported first

    if distribute == "mirrored":
        return tf.distribute.MirroredStrategy()
    if "TF_CONFIG" not in os.environ:
        raise ValueError("--distribute=workers requires a cluster spec in the TF_CONFIG variable.")
    return tf.distribute.MultiWorkerMirroredStrategy()


def enter_strategy_scope(strategy: "tf.distribute.Strategy | None") -> contextlib.AbstractContextManager[Any]:
    """Returns the scope of `strategy`, or a context without effect if it is None."""
    return contextlib.nullcontext() if strategy is None else strategy.scope()


def _check_run_directory(run_directory: RunDirectory, flags: FlagValues, job: TrainingJob) -> list[str]:
    """Raises `ValueError` unless `job` may train in the directory. Returns the changes that are allowed."""
    run_directory.check_available()
    if flags.overwrite:
        return []
    differences = run_directory.find_differences(job.serialize_flags())
    for name, difference in differences.items():
        if not job.is_changeable(name):
            raise ValueError(
                f"{run_directory.path} contains a run with {difference}. Choose another --out, or pass "
                "--overwrite."
                + (" --allow_changes does not cover this change." if flags.allow_changes else "")
            )
    descriptions = list(differences.values())
    if descriptions and not flags.allow_changes:
        raise ValueError(
            f"{run_directory.path} contains a run with {descriptions[0]}. Choose another --out, pass "
            "--overwrite to replace it, or pass --allow_changes to continue it."
        )
    return descriptions
