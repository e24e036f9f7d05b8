"""The soft-DTW loss as a native op. It recovers a pulse from randomly shifted copies, which MSE would blur.

Soft-DTW is by Marco Cuturi and Mathieu Blondel, "Soft-DTW: a Differentiable Loss Function for Time-Series".
"""

import keras
import numpy as np
import tensorflow as tf

from fusetape import kernels, loops
from fusetape.kernels.native.vector_math import exp, frexp, ldexp

Pair = tuple[np.ndarray, np.ndarray]
# A row of the table, as the mantissas and the exponents of its cells. It is flat, with the batch innermost.
Row = Pair


def drop_first_column(row: Row, batch_size: int) -> Row:
    return row[0][batch_size:], row[1][batch_size:]


def update_row(costs: np.ndarray, diagonal: Row, above: Row, left: Row, cells: Row, weights: Pair) -> None:
    """Sets each cell to exp(−cost) times the sum of its three predecessors, and saves their shares of it."""
    ln2 = costs.dtype.type(np.log(2))
    log2_e = costs.dtype.type(np.log2(np.e))
    min_power = costs.dtype.type(-1e30)  # an infinite cost excludes a cell, and must not give inf − inf
    for k in range(len(costs)):
        power = max(-costs[k] * log2_e, min_power)
        factor = exp((power - np.rint(power)) * ln2)  # exp(−cost) = factor · 2^rint(power)
        exponent = max(diagonal[1][k], above[1][k], left[1][k])
        above_term = ldexp(above[0][k], above[1][k] - exponent)
        left_term = ldexp(left[0][k], left[1][k] - exponent)
        term_sum = ldexp(diagonal[0][k], diagonal[1][k] - exponent) + above_term + left_term
        mantissa, shift = frexp(term_sum * factor)
        weights[0][k] = above_term / term_sum
        weights[1][k] = left_term / term_sum
        cells[0][k] = mantissa
        cells[1][k] = exponent + np.rint(power) + shift


def align_forward(costs: np.ndarray, distances: np.ndarray, weights: np.ndarray) -> None:
    """Sums exp(−cost) over all paths through `costs`, of shape (rows, columns, batch), and takes −log of it.

    The sums would underflow, so each is stored as mantissa · 2^exponent. That needs one exp for each cell,
    where a softmin needs three and a log.
    """
    row_count, column_count, batch_size = costs.shape
    size = (column_count + 1) * batch_size
    previous = np.ones(size, costs.dtype), np.full(size, -np.inf, costs.dtype)
    current = previous[0].copy(), previous[1].copy()
    previous[1][:batch_size] = 0
    for i in range(row_count):
        current[1][:batch_size] = -np.inf
        above = drop_first_column(previous, batch_size)
        cells = drop_first_column(current, batch_size)
        update_row(costs[i].ravel(), previous, above, current, cells, (weights[i, 0], weights[i, 1]))
        previous, current = current, previous
    for n in range(-batch_size, 0):
        distances[n] = -np.log(previous[0][n]) - np.log(2) * previous[1][n]


def align_backward(upstream: np.ndarray, weights: np.ndarray, gradient: np.ndarray) -> None:
    """Each cell passes its gradient on to its three predecessors, in proportion to their weights."""
    row_count, column_count, batch_size = gradient.shape
    size = column_count * batch_size
    from_below = np.zeros(size, gradient.dtype)
    to_above = np.zeros(size, gradient.dtype)
    to_left = np.zeros(size + batch_size, gradient.dtype)
    to_diagonal = np.zeros(size + batch_size, gradient.dtype)
    for n in range(-batch_size, 0):
        from_below[n] = upstream[n]
    for i in range(row_count - 1, -1, -1):
        row = gradient[i].ravel()
        for k in range(size - 1, -1, -1):
            total = from_below[k] + to_left[k + batch_size]
            above_share = total * weights[i, 0, k]
            left_share = total * weights[i, 1, k]
            row[k] = total
            to_left[k] = left_share
            to_diagonal[k] = total - above_share - left_share
            to_above[k] = above_share + to_diagonal[k + batch_size]
        from_below, to_above = to_above, from_below


def get_forward_specs(costs: tf.TensorSpec) -> tuple[tf.TensorSpec, tf.TensorSpec]:
    row_count, column_count, batch_size = costs.shape
    weights_shape = row_count, 2, column_count * batch_size
    return tf.TensorSpec([batch_size], costs.dtype), tf.TensorSpec(weights_shape, costs.dtype)


def get_backward_spec(upstream: tf.TensorSpec, weights: tf.TensorSpec) -> tf.TensorSpec:
    row_count, _, row_size = weights.shape
    (batch_size,) = upstream.shape
    return tf.TensorSpec([row_count, row_size // batch_size, batch_size], upstream.dtype)


align_gradient = kernels.native_op(align_backward, get_backward_spec)
align = kernels.native_op(
    align_forward,
    get_forward_specs,
    backward=lambda upstream, costs, *, saved: align_gradient(upstream, *saved),
    saved_count=1,
)


def soft_dtw(x: tf.Tensor, y: tf.Tensor, gamma: float = 0.01) -> tf.Tensor:
    """Returns the soft-DTW distance of each pair of series in `x` and `y`, of shape (batch, time)."""
    costs = tf.square(tf.transpose(x)[:, None] - tf.transpose(y)[None])
    return gamma * align(costs / gamma)


def fit_barycenter(epochs: int = 30, length: int = 48) -> tuple[np.ndarray, np.ndarray]:
    """Returns the soft-DTW barycenter and the mean of pulses of height 1 at random positions."""
    centers = np.random.default_rng(0).uniform(12, length - 12, size=(256, 1))
    pulses = np.exp(-((np.arange(length) - centers) ** 2) / 8)
    barycenter = tf.Variable(pulses.mean(0), dtype=tf.float32)
    optimizer = keras.optimizers.Adam(0.01)

    def train_step(series: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(soft_dtw(barycenter[None], series))
        optimizer.apply([tape.gradient(loss, barycenter)], [barycenter])
        return loss

    loops.Loop(train_step, [barycenter, optimizer], seed=0).run(pulses, epochs)
    return barycenter.numpy(), pulses.mean(0)


if __name__ == "__main__":
    barycenter, mean = fit_barycenter()
    print(f"Peak of the soft-DTW barycenter: {barycenter.max():.2f}, of the mean: {mean.max():.2f}")
