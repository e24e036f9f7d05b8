"""A caller that has only an exported model and its JSON file reproduces the results of predict."""

import csv
import datetime
import json
import re
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from fusetape import layers
from fusetape.scripts.main import run_command
from fusetape.scripts.serving import ServingModel

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


@pytest.fixture(autouse=True)
def _temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def normalize_spelling(text):
    """Implements the JSON file's instructions for a lookup in `spellings`."""
    text = text.casefold()
    if not re.fullmatch(r"[+-]?[0-9]+([.,][0-9]*)?", text):
        return text
    text = re.sub(r"^(-?)0+(?=[0-9])", r"\1", text.lstrip("+").replace(",", "."))
    if "." in text:
        text = text.rstrip("0").rstrip(".")
    return text


def encode_category(features, name, cell):
    text = cell or ""
    if any("NFKC" in step for step in features["steps"]):
        text = re.sub("[\uff00-\uffef]+", lambda match: unicodedata.normalize("NFKC", match[0]), text)
    text = unicodedata.normalize("NFC", " ".join(text.split()))
    vocabulary = features["categories"][name]
    if text in vocabulary:
        return vocabulary.index(text)
    return features["spellings"][name].get(normalize_spelling(text), -1)


def encode_row(specification, row):
    """Returns the model's inputs for `row`, using only `specification`, the exported JSON."""
    features = specification["features"]
    missing_values = [None, *map(float, specification["missing"] or ())]
    inputs = []
    for name, (mean, scale) in features["numbers"].items():
        if row[name] in missing_values:
            inputs.append(np.nan)
        else:
            inputs.append((row[name] - mean) / scale)
    for name in features["categories"]:
        inputs.append(encode_category(features, name, row[name]))
    for name in features["dates"]:
        if row[name] is None:
            inputs += [np.nan, np.nan]
        else:
            elapsed = row[name] - datetime.datetime(1970, 1, 1)
            inputs += [elapsed.days, elapsed.seconds]
    return inputs


def write_rows(path, rows):
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def export_models():
    """Exports the run as a SavedModel and as a TFLite file, and returns the exported JSON."""
    for output_path in ("served", "model.tflite"):
        assert run_command(["export", f"--out={output_path}"]) == 0
    return json.loads(Path("model.tflite.preparation.json").read_text("utf-8"))


def run_exported_models(inputs):
    """Returns the outputs of the SavedModel and of the TFLite file."""
    inputs = np.array(inputs, "float32")
    with pytest.warns(UserWarning, match="LiteRT|deprecated"):
        (tflite_outputs,) = tf.lite.Interpreter("model.tflite").get_signature_runner()(x=inputs).values()
    return [tf.saved_model.load("served")(inputs).numpy(), tflite_outputs]


def run_predict(*arguments):
    """Returns the rows that the predict command writes."""
    assert run_command(["predict", *arguments]) == 0
    with open("predictions.csv", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_export_matches_predict_for_every_column_type(rng):
    start_time = datetime.datetime(2020, 1, 1)
    rows = [
        {
            "size": None if index % 9 == 0 else round(rng.lognormal(3, 2), 3),
            "stamp": 1e12 + index % 50,
            "town": ["Köln", "Straße 1", "", "A"][index % 4],
            "gene": ["AA", "Aa", "other"][index % 3],
            "zip": f"{index % 70 * 10:05}",
            "when": None if index == 7 else start_time + datetime.timedelta(hours=31 * index),
            "price": 5000 + 300 * np.sin(index / 9),
        }
        for index in range(400)
    ]
    write_rows("train.csv", rows)
    command_line = "train --data=train.csv --target=price --missing=-999 --epochs=2 --hidden=8 --members=2"
    assert run_command(command_line.split()) == 0

    replacement_cells = {
        "size": [-999, None, 1e9],
        "town": [" KO\u0308LN", "STRASSE  1", "a", "-999", "Bonn"],
        "gene": ["aa", "OTHER", None, "Ａａ"],
        "zip": ["120", "+0120.0", "12", "0"],
        "when": [None, datetime.datetime(2030, 5, 6, 7, 8, 9)],
    }
    base_row = rows[1]
    new_rows = rows[:9]
    for name, cells in replacement_cells.items():
        new_rows += [base_row | {name: cell} for cell in cells]
    write_rows("new.csv", new_rows)

    specification = export_models()
    scalings = specification["features"]["numbers"]
    assert scalings["size"] == [0, 1]
    assert scalings["stamp"][0] > 1e12  # float32 cannot resolve this column, so the caller scales it
    assert specification["target"]["steps"] == ["The prediction is the output."]

    expected = [float(row["price"]) for row in run_predict("--data=new.csv")]

    def get_prediction(**cells):
        return expected[new_rows.index(base_row | cells)]

    assert get_prediction(town="STRASSE  1") == get_prediction() != get_prediction(town="Bonn")
    assert get_prediction(zip="120") == get_prediction(zip="+0120.0") != get_prediction(zip="12")
    for outputs in run_exported_models([encode_row(specification, row) for row in new_rows]):
        np.testing.assert_allclose(outputs[:, 0], expected, rtol=2e-6)


def test_export_of_version_1_run_accepts_raw_numbers():
    shutil.copytree(STORED_DIRECTORY / "v1/run", "run")
    rows = [{"size": size, "colour": "RED"} for size in (3, 25.5, None)]
    write_rows("new.csv", rows)
    specification = export_models()
    assert specification["features"]["numbers"] == {"size": [0, 1]}

    column_names = [f"probability of {label}" for label in specification["target"]["labels"]]
    predictions = run_predict("--data=new.csv", "--probabilities")
    expected = [[float(row[name]) for name in column_names] for row in predictions]
    for outputs in run_exported_models([encode_row(specification, row) for row in rows]):
        np.testing.assert_allclose(outputs, expected, atol=2e-6)


@pytest.mark.slow
def test_export_of_image_model_accepts_raw_pixels(rng):
    images = rng.integers(256, size=(40, 3, 3), dtype="uint8")
    np.savez("images.npz", x=images, y=np.arange(40) % 2)
    assert run_command(["train", "--data=images.npz", "--epochs=1", "--hidden=4"]) == 0
    specification = export_models()
    assert "the raw values" in specification["features"]["steps"][0]

    expected = [float(row["confidence"]) for row in run_predict("--data=images.npz")]
    for outputs in run_exported_models(images):
        np.testing.assert_allclose(outputs.max(axis=1), expected, atol=2e-6)


def test_serving_model_scales_array_inputs_and_regression_outputs(prepare_training_file, rng):
    images = rng.integers(256, size=(40, 3, 3), dtype="uint8")
    np.savez("images.npz", x=images, y=rng.normal(100, 5, 40))
    data = prepare_training_file("images.npz")
    target = data.preprocessor.target
    serving_model = ServingModel(layers.Activation("linear"), data.preprocessor)
    assert serving_model.input_spec.shape.as_list() == [None, 3, 3]
    outputs = serving_model(tf.constant(images, tf.float32))
    np.testing.assert_allclose(outputs, data.inputs * target.scale + target.mean, rtol=1e-6)
