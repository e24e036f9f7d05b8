"""A selective-scan sequence layer, whose recurrence is a native op. It learns to recall a marked value."""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from fusetape import kernels, layers, loops


def scan_forward(decay: np.ndarray, x: np.ndarray, states: np.ndarray) -> None:
    """states[t] = decay[t] · states[t − 1] + x[t], on arrays of shape (batch, time, channels)."""
    batch_size, length, width = x.shape
    for n in range(batch_size):
        state = np.zeros(width, x.dtype)
        for t in range(length):
            for c in range(width):
                state[c] = decay[n, t, c] * state[c] + x[n, t, c]
                states[n, t, c] = state[c]


def scan_backward(
    upstream: np.ndarray, decay: np.ndarray, states: np.ndarray, d_decay: np.ndarray, d_x: np.ndarray
) -> None:
    """The same recurrence in reverse time. Every index descends, so that the processor can prefetch."""
    batch_size, length, width = states.shape
    for n in range(batch_size - 1, -1, -1):
        carry = np.zeros(width, states.dtype)
        for t in range(length - 1, -1, -1):
            for c in range(width - 1, -1, -1):
                gradient = upstream[n, t, c] + carry[c]
                d_x[n, t, c] = gradient
                carry[c] = gradient * decay[n, t, c]
                if t > 0:
                    d_decay[n, t, c] = gradient * states[n, t - 1, c]


def create_scan(parallel: bool) -> Callable[..., tf.Tensor]:
    """Returns the op. With `parallel`, the sequences of a batch are split over XLA's threads."""
    compute_gradients = kernels.native_op(scan_backward, lambda _, decay, y: (decay, y), parallel=parallel)
    return kernels.native_op(
        scan_forward,
        output_specs=lambda decay, x: x,
        backward=lambda upstream, decay, x, *, outputs: compute_gradients(upstream, decay, outputs),
        parallel=parallel,
    )


selective_scan = create_scan(parallel=True)


class SelectiveScan(layers.Layer):
    """A linear recurrence in which each input decides how much of the state it overwrites."""

    def __init__(self, units: int) -> None:
        super().__init__()
        self.units = units
        self.decay = layers.Dense(units, "sigmoid", bias_initializer=keras.initializers.Constant(3.0))
        self.candidate = layers.Dense(units)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        decay = self.decay(x)
        return selective_scan(decay, (1 - decay) * self.candidate(x))


def get_last_step(states: tf.Tensor) -> tf.Tensor:
    return states[:, -1]


def train_model(epochs: int = 30, length: int = 64) -> float:
    """Returns the validation error of recalling the one marked value of a sequence. Guessing gives 1."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(2048, length))
    marks = np.eye(length)[rng.integers(length, size=len(values))]
    x = np.stack([values, marks], -1)
    y = np.sum(values * marks, 1)
    model = layers.Sequential([SelectiveScan(16), get_last_step, layers.Dense(1)])
    trainer = loops.Trainer(model, "mse", keras.optimizers.Adam(0.03), seed=0)
    history = trainer.fit(x[256:], y[256:], epochs, validation_data=(x[:256], y[:256]))
    return history["val_loss"][-1]


if __name__ == "__main__":
    print(f"Validation MSE: {train_model():.4f}")
