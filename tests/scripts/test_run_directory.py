"""The stored names of a run directory, and how --overwrite replaces a run."""

import json
import shutil
from pathlib import Path

import pytest

from fusetape.scripts import flag_files, options, run_format
from fusetape.scripts.report.scores import format_evaluation
from fusetape.scripts.run_directory import RunDirectory
from fusetape.scripts.training.hyperparameters import Hyperparameters

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
STORED_RUN_PATH = STORED_DIRECTORY / "v3/run"
NEW_FLAG_FILE = f"{run_format.CHECKSUM_PREFIX}0\n--seed=1\n"


def read_files(directory):
    paths = [path for path in directory.rglob("*") if path.is_file() and path.name != ".lock"]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


@pytest.fixture
def run_directory(tmp_path):
    """A copy of a stored run, with a user's file among its checkpoints."""
    run_directory = RunDirectory(shutil.copytree(STORED_RUN_PATH, tmp_path / "run"))
    (run_directory.checkpoint_dir / "notes.txt").write_text("user content")
    return run_directory


def test_file_names_match_stored_run():
    assert {path.name for path in STORED_RUN_PATH.iterdir()} == {
        run_format.FLAGS_FILE,
        run_format.FLAGS_RECORD_FILE,
        run_format.MODEL_FILE,
        run_format.PREPROCESSOR_FILE,
        run_format.METRICS_FILE,
        run_format.TEST_PREDICTIONS_FILE,
        run_format.CHECKPOINT_DIRECTORY,
    }


def test_keys_match_stored_run():
    metrics = json.loads((STORED_RUN_PATH / "metrics.json").read_text())
    assert list(metrics) == [run_format.HISTORY, run_format.TEST, run_format.BASELINE, run_format.IMPORTANCE]
    assert run_format.AUC in metrics["test"]
    assert run_format.BASELINE_PREDICTION in metrics["baseline"]
    header = (STORED_RUN_PATH / "test_predictions.csv").read_text().splitlines()[0]
    assert tuple(header.split(",")) == run_format.TEST_PREDICTIONS_HEADER


def test_names_absent_from_stored_runs_are_unchanged():
    assert run_format.REPORT_FILE == "report.png"
    assert run_format.TENSORBOARD_DIRECTORY == "tensorboard"
    assert run_format.SCRIPT_PREFIX == "# script: "
    assert run_format.STAGING_DIRECTORY == ".next"
    assert run_format.SEARCH_DIRECTORY_PREFIX == "search_"
    assert run_format.SEARCH == "search"
    assert run_format.RECALL == "recall"
    assert run_format.BALANCED_ACCURACY == "balanced_accuracy"
    assert run_format.STANDARD_DEVIATION_SUFFIX == "_sd"
    assert run_format.FAILURE == "failure"
    assert run_format.FAILURE_DIVERGED == "diverged"


def test_hyperparameter_keys_are_stored_flag_names():
    hyperparameters = Hyperparameters(
        hidden=(3,),
        activation="relu",
        optimizer="adam",
        schedule="cosine",
        batch_size=None,
        learning_rate=0.1,
        dropout=0.1,
        weight_decay=0.0,
        l1=0.0,
        l2=0.0,
    )
    flag_values = hyperparameters.to_flag_values()
    assert flag_values.pop("batch_size") is None
    stored_lines = flag_files.read_lines(STORED_RUN_PATH / "flags.txt")
    assert {f"--{name}={value}" for name, value in flag_values.items()} <= set(stored_lines)


def test_serialized_flags_match_stored_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = options.define_flags("train")
    flags(["train", *flag_files.expand_flag_files([f"--flagfile={STORED_RUN_PATH}/flags.txt"])])
    stored_lines = flag_files.read_lines(STORED_RUN_PATH / "flags.txt")
    serialized_lines = flag_files.serialize_flags(flags, "3b371b9d").splitlines()
    # Flags that are added later have no stored line.
    assert [line for line in serialized_lines if line in stored_lines] == stored_lines


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_version_of_stored_run(version):
    assert RunDirectory(STORED_DIRECTORY / f"v{version}/run").version == version


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_metrics_of_stored_run_can_be_printed(version):
    text = format_evaluation(RunDirectory(STORED_DIRECTORY / f"v{version}/run").load_metrics())
    assert ("Always answering" in text) == (version > 1)


def test_flag_file_of_version_1_is_its_record(tmp_path):
    run_directory = RunDirectory(shutil.copytree(STORED_DIRECTORY / "v1/run", tmp_path / "run"))
    assert run_directory.find_differences(run_directory.flags_path.read_text()) == {}
    assert run_directory.find_differences(NEW_FLAG_FILE)[flag_files.CHECKSUM_KEY] == "other data"
    run_directory.flags_path.write_text("--seed=1")  # a user's own file
    with pytest.raises(ValueError, match="is not part of a run"):
        run_directory.check_available()


def test_overwrite_replaces_only_run_files_on_success(run_directory):
    original_files = read_files(run_directory.path)
    with run_directory.stage_replacement(NEW_FLAG_FILE):
        run_directory.staging_directory.model_path.write_text("new model")
        assert read_files(run_directory.path).items() >= original_files.items()
    assert read_files(run_directory.path).keys() == {
        ".trained-with",
        "checkpoints/notes.txt",
        "flags.txt",
        "model.fusetape",
    }
    assert run_directory.model_path.read_text() == "new model"
    assert run_directory.flags_path.read_text() == NEW_FLAG_FILE
    assert not run_directory.staging_directory.path.exists()


@pytest.mark.parametrize(("error_type", "is_resumable"), [(ValueError, False), (OSError, True)])
def test_overwrite_keeps_previous_run_on_failure(run_directory, error_type, is_resumable):
    original_files = read_files(run_directory.path)
    with (
        pytest.raises(error_type, match="injected"),
        run_directory.stage_replacement(NEW_FLAG_FILE),
    ):
        run_directory.staging_directory.model_path.write_text("new model")
        raise error_type("injected")
    assert read_files(run_directory.path).items() >= original_files.items()
    assert run_directory.staging_directory.path.exists() == is_resumable
