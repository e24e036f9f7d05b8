import keras
import numpy as np
import pytest

from fusetape import layers, loops


def train_on_linear_regimes(top_k, seed):
    """Trains four linear experts on four clusters, each with its own linear target.

    Returns:
        The purity of the routing, the smallest fraction of examples of any expert, and the relative error.
    """
    rng = np.random.default_rng(seed)
    regimes = rng.integers(4, size=2048)
    x = rng.normal(size=(2048, 6)) + 5 * np.eye(6)[regimes]
    x -= x.mean(0)
    y = np.einsum("ni,nio->no", x, rng.normal(size=(4, 6, 3))[regimes])
    model = layers.MixtureOfExperts([layers.Dense(3) for _ in range(4)], top_k)
    trainer = loops.Trainer(model, "mse", keras.optimizers.Adam(0.01), seed=seed)
    trainer.fit(x, y, epochs=60, batch_size=128, verbose=0)
    experts = np.argmax(x @ model.router_kernel.numpy() + model.router_bias.numpy(), 1)
    fractions = np.eye(4)[experts].T @ np.eye(4)[regimes] / len(x)  # by expert and regime
    return fractions.max(1).sum(), fractions.sum(1).min(), np.mean(np.square(model(x) - y)) / y.var()


@pytest.mark.parametrize("top_k", [1, 2])
def test_router_separates_linear_regimes_and_uses_every_expert(top_k):
    # Use the median, because some initializations converge with two regimes in one expert.
    results = [train_on_linear_regimes(top_k, seed) for seed in range(2, 5)]
    purity, min_expert_fraction, relative_error = np.median(results, 0)
    assert purity > 0.95
    assert min_expert_fraction > 0.15
    assert relative_error < 0.02
