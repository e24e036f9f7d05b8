"""Patches the derivatives that TensorFlow computes incorrectly, or lacks, in a traced step."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.graph import forward_mode
from fusetape.kernels.xla import private
from fusetape.kernels.xla.patches import SharedPatch

_UPDATE_SLICE_PATCH = SharedPatch(
    apply=lambda: private.set_gradient("XlaDynamicUpdateSlice", _compute_update_slice_gradient),
    revert=lambda: private.set_gradient("XlaDynamicUpdateSlice", None),
)


@contextlib.contextmanager
def patch_gradients() -> Iterator[None]:
    """Applies the patches for the duration of a trace."""
    with _UPDATE_SLICE_PATCH, forward_mode.patch_forward_mode():
        yield


def _compute_update_slice_gradient(op: tf.Operation, upstream: Tensor) -> list[Tensor | None]:
    """TensorFlow registers none, though under XLA this op is the gradient of a slice."""
    _, update, start_indices = op.inputs
    upstream = tf.convert_to_tensor(upstream)
    operand_gradient = private.dynamic_update_slice(upstream, tf.zeros_like(update), start_indices)
    update_gradient = tf.slice(upstream, start_indices, tf.shape(update, start_indices.dtype))
    return [operand_gradient, update_gradient, None]
