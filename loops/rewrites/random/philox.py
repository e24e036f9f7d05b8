"""Makes stateless random ops return the samples of eager TensorFlow.

XLA's Philox generator produces the same bits as TensorFlow's, but converts them to samples differently.
"""

import math

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from fusetape.loops.rewrites.graph_rewriter import RewriteContext, Rule, Tensors
from fusetape.loops.rewrites.random.hashed_random import MANTISSA_BITS, map_to_range

_OPS = {
    "StatelessRandomGetKeyCounter",
    "StatelessRandomNormalV2",
    "StatelessRandomUniformIntV2",
    "StatelessRandomUniformV2",
}
_SCRAMBLING_KEY = np.array([0x02461E29_3EC8F720], np.uint64)
_MIN_UNIFORM = 1e-7  # the lower bound on the argument of the logarithm in the Box-Muller transform


def _sample_from_philox(context: RewriteContext) -> Tensors:
    if context.node.scope.in_jit_call:  # an eager call of a `jit_compile=True` function returns XLA's samples
        return context.apply_next_rule()
    if context.node.type == "StatelessRandomGetKeyCounter":
        return _scramble_seed(context.inputs[0])
    shape, key, counter, _, *bounds = context.inputs
    dtype = context.op.outputs[0].dtype
    count = tf.cast(tf.reduce_prod(shape), tf.int32)
    if bounds:
        samples = _sample_integers(count, key, counter, *bounds)
    elif context.node.type == "StatelessRandomUniformV2":
        samples = _sample_uniform(count, key, counter, dtype)
    else:
        samples = _sample_normal(count, key, counter, dtype)
    return [tf.reshape(samples, shape)]


def _scramble_seed(seed: Tensor) -> Tensors:
    """Returns the key and the counter for `seed`. XLA would use only the low 32 bits of each element."""
    counter = tf.bitcast(tf.cast(seed, tf.int64), tf.uint64)
    words = _generate_bits(tf.constant(2), _SCRAMBLING_KEY, counter, tf.uint64)
    return [words[:1], tf.pad(words[1:], [[1, 0]])]


def _generate_bits(count: Tensor, key: Tensor, counter: Tensor, dtype: tf.DType) -> Tensor:
    return tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=[count], key=key, counter=counter, alg=tf.random.Algorithm.PHILOX.value, dtype=dtype
    )


def _generate_words(count: Tensor, key: Tensor, counter: Tensor, word_count: int) -> list[Tensor]:
    """Returns `word_count` vectors of uint64, which hold the consecutive 32-bit words of each sample."""
    words = _generate_bits(count * word_count, key, counter, tf.uint32)
    words = tf.cast(tf.reshape(words, [count, word_count]), tf.uint64)
    return list(tf.unstack(words, word_count, axis=1))


def _sample_integers(count: Tensor, key: Tensor, counter: Tensor, low: Tensor, high: Tensor) -> Tensor:
    bits, *high_word = _generate_words(count, key, counter, low.dtype.size // 4)
    if high_word:
        bits += high_word[0] * np.uint64(2**32)
    return map_to_range(bits, low, high)


def _sample_uniform(count: Tensor, key: Tensor, counter: Tensor, dtype: tf.DType) -> Tensor:
    """Returns uniform samples in [0, 1) whose mantissas are the low bits of the Philox words."""
    word_count = 2 if dtype == tf.float64 else 1
    bits, *low_word = _generate_words(count, key, counter, word_count)
    if low_word:
        bits = bits * np.uint64(2**32) + low_word[0]
    bit_count = MANTISSA_BITS[dtype]
    mantissa = tf.bitwise.bitwise_and(bits, np.uint64(2**bit_count - 1))
    if dtype == tf.float64:
        return tf.cast(tf.bitcast(mantissa, tf.int64), dtype) * 2.0**-bit_count
    samples = tf.cast(tf.cast(mantissa, tf.int32), tf.float32) * 2.0**-bit_count
    return tf.cast(samples, dtype)


def _sample_normal(count: Tensor, key: Tensor, counter: Tensor, dtype: tf.DType) -> Tensor:
    """Returns standard normal samples by the Box-Muller transform of pairs of uniform samples."""
    pair_count = (count + 1) // 2
    compute_dtype = tf.float64 if dtype == tf.float64 else tf.float32
    uniform = _sample_uniform(2 * pair_count, key, counter, compute_dtype)
    first, second = tf.unstack(tf.reshape(uniform, [pair_count, 2]), 2, axis=1)
    radius = tf.sqrt(-2 * tf.math.log(tf.maximum(first, _MIN_UNIFORM)))
    angle = 2 * math.pi * second
    pairs = tf.stack([radius * tf.sin(angle), radius * tf.cos(angle)], 1)
    return tf.cast(tf.reshape(pairs, [-1])[:count], dtype)


RULE = Rule(_OPS, _sample_from_philox)
