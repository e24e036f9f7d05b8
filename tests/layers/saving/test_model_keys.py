"""Pins every name that a model file stores, so that renaming a Python name cannot change the format.

If one of these tests fails, restore the stored name or add a migration. Only add to the expected values.
"""

import inspect
import json
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from fusetape import kernels, layers
from fusetape.layers.saving import archive, models, plain_values
from fusetape.layers.saving.config import Decoder, Encoder

STORED_DIRECTORY = Path(__file__).parents[2] / "stored"

BASE_ARGUMENT_NAMES = ("activity_regularizer", "dtype", "name", "trainable")
DENSE_ARGUMENT_NAMES = """activation bias_constraint bias_initializer bias_regularizer kernel_constraint
    kernel_initializer kernel_regularizer units use_bias"""
STORED_ARGUMENT_NAMES = {
    "fusetape:Activation": "activation",
    "fusetape:Attention": """dropout is_causal kernel_initializer key_dim max_wavelength num_heads
        num_key_value_heads rotary seed use_bias""",
    "fusetape:CategoryEmbedding": "output_dim sizes",
    "fusetape:Columns": "columns layers",
    "fusetape:Dates": "bins cycles knots local_bins origin steps",
    "fusetape:Dense": DENSE_ARGUMENT_NAMES,
    "fusetape:Dropout": "noise_shape rate seed",
    "fusetape:Embedding": """embeddings_constraint embeddings_initializer embeddings_regularizer input_dim
        mask_zero output_dim""",
    "fusetape:Ensemble": "members",
    "fusetape:Flatten": "",
    "fusetape:GatedDense": DENSE_ARGUMENT_NAMES,
    "fusetape:LayerNorm": "center epsilon scale",
    "fusetape:MixtureOfExperts": "balance experts top_k",
    "fusetape:OneHot": "sizes",
    "fusetape:PiecewiseLinear": "bins figures",
    "fusetape:RMSNorm": "epsilon",
    "fusetape:Residual": "layers",
    "fusetape:Sequential": "layers",
    "fusetape:Switch": "branches",
    "fusetape:TiedOutput": "embedding",
}

STORED_VALUES = {
    "numpy_scalar": (lambda: np.float32(0.5), {"scalar": [0.5, "float32"]}),
    "set": (lambda: {1}, {"set": [1]}),
    "tuple": (lambda: (1, [None]), {"tuple": [1, [None]]}),
    "dict": (lambda: {1: "a"}, {"dict": [[1, "a"]]}),
    "dtype": (lambda: tf.int32, {"dtype": "int32"}),
    "tensor_spec": (lambda: tf.TensorSpec([None, 2]), {"spec": [[None, 2], "float32"]}),
    "array": (lambda: np.array(["a"]), {"array": [["a"], "str"]}),
    "tensor": (lambda: tf.constant([1]), {"tensor": {"array": [[1], "int32"]}}),
    "policy": (lambda: keras.DTypePolicy("float64"), {"policy": ["keras", "float64"]}),
    "keras_object": (
        lambda: keras.regularizers.L1(0.5),
        {"keras_object": ["keras", "L1", {"dict": [["l1", 0.5]]}]},
    ),
    "built_in_activation": (
        lambda: tf.nn.relu,
        {"function": {"activation": "relu", "parameters": {}, "built_in": True}},
    ),
    "custom_activation": (
        lambda: kernels.register_activation("rounded", tf.round),
        {
            "function": {
                "activation": "rounded",
                "parameters": {},
                "built_in": False,
                "values": [-7, -2, -1, 0, 0, 1, 3, 8],
            }
        },
    ),
}


def read_json_entry(path, entry_name):
    with zipfile.ZipFile(path) as file:
        return json.loads(file.read(entry_name))


def convert_to_json(value):
    return json.loads(json.dumps(value))


def test_saving_a_stored_model_reproduces_its_file(tmp_path):
    stored_path = STORED_DIRECTORY / "v2" / "model.fusetape"
    path = tmp_path / "model.fusetape"
    layers.save(layers.load(stored_path), path)
    assert archive.detect_file_kind(stored_path) == "model"
    with zipfile.ZipFile(stored_path) as expected, zipfile.ZipFile(path) as actual:
        assert actual.namelist() == expected.namelist()
        for name in expected.namelist():
            assert actual.read(name) == expected.read(name), name


def iter_fusetape_layer_configs(config):
    """Yields the serialized form of each fusetape layer in a Keras config, at any depth."""
    if isinstance(config, dict):
        if str(config.get("registered_name")).startswith("fusetape>"):
            yield config
        config = list(config.values())
    if isinstance(config, list):
        for item in config:
            yield from iter_fusetape_layer_configs(item)


def test_stored_keras_model_is_serialized_with_the_same_keys(keras_variant):
    path = STORED_DIRECTORY / "v2" / f"{keras_variant.name}.keras"
    model = keras_variant.keras.models.load_model(path)
    expected_layers = iter_fusetape_layer_configs(read_json_entry(path, "config.json"))
    actual_layers = iter_fusetape_layer_configs(keras_variant.keras.saving.serialize_keras_object(model))
    compared_keys = set()
    for expected, actual in zip(expected_layers, actual_layers, strict=True):
        assert actual["registered_name"] == expected["registered_name"]
        assert actual["config"].keys() >= expected["config"].keys()
        for key in ("input_dtypes", "module"):
            assert actual["config"].get(key) == expected["config"].get(key)
        compared_keys |= expected["config"].keys()
    assert compared_keys >= {"input_dtypes", "module", "branches"}


def test_keras_mixture_config_keys_are_unchanged(keras_variant):
    layer = keras_variant.fusetape_layers.MixtureOfExperts([keras_variant.keras.layers.Dense(1)], top_k=1)
    assert keras_variant.keras.saving.get_registered_name(type(layer)) == "fusetape>MixtureOfExperts"
    assert layer.get_config().keys() >= {"experts", "top_k", "balance", "input_dtypes"}


@pytest.mark.parametrize("case", STORED_VALUES)
def test_encoding_of_a_value_is_unchanged(case):
    create_value, expected = STORED_VALUES[case]
    assert convert_to_json(Encoder().encode(create_value())) == expected
    assert convert_to_json(Encoder().encode(Decoder().decode(expected))) == expected


def test_encoding_of_layers_and_references_is_unchanged():
    shared = layers.Flatten()
    first, second, third = convert_to_json(Encoder().encode([shared, shared, keras.layers.ReLU()]))
    assert first["layer"][:2] == ["fusetape:Flatten", []]
    assert second == {"same": 0}
    assert third["keras_layer"][0] == "keras"
    packed, _ = plain_values.pack_value([np.zeros(1), np.ones(1)])
    assert packed == [{"at": [0]}, {"at": [1]}]


def test_encoding_of_edits_is_unchanged():
    model = layers.Sequential([layers.Flatten()])
    model(np.zeros((1, 2)))
    model.first_layer = model.layers[0]
    model.layers[0].gain = 2.0
    edit_rounds = convert_to_json(models.serialize_model(model))["edits"]
    assert edit_rounds == [[], [[["first_layer"], {"at": ["layers", 0]}], [["layers", 0, "gain"], 2.0]]]


@pytest.mark.parametrize("class_key", STORED_ARGUMENT_NAMES)
def test_built_in_layer_accepts_its_stored_class_key_and_argument_names(class_key):
    layer_class = layers.Layer.subclasses[class_key]
    parameter_names = set()
    for base in layer_class.__mro__:
        parameter_names.update(inspect.signature(base.__init__).parameters)
    assert parameter_names >= {*STORED_ARGUMENT_NAMES[class_key].split(), *BASE_ARGUMENT_NAMES}
