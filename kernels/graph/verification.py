"""Decides whether XLA may compile a function and its gradient as they are, with no rewrite."""

from collections.abc import Callable, Sequence

import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.graph import placement
from fusetape.kernels.graph.allowlist import ALLOWLIST
from fusetape.kernels.graph.blocks import Node, build_block
from fusetape.kernels.types import Nest


def find_unverified_ops(function: Callable[..., Nest], inputs: Sequence[Nest]) -> list[str]:
    """Returns the sorted types of the ops in `function(*inputs)` and its gradient that XLA may get wrong."""

    def compute_with_gradients(*inputs: Nest) -> list[Tensor]:
        floats = [x for x in _get_tensors(inputs) if x.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(floats)
            outputs = _get_tensors(function(*inputs))
        targets = [y for y in outputs if y.dtype.is_floating]
        sources = [*floats, *tape.watched_variables()]
        if not (targets and sources):
            return outputs
        # The outputs serve as upstream gradients, which must not be constants.
        gradients = tape.gradient(targets, sources, targets)
        return [*outputs, *_get_tensors(gradients)]

    specs = tf.nest.map_structure(lambda x: None if x is None else tf.TensorSpec(x.shape, x.dtype), inputs)
    with tf.init_scope():
        traced = tf.function(compute_with_gradients, jit_compile=True, autograph=False)
        block = build_block(traced.get_concrete_function(*specs).graph, inlines_jit_calls=True)
    placement.place_block(block, use_xla=True, is_excluded=_needs_rewrite)
    return placement.get_fallback_ops(block)


def _needs_rewrite(node: Node) -> bool:
    return not (node.skips_checks or ALLOWLIST[node.type].is_exact(node))


def _get_tensors(structure: Nest) -> list[Tensor]:
    return [x for x in tf.nest.flatten(structure, expand_composites=True) if tf.is_tensor(x)]
