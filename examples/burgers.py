"""Solves Burgers' equation, u_t + u u_x = ν u_xx, with a physics-informed neural network in float64.

A custom training loop with nested `GradientTape`s runs Adam, and `loops.lbfgs` then refines the result.
"""

import keras
import numpy as np
import tensorflow as tf
from absl import flags
from matplotlib.figure import Figure
from scipy.stats import qmc

from fusetape import layers, loops, scripts

LBFGS_STEPS = flags.DEFINE_integer("lbfgs_steps", 12_000, "Iterations of L-BFGS, after the --steps of Adam.")
POINT_COUNT = flags.DEFINE_integer("point_count", 2000, "Number of quasi-random collocation points.")
VISCOSITY = 0.01 / np.pi


class Solution(layers.Layer):
    """u(x, t). It satisfies u(x, 0) = −sin πx and u(±1, t) = 0 exactly, so the loss needs no such terms."""

    def __init__(self) -> None:
        super().__init__(dtype="float64")
        hidden_layers = [layers.Dense(20, "tanh", dtype="float64") for _ in range(3)]
        self.network = layers.Sequential([*hidden_layers, layers.Dense(1, dtype="float64")], dtype="float64")

    def call(self, x_and_t: tf.Tensor) -> tf.Tensor:
        x, t = x_and_t
        # The tanh and asinh features resolve the shock that forms at x = 0.
        features = tf.stack([x, tf.tanh(x / 0.01), tf.asinh(x / 0.01) / 2.5, 2 * t - 1], axis=1)
        return t * (1 - x * x) * self.network(features)[:, 0] - tf.sin(np.pi * x)


def compute_loss(model: Solution, x: tf.Tensor, t: tf.Tensor) -> tf.Tensor:
    """Returns the weighted mean squared residual of the equation at the collocation points (x, t)."""
    with tf.GradientTape() as outer_tape:
        outer_tape.watch(x)
        with tf.GradientTape() as inner_tape:
            inner_tape.watch([x, t])
            u = model([x, t])
        u_x, u_t = inner_tape.gradient(u, [x, t])
    u_xx = outer_tape.gradient(u_x, x)
    residual = u_t + u * u_x - VISCOSITY * u_xx
    # Without these weights, the large residuals near the shock would dominate the loss.
    weights = tf.abs(x) + 0.03
    return tf.reduce_mean(tf.square(residual * weights))


def build_experiment() -> scripts.Experiment:
    model = Solution()
    optimizer = keras.optimizers.Adam(3e-3)
    uniform_x, t = qmc.Halton(2, rng=flags.FLAGS.seed).random(POINT_COUNT.value).T
    x = 0.03 * np.sinh((2 * uniform_x - 1) * np.arcsinh(1 / 0.03))  # in [−1, 1], and densest near 0

    def train_step(x: tf.Tensor, t: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = compute_loss(model, x, t)
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply(gradients, model.trainable_variables)
        return loss

    def refine_and_plot() -> None:
        loops.lbfgs(lambda: compute_loss(model, tf.constant(x), tf.constant(t)), model, LBFGS_STEPS.value)
        plot_solution(model)

    data = loops.Sample((x, t), flags.FLAGS.batch_size)
    return scripts.Experiment(
        model, train_step, data, optimizer, finish=refine_and_plot, evaluate=lambda: compute_error(model)
    )


def compute_exact_solution(x: np.ndarray, t: np.ndarray) -> np.ndarray:
    """Evaluates the Cole–Hopf solution by Gauss–Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(200)
    phase = np.pi * (x[:, None] - np.sqrt(4 * VISCOSITY * t[:, None]) * nodes)
    integrand = weights * np.exp(-np.cos(phase) / (2 * np.pi * VISCOSITY))
    return np.asarray(-(np.sin(phase) * integrand).sum(axis=1) / integrand.sum(axis=1))


def compute_error(model: Solution) -> dict[str, float]:
    """Returns the relative L2 error on a grid of 256 × 100 points."""
    x_grid, t_grid = np.meshgrid(np.linspace(-1, 1, 256), np.linspace(0, 1, 100))
    x = x_grid.ravel()
    t = t_grid.ravel()
    expected = compute_exact_solution(x, t)
    return {"relative_error": float(np.linalg.norm(model([x, t]) - expected) / np.linalg.norm(expected))}


def plot_solution(model: Solution, path: str = "burgers.png") -> None:
    """Saves a plot of the model and the exact solution at three times."""
    x = np.linspace(-1, 1, 801)
    figure = Figure(figsize=(10, 3), layout="constrained")
    for axes, time in zip(figure.subplots(1, 3, sharey=True), (0.25, 0.5, 1.0), strict=True):
        t = np.full_like(x, time)
        axes.plot(x, compute_exact_solution(x, t), linewidth=4, alpha=0.4, label="exact")
        axes.plot(x, model([x, t]), "k--", linewidth=1, label="network")
        axes.set(xlabel="x", title=f"t = {time}")
    axes.legend()
    figure.savefig(path)


if __name__ == "__main__":
    scripts.run_app(build_experiment, steps=2000, batch_size=256, out="burgers_run")
