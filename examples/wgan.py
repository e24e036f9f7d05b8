"""A Wasserstein GAN with gradient penalty (WGAN-GP) on MNIST, as a custom training loop.

One compiled step runs five critic updates and one generator update, with a separate optimizer for each.
"""

import keras
import mnist
import numpy as np
import tensorflow as tf
from matplotlib.image import imsave

from fusetape import layers, loops, scripts

LATENT_SIZE = 32
BATCH_SIZE = 64
CRITIC_STEPS = 5
PENALTY_WEIGHT = 10


def build_network(activation: str, units: int, output_activation: str | None = None) -> layers.Sequential:
    return layers.Sequential(
        [layers.Dense(256, activation), layers.Dense(256, activation), layers.Dense(units, output_activation)]
    )


def build_experiment() -> scripts.Experiment:
    generator = build_network("relu", 784, "sigmoid")
    critic = build_network("leaky_relu", 1)
    generator_optimizer = keras.optimizers.Adam(5e-4, beta_1=0.5, beta_2=0.9)
    critic_optimizer = keras.optimizers.Adam(5e-4, beta_1=0.5, beta_2=0.9)

    def generate_images() -> tf.Tensor:
        return generator(tf.random.normal((BATCH_SIZE, LATENT_SIZE)))

    def update_critic(real_images: tf.Tensor) -> tf.Tensor:
        """Returns the critic's estimate of the Wasserstein distance."""
        fake_images = generate_images()
        interpolated = real_images + tf.random.uniform((BATCH_SIZE, 1)) * (fake_images - real_images)
        with tf.GradientTape() as tape:
            with tf.GradientTape() as penalty_tape:
                penalty_tape.watch(interpolated)
                scores = critic(interpolated)
            input_gradients = penalty_tape.gradient(scores, interpolated)
            gradient_norms = tf.sqrt(tf.reduce_sum(input_gradients**2, axis=1) + 1e-12)
            distance = tf.reduce_mean(critic(real_images) - critic(fake_images))
            loss = PENALTY_WEIGHT * tf.reduce_mean((gradient_norms - 1) ** 2) - distance
        gradients = tape.gradient(loss, critic.trainable_variables)
        critic_optimizer.apply(gradients, critic.trainable_variables)
        return distance

    def train_step(real_images: tf.Tensor) -> dict[str, tf.Tensor]:
        for batch in tf.split(real_images, CRITIC_STEPS):
            distance = update_critic(batch)
        with tf.GradientTape() as tape:
            loss = -tf.reduce_mean(critic(generate_images()))
        gradients = tape.gradient(loss, generator.trainable_variables)
        generator_optimizer.apply(gradients, generator.trainable_variables)
        return {"distance": distance}

    def save_samples(row_count: int = 6, column_count: int = 16) -> None:
        latents = np.random.default_rng(0).normal(size=(row_count * column_count, LATENT_SIZE))
        digits = loops.Predictor(generator)(latents).reshape(row_count, column_count, 28, 28)
        imsave("wgan.png", digits.swapaxes(1, 2).reshape(row_count * 28, column_count * 28), cmap="gray_r")

    (images, _), _ = mnist.load_data()
    data = loops.Sample(images.reshape(-1, 784) / np.float32(255), CRITIC_STEPS * BATCH_SIZE)
    state = [critic, generator_optimizer, critic_optimizer]
    return scripts.Experiment(generator, train_step, data, state, finish=save_samples, predict=save_samples)


if __name__ == "__main__":
    scripts.run_app(build_experiment, steps=3000, out="wgan_run")
