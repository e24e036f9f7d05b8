"""A resumed run ends with the same result as an uninterrupted one."""

import itertools
import json
import signal
import zipfile

import numpy as np
import pytest
import tensorflow as tf

from fusetape import layers, loops
from fusetape.loops.checkpoints.manager import CheckpointManager
from fusetape.loops.data import chunks

X = np.sin(np.arange(600.0)).reshape(100, 6)
Y = X[:, :3].argmax(1)
BATCH_SIZE = 10


def build_trainer():
    model = layers.Sequential([layers.Dense(4, "tanh"), layers.Dropout(0.2), layers.Dense(3, "softmax")])
    return loops.Trainer(model, "sparse_categorical_crossentropy", "adam", ["accuracy"], seed=0)


def train_model(directory, epochs, **options):
    trainer = build_trainer()
    history = trainer.fit(X, Y, epochs, BATCH_SIZE, checkpoint_dir=directory, verbose=0, **options)
    return history, trainer.model.get_weights()


@pytest.mark.slow
def test_resume_restores_early_stopping(tmp_path):
    def train_with_early_stopping(directory, epochs):
        callbacks = [loops.EarlyStopping(patience=4, min_delta=1)]
        return train_model(directory, epochs, validation_data=(X, (Y + 1) % 3), callbacks=callbacks)

    expected = train_with_early_stopping(None, 30)
    train_with_early_stopping(tmp_path, 3)
    for _ in range(2):
        np.testing.assert_equal(train_with_early_stopping(tmp_path, 30), expected)
    expected_history, _ = expected
    assert len(expected_history["loss"]) == 5


def test_resume_restores_captured_variable_and_dataset_shuffle(tmp_path):
    def compute_total(directory, epochs):
        total = tf.Variable(0.0)
        dataset = tf.data.Dataset.from_tensor_slices(np.arange(8.0)).shuffle(8, seed=1).batch(1)
        loop = loops.Loop(lambda x: total.assign(total / 2 + x[0]), seed=0)
        loop.run(dataset, epochs, checkpoint_dir=directory)
        return float(total)

    compute_total(tmp_path, 2)
    assert compute_total(tmp_path, 3) == compute_total(None, 3)


def test_finished_run_logs_notice_and_rejects_fewer_epochs(tmp_path, caplog):
    def run_epochs(epochs):
        count = tf.Variable(0.0)
        loop = loops.Loop(lambda x: count.assign_add(1.0), [count], jit_compile=False)
        return loop.run(np.ones(2), epochs, checkpoint_dir=tmp_path, verbose=0)

    assert run_epochs(3) == run_epochs(3) == {"loss": [1, 2, 3]}
    assert "already finished" in caplog.text
    with pytest.raises(ValueError, match="already past epoch 2"):
        run_epochs(2)


@pytest.mark.slow
@pytest.mark.parametrize("reuse_trainer", [False, True])
def test_resume_restores_model_settings_changed_by_callback(reuse_trainer, tmp_path):
    def change_settings(report):
        if report.epoch == 1:
            model, optimizer = report.state
            model.layers[1].rate = 0.5
            model.layers[0].trainable = False
            optimizer.learning_rate = 0.1

    def fit_model(trainer, directory, epochs):
        return trainer.fit(X, Y, epochs, 50, callbacks=[change_settings], checkpoint_dir=directory, verbose=0)

    trainer = build_trainer()
    fit_model(trainer, tmp_path, 2)
    if not reuse_trainer:
        trainer = build_trainer()
    assert fit_model(trainer, tmp_path, 4) == fit_model(build_trainer(), None, 4)


def test_resume_restores_closure_value_changed_by_callback(tmp_path):
    def run_epochs(epochs):
        config = {"scale": 1.0}

        def change_scale(report):
            if report.epoch == 1:
                config["scale"] = 3.0

        loop = loops.Loop(lambda x: x * config["scale"], jit_compile=False)
        return loop.run(np.ones(1), epochs, callbacks=[change_scale], checkpoint_dir=tmp_path, verbose=0)

    run_epochs(2)
    assert run_epochs(3)["loss"] == [1, 3, 3]


def test_sigint_within_epoch_saves_checkpoint(tmp_path, monkeypatch):
    safe_point_count = itertools.count(1)

    def interrupt_after_step_13(manager):
        if next(safe_point_count) == 13:
            signal.raise_signal(signal.SIGINT)
        return False

    expected = train_model(None, 3)
    with monkeypatch.context() as patch:
        patch.setattr(chunks, "_ROWS_PER_CHUNK", BATCH_SIZE)  # so that each call runs one step
        patch.setattr(CheckpointManager, "is_due", interrupt_after_step_13)
        with pytest.raises(KeyboardInterrupt):
            train_model(tmp_path, 3)
    (checkpoint_path,) = tmp_path.glob("checkpoint-*")
    with zipfile.ZipFile(checkpoint_path) as archive:
        manifest = json.loads(archive.read("manifest.json"))
    assert manifest["position"]["total_steps"] == 13
    np.testing.assert_equal(train_model(tmp_path, 3), expected)
