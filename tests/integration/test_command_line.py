"""End-to-end scenarios of the `fusetape` command: full trainings, stored runs and subprocesses."""

import csv
import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fusetape import layers
from fusetape.scripts.main import run_command

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
SHORT_TRAIN_COMMAND = (
    "train",
    "--data=items.csv",
    "--target=price",
    "--epochs=2",
    "--hidden=4",
    "--members=1",
)


def write_columns(path, columns):
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows(zip(*columns.values(), strict=True))


def read_csv(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def read_files(directory="run"):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def read_metrics():
    return json.loads(Path("run/metrics.json").read_text())


def assert_succeeds(*arguments):
    assert run_command(arguments) == 0


def run_training(command_line):
    """Runs the train command, and returns its metrics.json."""
    assert_succeeds("train", *command_line.split())
    return read_metrics()


@pytest.fixture(autouse=True)
def _working_directory_with_table(tmp_path, monkeypatch, rng):
    """Writes items.csv, where "price" is linear in "size" and "colour", and "kind" depends on "size"."""
    monkeypatch.chdir(tmp_path)
    sizes = rng.normal(50, 10, 300).round(1)
    colours = rng.choice(["red", "blue"], 300)
    prices = 1000 * sizes + 9000 * (colours == "red")
    kinds = np.where(sizes > 50, "=1+1", "小")  # a spreadsheet formula, and a non-ASCII label
    write_columns("items.csv", {"size": sizes, "colour": colours, "price": prices, "kind": kinds})


def test_regression_trains_predicts_and_evaluates(capsys):
    metrics = run_training(
        "--data=items.csv --target=price --ignore=kind --hidden=32 --dropout=0 --members=1"
    )
    assert metrics["test"]["r2"] > 0.99

    Path("new.csv").write_text("COLOUR;other;Size\nRed;x;40,0\nblue;x;60\ngreen;x;\n")
    assert_succeeds("predict", "--data=new.csv")
    assert "did not see" in capsys.readouterr().out
    header, *predictions = read_csv("predictions.csv")
    assert header == ["price"]
    assert len(predictions) == 3
    np.testing.assert_allclose(np.ravel(predictions).astype(float)[:2], [49_000, 60_000], rtol=0.03)

    assert_succeeds("evaluate", "--data=items.csv")
    metrics_line, baseline_line = capsys.readouterr().out.splitlines()[-2:]
    assert "r2 0.99" in metrics_line
    assert baseline_line.startswith("Always answering the mean")
    prices = np.array([row[2] for row in read_csv("items.csv")[1:]], float)
    baseline_rmse = float(baseline_line.split("rmse ")[1].split(",")[0])
    assert baseline_rmse == pytest.approx(prices.std(), rel=0.01)


def test_ensemble_classifier_is_replaced_only_with_overwrite(capsys):
    command_line = (
        "train --data=items.csv --target=kind --epochs=6 --tensorboard --l2=1e-4 --clipnorm=1 --hidden=8 "
        "--members=2"
    )
    command = command_line.split()
    assert_succeeds(*command)
    metrics = read_metrics()
    assert metrics["test"]["accuracy"] > 0.9
    assert any(Path("run/tensorboard/train").iterdir())
    assert_succeeds("predict", "--data=items.csv")
    assert {row[0] for row in read_csv("predictions.csv")} == {"kind", "'=1+1", "小"}

    checkpoints = read_files("run/checkpoints")
    assert_succeeds("train", "--flagfile=run/flags.txt")
    assert run_command([*command, "--dropout=0.5"]) == 1
    assert "--dropout=0.1, not --dropout=0.5" in capsys.readouterr().err
    assert run_command([*command, "--overwrite", "--activation=rellu"]) == 1
    assert read_files("run/checkpoints") == checkpoints
    assert read_metrics() == metrics

    assert_succeeds(
        *command, "--overwrite", "--precision=mixed_float16", "--members=1", "--schedule=exponential"
    )
    assert read_metrics() != metrics
    assert not any(Path("run/checkpoints").glob("*/*.fusetape"))


def test_overwrite_replaces_only_run_files_and_only_on_success(monkeypatch, capsys):
    def raise_disk_full(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    assert_succeeds(*SHORT_TRAIN_COMMAND, "--tensorboard")
    user_paths = [
        Path("run", directory, "notes.txt") for directory in (".", "checkpoints", "tensorboard/train")
    ]
    for path in user_paths:
        path.write_text("user content")
    original_files = read_files()

    assert run_command([*SHORT_TRAIN_COMMAND, "--overwrite", "--optimizer=sgd", "--learning_rate=1e20"]) == 1
    assert read_files() == original_files

    capsys.readouterr()
    with monkeypatch.context() as patch:
        patch.setattr("matplotlib.figure.Figure.savefig", raise_disk_full)
        assert run_command([*SHORT_TRAIN_COMMAND, "--overwrite", "--seed=1"]) == 1
    assert capsys.readouterr().err.splitlines()[-1].endswith("report.png: No space left on device.")
    assert read_files().items() >= original_files.items()

    # The staged run resumes from its final checkpoint.
    assert_succeeds(*SHORT_TRAIN_COMMAND, "--overwrite", "--seed=1")
    assert "already finished" in capsys.readouterr().err
    assert not Path("run/.next").exists()
    model_path = Path("run/model.fusetape")
    assert model_path.read_bytes() != original_files[model_path]
    assert {path.read_text() for path in user_paths} == {"user content"}
    assert not any(Path("run").rglob("events*"))
    assert_succeeds(*SHORT_TRAIN_COMMAND, "--seed=1")


def test_train_reads_data_from_pipe(capsys):
    def train_from_pipe():
        read_descriptor, write_descriptor = os.pipe()
        os.write(write_descriptor, Path("items.csv").read_bytes())
        os.close(write_descriptor)
        assert_succeeds(*SHORT_TRAIN_COMMAND, f"--data=/dev/fd/{read_descriptor}")

    train_from_pipe()
    assert "Read 300 rows" in capsys.readouterr().out
    train_from_pipe()
    assert "already finished" in capsys.readouterr().out


def test_outputs_keep_row_numbers_and_training_id_columns():
    header, *rows = read_csv("items.csv")
    lines = [",".join([*header, "code"])]
    lines += [",".join([*row, f"c{index}"]) for index, row in enumerate(rows)]
    Path("items.csv").write_text("\n\n".join(lines), "utf-8")  # an empty row precedes each data row
    assert_succeeds(*SHORT_TRAIN_COMMAND, "--target=kind", "--ignore=price")
    assert all(int(row[0]) % 2 == 0 for row in read_csv("run/test_predictions.csv")[1:])

    Path("new.csv").write_text(
        "code,size,colour,order id\n007,40,red,=A1\n,,,\n\nx,60,red,2\nTotal,100,,\n\n"
    )
    assert_succeeds("predict", "--data=new.csv")
    header, *rows = read_csv("predictions.csv")
    assert header == ["kind", "confidence", "code", "order id"]
    assert [row[2:] for row in rows] == [["007", "'=A1"], ["", ""], ["", ""], ["x", "2"], ["", ""]]
    assert [bool(row[0]) for row in rows] == [True, False, False, True, False]


@pytest.mark.parametrize("directory", sorted(STORED_DIRECTORY.glob("v*")), ids=lambda path: path.name)
def test_stored_run_predicts_and_resumes(directory):
    shutil.copytree(directory / "run", "run")
    data_flag = f"--data={directory}/table.csv"
    expected_rows = read_csv("run/test_predictions.csv")[1:]
    for _ in range(2):  # first as it was stored, and then after resuming from its checkpoints
        assert_succeeds("predict", data_flag)
        predictions = read_csv("predictions.csv")
        for row_number, _, expected_label in expected_rows:
            assert predictions[int(row_number)][0] == expected_label
        assert_succeeds("train", "--flagfile=run/flags.txt", data_flag)
        assert read_csv("run/test_predictions.csv")[1:] == expected_rows


def test_default_model_learns_every_column_type_and_ranks_their_importance(rng):
    row_count = 1500
    sizes = rng.lognormal(0, 6, row_count)
    codes = rng.integers(80, size=row_count)
    days = rng.integers(900, size=row_count)
    is_missing = rng.random(row_count) < 0.3
    # The effects are a step in a skewed number, missingness, a weekday, and a high-cardinality category.
    y = 4.0 * (sizes > 1) + 3 * is_missing + 2 * (days % 7 == 0) + codes % 2 + rng.normal(0, 0.01, row_count)
    columns = {
        "size": sizes,
        "optional": np.where(is_missing, np.nan, rng.normal(size=row_count)),
        "day": np.datetime64("2020-01-01") + days.astype("m8[D]"),
        "code": [f"c{code}" for code in codes],
        "noise": rng.random(row_count),
        "y": y,
    }
    write_columns("table.csv", columns)
    metrics = run_training("--data=table.csv --target=y --members=1 --hidden=16 --dropout=0 --bins=48")
    assert metrics["test"]["r2"] > 0.95
    assert list(metrics["importance"]) == ["size", "optional", "day", "code", "noise"]
    assert metrics["importance"]["code"] == pytest.approx(2 * 0.25 / y.var(), rel=0.3)
    assert layers.load("run/model.fusetape").layers[1].embeddings.shape == (80, 16)


def test_model_without_hidden_layers_is_linear_under_mirrored_strategy():
    run_training("--data=items.csv --target=price --ignore=kind --hidden= --distribute=mirrored --epochs=2")
    inputs = np.array([[size, 0] for size in range(-500, 500, 10)], "float32")
    outputs = layers.load("run/model.fusetape")(inputs)
    np.testing.assert_allclose(np.diff(outputs[:, 0], 2), 0, atol=1e-4)


def test_search_cross_validates_two_architectures_and_trains_best(capsys):
    metrics = run_training(
        "--data=items.csv --target=price --learning_rate=1e-6,0.02 --hidden=/4 --folds=2 "
        "--members=1 --epochs=9"
    )
    ranking = metrics["search"]
    assert [row["learning_rate"] for row in ranking] == [0.02, 0.02, 1e-6, 1e-6]
    assert "loss_sd" in ranking[0]
    output = capsys.readouterr().out
    assert "over 2 folds" in output
    assert f"Chose --hidden={ranking[0]['hidden']} --learning_rate=0.02" in output
    assert metrics["test"]["r2"] > 0.9
    # Members that train together share the checkpoint directory of the first.
    checkpoint_paths = Path("run/checkpoints").glob("search_*/member_*/*.fusetape")
    checkpoint_dirs = {path.parent.parts[-2:] for path in checkpoint_paths}
    assert checkpoint_dirs == {("search_0", "member_0"), ("search_1", "member_0")}


def test_help_and_invalid_flags_do_not_import_tensorflow(run_python):
    process = run_python("""
        import sys
        from fusetape.scripts.main import run_command
        assert run_command(["--help"]) == 0
        assert run_command(["train", "--help"]) == 0
        assert run_command(["train", "--epoch=3"]) == 2
        assert not {"tensorflow", "numpy"} & set(sys.modules)
    """)
    assert "--flagfile" in process.stdout
    assert "Did you mean: epochs" in process.stderr


def test_installed_command_trains_on_bundled_data_without_tensorflow_logs():
    command = [Path(sys.executable).with_name("fusetape"), "train", "--epochs=8", "--distribute=mirrored"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(line.startswith("Epoch ") for line in process.stderr.splitlines())
    assert read_metrics()["test"]["accuracy"] > 0.93


def test_process_shows_library_notices_and_hides_dependency_warnings(run_python):
    process = run_python("""
        import logging
        from fusetape.scripts.commands import evaluate
        from fusetape.scripts.main import run_command

        def log_warnings(flags):
            import absl.logging
            import tensorflow as tf
            absl.logging.warning("from absl")
            tf.get_logger().warning("from TensorFlow")
            logging.getLogger("matplotlib").warning("from Matplotlib")
            logging.getLogger("fusetape.loops").warning("from the library")

        evaluate.run_command = log_warnings
        assert run_command(["evaluate", "--data=items.csv"], owns_process=True) == 0
    """)
    assert process.stderr == "fusetape: from the library\n"


def test_column_names_outside_console_encoding(run_python):
    rows = "".join(f"{index % 9},{index}.5\n" for index in range(40))
    Path("table.csv").write_text("площадь,цена\n" + rows, "utf-8")
    code = """
        from fusetape.scripts.main import run_command
        assert run_command(["train", "--data=table.csv", "--target=цена", "--epochs=1", "--members=1"]) == 0
        assert run_command(["train", "--flagfile=run/flags.txt"]) == 0
    """
    process = run_python(code, LC_ALL="C", PYTHONCOERCECLOCALE="0", PYTHONUTF8="0", PYTHONIOENCODING="cp1252")
    assert "already finished" in process.stdout


@pytest.mark.parametrize("member_count", [1, 2])
def test_allow_changes_continues_with_other_hyperparameters(member_count, capsys):
    command = [*SHORT_TRAIN_COMMAND, f"--members={member_count}", "--schedule=constant", "--noearly_stopping"]
    assert_succeeds(*command)
    first_losses = read_metrics()["history"]["val_loss"]
    changes = ["--epochs=3", "--learning_rate=1e-12", "--dropout=0.3", "--batch_size=8"]
    assert run_command([*command, *changes]) == 1
    assert "pass --allow_changes" in capsys.readouterr().err
    assert run_command([*command, "--test_split=0.3", "--allow_changes"]) == 1
    assert "--allow_changes does not cover" in capsys.readouterr().err

    assert_succeeds(*command, *changes, "--allow_changes")
    # The third epoch starts from the trained weights, and its learning rate leaves them as they are.
    assert read_metrics()["history"]["val_loss"] == pytest.approx([*first_losses, first_losses[-1]])
    assert "--epochs=3" in Path("run/flags.txt").read_text()


@pytest.mark.parametrize("version", [1, 2, 4])
def test_allow_changes_extends_stored_run(version):
    shutil.copytree(STORED_DIRECTORY / f"v{version}/run", "run")
    first_losses = read_metrics()["history"]["loss"]
    data_flag = f"--data={STORED_DIRECTORY}/v{version}/table.csv"
    epochs_flag = f"--epochs={len(first_losses) + 1}"
    assert_succeeds(
        "train", "--flagfile=run/flags.txt", data_flag, "--out=run", epochs_flag, "--allow_changes"
    )
    assert read_metrics()["history"]["loss"][:-1] == first_losses
    assert_succeeds("evaluate", data_flag)
