"""Runs the commands with --model, for each kind of model."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from fusetape.scripts import run_format, weight_files
from fusetape.scripts.main import run_command
from fusetape.scripts.model_builder import import_builder
from fusetape.scripts.run_directory import RunDirectory

MODELS = """
import os
import keras, numpy as np, tensorflow as tf
from fusetape import layers

os.makedirs("imported", exist_ok=True)

class Linear(tf.Module):
    def __init__(self, output_size, gain=1.0):
        self.output_size = output_size
        self.gain = gain
        self.kernel = None

    def __call__(self, x):
        if self.kernel is None:
            self.kernel = tf.Variable(tf.random.normal([x.shape[1], self.output_size], stddev=0.1))
        return self.gain * x @ self.kernel

def build_layers(output_size, width=4):
    return layers.Sequential([layers.Dense(width, "tanh"), layers.Dropout(0.1), layers.Dense(output_size)])

def build_keras(output_size, input_shape, module=keras):
    inputs = module.Input(input_shape)
    features = module.layers.Dropout(0.1)(module.layers.Dense(4, "tanh")(inputs))
    features = module.layers.BatchNormalization(momentum=0.5)(features)
    return module.Model(inputs, module.layers.Dense(output_size, "softmax")(features))

def build_tf_keras(output_size, input_shape):
    import tf_keras
    return build_keras(output_size, input_shape, tf_keras)

def build_random_features(output_size, input_shape):
    projection = tf.random.normal([*input_shape, 4]) + np.random.normal(size=4)
    return layers.Sequential([lambda x: tf.sin(x @ projection), layers.Dense(output_size)])

def build_wrong_size(output_size):
    return layers.Dense(output_size + 1)
"""
TRAIN_COMMAND = "train --data=items.csv --target=kind --ignore=price --epochs=3 --learning_rate=0.05"
LINEAR_MODEL = "--model=models.py:Linear"


def assert_succeeds(command_line):
    assert run_command(command_line.split()) == 0


def read_column(path, name):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return np.array([row[name] for row in csv.DictReader(file)])


def read_metrics(path="run"):
    return json.loads(Path(path, "metrics.json").read_text())


@pytest.fixture(autouse=True)
def _write_models(tmp_path, sample_table_directory, import_directory):
    (tmp_path / "models.py").write_text(MODELS)


@pytest.fixture
def linear_run(tmp_path_factory):
    """A copy of the finished run of `LINEAR_MODEL` at the default --run. It is trained once."""
    cached_path = tmp_path_factory.getbasetemp() / "linear_run"
    if not cached_path.exists():
        assert_succeeds(f"{TRAIN_COMMAND} {LINEAR_MODEL} --gain=2 --out={cached_path}")
        Path("imported").rmdir()
    shutil.copytree(cached_path, "run")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function_name", "member_count"),
    [("Linear", 2), ("build_layers", 1), ("build_keras", 1), ("build_tf_keras", 1)],
)
def test_model_trains_resumes_predicts_and_exports(function_name, member_count):
    model_flag = f"--model=models.py:{function_name}"
    train_command = f"{TRAIN_COMMAND} {model_flag} --members={member_count}"
    assert_succeeds(train_command)
    metrics = read_metrics()
    assert metrics["test"]["accuracy"] > 0.85
    # A second softmax would limit the confidence to e / (1 + e).
    assert_succeeds(f"predict --data=items.csv {model_flag}")
    confidences = read_column("predictions.csv", "confidence").astype(float)
    assert 0.8 < confidences.max() <= 1
    test_rows = read_column("run/test_predictions.csv", "row").astype(int) - 1
    expected_labels = read_column("run/test_predictions.csv", "predicted")
    np.testing.assert_array_equal(read_column("predictions.csv", "kind")[test_rows], expected_labels)

    assert_succeeds(f"export --out=served {model_flag}")
    inputs = np.stack([read_column("items.csv", "size").astype("float32"), np.zeros(300, "float32")], axis=1)
    first_colour = json.loads(Path("run/preparation.json").read_text("utf-8"))["features"]["categories"][
        "colour"
    ][0]
    has_first_colour = read_column("items.csv", "colour") == first_colour
    probabilities = tf.saved_model.load("served")(inputs[has_first_colour])
    np.testing.assert_allclose(np.max(probabilities, axis=1), confidences[has_first_colour], atol=1e-4)

    for name in ("weights.fusetape", "metrics.json", "report.png"):
        Path("run", name).unlink()
    assert_succeeds(train_command)
    assert read_metrics() == metrics


@pytest.mark.slow
def test_loading_recreates_random_constants():
    model_flag = "--model=models.py:build_random_features"
    assert_succeeds(f"{TRAIN_COMMAND} {model_flag} --seed=5")
    assert_succeeds(f"predict --data=items.csv {model_flag}")
    test_rows = read_column("run/test_predictions.csv", "row").astype(int) - 1
    expected_labels = read_column("run/test_predictions.csv", "predicted")
    np.testing.assert_array_equal(read_column("predictions.csv", "kind")[test_rows], expected_labels)


@pytest.mark.slow
def test_search_chooses_builder_argument_for_regression_with_embedding(write_table, rng, capsys):
    x = rng.normal(size=800)
    write_table({"x": x, "code": [f"c{index % 80}" for index in range(800)], "y": 3 * x + 0.5})
    assert_succeeds(
        f"train --data=table.csv --target=y --epochs=20 --learning_rate=0.05 {LINEAR_MODEL} --gain=1e-6,1"
    )
    assert "Chose --gain=1.0" in capsys.readouterr().out
    assert [row["gain"] for row in read_metrics()["search"]] == [1, 1e-6]
    assert_succeeds(f"evaluate --data=table.csv {LINEAR_MODEL}")
    assert "r2 0.9" in capsys.readouterr().out
    assert_succeeds(f"export {LINEAR_MODEL}")


@pytest.mark.usefixtures("linear_run")
def test_loaded_model_has_stored_arguments_and_weights():
    model = RunDirectory("run").load_model(import_builder("models.py:Linear"))
    manifest, arrays = weight_files.read_weights(Path("run/weights.fusetape"))
    assert manifest[run_format.MEMBERS][0][run_format.BUILDER_ARGUMENTS] == {"gain": 2}
    inputs = np.array([[40, 0], [60, 1]], "float32")
    logits = 2 * model.layers[0](inputs).numpy() @ arrays[-1]
    np.testing.assert_allclose(model(inputs), np.exp(logits) / np.exp(logits).sum(1, keepdims=True), 1e-4)


@pytest.mark.usefixtures("linear_run")
@pytest.mark.parametrize(
    "command_line",
    [
        "evaluate --data=items.csv",
        "predict --data=items.csv",
        "export",
        TRAIN_COMMAND,
        "train --flagfile=run/flags.txt",
        "train --flagfile=run/edited.txt",
    ],
)
def test_run_directory_never_causes_an_import(command_line, capsys):
    Path("run/edited.txt").write_text(LINEAR_MODEL)
    capsys.readouterr()
    assert run_command(command_line.split()) != 0
    error = capsys.readouterr().err
    assert LINEAR_MODEL in error
    assert "pass --model again" in error
    assert not Path("imported").exists()


@pytest.mark.usefixtures("linear_run")
def test_stored_flag_file_repeats_run_if_model_is_passed(capsys):
    Path("model_flag.txt").write_text(f"--model={Path('models.py').resolve()}:Linear")
    assert_succeeds("train --flagfile=run/flags.txt --flagfile=model_flag.txt --data=items.csv --out=run")
    assert "already finished" in capsys.readouterr().out


@pytest.mark.usefixtures("linear_run")
@pytest.mark.parametrize(
    ("old_code", "new_code", "message"),
    [
        ("self.gain * x", "self.gain * tf.tanh(x)", "computes other outputs"),
        ("gain=1.0", "other=1.0, *, gain_=1", "does not accept the run's arguments"),
        ("self.kernel = None", "self.kernel = None; self.bias = tf.Variable(0.)", "weights, but"),
    ],
)
def test_edited_model_is_rejected(old_code, new_code, message, capsys):
    path = Path("models.py")
    path.write_text(path.read_text().replace(old_code, new_code))
    assert run_command(["evaluate", "--data=items.csv", LINEAR_MODEL]) == 1
    assert message in capsys.readouterr().err


def test_wrong_output_size_is_rejected_before_writing(capsys):
    assert run_command([*TRAIN_COMMAND.split(), "--model=models.py:build_wrong_size"]) == 1
    assert "must return a tensor of shape (4, 2). Received: (4, 3)." in capsys.readouterr().err
    assert not Path("run").exists()


def test_model_flag_is_rejected_for_run_of_built_in_network(capsys):
    stored_path = Path(__file__).parents[1] / "stored/v2"
    arguments = [f"--run={stored_path}/run", f"--data={stored_path}/table.csv", LINEAR_MODEL]
    assert run_command(["evaluate", *arguments]) == 1
    assert "Remove --model" in capsys.readouterr().err


def test_stored_run_predicts_as_it_did():
    stored_path = Path(__file__).parents[1] / "stored/v4"
    assert_succeeds(f"predict --run={stored_path}/model-run --data={stored_path}/table.csv {LINEAR_MODEL}")
    expected_path = stored_path / "model-run/test_predictions.csv"
    test_rows = read_column(expected_path, "row").astype(int) - 1
    predictions = read_column("predictions.csv", "size").astype(float)[test_rows]
    np.testing.assert_allclose(predictions, read_column(expected_path, "predicted").astype(float), 1e-4)
