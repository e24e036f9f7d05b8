"""Runs each command in-process on one small run. Longer scenarios are in tests/integration."""

import csv
import json
import logging
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from fusetape import loops
from fusetape.scripts import options
from fusetape.scripts.commands import evaluate, train
from fusetape.scripts.main import run_command
from fusetape.scripts.preprocessing import targets

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
TRAIN_COMMAND = (
    "train",
    "--data=items.csv",
    "--target=kind",
    "--ignore=price",
    "--epochs=3",
    "--hidden=4",
    "--learning_rate=0.05",
    "--members=1",
    "--tensorboard",
)

pytestmark = pytest.mark.usefixtures("sample_table_directory")


def assert_succeeds(*arguments):
    assert run_command(arguments) == 0


def read_csv(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def shared_run_path(tmp_path_factory, sample_table_path):
    path = tmp_path_factory.mktemp("shared") / "run"
    assert_succeeds(*TRAIN_COMMAND, f"--data={sample_table_path}", f"--out={path}")
    return path


@pytest.fixture
def run_path(shared_run_path, tmp_path):
    """A copy of the finished run of `TRAIN_COMMAND`, at the default --run."""
    return Path(shutil.copytree(shared_run_path, tmp_path / "run"))


def test_train_writes_run_directory(run_path):
    assert {path.name for path in run_path.iterdir()} - {".lock"} == {
        ".trained-with",
        "checkpoints",
        "flags.txt",
        "metrics.json",
        "model.fusetape",
        "preparation.json",
        "report.png",
        "tensorboard",
        "test_predictions.csv",
    }
    metrics = json.loads((run_path / "metrics.json").read_text())
    assert list(metrics) == ["history", "test", "baseline", "importance"]
    assert metrics["test"]["accuracy"] > 0.9
    assert list(metrics["importance"]) == ["size", "colour"]
    assert any((run_path / "tensorboard/train").iterdir())


def test_train_does_not_repeat_finished_run(run_path, capsys):
    files = read_files(run_path)
    assert_succeeds(*TRAIN_COMMAND)
    assert "already finished" in capsys.readouterr().out
    assert read_files(run_path) == files


def test_train_resumes_from_checkpoint(run_path):
    expected_metrics = (run_path / "metrics.json").read_text()
    for name in ("model.fusetape", "metrics.json", "report.png"):
        (run_path / name).unlink()
    checkpoints = read_files(run_path / "checkpoints")
    assert_succeeds(*TRAIN_COMMAND)
    assert (run_path / "metrics.json").read_text() == expected_metrics
    assert read_files(run_path / "checkpoints") == checkpoints


def test_train_rejects_edited_flag_file(run_path, capsys):
    flags_path = run_path / "flags.txt"
    flags_path.write_text("\n" + flags_path.read_text().replace("rate=0.05", "rate=0.5"), "utf-8-sig")
    assert run_command(["train", "--flagfile", str(flags_path), "--out=run"]) == 1
    assert "--learning_rate=0.05, not --learning_rate=0.5" in capsys.readouterr().err


@pytest.mark.usefixtures("run_path")
def test_train_compares_piped_data_by_content(capsys):
    def train_from_pipe(content):
        read_descriptor, write_descriptor = os.pipe()
        os.write(write_descriptor, content)
        os.close(write_descriptor)
        return run_command([*TRAIN_COMMAND, f"--data=/dev/fd/{read_descriptor}"])

    content = Path("items.csv").read_bytes()
    assert train_from_pipe(content) == 0
    assert "already finished" in capsys.readouterr().out
    assert train_from_pipe(content.replace(b"red", b"tan")) == 1
    assert "other data" in capsys.readouterr().err


def test_train_does_not_overwrite_its_data(run_path, capsys):
    files = read_files(run_path)
    arguments = ["--data=run/test_predictions.csv", "--target=actual", "--overwrite"]
    assert run_command([*TRAIN_COMMAND, *arguments]) == 1
    assert "would overwrite its --data" in capsys.readouterr().err
    assert read_files(run_path) == files


def test_copied_flag_file_does_not_make_a_directory_a_run(run_path):
    shutil.copy(run_path / "flags.txt", ".")
    Path("report.png").write_text("user content")
    assert run_command([*TRAIN_COMMAND, "--out=.", "--overwrite"]) == 1
    assert Path("report.png").read_text() == "user content"


def test_version_1_run_keeps_its_flag_defaults(capsys):
    shutil.copytree(STORED_DIRECTORY / "v1/run", "run")
    Path("run/report.png").touch()
    arguments = ["--target=kind", "--epochs=3", "--hidden=3", "--learning_rate=0.1"]
    assert_succeeds("train", f"--data={STORED_DIRECTORY}/v1/table.csv", *arguments)
    assert "already finished" in capsys.readouterr().out


@pytest.mark.usefixtures("run_path")
def test_evaluate_prints_metrics_and_baseline(capsys):
    Path("new.csv").write_text(
        "size,colour,kind\n20,red,小\n30,blue,小\n80,red,=1+1\n60,red,unseen\n40,red,\n", "utf-8"
    )
    assert_succeeds("evaluate", "--data=new.csv")
    unlabelled, unseen, metrics, baseline = capsys.readouterr().out.splitlines()[-4:]
    assert unlabelled.startswith("Left out 1 of them")
    assert unseen.startswith("1 of them have a label that training did not see")
    assert "accuracy 75.00%" in metrics
    assert baseline == "Always answering the commonest class, 小: accuracy 50.00%"


@pytest.mark.usefixtures("run_path")
def test_predict_aligns_rows_and_copies_ids_in_blocks(monkeypatch):
    Path("new.csv").write_text("size,colour,order id\n20,red,=A1\n,,\n\n80,red,007\nTotal,,\n\n")
    block_sizes = []
    original_call = loops.Predictor.__call__

    def record_call(predictor, inputs):
        block_sizes.append(len(inputs))
        return original_call(predictor, inputs)

    monkeypatch.setattr(loops.Predictor, "__call__", record_call)
    monkeypatch.setattr(targets, "_OUTPUTS_PER_BLOCK", 2)
    assert_succeeds("predict", "--data=new.csv")
    header, *rows = read_csv("predictions.csv")
    assert header == ["kind", "confidence", "order id"]
    assert [row[0] for row in rows] == ["小", "", "", "'=1+1", ""]
    assert [row[2] for row in rows] == ["'=A1", "", "", "007", ""]
    assert set(block_sizes) == {1}


@pytest.mark.usefixtures("run_path")
def test_predict_overwrites_only_its_unmodified_output():
    Path("new.csv").write_text("size,colour\n20,red\n")
    assert_succeeds("predict", "--data=new.csv")
    assert_succeeds("predict", "--data=new.csv")

    Path("predictions.csv").write_text("kind,confidence\nedited,1\n")
    files = read_files(".")
    for output_path in ("predictions.csv", "items.csv", "run/test_predictions.csv", "predictions.xlsx"):
        assert run_command(["predict", "--data=new.csv", f"--out={output_path}"]) == 1
    assert read_files(".") == files
    assert_succeeds("predict", "--data=new.csv", "--overwrite")
    assert read_csv("predictions.csv")[1][0] == "小"


@pytest.mark.usefixtures("run_path")
def test_export_writes_saved_model_and_preprocessor():
    assert_succeeds("export", "--out=served")
    labels = json.loads(Path("served.preparation.json").read_text("utf-8"))["target"]["labels"]
    probabilities = tf.saved_model.load("served")(np.array([[20, 0], [80, 0]], "float32"))
    assert [labels[index] for index in np.argmax(probabilities, axis=1)] == ["小", "=1+1"]


@pytest.mark.usefixtures("run_path")
def test_export_does_not_overwrite_unrelated_json(capsys):
    Path("served.preparation.json").write_text("{}")
    assert run_command(["export", "--out=served"]) == 1
    assert "fusetape did not write" in capsys.readouterr().err
    assert Path("served.preparation.json").read_text() == "{}"


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("fit", "Unknown command 'fit'"),
        ("train --hidden=20,x", "Each width must be an integer"),
        ("train items.csv", "Unexpected argument"),
        ("train --data=absent.csv", "absent.csv: No such file"),
        ("train --data=items.csv", "--target. Its columns are 'size', 'colour'"),
        ("train --optimizer=adan", "Unknown optimizer 'adan'"),
        pytest.param(
            "train --optimizer=sgd --learning_rate=1e20 --epochs=1",
            "diverged at step",
            marks=pytest.mark.slow,
        ),
        ("train --dropout=0.1,1", "less than 1"),
        ("train --schedule=cosine,linear", "should be one of"),
        ("train --trials=500 --folds=3", "would train 1,500 models"),
        ("train --hidden=65536,65536", "the limit is 500,000,000"),
        ("train --folds=2 --distribute=mirrored", "trains one model"),
        ("train --data=items.csv --target=price --folds=500", "too few for --folds=500"),
        ("train --dropout=0,0.1 --validation_split=0", "requires validation data"),
        ("train --activation=relu,rellu", "rellu"),
        ("train --data=items.csv --target=price --monitor=accuracy", "requires classification"),
        ("predict --data=items.csv", "contains no run"),
        ("predict --data=items.csv --out=items.csv", "would overwrite"),
    ],
)
def test_error_is_reported_in_one_line(command_line, message, capsys):
    assert run_command(command_line.split()) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_interrupt_exits_with_status_130(monkeypatch, capsys):
    def raise_interrupt(flags):
        raise KeyboardInterrupt

    monkeypatch.setattr(train, "run_command", raise_interrupt)
    assert run_command(["train"]) == 130
    assert capsys.readouterr().err == "fusetape: Interrupted. The same command resumes the run.\n"


def test_library_notice_is_printed_once_with_prefix(monkeypatch, capsys):
    def log_notices(flags):
        logger = logging.getLogger("fusetape.loops.engine")
        logger.warning("%d ops run outside XLA.", 2)
        logger.info("This record is below the threshold.")

    monkeypatch.setattr(evaluate, "run_command", log_notices)
    # absl installs such a handler when it first logs.
    root_handler = logging.StreamHandler(sys.stderr)
    monkeypatch.setattr(logging.root, "handlers", [root_handler])
    for _ in range(2):  # handlers must not accumulate
        assert_succeeds("evaluate", "--data=items.csv")
        assert capsys.readouterr().err == "fusetape: 2 ops run outside XLA.\n"
    assert logging.getLogger("fusetape").propagate
    assert not logging.getLogger("fusetape").handlers


@pytest.mark.parametrize("command", options.COMMANDS)
def test_help_lists_every_flag(command, capsys):
    assert_succeeds(command, "--help")
    output = capsys.readouterr().out
    for name in [*options.define_flags(command), "flagfile"]:
        assert f"\n  --{name}" in output
