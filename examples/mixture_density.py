"""A mixture density network for a target that has several values per input, as a complete training script.

python examples/mixture_density.py [train|evaluate|predict|export] [--flag=value ...]
"""

import keras
import numpy as np
import tensorflow as tf
from absl import flags

from fusetape import scripts

COMPONENTS = flags.DEFINE_integer("components", 5, "Number of Gaussians in the mixture.")


class MixtureDensity(tf.Module):
    """Maps x to the logit, mean and log standard deviation of each component of p(y | x)."""

    def __init__(self, component_count: int, width: int = 32) -> None:
        super().__init__()
        self.hidden_kernel = tf.Variable(tf.random.normal((1, width), stddev=3))
        self.hidden_bias = tf.Variable(tf.random.normal((width,)))
        self.output_kernel = tf.Variable(tf.random.normal((width, 3 * component_count), stddev=0.1))

    def __call__(self, x: tf.Tensor) -> list[tf.Tensor]:
        features = tf.tanh(x @ self.hidden_kernel + self.hidden_bias)
        return tf.split(features @ self.output_kernel, 3, axis=1)

    def compute_loss(self, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        """Returns the mean negative log-likelihood."""
        logits, means, log_scales = self(x)
        log_densities = -(((y - means) / tf.exp(log_scales)) ** 2 + np.log(2 * np.pi)) / 2 - log_scales
        return -tf.reduce_mean(tf.reduce_logsumexp(tf.nn.log_softmax(logits) + log_densities, axis=1))


def generate_data(seed: int, example_count: int = 2048) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    y = rng.uniform(-1, 1, (example_count, 1))
    x = y + 0.6 * np.sin(np.pi * 2 * y) + rng.normal(0, 0.05, y.shape)
    return x.astype("float32"), y.astype("float32")


def build_experiment() -> scripts.Experiment:
    model = MixtureDensity(COMPONENTS.value)
    optimizer = keras.optimizers.Adam(0.01)

    def train_step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = model.compute_loss(x, y)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    data, test = generate_data(seed=0), generate_data(seed=1)
    return scripts.Experiment(model, train_step, data, optimizer, evaluate=lambda: model.compute_loss(*test))


if __name__ == "__main__":
    scripts.run_app(build_experiment, epochs=200, batch_size=128)
