"""Saved and exported models load in a new process."""

import functools
import importlib

import numpy as np
import pytest
import tensorflow as tf

from fusetape import kernels, layers

CUSTOM_CODE = """
import tensorflow as tf
from fusetape import kernels, layers

class Scale(layers.Layer):
    def build(self, input_shape):
        self.factor = self.add_weight(shape=input_shape[-1:], initializer="random_normal")

    def call(self, x):
        return x * self.factor

def mish(z, factor=1.0):
    return factor * tf.sin(z)
"""


@pytest.mark.filterwarnings("ignore:.*HDF5 file:UserWarning")
def test_keras_model_loads_from_every_format(
    keras_variant, tmp_path, run_python, classification_data, monkeypatch
):
    keras = keras_variant.keras
    fusetape_layers = keras_variant.fusetape_layers
    (tmp_path / "custom_code.py").write_text(CUSTOM_CODE)
    monkeypatch.syspath_prepend(tmp_path)
    custom_code = importlib.import_module("custom_code")
    built_in_mish_dense = fusetape_layers.Dense(4, "mish")
    kernels.register_activation("mish", custom_code.mish)
    branches = [
        keras.Sequential([fusetape_layers.Dense(4, "mish"), fusetape_layers.Dense(2)]),
        fusetape_layers.GatedDense(2),
        layers.Dense(2),
    ]
    x = keras.Input((6,))
    index = keras.Input((1,), dtype="int32")
    hidden = fusetape_layers.Dropout(0.1)(built_in_mish_dense(x))
    hidden = fusetape_layers.ModuleLayer(custom_code.Scale())(hidden)
    hidden = fusetape_layers.Switch(branches)([hidden, index])
    output = fusetape_layers.Activation(functools.partial(custom_code.mish, factor=2.0))(hidden)
    model = keras.Model([x, index], output)

    features, labels = classification_data
    inputs = [features, labels[:, None].astype("int32")]
    np.savez(tmp_path / "data.npz", *inputs, model(inputs))
    model.save(tmp_path / "model.keras")
    model.save(tmp_path / "model.h5")
    model.export(str(tmp_path / "served"))
    converter = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "served"))
    (tmp_path / "model.tflite").write_bytes(converter.convert())
    run_python(f"""
        import numpy as np, pytest, tensorflow as tf, {keras_variant.name} as keras
        import custom_code, {fusetape_layers.__name__}
        from fusetape import kernels

        x, index, expected = np.load("data.npz").values()
        served = tf.saved_model.load("served")
        np.testing.assert_allclose(served.serve([x, index]), expected, atol=1e-6)

        runner = tf.lite.Interpreter("model.tflite").get_signature_runner("serving_default")
        inputs_by_dtype = {{np.float32: x, np.int32: index}}
        feeds = {{name: inputs_by_dtype[spec["dtype"]] for name, spec in runner.get_input_details().items()}}
        np.testing.assert_allclose(*runner(**feeds).values(), expected, atol=1e-5)

        with pytest.raises((TypeError, ValueError), match=r"register_activation\\('mish'"):
            keras.models.load_model("model.keras")
        kernels.register_activation("mish", custom_code.mish)
        for path in ("model.keras", "model.h5"):
            np.testing.assert_array_equal(keras.models.load_model(path)([x, index]), expected)
    """)


def test_exported_model_keeps_a_registered_derivative_without_fusetape(tmp_path, run_python):
    kernels.register_activation("straight_through", tf.round, derivative=tf.ones_like)
    model = layers.Dense(1, "straight_through", kernel_initializer="ones", input_shape=(2,))
    layers.export(model, tmp_path / "served")
    run_python("""
        import tensorflow as tf

        x = tf.Variable([[0.2, 0.1]])
        served = tf.saved_model.load("served")
        with tf.GradientTape() as tape:
            y = served(x)
        assert y == 0
        assert tape.gradient(y, x).numpy().tolist() == [[1, 1]]
    """)
