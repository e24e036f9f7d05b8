import itertools

import numpy as np
import pytest
import tensorflow as tf

from fusetape import kernels

SIZE = 200_000


def sample_keep_mask(seed, rate=0.5):
    return kernels.dropout(tf.ones(SIZE), rate, seed).numpy() > 0


def compute_correlation_z_score(a, b):
    """Returns the absolute correlation, in standard deviations of that of independent masks."""
    return abs(np.corrcoef(a, b)[0, 1]) * np.sqrt(len(a))


@pytest.mark.parametrize("rate", [0.0, 0.01, 0.2, 0.9, 1.0])
def test_drops_at_rate_and_rescales(rate):
    y = kernels.dropout(tf.ones(SIZE), rate, [1, 2]).numpy()
    assert abs(np.mean(y == 0) - rate) <= 4 * np.sqrt(rate * (1 - rate) / SIZE)
    np.testing.assert_allclose(y[y > 0] * (1 - rate), 1, rtol=1e-6)


def test_gradient_uses_same_mask_in_every_execution_mode(execution_mode):
    @execution_mode
    def compute_gradient(x, seed):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = kernels.dropout(x, 0.5, seed)
        return tape.gradient(y, x)

    gradient = compute_gradient(tf.ones(SIZE), tf.constant([3, -4]))
    np.testing.assert_array_equal(gradient, 2 * sample_keep_mask([3, -4]))


def test_masks_are_independent_across_steps_layers_and_seeds():
    seeds = [*itertools.product(range(3), range(4)), (2**32, 0)]
    masks = [sample_keep_mask(list(seed)) for seed in seeds]
    assert max(compute_correlation_z_score(a, b) for a, b in itertools.combinations(masks, 2)) < 4


def test_masks_have_no_autocorrelation_or_cross_correlation_at_any_lag():
    a, b = (np.fft.rfft(2.0 * sample_keep_mask([0, step]) - 1) for step in (0, 1))
    assert np.abs(np.fft.irfft(a * a.conj())[1:]).max() / np.sqrt(SIZE) < 6
    assert np.abs(np.fft.irfft(a * b.conj())).max() / np.sqrt(SIZE) < 6


def test_noise_shape_broadcasts_mask():
    y = kernels.dropout(tf.ones((8, 5, 9)), 0.5, 0, noise_shape=(None, 1, 9)).numpy()
    assert (y == y[:, :1]).all()
    assert not (y == y[:1]).all()


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match="between 0 and 1"):
        kernels.dropout([1.0], 1.5, 0)
    with pytest.raises(TypeError, match="integer seed"):
        kernels.dropout([1.0], 0.5, 0.5)
