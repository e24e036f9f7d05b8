"""The mixed-precision matmul of the dense kernels."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from fusetape.kernels.xla.matmul_layouts import HALF_DTYPES, compute_matmul, get_accumulation_dtype
from fusetape.kernels.xla.private import custom_gradient
from fusetape.kernels.xla.tracing import capture_forward_tensor, is_in_xla


def mixed_precision_matmul(x: tf.Tensor, kernel: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Multiplies two matrices rounded to `dtype`, and returns the result in its accumulation dtype."""
    if dtype in HALF_DTYPES and is_in_xla():
        return _half_matmul(x, kernel, dtype)
    accumulation_dtype = get_accumulation_dtype(dtype)
    x = tf.cast(tf.cast(x, dtype), accumulation_dtype)
    kernel = tf.cast(tf.cast(kernel, dtype), accumulation_dtype)
    return tf.matmul(x, kernel)


def _half_matmul(
    a: tf.Tensor, b: tf.Tensor, dtype: tf.DType, transpose_a: bool = False, transpose_b: bool = False
) -> tf.Tensor:
    """A matmul whose gradient calls it recursively, so that derivatives of any order use half precision."""

    @custom_gradient
    def multiply_matrices(a: tf.Tensor, b: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
        def compute_gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            upstream = tf.convert_to_tensor(upstream)
            left = capture_forward_tensor(a)
            right = capture_forward_tensor(b)
            if transpose_a:
                a_gradient = _half_matmul(right, upstream, dtype, transpose_a=transpose_b, transpose_b=True)
            else:
                a_gradient = _half_matmul(upstream, right, dtype, transpose_b=not transpose_b)
            if transpose_b:
                b_gradient = _half_matmul(upstream, left, dtype, transpose_a=True, transpose_b=transpose_a)
            else:
                b_gradient = _half_matmul(left, upstream, dtype, transpose_a=not transpose_a)
            return tf.cast(a_gradient, a.dtype), tf.cast(b_gradient, b.dtype)

        return compute_matmul(a, b, dtype, transpose_a, transpose_b), compute_gradients

    return multiply_matrices(a, b)
