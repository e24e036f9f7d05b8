"""Top-k gating and the load-balancing penalty of a mixture of experts."""

from typing import NamedTuple

import tensorflow as tf
from tensorflow import Tensor

# Added to each load, which bounds the penalty of an expert that receives no token.
_LOAD_SMOOTHING = 1 / 32
_EPSILON = 1e-9


class Gating(NamedTuple):
    """The routing decision for a batch of tokens.

    Attributes:
        index: The experts selected for each token, of shape `(..., top_k)`.
        gates: The weight of each selected expert, of shape `(..., top_k)`.
        imbalance: The scalar load-balancing penalty.
    """

    index: Tensor
    gates: Tensor
    imbalance: Tensor


def compute_gating(scores: Tensor, top_k: int, token_mask: Tensor | None) -> Gating:
    """Selects the `top_k` experts for each token, with gates from the softmax of `scores`.

    Args:
        scores: The router's logits, of shape `(..., expert_count)`.
        top_k: The number of experts per token.
        token_mask: False for padding tokens, which do not count toward the imbalance. None counts all.
    """
    probabilities = tf.nn.softmax(scores)
    index = tf.math.top_k(scores, top_k).indices
    selections = tf.one_hot(index, scores.shape[-1], dtype=scores.dtype)
    gates = tf.reduce_sum(selections * probabilities[..., None, :], -1)
    if top_k > 1:  # a single normalized gate would always be 1, and give the router no gradient
        gates /= tf.reduce_sum(gates, -1, keepdims=True)
    loads = _compute_loads(tf.reduce_sum(selections, -2), token_mask)
    expected_loads = _compute_loads(probabilities, token_mask)
    return Gating(index, gates, _compute_imbalance(loads, expected_loads))


def _compute_loads(assignments: Tensor, token_mask: Tensor | None) -> Tensor:
    """Sums `assignments` over the unmasked tokens for each expert, and scales the sums to a mean of 1."""
    if token_mask is not None:
        assignments = tf.where(token_mask[..., None], assignments, 0)
    totals = tf.reduce_sum(tf.reshape(assignments, [-1, assignments.shape[-1]]), 0) + _EPSILON
    return totals / tf.reduce_mean(totals)


def _compute_imbalance(loads: Tensor, expected_loads: Tensor) -> Tensor:
    """Computes mean(1 / load + log(load) − 1), which is 0 for equal loads and steep for a load near 0.

    Token counts have no gradient, so each load is treated as proportional to its expected load. The Switch
    Transformer's penalty is not used: its gradient vanishes with an expert's load, so an unused expert
    may never recover.
    """
    smoothed_loads = (loads + _LOAD_SMOOTHING) / (1 + _LOAD_SMOOTHING)
    loads = smoothed_loads * expected_loads / tf.stop_gradient(expected_loads)
    return tf.reduce_mean(1 / loads + tf.math.log(loads) - 1)
