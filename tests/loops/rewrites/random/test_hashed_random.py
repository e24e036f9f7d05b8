"""Statistical tests of the samples from the hash."""

import itertools
import math

import keras
import numpy as np
import pytest
import tensorflow as tf

from fusetape import loops
from fusetape.loops.rewrites.random import philox

SAMPLE_COUNT = 100_000
erf = np.vectorize(math.erf)
# Each random op, with its cumulative distribution function.
DISTRIBUTIONS = {
    "uniform": (tf.random.uniform, lambda x: x),
    "normal": (tf.random.normal, lambda x: (1 + erf(x / 2**0.5)) / 2),
    "truncated_normal": (tf.random.truncated_normal, lambda x: (1 + erf(x / 2**0.5) / math.erf(2**0.5)) / 2),
}


def compute_correlation_z_score(a, b):
    """Returns the absolute correlation in standard deviations of that of independent samples."""
    return abs(np.corrcoef(a, b)[0, 1]) * len(a) ** 0.5


def compute_max_z_score(samples):
    return max(compute_correlation_z_score(a, b) for a, b in itertools.combinations(samples, 2))


@pytest.mark.fast_cases("*-float32", "uniform-float64")
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_float_samples_follow_distribution(rewrite_function, distribution, dtype):
    random_op, compute_cdf = DISTRIBUTIONS[distribution]
    dtype = tf.as_dtype(dtype)
    rewritten = rewrite_function(lambda: random_op([SAMPLE_COUNT], dtype=dtype))
    assert not any("Random" in op or "Normal" in op for op in rewritten.op_types)
    (samples,), _ = rewritten()
    assert samples.dtype == dtype.as_numpy_dtype
    assert np.isfinite(samples.astype(float)).all()
    if distribution == "uniform":
        assert 0 <= samples.min() <= samples.max() < 1

    # The Kolmogorov-Smirnov test at a significance level of 0.001.
    critical_value = 1.95 / SAMPLE_COUNT**0.5
    if dtype.size == 2:
        critical_value += 0.008  # for rounding to half precision
    quantiles = compute_cdf(np.sort(samples.astype(float)))
    assert np.abs(quantiles - np.arange(SAMPLE_COUNT) / SAMPLE_COUNT).max() < critical_value


@pytest.mark.fast_cases("int32")
@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [(-3, 4, tf.int32), (0, 2, tf.int32), (-(2**62), 2**62, tf.int64)],
    ids=["int32", "binary", "int64"],
)
def test_integer_samples_are_uniform(rewrite_function, low, high, dtype):
    def sample_integers(seed):
        stateful_samples = tf.random.uniform([SAMPLE_COUNT], low, high, dtype)
        return stateful_samples, tf.random.stateless_uniform([SAMPLE_COUNT], seed, low, high, dtype)

    bin_count = min(high - low, 8)
    expected_count = SAMPLE_COUNT / bin_count
    outputs, _ = rewrite_function(sample_integers, [1, 2])()
    for samples in outputs:
        assert low <= samples.min() <= samples.max() < high
        interval_counts, _ = np.histogram(samples, bin_count, (low, high))
        for counts in interval_counts, np.bincount(samples % bin_count):
            assert np.abs(counts - expected_count).max() < 4 * expected_count**0.5


@pytest.mark.slow
def test_samples_are_independent_across_steps_ops_seeds_iterations_and_elements(rewrite_function):
    def sample_vectors(seed):
        loop_samples = tf.map_fn(lambda _: tf.random.normal([SAMPLE_COUNT]), tf.zeros(2))
        stateless_samples = [
            tf.random.stateless_normal([SAMPLE_COUNT], seed + offset) for offset in ([0, 1], [1, 0])
        ]
        stateful_samples = [tf.random.normal([SAMPLE_COUNT]), tf.random.normal([SAMPLE_COUNT], seed=1)]
        return [*stateful_samples, *tf.unstack(loop_samples), *stateless_samples]

    first_run = rewrite_function(sample_vectors, [0, 0], seed=0)
    second_run = rewrite_function(sample_vectors, [0, 0], seed=1)
    samples = [*first_run()[0], *first_run([0, 2])[0], *second_run([5, 5])[0]]
    assert compute_max_z_score(samples) < 4.2
    for lag in 1, 2, 3, 128, 784:
        assert compute_correlation_z_score(samples[0][lag:], samples[0][:-lag]) < 4


def test_keras_layer_samples_are_hashed_and_independent(monkeypatch):
    monkeypatch.setattr(philox, "_generate_bits", None)  # fails if the Philox rule applies
    noise_layers = [keras.layers.GaussianNoise(1.0, seed=seed) for seed in (1, 2)]

    def sample_noise():
        return [layer(tf.zeros(SAMPLE_COUNT), training=True) for layer in noise_layers]

    loop = loops.Loop(sample_noise, noise_layers)
    samples = [*loop.run_step(), *loop.run_step()]
    assert compute_max_z_score(samples) < 4
    np.testing.assert_allclose(np.std(samples, 1), 1, atol=0.01)
