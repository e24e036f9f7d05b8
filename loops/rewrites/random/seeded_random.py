"""Replaces stateful random ops with stateless ones that are seeded from the seed of the run.

The state of a stateful op cannot be checkpointed, and XLA ignores its seed.
"""

import functools
from collections import Counter
from collections.abc import Callable, Hashable

import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.graph.blocks import Block, Node
from fusetape.kernels.xla.random_bits import HASH_KEYS_MARKER, derive_hash_keys
from fusetape.loops.rewrites.graph_rewriter import RewriteContext, Rule, Tensors
from fusetape.loops.rewrites.random import hashed_random, op_seeds, samplers

_HASHED_FLOAT_SAMPLERS = {
    "RandomUniform": hashed_random.sample_uniform,
    "RandomStandardNormal": hashed_random.sample_normal,
    "TruncatedNormal": hashed_random.sample_truncated_normal,
}
# Each accepts the seed, the output dtype, and the inputs of the stateful op.
_STATELESS_SAMPLERS: dict[str, Callable[..., Tensor]] = {
    "RandomUniform": lambda seed, dtype, shape: tf.random.stateless_uniform(shape, seed, dtype=dtype),
    "RandomStandardNormal": lambda seed, dtype, shape: tf.random.stateless_normal(shape, seed, dtype=dtype),
    "TruncatedNormal": lambda seed, dtype, shape: tf.random.stateless_truncated_normal(
        shape, seed, dtype=dtype
    ),
    "RandomUniformInt": lambda seed, dtype, shape, minval, maxval: tf.random.stateless_uniform(
        shape, seed, minval, maxval, dtype
    ),
    "Multinomial": lambda seed, dtype, logits, sample_count: tf.random.stateless_categorical(
        logits, sample_count, seed, dtype
    ),
    "RandomGamma": lambda seed, dtype, shape, alpha: tf.random.stateless_gamma(
        _append_parameter_shape(shape, alpha), seed, alpha, dtype=dtype
    ),
    "RandomPoissonV2": lambda seed, dtype, shape, rate: tf.random.stateless_poisson(
        _append_parameter_shape(shape, rate), seed, rate, dtype
    ),
}
OPS = frozenset({*_STATELESS_SAMPLERS, *samplers.OPS, "RandomShuffle"})
# The op attribute in which the sharding pass, which reorders ops, keeps the stream of the original op.
STREAM_MARKER = "_fusetape_random_stream"


def create_rule(block: Block, step_seed: Tensor, always_hashes: bool) -> Rule:
    """Returns the rule that seeds each random op from the step, its stream and the inner loop counters.

    Args:
        block: The step, whose random ops are assigned to streams.
        step_seed: The seed of the current step.
        always_hashes: Whether to sample from the hash outside XLA too.
    """
    rewrite = functools.partial(_sample_from_step_seed, step_seed, always_hashes, assign_streams(block))
    return Rule(OPS, rewrite, xla_only=False)


def assign_streams(block: Block) -> dict[Node, int]:
    """Returns the stream index of each random op. As in a `tf.function`, ops with equal `seed=` share one."""
    streams_by_key: dict[Hashable, int] = {}
    streams_by_node: dict[Node, int] = {}
    call_counts: Counter[tf.Operation] = Counter()
    for node in block.iter_nodes():
        if node.type not in OPS:
            continue
        call_counts[node.op] += 1
        op_seed = node.get_attr("seed2")
        key: Hashable = (node.get_attr("seed"), op_seed)
        if key == (0, 0) or op_seeds.is_automatic(op_seed):
            key = node
        elif op_seeds.may_be_automatic(op_seed, node.op.graph):
            key = (key, call_counts[node.op])
        streams_by_node[node] = node.get_attr(
            STREAM_MARKER, streams_by_key.setdefault(key, len(streams_by_key))
        )
    return streams_by_node


def _sample_from_step_seed(
    step_seed: Tensor, always_hashes: bool, streams: dict[Node, int], context: RewriteContext
) -> Tensors:
    stream = tf.constant(streams[context.node], tf.int64)
    seed = tf.concat([step_seed, tf.stack([stream, *context.rewriter.loop_counters])], 0)
    op_type = context.op.type
    dtype = context.op.outputs[0].dtype
    if op_type == "RandomShuffle":
        return [_shuffle_rows(context.inputs[0], seed)]
    if context.get_attr(HASH_KEYS_MARKER):
        return [hashed_random.pack_hash_keys(seed)]

    if context.rewriter.is_in_xla or always_hashes:
        shape, *bounds = context.inputs
        if op_type == "RandomUniformInt":
            return [hashed_random.sample_integers(tf.cast(shape, tf.int32), seed, *bounds)]
        if op_type in _HASHED_FLOAT_SAMPLERS:
            return [_HASHED_FLOAT_SAMPLERS[op_type](tf.cast(shape, tf.int32), seed, dtype)]

    stateless_seed = tf.bitcast(tf.stack(derive_hash_keys(seed)), tf.int32)
    if op_type in samplers.OPS:
        return samplers.sample_stateless(context, stateless_seed)
    return [_STATELESS_SAMPLERS[op_type](stateless_seed, dtype, *context.inputs)]


def _shuffle_rows(x: Tensor, seed: Tensor) -> Tensor:
    """Applies a permutation that depends only on `seed` and the row count, so paired shuffles agree."""
    if x.shape.rank == 0 or x.shape[0] == 0:
        return x
    sort_keys = hashed_random.sample_uniform(tf.shape(x)[:1], seed, tf.float64)
    return tf.gather(x, tf.argsort(sort_keys))


def _append_parameter_shape(shape: Tensor, parameter: Tensor) -> Tensor:
    """Returns the output shape for `shape` samples per element of `parameter`, as stateless ops expect it."""
    return tf.concat([shape, tf.shape(parameter, shape.dtype)], 0)
