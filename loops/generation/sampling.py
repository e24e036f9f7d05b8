"""Selects the next token from its logits, with the same result in eager execution and under XLA."""

from typing import NamedTuple

import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels import runtime_checks
from fusetape.kernels.xla.random_bits import generate_random_bits

_UNIFORM_BITS = 23  # with half a step added, these are exact in float32, and never 0 or 1
_PROBABILITY_TOLERANCE = 0.01  # of their sum, which allows for half precision


class Sampler(NamedTuple):
    """The options of sampling that are compiled into a program.

    Attributes:
        is_greedy: Whether to select the highest logit.
        top_k: The number of highest logits to sample from, or None for all.
    """

    is_greedy: bool
    top_k: int | None

    def select_tokens(self, logits: Tensor, temperature: Tensor, seed: Tensor, position: Tensor) -> Tensor:
        """Returns an int32 token for each row of the matrix `logits`. `position` varies the samples."""
        if self.is_greedy:
            return _find_maximum(logits)
        _check_not_probabilities(logits)
        noise = _generate_gumbel_noise(logits.shape, tf.stack([seed, tf.cast(position, tf.int64)]))
        # The Gumbel-max trick. Scaling the noise instead of the logits cannot overflow at a low temperature.
        scores = logits + tf.cast(temperature * noise, logits.dtype)
        if self.top_k is None or self.top_k >= logits.shape[1]:
            return _find_maximum(scores)
        _find_maximum(logits)  # for its check, which must cover all tokens
        with runtime_checks.skip_checks():
            candidates = tf.math.top_k(logits, self.top_k).indices
            choices = _find_maximum(tf.gather(scores, candidates, batch_dims=1))
            return tf.gather(candidates, choices, batch_dims=1)


def _find_maximum(scores: Tensor) -> Tensor:
    """Returns the index of the first maximum in each row. XLA's own argmax is not vectorized."""
    with runtime_checks.skip_checks():
        maximum = tf.reduce_max(scores, 1, keepdims=True)
    token_count = scores.shape[1]
    candidates = tf.where(scores == maximum, tf.range(token_count), token_count)
    index = tf.reduce_min(tf.where(tf.math.is_nan(scores), -1, candidates), 1)
    is_valid = (index >= 0) & (maximum[:, 0] > float("-inf"))
    message = ["The logits of sequence", tf.range(scores.shape[0]), "include NaN, or are all -inf."]
    runtime_checks.assert_all_valid(is_valid, message)
    return index


def _check_not_probabilities(logits: Tensor) -> None:
    """Probabilities would be sampled almost uniformly, without any other sign of the mistake."""
    totals = tf.reduce_sum(tf.where(logits >= 0, logits, float("inf")), 1)
    has_logits = tf.reduce_any(tf.abs(totals - 1) > _PROBABILITY_TOLERANCE)
    message = "`model` returns probabilities, but sampling needs logits. Remove its final softmax."
    runtime_checks.assert_all_valid(has_logits, [message])


def _generate_gumbel_noise(shape: tf.TensorShape, seed: Tensor) -> Tensor:
    bits = tf.bitwise.right_shift(generate_random_bits(shape.as_list(), seed), 32 - _UNIFORM_BITS)
    uniform = (tf.cast(bits, tf.float32) + 0.5) * 2.0**-_UNIFORM_BITS
    return -tf.math.log(-tf.math.log(uniform))
