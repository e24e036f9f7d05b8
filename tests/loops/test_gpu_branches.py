"""Runs the code paths for a GPU on the CPU, and compares them with eager TensorFlow."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from fusetape import kernels, layers, loops
from fusetape.kernels.xla import hardware
from fusetape.loops.data import array_buffers, array_feed


@pytest.fixture(autouse=True)
def _simulate_gpu(monkeypatch):
    monkeypatch.setattr(hardware, "uses_gpu", lambda: True)


def test_arrays_are_copied_and_not_shared():
    array = array_buffers.allocate_aligned((4, 16), np.dtype("float32"))
    array[:] = 1
    flat = array_buffers.to_tensor_zero_copy(array, allow_offset=True)
    array[:] = 2
    assert flat.offset == 0 and flat.tensor.numpy().tolist() == [1] * 64


def test_arrays_too_large_for_the_device_stream_with_the_same_result(rng, monkeypatch):
    x = rng.normal(size=(200_000, 2))
    sizes = []
    to_tensor_zero_copy = array_buffers.to_tensor_zero_copy

    def record_size(array, allow_offset):
        sizes.append(len(array))
        return to_tensor_zero_copy(array, allow_offset)

    def run_loop():
        return loops.Loop(lambda x: x[0], seed=0).run(x, batch_size=1000, verbose=0)

    expected = run_loop()
    monkeypatch.setattr(array_feed, "MAX_DEVICE_BYTES", x.nbytes - 1)
    monkeypatch.setattr(array_buffers, "_ZERO_COPY_THRESHOLD", 0)
    monkeypatch.setattr(array_buffers, "to_tensor_zero_copy", record_size)
    assert run_loop() == expected
    assert 0 < max(sizes) < len(x) / 2


def test_half_floats_are_multiplied_without_a_cast(rng):
    x, kernel = (tf.constant(rng.normal(size=shape), tf.bfloat16) for shape in [(8, 6), (6, 5)])

    def compute_gradient(x, kernel):
        with tf.GradientTape() as tape:
            tape.watch(kernel)
            y = kernels.dense(x, kernel, activation="tanh")
        return tf.cast(tape.gradient(y, kernel), tf.float32)

    compiled = tf.function(compute_gradient, jit_compile=True)
    x64 = x.numpy().astype(float)
    kernel64 = kernel.numpy().astype(float)
    np.testing.assert_allclose(compiled(x, kernel), x64.T @ np.cosh(x64 @ kernel64) ** -2, atol=0.05)
    assert "bf16[6,8]" in compiled.experimental_get_compiler_ir(x, kernel)("hlo")


@pytest.mark.slow
def test_a_3d_convolution_stays_under_xla_with_its_checks_and_trains_as_eagerly(rng):
    ids = rng.integers(9, size=(10, 3, 3, 3))
    y = rng.normal(size=10)

    def train_model(**options):
        keras.utils.set_random_seed(0)
        stack = [keras.layers.Embedding(9, 2), keras.layers.Conv3D(2, 2), layers.Flatten(), layers.Dense(1)]
        trainer = loops.Trainer(layers.Sequential(stack), "mse", seed=0, **options)
        trainer.fit(ids, y, epochs=2, batch_size=5, verbose=0)
        return trainer

    trainer = train_model()
    assert trainer.jit_compiled
    np.testing.assert_allclose(trainer.predict(ids), train_model(run_eagerly=True).predict(ids), atol=1e-5)
    with pytest.raises(ValueError, match="out of range"):
        trainer.fit(ids + 9, y, batch_size=5, verbose=0)


@pytest.mark.parametrize("jit_compile", ["auto", False])
def test_indices_are_checked_outside_xla_too(jit_compile):
    """A GPU kernel would return 0, so the message must be that of fusetape's check."""
    loop = loops.Loop(lambda ids: tf.gather([1.0, 2.0], ids[ids > 0]), jit_compile=jit_compile)
    assert loop.run([0, 1], verbose=0) == {"loss": [2]}
    with pytest.raises(ValueError, match="The index 5 is out of range for a size of 2"):
        loop.run([0, 5], verbose=0)
