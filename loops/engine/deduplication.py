"""Gives the sparse updates of tf-keras's optimizers static shapes, so that they can be compiled.

tf-keras sums the gradients of a repeated row with `tf.unique`. Here the total goes to the row's last
occurrence, and the others get zeros.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import tensorflow as tf

from fusetape.kernels.xla.tracing import is_in_xla
from fusetape.layers.introspection import tracking
from fusetape.layers.introspection.keras_versions import get_keras_module, get_keras_module_name
from fusetape.loops.rewrites.optimizations.sparse_rows import sum_at_last_occurrence

# The optimizers whose sparse update only adds to each row, and adds nothing for a gradient of zero.
_ADDITIVE_OPTIMIZERS = ("Adagrad", "Adam", "AdamW", "RMSprop", "SGD")

Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices


@contextlib.contextmanager
def patch_sparse_updates(state: object) -> Iterator[None]:
    """Patches the built-in tf-keras optimizers in `state` for the duration of a block."""
    with contextlib.ExitStack() as patches:
        for leaf in tracking.iter_leaves(state):
            if get_keras_module_name(leaf) == "tf_keras" and _is_additive(leaf):
                patches.enter_context(_patch_optimizer(leaf))
        yield


def _is_additive(optimizer: object) -> bool:
    classes = [getattr(get_keras_module(optimizer).optimizers, name) for name in _ADDITIVE_OPTIMIZERS]
    return type(optimizer) in classes


def _patch_optimizer(optimizer: tf.Module) -> contextlib.AbstractContextManager[None]:
    deduplicate_dynamically = optimizer._deduplicate_sparse_grad

    def deduplicate_gradient(gradient: Gradient) -> Gradient:
        if _has_static_indices(gradient):
            return _sum_duplicates(gradient)
        return deduplicate_dynamically([gradient])[0]

    def deduplicate_gradients(gradients: Sequence[Gradient]) -> list[Gradient]:
        return list(map(deduplicate_gradient, gradients))

    return tracking.patch_attributes(optimizer, _deduplicate_sparse_grad=deduplicate_gradients)


def _has_static_indices(gradient: Gradient) -> bool:
    if not (is_in_xla() and isinstance(gradient, tf.IndexedSlices)):
        return False
    return bool(gradient.indices.shape.is_fully_defined() and gradient.dense_shape is not None)


def _sum_duplicates(gradient: tf.IndexedSlices) -> tf.IndexedSlices:
    values = sum_at_last_occurrence(gradient.values, gradient.indices, gradient.dense_shape[0])
    return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
