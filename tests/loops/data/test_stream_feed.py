"""Epochs of a fixed number of steps, over each type of data source."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

from fusetape import layers, loops

X = np.arange(10, dtype="float32")[:, None]
BATCHES = [(X[start : start + 4], -X[start : start + 4]) for start in (0, 4, 8)]


class BatchDataset(keras.utils.PyDataset):
    def __len__(self):
        return len(BATCHES)

    def __getitem__(self, index):
        return BATCHES[index]


def generate_in_reused_buffer():
    buffer = np.empty((4, 1), "float32")
    for x, _ in itertools.cycle(BATCHES):
        buffer[: len(x)] = x
        yield buffer[: len(x)], -buffer[: len(x)]


SOURCES = {
    "arrays": lambda: {"x": X, "y": -X, "batch_size": 4},
    "dataset": lambda: {"x": tf.data.Dataset.from_tensor_slices((X, -X)).batch(4)},
    "infinite_dataset": lambda: {"x": tf.data.Dataset.from_tensor_slices((X, -X)).batch(4).repeat()},
    "generator": lambda: {"x": generate_in_reused_buffer()},
    "py_dataset": lambda: {"x": BatchDataset()},
}


@pytest.mark.slow
@pytest.mark.parametrize("source", SOURCES)
def test_steps_per_epoch_continues_across_epochs_and_resumes(source, tmp_path):
    def fit_model(epochs):
        dense = layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        trainer = loops.Trainer(dense, "mse", keras.optimizers.SGD(0.001), jit_compile=False)
        history = trainer.fit(
            **SOURCES[source](),
            epochs=epochs,
            steps_per_epoch=2,
            shuffle=False,
            validation_data=generate_in_reused_buffer(),
            validation_steps=3,
            checkpoint_dir=tmp_path,
        )
        return dense.kernel.numpy().item(), history["val_loss"]

    expected_weight = 0.0
    for x, y in itertools.islice(itertools.cycle(BATCHES), 8):
        expected_weight -= 0.001 * np.mean(2 * (expected_weight * x - y) * x)
    fit_model(1)
    weight, validation_losses = fit_model(4)
    assert weight == pytest.approx(expected_weight)
    assert len(validation_losses) == 4
    assert validation_losses[-1] == pytest.approx(np.mean((weight * X + X) ** 2))


def test_generator_is_not_read_past_last_step_and_raises_when_exhausted():
    batches = (np.full(2, value) for value in range(7))
    loop = loops.Loop(tf.reduce_max, jit_compile=False)
    assert loop.run(batches, steps=4, report_every=2, verbose=0)["loss"] == [0.5, 2.5]
    with pytest.raises(ValueError, match="ran out"):
        loop.run(batches, steps=9, report_every=3, verbose=0)
    assert loop.history["loss"] == [5]


def test_predictor_accepts_batches_with_targets():
    predictor = loops.Predictor(layers.Activation("relu"), jit_compile=False)
    for source in (BatchDataset(), iter(BATCHES)):
        np.testing.assert_array_equal(predictor(source), X)
