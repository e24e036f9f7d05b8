"""A custom op, the snake activation, with a hand-written gradient that finite differences verify."""

import tensorflow as tf

from fusetape import kernels


def snake(x: tf.Tensor, alpha: tf.Tensor) -> tf.Tensor:
    return x + tf.sin(alpha * x) ** 2 / alpha


def snake_backward(upstream: tf.Tensor, x: tf.Tensor, alpha: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    dy_dalpha = (x * tf.sin(2 * alpha * x) - tf.sin(alpha * x) ** 2 / alpha) / alpha
    return upstream * (1 + tf.sin(2 * alpha * x)), tf.reduce_sum(upstream * dy_dalpha, axis=0)


snake_op = kernels.fused_op(snake, snake_backward)
kernels.check_gradients(snake_op, tf.random.normal((5, 3)), [0.5, 1.0, 2.0])
print(snake_op([[1.0, 2.0]], [0.5, 1.0]))
