"""Runs the programs in examples/, and checks the results that they must reach."""

import functools
import importlib
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from fusetape import kernels, layers, loops
from fusetape.scripts import weight_files

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
KERAS_NAMES = ("keras", "tf_keras")
SEEDS = range(3)
MIN_MNIST_ACCURACY = 0.943

pytestmark = pytest.mark.filterwarnings("ignore:.*HDF5 file:UserWarning")


@pytest.fixture(autouse=True)
def _examples_on_path(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES_DIRECTORY)


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    """A function that trains an example that calls `run_app` in `tmp_path`, and returns its test metrics."""
    monkeypatch.chdir(tmp_path)

    def run_training(name, *arguments):
        subprocess.run([sys.executable, EXAMPLES_DIRECTORY / f"{name}.py", *arguments], check=True)
        return json.loads(Path(f"{name}_run/metrics.json").read_text())["test"]

    return run_training


def import_keras_modules(name):
    """Returns the Keras package `name`, and fusetape's layers for it."""
    return importlib.import_module(name), importlib.import_module(f"fusetape.layers.{name}")


@pytest.fixture
def assert_reload_matches(run_python, tmp_path):
    """A function that saves `{file_name: (model, inputs)}`, and compares the outputs in a new process."""

    def assert_outputs_match(example_name, cases):
        expectations = {}
        for file_name, (model, inputs) in cases.items():
            if file_name.endswith(".fusetape"):
                layers.save(model, tmp_path / file_name)
            else:
                model.save(tmp_path / file_name)
            expectations[file_name] = inputs, np.asarray(model(inputs))
        (tmp_path / "expectations.pkl").write_bytes(pickle.dumps(expectations))

        code = f"""
            import pathlib, pickle
            import keras, numpy as np, tf_keras
            import fusetape.layers.tf_keras
            import {example_name}

            expectations = pickle.loads(pathlib.Path("expectations.pkl").read_bytes())
            for file_name, (inputs, expected) in expectations.items():
                if file_name.endswith(".fusetape"):
                    model = fusetape.layers.load(file_name)
                elif "tf_keras" in file_name:
                    model = tf_keras.models.load_model(file_name)
                else:
                    model = keras.models.load_model(file_name)
                np.testing.assert_array_equal(model(inputs), expected)
        """
        search_path = [str(EXAMPLES_DIRECTORY), *filter(None, [os.environ.get("PYTHONPATH")])]
        run_python(code, PYTHONPATH=os.pathsep.join(search_path))

    return assert_outputs_match


@pytest.mark.usefixtures("mnist_path")
def test_digit_classifier_module(capsys):
    example = importlib.import_module("digit_classifier")
    assert np.mean([example.train_module(seed) for seed in SEEDS]) >= MIN_MNIST_ACCURACY
    assert "16,330" in capsys.readouterr().out


@pytest.mark.usefixtures("mnist_path")
def test_digit_classifier_keras_model(keras_variant, capsys):
    example = importlib.import_module("digit_classifier")
    accuracies = [
        example.train_keras_model(keras_variant.keras, keras_variant.fusetape_layers, seed) for seed in SEEDS
    ]
    assert np.mean(accuracies) >= MIN_MNIST_ACCURACY
    assert "16330" in capsys.readouterr().out.replace(",", "")


def assert_recovers_coefficients(model):
    kernel, bias = model.get_weights()
    np.testing.assert_allclose([*kernel.ravel(), *bias], [2, 3, 1], atol=1e-3)


@pytest.mark.fast
def test_regression_with_custom_loop():
    assert_recovers_coefficients(importlib.import_module("regression").train_with_custom_loop())


def test_regression_with_trainer():
    assert_recovers_coefficients(importlib.import_module("regression").train_with_trainer())


def test_regression_keras_model(keras_variant):
    example = importlib.import_module("regression")
    assert_recovers_coefficients(
        example.train_keras_model(keras_variant.keras, keras_variant.fusetape_layers)
    )


@pytest.mark.parametrize(
    "dense_options",
    [
        {"use_bias": False, "kernel_initializer": "ones"},
        {"kernel_initializer": "zeros", "bias_regularizer": "l2"},
    ],
    ids=["no_bias", "regularized_bias"],
)
def test_regression_loss_matches_built_in_keras_at_every_epoch(keras_variant, dense_options):
    example = importlib.import_module("regression")
    keras = keras_variant.keras
    data = example.x_train, example.y_train
    fit_options = {"epochs": 5, "batch_size": 32, "shuffle": False, "verbose": 0}

    def fit_keras_model(layers_module, jit_compile):
        model = keras.Sequential([keras.Input((2,)), layers_module.Dense(1, **dense_options)])
        model.compile("sgd", "mse", jit_compile=jit_compile)
        return model.fit(*data, **fit_options).history["loss"]

    expected_losses = fit_keras_model(keras.layers, jit_compile=False)
    keras_losses = fit_keras_model(keras_variant.fusetape_layers, jit_compile=True)
    trainer = loops.Trainer(layers.Dense(1, **dense_options), "mse", "sgd")
    trainer_losses = trainer.fit(*data, **fit_options)["loss"]
    np.testing.assert_allclose(keras_losses, expected_losses, rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(trainer_losses, expected_losses, rtol=1e-4, atol=1e-6)


def test_and_or_trains_every_branch_and_reloads(assert_reload_matches):
    example = importlib.import_module("and_or")
    cases = {}
    for form, weight_count in (("A", 8), ("B", 10)):
        module = example.train_module(form)
        assert all(np.any(bias) for bias in module.get_weights()[1::2])
        models = {f"{form}.fusetape": module}
        for keras_name in KERAS_NAMES:
            keras_modules = import_keras_modules(keras_name)
            initial_weights = example.build_keras_model(form, *keras_modules).get_weights()
            model = example.train_keras_model(form, *keras_modules)
            assert not any(map(np.array_equal, initial_weights, model.get_weights()))
            models[f"{form}-{keras_name}.keras"] = model

        inputs = example.get_inputs(form)
        for file_name, model in models.items():
            np.testing.assert_array_equal(np.argmax(model(inputs), axis=1), example.labels)
            assert len(model.trainable_weights) == weight_count
            cases[file_name] = model, inputs
    assert_reload_matches("and_or", cases)


def test_custom_layer_trains_and_reloads(assert_reload_matches):
    example = importlib.import_module("custom_layer")
    models = {"module.fusetape": example.train_module()}
    for keras_name in KERAS_NAMES:
        keras, layers_module = import_keras_modules(keras_name)
        wrapped_layer = layers_module.ModuleLayer(example.CustomDense(16))
        model = example.train_keras_model(wrapped_layer, keras, layers_module)
        models[f"{keras_name}.keras"] = model
        models[f"{keras_name}.h5"] = model
        subclass_model = example.train_keras_model(
            example.create_keras_layer(16, keras), keras, layers_module
        )
        assert example.compute_accuracy(subclass_model) > 0.95

    for model in models.values():
        assert example.compute_accuracy(model) > 0.95
    assert_reload_matches("custom_layer", {name: (model, example.x_train) for name, model in models.items()})


@pytest.mark.usefixtures("mnist_path")
@pytest.mark.parametrize("variant", ["module", *KERAS_NAMES])
def test_custom_activation_trains_and_reloads(variant, tmp_path):
    example = importlib.import_module("custom_activation")
    path = tmp_path / "model.keras"
    if variant == "module":
        train_model = example.train_module

        def reload_model(model):
            layers.save(model, path)
            return layers.load(path)
    else:
        keras, layers_module = import_keras_modules(variant)
        train_model = functools.partial(example.train_keras_model, keras=keras, layers_module=layers_module)

        def reload_model(model):
            model.save(path)
            return keras.models.load_model(path)

    raw_pixel_model = train_model(example.mish, example.x_train)
    assert example.compute_accuracy(raw_pixel_model, example.x_test) > 0.5

    kernels.register_activation("mish", example.mish)
    models = [train_model("mish", example.x_train / np.float32(255), seed) for seed in SEEDS]
    accuracies = [example.compute_accuracy(model, example.x_test / 255) for model in models]
    assert np.mean(accuracies) >= MIN_MNIST_ACCURACY
    for model in (raw_pixel_model, models[0]):
        assert reload_model(model).layers[3].activation.function is example.mish


@pytest.mark.fast
def test_custom_op():
    assert len((EXAMPLES_DIRECTORY / "custom_op.py").read_text().splitlines()) < 20
    outputs = importlib.import_module("custom_op").snake_op(tf.ones((1, 1)), [np.pi / 2])
    assert float(outputs[0, 0]) == pytest.approx(1 + 2 / np.pi)


def test_burgers(run_example):
    metrics = run_example("burgers", "--steps=500", "--lbfgs_steps=500", "--point_count=500")
    assert metrics["relative_error"] < 0.1
    assert Path("burgers.png").exists()
    example = importlib.import_module("burgers")
    # The slope at x = 0 is known to reach its minimum, −152.005, at t = 1.6037 / π.
    slope = example.compute_exact_solution(np.array([1e-6]), np.array([1.6037 / np.pi])) / 1e-6
    assert slope == pytest.approx(-152.005, rel=1e-4)


def test_wgan(run_example, monkeypatch):
    black_images = np.zeros((9, 28, 28), "uint8")
    np.savez("black.npz", x_train=black_images, y_train=[], x_test=[], y_test=[])
    monkeypatch.setenv("FUSETAPE_MNIST", "black.npz")
    run_example("wgan", "--steps=20")
    assert Path("wgan.png").exists()
    generator = importlib.import_module("wgan").build_network("relu", 784, "sigmoid")
    latents = np.random.normal(size=(9, 32))
    assert np.mean(generator(latents)) > 0.4
    generator.set_weights(weight_files.read_weights(Path("wgan_run/weights.fusetape"))[1][:6])
    assert np.mean(generator(latents)) < 0.25


def test_cartpole():
    _, history = importlib.import_module("cartpole").train_policy(steps=10_000)
    assert history["episode_steps"][-1] > 2 * history["episode_steps"][0]


@pytest.mark.timeout(900)
def test_language_model(run_example, capfd):
    test_loss = run_example("language_model", "--steps=40", "--experts=2", "--prompt=class ")["loss"]
    assert len(capfd.readouterr().out.partition("class ")[2]) > 400
    tokens = importlib.import_module("language_model").load_tokens()
    frequencies = np.unique_counts(tokens).counts / len(tokens)
    unigram_entropy = -np.sum(frequencies * np.log(frequencies))
    assert test_loss < 0.9 * unigram_entropy


def test_selective_scan(rng):
    example = importlib.import_module("selective_scan")
    decay, x = rng.uniform(size=(2, 3, 7, 19))
    expected = np.zeros_like(x)
    for t in range(x.shape[1]):
        expected[:, t] = decay[:, t] * expected[:, t - 1] + x[:, t]
    np.testing.assert_allclose(example.selective_scan(decay, x), expected)
    kernels.check_gradients(example.selective_scan, decay, x)
    assert example.train_model() < 0.01


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-12)])
@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 7, 3), (9, 6, 19)])
@pytest.mark.parametrize("has_large_costs", [False, True])
def test_soft_dtw_matches_autodiff_of_its_recurrence(shape, dtype, tolerance, has_large_costs, rng):
    values = rng.uniform(0, 5, shape)
    if has_large_costs:  # the probability of every path underflows float64, and some cells are masked
        values[0, 0] = 2000
        values[1:2, 2:3] = 1e12
        values[3:4, :2] = np.inf
    costs = tf.Variable(values)
    infinity = tf.fill(shape[2:], np.float64(1e30))
    with tf.GradientTape() as tape:
        totals = {(-1, -1): 0 * infinity}
        for i, j in np.ndindex(shape[:2]):
            predecessors = [totals.get(cell, infinity) for cell in [(i - 1, j - 1), (i - 1, j), (i, j - 1)]]
            totals[i, j] = costs[i, j] - tf.reduce_logsumexp(-tf.stack(predecessors), 0)
    expected = totals[i, j], tape.gradient(totals[i, j], costs)
    with tf.GradientTape() as tape:
        distances = importlib.import_module("soft_dtw").align(tf.cast(costs, dtype))
    np.testing.assert_allclose(distances, expected[0], rtol=tolerance)
    np.testing.assert_allclose(tape.gradient(distances, costs), expected[1], atol=tolerance)


def test_soft_dtw_barycenter_keeps_the_peak():
    barycenter, mean = importlib.import_module("soft_dtw").fit_barycenter()
    assert mean.max() < 0.3 < 0.8 < barycenter.max()
