"""Rotary position embeddings, as in Su et al.'s RoFormer."""

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.fusion import fused_op
from fusetape.kernels.runtime_checks import skip_checks
from fusetape.kernels.types import TensorLike
from fusetape.kernels.xla.matmul_layouts import get_accumulation_dtype


def _rotate_features(x: Tensor, *, max_wavelength: float, direction: int = 1) -> Tensor:
    """Rotates the feature pair (i, i + depth / 2) by the angle position / wavelength_i.

    Args:
        x: A tensor of shape `(batch, length, heads, depth)`.
        max_wavelength: The base of the wavelengths: wavelength_i = max_wavelength^(2i / depth).
        direction: 1, or -1 for the inverse rotation.
    """
    dtype = get_accumulation_dtype(x.dtype)
    frequencies = direction * _compute_frequencies(x, max_wavelength)
    length = x.shape[1]
    if length is None:
        angles = tf.cast(tf.range(tf.shape(x)[1]), dtype)[:, None, None] * frequencies
        cos = tf.cos(angles)
        sin = tf.sin(angles)
    else:  # use constants, or XLA would recompute them for each example and head
        angles = np.arange(length)[:, None, None] * frequencies
        cos = np.cos(angles)
        sin = np.sin(angles)
    return _apply_rotation(x, cos, sin)


def rotate_from_offset(
    x: Tensor, offset: int | Tensor, max_wavelength: float, max_length: int | None = None
) -> Tensor:
    """Applies `rotary_op` to positions that start at `offset`.

    Args:
        x: A tensor of shape `(batch, length, heads, depth)`.
        offset: The position of `x[:, 0]`.
        max_wavelength: As for `rotary_op`.
        max_length: A bound on the positions, or None. With it, the sines and cosines are constants.
    """
    dtype = get_accumulation_dtype(x.dtype)
    frequencies = _compute_frequencies(x, max_wavelength)
    positions = offset + tf.range(tf.shape(x)[1])
    if max_length is None:
        angles = tf.cast(positions, tf.float64)[:, None, None] * frequencies
        return _apply_rotation(x, tf.cast(tf.cos(angles), dtype), tf.cast(tf.sin(angles), dtype))
    angles = np.arange(max_length)[:, None, None] * frequencies
    table = tf.constant(np.stack([np.cos(angles), np.sin(angles)], 1), dtype)
    with skip_checks():
        cos, sin = tf.unstack(tf.gather(table, positions), axis=1)
    return _apply_rotation(x, cos, sin)


def _compute_frequencies(x: Tensor, max_wavelength: float) -> np.ndarray:
    pair_count = x.shape[-1] // 2
    frequencies: np.ndarray = max_wavelength ** (-np.arange(pair_count) / pair_count)
    return frequencies


def _apply_rotation(x: Tensor, cos: TensorLike, sin: TensorLike) -> Tensor:
    first, second = tf.split(tf.cast(x, get_accumulation_dtype(x.dtype)), 2, -1)
    return tf.cast(tf.concat([first * cos - second * sin, second * cos + first * sin], -1), x.dtype)


def _compute_gradient(upstream: Tensor, x: Tensor, *, max_wavelength: float) -> Tensor:
    return _rotate_features(upstream, max_wavelength=max_wavelength, direction=-1)


rotary_op = fused_op(_rotate_features, _compute_gradient)
