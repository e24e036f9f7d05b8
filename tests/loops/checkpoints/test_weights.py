"""`restore_weights` loads a checkpoint into a model without its run."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from fusetape import layers, loops
from fusetape.layers.saving import archive
from fusetape.loops.keras import fit

STORED_DIRECTORY = Path(__file__).parents[2] / "stored"
X = np.sin(np.arange(48.0)).reshape(8, 6).astype("float32")
Y = X[:, :3]


def build_model(hidden_size=4):
    return layers.Sequential([layers.Dense(hidden_size, "tanh"), layers.Dropout(0.2), layers.Dense(3)])


def fit_model(model, directory, optimizer="sgd", **options):
    trainer = loops.Trainer(model, "mse", optimizer, jit_compile=False)
    return trainer.fit(X, Y, checkpoint_dir=directory, verbose=0, **options)


class Pair(tf.Module):
    def __init__(self, names):
        for name in names:
            setattr(self, name, tf.Variable(tf.random.normal([2])))


def save_state(state, directory):
    loops.Loop(lambda: None, state, jit_compile=False).run(steps=1, checkpoint_dir=directory, verbose=0)


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    model = build_model()
    fit_model(model, directory, epochs=3)
    return directory, model.get_weights()


def test_unbuilt_model_is_built_and_restored(trained_run):
    directory, expected = trained_run
    model = build_model()
    assert loops.restore_weights(model, directory) == 3
    np.testing.assert_equal(model.get_weights(), expected)


def test_mismatch_is_named_and_assigns_nothing(trained_run):
    model = build_model(5)
    model(X)
    expected = model.get_weights()
    message = r"model.layers\[0\].kernel: float32\[6, 4\] in the checkpoint, float32\[6, 5\] in the model"
    with pytest.raises(ValueError, match=message):
        loops.restore_weights(model, trained_run[0])
    np.testing.assert_equal(model.get_weights(), expected)
    with pytest.raises(ValueError, match=r"layers\[2\].bias: float32\[3\] in the checkpoint, absent in"):
        loops.restore_weights(layers.Sequential([layers.Dense(4)]), trained_run[0])


def test_load_points_to_restore_weights(trained_run):
    directory, _ = trained_run
    for path in directory, max(directory.glob("checkpoint-*")):
        with pytest.raises(ValueError, match=r"is a checkpoint.*loops.restore_weights"):
            layers.load(path)


def test_invalid_arguments_raise(trained_run, tmp_path):
    with pytest.raises(FileNotFoundError, match="has no checkpoint"):
        loops.restore_weights(build_model(), tmp_path / "absent")
    with pytest.raises(TypeError, match="must be a module"):
        loops.restore_weights(keras.optimizers.SGD(), trained_run[0])
    with pytest.raises(ValueError, match="stacked weights of a Population"):
        loops.restore_weights(build_model(), STORED_DIRECTORY / "v3/run/checkpoints/member_0")


def test_modules_are_matched_by_attribute_names(tmp_path):
    saved = [Pair("ab"), Pair("cd"), Pair("cd"), tf.Variable(7.0)]
    save_state(saved, tmp_path)
    reordered = Pair("ba")
    variable = tf.Variable(0.0)
    loops.restore_weights([variable, reordered], tmp_path)
    np.testing.assert_array_equal([reordered.a, reordered.b], [saved[0].a, saved[0].b])
    assert float(variable) == 7
    with pytest.raises(ValueError, match="2 of the run's models"):
        loops.restore_weights(Pair("cd"), tmp_path)
    with pytest.raises(ValueError, match="Several items"):
        loops.restore_weights([Pair("ab"), Pair("ab")], tmp_path)
    restored = [Pair("ab"), Pair("cd"), Pair("cd"), variable]
    loops.restore_weights(restored, tmp_path)
    np.testing.assert_array_equal([restored[1].c, restored[2].c], [saved[1].c, saved[2].c])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sequential", "functional", "subclass"])
def test_keras_model_is_restored(kind, keras_variant, tmp_path):
    keras_module = keras_variant.keras

    class Subclass(keras_module.Model):
        def __init__(self, stack):
            super().__init__()
            self.stack = stack

        def call(self, x):
            for layer in self.stack:
                x = layer(x)
            return x

    def build_keras_model():
        keras_layers = keras_module.layers
        stack = [keras_layers.Dense(4), keras_layers.BatchNormalization(), keras_layers.Dropout(0.1)]
        stack.append(keras_layers.Dense(3))
        if kind == "subclass":
            return Subclass(stack)
        if kind == "sequential":
            return keras_module.Sequential(stack)
        inputs = keras_module.Input([6])
        return keras_module.Model(inputs, keras_module.Sequential(stack)(inputs))

    trained = build_keras_model()
    trained.compile("adam", "mse", metrics=["mae"])
    fit(trained, X, Y, checkpoint_dir=tmp_path, verbose=0, jit_compile=False)
    model = build_keras_model()
    loops.restore_weights(model, tmp_path)
    np.testing.assert_array_equal(model(X), trained(X))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["best_epoch", "moving_average"])
def test_finished_run_restores_final_weights_but_resumes_from_last_step(kind, tmp_path):
    def train_model(directory, epochs):
        model = build_model()
        optimizer = keras.optimizers.SGD(0.1, use_ema=kind == "moving_average")
        callbacks = [loops.EarlyStopping("loss", 9, min_delta=9)] * (kind == "best_epoch")
        trainer = loops.Trainer(model, "mse", optimizer, seed=0, jit_compile=False)
        history = trainer.fit(X, Y, epochs, callbacks=callbacks, checkpoint_dir=directory, verbose=0)
        return history, model.get_weights()

    for epochs in 3, 3, 5:
        history, expected = train_model(tmp_path, epochs)
        model = build_model()
        loops.restore_weights(model, tmp_path)
        np.testing.assert_equal(model.get_weights(), expected)
    np.testing.assert_equal((history, expected), train_model(None, 5))


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_stored_checkpoint_is_restored_by_order(version, tmp_path):
    shutil.copytree(STORED_DIRECTORY / version / "checkpoints", tmp_path, dirs_exist_ok=True)
    model = build_model()
    with pytest.raises(ValueError, match="Call it on one batch first"):
        loops.restore_weights(model, tmp_path)
    model(X)
    assert loops.restore_weights(model, tmp_path) == 20
    _, arrays = archive.read_archive(tmp_path / "checkpoint-000001.fusetape", "checkpoint")
    np.testing.assert_equal(model.get_weights(), arrays[1:5])
    with pytest.raises(ValueError, match=r"float32\[4, 3\] in the checkpoint, absent in the model"):
        loops.restore_weights(model.layers[0], tmp_path)


@pytest.mark.slow
def test_weights_are_restored_in_another_process(trained_run, run_python):
    directory, expected = trained_run
    process = run_python(f"""
        from fusetape import layers, loops
        model = layers.Sequential([layers.Dense(4, "tanh"), layers.Dropout(0.2), layers.Dense(3)])
        loops.restore_weights(model, {str(directory)!r})
        print([weight.tolist() for weight in model.get_weights()])
    """)
    assert process.stdout.strip() == str([weight.tolist() for weight in expected])


def test_dict_items_are_matched_by_key(tmp_path):
    save_state({"a": tf.Variable(1.0), "b": tf.Variable(2.0)}, tmp_path)
    for names in "ba", "b":
        variables = {name: tf.Variable(0.0) for name in names}
        loops.restore_weights(variables, tmp_path)
        assert float(variables["b"]) == 2


def test_adapted_normalization_is_restored(keras_variant, tmp_path):
    saved = keras_variant.keras.layers.Normalization()
    saved.adapt(X + 5)
    save_state([saved], tmp_path)
    restored = keras_variant.keras.layers.Normalization()
    restored(X)
    loops.restore_weights(restored, tmp_path)
    np.testing.assert_allclose(restored(X + 5), (X - X.mean(0)) / X.std(0), atol=1e-4)


@pytest.mark.parametrize("subdirectory", [".", "checkpoints", "checkpoints/member_0"])
def test_error_for_an_ensemble_names_its_model_file(subdirectory):
    run_directory = STORED_DIRECTORY / "v3/run"
    with pytest.raises(ValueError, match=r"stacked weights of a Population.*layers.load.*model.fusetape"):
        loops.restore_weights(build_model(), run_directory / subdirectory)
