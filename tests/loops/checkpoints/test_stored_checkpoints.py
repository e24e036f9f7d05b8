"""The checkpoints of earlier releases, in tests/stored, resume, and pin the keys of the format."""

import json
import re
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from fusetape import layers, loops
from fusetape.layers.saving import archive
from fusetape.layers.saving import checkpoint_keys as keys
from fusetape.loops.checkpoints.callback_states import get_checkpoint_key
from fusetape.loops.checkpoints.manager import list_checkpoints
from fusetape.loops.data.run_state import RunState

STORED_DIRECTORY = Path(__file__).parents[2] / "stored"
VERSIONS = sorted(path.parent.name for path in STORED_DIRECTORY.glob("v*/checkpoints"))
X = np.sin(np.arange(600.0)).reshape(100, 6)
Y = X[:, :3].argmax(1)
LOSS = "sparse_categorical_crossentropy"


def read_latest_manifest(directory):
    manifest, _ = archive.read_archive(list_checkpoints(directory)[-1], "checkpoint")
    return manifest


@pytest.fixture(scope="module")
def population_manifest():
    """The manifest of a Population of two members, which has most keys of the format."""
    return read_latest_manifest(STORED_DIRECTORY / "v3/run/checkpoints/member_0")


def fit_classifier(directory, epochs):
    model = layers.Sequential([layers.Dense(4, "tanh"), layers.Dropout(0.2), layers.Dense(3, "softmax")])
    trainer = loops.Trainer(model, LOSS, "adam", ["accuracy"], seed=0)
    callbacks = [loops.EarlyStopping("loss", patience=9)]
    return trainer.fit(X, Y, epochs, 10, callbacks=callbacks, checkpoint_dir=directory, verbose=0)["loss"]


def fit_masked_model(directory, epochs):
    embedding = keras.layers.Embedding(3, 2, mask_zero=True)
    model = layers.Sequential([embedding, keras.layers.Dense(3, "softmax")])
    tokens = (3 * np.abs(X)).astype("int32")
    trainer = loops.Trainer(model, LOSS, "sgd", ["accuracy"], seed=0)
    return trainer.fit(tokens, tokens, epochs, 50, checkpoint_dir=directory, verbose=0)["loss"]


@pytest.mark.parametrize("version", VERSIONS)
def test_stored_checkpoint_resumes(version, tmp_path):
    shutil.copytree(STORED_DIRECTORY / version / "checkpoints", tmp_path, dirs_exist_ok=True)
    expected = json.loads((STORED_DIRECTORY / version / "outputs.json").read_text())["loss"]
    np.testing.assert_allclose(fit_classifier(tmp_path, 4), expected, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("version", VERSIONS)
def test_stored_checkpoint_with_masked_accuracy_resumes(version, tmp_path, caplog):
    shutil.copytree(STORED_DIRECTORY / version / "padded-checkpoints", tmp_path, dirs_exist_ok=True)
    np.testing.assert_allclose(fit_masked_model(tmp_path, 3), fit_masked_model(None, 3), rtol=1e-5)
    assert "resumes in epoch 3" in caplog.text


def test_signature_keeps_stored_attribute_paths(tmp_path):
    """A path that only one run has is not compared, so renaming an attribute would disable its check."""
    shutil.copytree(STORED_DIRECTORY / "v2/checkpoints", tmp_path, dirs_exist_ok=True)
    stored_keys = read_latest_manifest(tmp_path)[keys.SIGNATURE]
    fit_classifier(tmp_path, 3)
    current_keys = read_latest_manifest(tmp_path)[keys.SIGNATURE]
    # The attributes of initializers and optimizers depend on the version of Keras.
    library_path = re.compile(r"(model|EarlyStopping 0)\.(?!.*_initializer\.)")
    expected_paths = set(filter(library_path.match, stored_keys))
    assert len(expected_paths) > 50
    assert expected_paths - current_keys.keys() == set()


def test_section_keys_match_stored_checkpoint(population_manifest):
    assert population_manifest.keys() - {"format", "version", "arrays"} == {
        keys.SIGNATURE,
        keys.VARIABLE_COUNT,
        keys.RUN_STATE,
        keys.CALLBACK_STATES,
        keys.CHANGED_SETTINGS,
        keys.VALIDATION_STATE,
    }


def test_signature_keys_match_stored_checkpoint(population_manifest):
    expected_keys = {
        keys.SEED,
        keys.MEMBERS,
        keys.STEPS_PER_EPOCH,
        keys.REPORTED_NAMES,
        keys.VARIABLE_SPECS,
        keys.LEARNING_RATE_CALLBACKS,
        keys.ROW_COUNT,
        keys.BATCH_SIZE,
        keys.SHUFFLE,
        keys.DATA,
        keys.VALIDATION_DATA,
    }
    root_keys = [
        keys.MODEL,
        keys.OPTIMIZER,
        keys.LOSS,
        keys.LOSS_WEIGHTS,
        keys.METRICS,
        keys.REGULARIZERS,
        keys.CONSTRAINTS,
        keys.TRAINABLE_MASK,
        keys.WEIGHT_DECAY_EXCLUSIONS,
        keys.OVERWRITE_WITH_GRADIENT_MASK,
        keys.JIT_COMPILE,
    ]
    for member_index in range(2):
        expected_keys.update(keys.format_member_prefix(member_index) + key for key in root_keys)
    signature = population_manifest[keys.SIGNATURE]
    assert {key for key in signature if not re.search(r"[.\[(]", key)} == expected_keys
    assert signature[keys.MEMBERS][0] == keys.format_member_entry(0, seed=0)
    assert {keys.MEMBER_IS_FINITE, keys.MEMBER_CHECK_STATUS} < set(signature[keys.REPORTED_NAMES])


def test_callback_keys_match_stored_checkpoint(population_manifest):
    assert get_checkpoint_key(loops.EarlyStopping()) == keys.EARLY_STOPPING_CALLBACK
    assert list(population_manifest[keys.CALLBACK_STATES]) == [
        f"{keys.format_member_prefix(0)}{keys.EARLY_STOPPING_CALLBACK} 0",
        f"{keys.format_member_prefix(1)}{keys.EARLY_STOPPING_CALLBACK} 0",
        f"{keys.POPULATION_GROUP_CALLBACK} 0",
    ]


def test_run_state_round_trips_stored_checkpoint(population_manifest):
    content = population_manifest[keys.RUN_STATE]
    assert RunState.from_json(content).to_json() == content
    distinct_values = {key: index for index, key in enumerate(content)} | {keys.RUN_HISTORY: {"loss": [0.5]}}
    assert RunState.from_json(distinct_values).to_json() == distinct_values


def test_keys_without_stored_checkpoint_keep_their_values():
    assert keys.INITIAL_EPOCH == "initial_epoch"
    assert keys.SOURCES == "sources"
    assert keys.VALIDATION_SOURCES == "validation sources"
    assert keys.STATE == "state"
    assert keys.STEP == "step"
    assert keys.LBFGS_CALLBACK == "_Search"


def test_lbfgs_stores_its_state_under_its_key(tmp_path):
    weight = tf.Variable(1.0)
    loops.lbfgs(lambda: weight**4, weight, steps=1, checkpoint_dir=tmp_path, verbose=0, jit_compile=False)
    manifest = read_latest_manifest(tmp_path)
    assert list(manifest[keys.CALLBACK_STATES]) == [f"{keys.LBFGS_CALLBACK} 0"]
    assert {keys.STATE, keys.STEP, keys.METRICS} < manifest[keys.SIGNATURE].keys()


@pytest.mark.fast_cases("v2")
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_checkpoint_with_the_copies_of_two_replicas_resumes(version, tmp_path):
    """The release trained for two epochs under a MirroredStrategy."""

    def fit_model(epochs, checkpoint_dir=None):
        model = layers.Sequential([layers.Dense(3, "tanh"), layers.Dense(3, "softmax")])
        trainer = loops.Trainer(model, LOSS, "adam", [LOSS], seed=0, jit_compile=False)
        x = np.sin(np.arange(144, dtype="float32")).reshape(24, 6)
        history = trainer.fit(x, x[:, :3].argmax(1), epochs, 8, checkpoint_dir=checkpoint_dir, verbose=0)
        return model, history["loss"]

    shutil.copytree(STORED_DIRECTORY / version / "mirrored-checkpoints", tmp_path, dirs_exist_ok=True)
    model, expected_losses = fit_model(4)
    expected_weights = model.get_weights()
    assert loops.restore_weights(model, tmp_path) == 6
    stored_kernel_sum = model.get_weights()[2].sum()
    assert stored_kernel_sum == pytest.approx(-4.725921, abs=1e-5)
    model, losses = fit_model(4, tmp_path)
    np.testing.assert_allclose(losses, expected_losses, rtol=1e-5)
    for actual, expected in zip(model.get_weights(), expected_weights, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
