"""Padding masks, stored in a tensor's `_keras_mask` attribute as Keras layers store them."""

from typing import Any

import tensorflow as tf

from fusetape.kernels.types import Nest


def get_mask(x: tf.Tensor) -> tf.Tensor | None:
    """Returns the mask of `x`, which is False at padding, or None if it has none."""
    return getattr(x, "_keras_mask", None)


def attach_mask(x: tf.Tensor, mask: tf.Tensor | None) -> Any:
    """Attaches `mask` to `x` unless it is None, and returns `x`."""
    if mask is not None:
        x._keras_mask = mask
    return x


def get_masks(inputs: Nest) -> Any:
    """Returns the mask of each tensor in a structure, or None if no tensor has one."""
    if all(get_mask(x) is None for x in tf.nest.flatten(inputs)):
        return None
    return tf.nest.map_structure(get_mask, inputs)


def attach_masks(inputs: Nest, masks: Nest) -> Any:
    """Attaches a structure of masks, as `get_masks` returns it, to `inputs`, and returns `inputs`."""
    for x, mask in zip(tf.nest.flatten(inputs), tf.nest.flatten(masks), strict=False):
        attach_mask(x, mask)
    return inputs


def propagate_mask(inputs: Nest, outputs: Nest) -> Any:
    """Attaches the first input's mask to each unmasked output of the same rank and leading dimensions."""
    x = next(iter(tf.nest.flatten(inputs)), None)
    mask = get_mask(x)
    if x is None or mask is None:
        return outputs
    for output in filter(tf.is_tensor, tf.nest.flatten(outputs)):
        if output.shape.rank != x.shape.rank or get_mask(output) is not None:
            continue
        if output.shape[: mask.shape.rank].is_compatible_with(mask.shape):
            attach_mask(output, mask)
    return outputs
