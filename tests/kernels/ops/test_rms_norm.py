import numpy as np
import pytest
import tensorflow as tf

from fusetape import kernels


@pytest.mark.fast_cases("xla-*")
@pytest.mark.parametrize(
    ("dtype", "rtol"), [(tf.float64, 1e-9), (tf.float16, 0.01)], ids=["float64", "float16"]
)
def test_output_and_gradients_match_numpy(dtype, rtol, execution_mode, rng):
    x = rng.normal(size=(3, 5, 7)) * 300  # the squares overflow float16
    scale = rng.normal(size=7)

    @execution_mode
    def compute_output_and_gradients(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            y = kernels.rms_norm(*inputs)
        return y, *tape.gradient(y, inputs)

    rms = np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-6)
    x_gradient = (scale - x * np.mean(x * scale, -1, keepdims=True) / rms**2) / rms
    scale_gradient = np.sum(x / rms, (0, 1))
    results = compute_output_and_gradients(tf.constant(x, dtype), tf.constant(scale))
    assert results[0].dtype == dtype
    for actual, expected in zip(results, (x / rms * scale, x_gradient, scale_gradient), strict=True):
        np.testing.assert_allclose(actual, expected, atol=rtol * np.abs(expected).max())
