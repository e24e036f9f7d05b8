"""The directory that `train` writes and the other commands read."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fusetape.scripts import flag_files, run_format
from fusetape.scripts.model_builder import ModelBuilder
from fusetape.scripts.output_files import write_text
from fusetape.scripts.preprocessing.pipeline import Preprocessor
from fusetape.scripts.preprocessing.versions import VERSION

# These match what the library writes. Any other file in a run directory is the user's, and is never deleted.
_CHECKPOINT_GLOB = f"checkpoint-{'[0-9]' * 6}.fusetape"
_LOCK_FILE = ".lock"
_MEMBER_GLOB = "member_[0-9]*"
_SEARCH_GLOB = f"{run_format.SEARCH_DIRECTORY_PREFIX}[0-9]*"
_EVENT_FILE_GLOBS = ("train/events.out.tfevents.*", "validation/events.out.tfevents.*")


class RunDirectory:
    """The files of one run. Importing TensorFlow takes seconds, so only the methods that need it do so."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.flags_path = self.path / run_format.FLAGS_FILE
        self.preprocessor_path = self.path / run_format.PREPROCESSOR_FILE
        self.model_path = self.path / run_format.MODEL_FILE
        self.weights_path = self.path / run_format.WEIGHTS_FILE
        self.metrics_path = self.path / run_format.METRICS_FILE
        self.report_path = self.path / run_format.REPORT_FILE
        self.test_predictions_path = self.path / run_format.TEST_PREDICTIONS_FILE
        self.checkpoint_dir = self.path / run_format.CHECKPOINT_DIRECTORY
        self.tensorboard_dir = self.path / run_format.TENSORBOARD_DIRECTORY
        self._flags_record_path = self.path / run_format.FLAGS_RECORD_FILE

    @property
    def is_finished(self) -> bool:
        """Whether `train` has written all its results."""
        if self.script_name is not None:  # whose step may return nothing to plot
            return self.weights_path.is_file() and self.metrics_path.is_file()
        return self._has_saved_model and self.metrics_path.is_file() and self.report_path.is_file()

    @property
    def script_name(self) -> str | None:
        """The file name of the script that trained this run, or None if `fusetape train` did."""
        return flag_files.find_comment(self.read_flag_lines(), run_format.SCRIPT_PREFIX)

    @property
    def version(self) -> int:
        """The format version that the run started under, which determines how its data is preprocessed."""
        if not self.has_training_state:
            return VERSION
        version_text = flag_files.find_comment(self.read_flag_lines(), run_format.VERSION_PREFIX)
        if version_text is not None:
            return int(version_text)
        from fusetape.layers.saving import migrations

        return migrations.UNRECORDED_RUN_VERSION

    @property
    def staging_directory(self) -> "RunDirectory":
        """The subdirectory in which --overwrite trains, so that this run stays intact until that finishes."""
        return RunDirectory(self.path / run_format.STAGING_DIRECTORY)

    @property
    def has_training_state(self) -> bool:
        """Whether the directory contains a trained model or a checkpoint."""
        return self.model_path.exists() or self.weights_path.exists() or bool(self._list_checkpoint_files())

    def read_flag_lines(self) -> list[str]:
        """Returns the lines of the flags that the run was trained with. Format version 1 records none."""
        if not self._flags_record_path.is_file():
            return []
        return flag_files.read_lines(self._flags_record_path)

    def check_builder(self, builder: ModelBuilder | None) -> None:
        """Raises `ValueError` if the run was trained with --model and `builder` is None, or the reverse."""
        if not self.has_training_state:
            return
        builder_spec = flag_files.find_comment(self.read_flag_lines(), run_format.MODEL_PREFIX)
        if builder is None and builder_spec is not None:
            raise ValueError(flag_files.describe_missing_builder(f"The run in {self.path}", builder_spec))
        if builder is not None and self.model_path.exists():
            raise ValueError(f"The run in {self.path} has the built-in network. Remove --model.")

    def load_preprocessor(self) -> Preprocessor:
        """Returns the preprocessor of a finished run, or raises `ValueError` if there is no such run."""
        if self._has_saved_model:
            return Preprocessor.from_json(self.preprocessor_path.read_text("utf-8"))
        if self.script_name is not None:
            raise ValueError(
                f"The run in {self.path} belongs to the script {self.script_name}. Use its commands."
            )
        if self.flags_path.exists() or self.staging_directory.path.exists():
            raise ValueError(
                f"The run in {self.path} is not finished. Repeat its train command to resume it."
            )
        raise ValueError(f"{self.path} contains no run. Set --run to a directory that train wrote.")

    def load_metrics(self) -> dict[str, Any]:
        """Returns the metrics of a finished run."""
        metrics = json.loads(self.metrics_path.read_text("utf-8"))
        if self.version == VERSION:
            return metrics
        from fusetape.layers.saving import migrations

        return migrations.migrate_metrics(metrics)

    def load_model(self, builder: ModelBuilder | None = None) -> Any:
        """Returns the model of a finished run. `builder` is the value of --model."""
        from fusetape import layers
        from fusetape.scripts.custom_models import load_custom_model

        if builder is not None:
            return load_custom_model(self.weights_path, builder)
        return layers.load(self.model_path)

    def load_predictor(self, builder: ModelBuilder | None = None) -> Callable[[np.ndarray], np.ndarray]:
        """Returns a function that computes the outputs of the result of `load_model`."""
        from fusetape import loops

        return loops.Predictor(self.load_model(builder), check_finite=False)  # NaN encodes a missing value

    def check_available(self) -> None:
        """Raises `ValueError` if training would replace a file that is not part of a run."""
        if self.path.is_file():
            raise ValueError(f"--out must be a directory, but {self.path} is a file.")
        if self._find_flags_record() is None:
            self._check_no_conflicting_files()

    def find_differences(self, flag_file: str) -> dict[str, str]:
        """As `flag_files.find_differences`, for the stored run. There are none if nothing is trained yet."""
        if not self.has_training_state:
            return {}
        record_path = self._find_flags_record()
        stored_lines = [] if record_path is None else flag_files.read_lines(record_path)
        return flag_files.find_differences(stored_lines, flag_file.split("\n"))

    def is_output_file(self, path: Path) -> bool:
        """Returns whether `path` is one of the result files, which training replaces."""
        return any(result_path.exists() and result_path.samefile(path) for result_path in self._result_paths)

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Locks the directory for training, or raises `ValueError` if another process has locked it."""
        from fusetape.loops.checkpoints.manager import lock_directory

        with lock_directory(self.path):
            yield

    @contextlib.contextmanager
    def record_flags(self, flag_file: str) -> Iterator[None]:
        """Stores `flag_file` for a body that trains in this directory.

        Changed flags are stored only on success. Until then, the results belong to the previous flags.
        """
        has_changes = bool(self.find_differences(flag_file))
        if not has_changes:
            self._write_flags(flag_file)
        yield
        if has_changes:
            self._write_flags(flag_file)

    @contextlib.contextmanager
    def stage_replacement(self, flag_file: str) -> Iterator[None]:
        """Stores `flag_file` for a body that trains in `staging_directory`, which then replaces this run."""
        staging_directory = self.staging_directory
        if staging_directory.find_differences(flag_file):
            staging_directory._delete_run()
        staging_directory._write_flags(flag_file)
        try:
            yield
        except ValueError:
            # Resuming would fail in the same way. After any other exception, the staged run can resume.
            staging_directory._delete_run()
            raise
        self._replace_run(staging_directory)

    @property
    def _has_saved_model(self) -> bool:
        return (self.model_path.is_file() or self.weights_path.is_file()) and self.preprocessor_path.is_file()

    @property
    def _result_paths(self) -> list[Path]:
        return [
            self.model_path,
            self.weights_path,
            self.preprocessor_path,
            self.metrics_path,
            self.report_path,
            self.test_predictions_path,
        ]

    def _find_flags_record(self) -> Path | None:
        """Returns the file with the flags that the run was trained with, or None if there is no run."""
        if self._flags_record_path.is_file():
            return self._flags_record_path
        if not (self._has_saved_model or self._list_checkpoint_files()):
            return None  # a flag file alone does not identify a run, since users copy it
        from fusetape.layers.saving import migrations

        return migrations.find_v1_flags_record(self.path, flag_files.is_generated_flag_file)

    def _check_no_conflicting_files(self) -> None:
        """Raises `ValueError` if this directory, which contains no run, has a path that training writes."""
        paths = self._result_paths
        if not flag_files.is_generated_flag_file(self.flags_path):
            paths += [self.checkpoint_dir, self.tensorboard_dir, self.flags_path]
        for path in paths:
            if path.exists():
                raise ValueError(f"{path} exists, and is not part of a run. Choose another --out.")

    def _write_flags(self, flag_file: str) -> None:
        self.path.mkdir(exist_ok=True)
        write_text(self._flags_record_path, f"{flag_file}{run_format.VERSION_PREFIX}{self.version}\n")
        write_text(self.flags_path, flag_file)

    def _replace_run(self, source: "RunDirectory") -> None:
        """Replaces the files of this run with those of `source`."""
        # The model is deleted first and moved in last, so an interrupted replacement is an unfinished run.
        for path in self._list_run_files():
            if path not in (self._flags_record_path, self.flags_path):
                path.unlink()
        for path in reversed(source._list_run_files()):
            destination = self.path / path.relative_to(source.path)
            destination.parent.mkdir(parents=True, exist_ok=True)
            path.replace(destination)
        source._delete_run()

    def _delete_run(self) -> None:
        """Deletes the run's files, and the directories that are then empty."""
        checkpoint_dirs = self._list_checkpoint_dirs()
        lock_files = [directory / _LOCK_FILE for directory in checkpoint_dirs]
        for path in self._list_run_files() + lock_files:
            path.unlink(missing_ok=True)
        for directory in [*self.tensorboard_dir.glob("*"), self.tensorboard_dir, *checkpoint_dirs, self.path]:
            with contextlib.suppress(OSError):
                directory.rmdir()

    def _list_checkpoint_dirs(self) -> list[Path]:
        """Returns the directories that may contain checkpoints, each before its parent."""
        directories = []
        for pattern in (f"{_SEARCH_GLOB}/{_MEMBER_GLOB}", _SEARCH_GLOB, _MEMBER_GLOB):
            directories += [path for path in self.checkpoint_dir.glob(pattern) if path.is_dir()]
        return [*directories, self.checkpoint_dir]

    def _list_checkpoint_files(self) -> list[Path]:
        return [
            path for directory in self._list_checkpoint_dirs() for path in directory.glob(_CHECKPOINT_GLOB)
        ]

    def _list_run_files(self) -> list[Path]:
        """Returns the existing files that training wrote, starting with the model."""
        paths = self._result_paths + self._list_checkpoint_files()
        for pattern in _EVENT_FILE_GLOBS:
            paths += self.tensorboard_dir.glob(pattern)
        paths += [self.flags_path, self._flags_record_path]
        return [path for path in paths if path.is_file()]
