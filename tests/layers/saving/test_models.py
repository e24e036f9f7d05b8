"""Saving and loading: round trips, invalid files, and the stored files of each format version."""

import functools
import json
import sys
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from fusetape import kernels, layers
from fusetape.kernels.activations import registry
from fusetape.layers.saving import activation_config

X = np.linspace(-2, 2, 12, dtype="float32").reshape(3, 4)
STORED_DIRECTORY = Path(__file__).parents[2] / "stored"
VERSION_DIRECTORIES = sorted(path.parent for path in STORED_DIRECTORY.glob("v*/model.fusetape"))


class Block(layers.Layer):
    def __init__(self, widths, *, shift=0.0):
        super().__init__()
        self.widths = widths
        self.shift = shift

    def build(self, input_shape):
        self.inner = [[layers.Dense(width)] for width in self.widths]

    def call(self, x):
        return tf.concat([layer(x) for (layer,) in self.inner], -1) + self.shift


@pytest.fixture
def model_path(tmp_path):
    return tmp_path / "model.fusetape"


def build_and_save(model, path):
    model(X)
    layers.save(model, path)


def replace_in_manifest(path, old, new, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    assert old.encode() in entries["manifest.json"]
    entries["manifest.json"] = entries["manifest.json"].replace(old.encode(), new.encode())
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in entries.items():
            archive.writestr(name, data)


def test_custom_shared_frozen_and_keras_layers_round_trip(model_path, keras_variant):
    shared = layers.Dense(4, tf.nn.relu)
    frozen_keras_layer = keras_variant.keras.layers.Dense(2, trainable=False)
    model = layers.Sequential([shared, shared, Block((2, 2), shift=1.5), frozen_keras_layer])
    model(X)
    model.layers[2].inner[1][0].trainable = False
    build_and_save(model, model_path)
    loaded = layers.load(model_path)
    np.testing.assert_array_equal(loaded(X), model(X))
    assert loaded.layers[0] is loaded.layers[1]
    assert len(loaded.trainable_variables) == len(model.trainable_variables) == 4


def test_activation_round_trips_with_its_parameters(model_path):
    snake = kernels.register_activation("snake", lambda z, a=1.0: z + tf.sin(a * z) ** 2 / a)
    model = layers.Sequential([layers.Dense(4, functools.partial(snake, a=3.0)), layers.Activation("snake")])
    build_and_save(model, model_path)
    np.testing.assert_array_equal(layers.load(model_path)(X), model(X))


def test_load_rejects_a_different_function_of_the_same_name(model_path):
    def mish(z):
        return 2 * z

    model = layers.Sequential([layers.Dense(4, "mish"), layers.Dense(4, mish)])
    build_and_save(model, model_path)
    activation_config._serialized_functions.clear()  # as in a new process
    with pytest.raises(ValueError, match=r"not registered.*register_activation\('mish', function\)"):
        layers.load(model_path)
    kernels.register_activation("mish", tf.tanh)
    with pytest.raises(ValueError, match="returns other values"):
        layers.load(model_path)
    kernels.register_activation("mish", mish)
    loaded = layers.load(model_path)
    np.testing.assert_array_equal(loaded(X), model(X))
    assert loaded.layers[0].activation == registry.built_in_activations["mish"]


@pytest.mark.parametrize(
    ("create_layer", "message"),
    [
        (lambda: layers.Dense(2, lambda z: z), "lambda has no name"),
        (lambda: keras.layers.Lambda(tf.abs), "would run code"),
    ],
    ids=["lambda_activation", "keras_lambda"],
)
def test_failed_save_keeps_the_previous_file(model_path, create_layer, message):
    build_and_save(layers.Dense(2), model_path)
    previous_content = model_path.read_bytes()
    with pytest.raises(ValueError, match=message):
        build_and_save(layers.Sequential([create_layer()]), model_path)
    assert model_path.read_bytes() == previous_content
    assert list(model_path.parent.iterdir()) == [model_path]


CORRUPTIONS = {
    "truncated": (lambda path: path.write_bytes(path.read_bytes()[:-30]), "damaged"),
    "csv": (lambda path: path.write_bytes(b"x,y\n1,2\n"), "not a fusetape model"),
    "later_version": (
        lambda path: replace_in_manifest(path, '"version": 2', '"version": 3'),
        "version 3.*Upgrade",
    ),
    "oversized_layer": (
        lambda path: replace_in_manifest(path, '["units", 2]', '["units", 2000000000]'),
        "larger than the weights",
    ),
    "compressed_padding": (
        lambda path: replace_in_manifest(path, '"format"', " " * 10**6 + '"format"', zipfile.ZIP_DEFLATED),
        "unpack to more",
    ),
    "unimported_module": (
        lambda path: replace_in_manifest(path, "fusetape:Dense", "this:Dense"),
        "layer Dense from the module this. Import it",
    ),
}


@pytest.mark.parametrize("case", CORRUPTIONS)
def test_load_rejects_invalid_file(model_path, case):
    corrupt_file, message = CORRUPTIONS[case]
    build_and_save(layers.Dense(2), model_path)
    corrupt_file(model_path)
    with pytest.raises(ValueError, match=message):
        layers.load(model_path)
    assert "this" not in sys.modules


@pytest.mark.parametrize("directory", VERSION_DIRECTORIES, ids=lambda directory: directory.name)
def test_stored_models_load_with_their_recorded_outputs(directory, keras_variant):
    expected = json.loads((directory / "outputs.json").read_text())
    inputs = [X, np.array([0, 1, 0])]
    model = layers.load(directory / "model.fusetape")
    np.testing.assert_allclose(model(inputs), expected["model"], atol=1e-6)
    keras_model = keras_variant.keras.models.load_model(directory / f"{keras_variant.name}.keras")
    np.testing.assert_allclose(keras_model(inputs), expected[keras_variant.name], atol=1e-6)


def test_save_replaces_only_a_model_file(model_path):
    build_and_save(layers.Dense(2), model_path)
    build_and_save(layers.Dense(3), model_path)
    model_path.write_text("x,y\n1,2\n")
    with pytest.raises(FileExistsError, match="will not replace"):
        build_and_save(layers.Dense(2), model_path)
    with zipfile.ZipFile(model_path, "w") as archive:
        archive.writestr("manifest.json", "{}")
    with pytest.raises(FileExistsError, match="will not replace"):
        build_and_save(layers.Dense(2), model_path)
