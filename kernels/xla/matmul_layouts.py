"""Emits a matmul in the operand order and memory layout that XLA runs fastest on CPU for its shapes."""

import tensorflow as tf

from fusetape.kernels.xla.hardware import supports_half_matmul
from fusetape.kernels.xla.tracing import apply_optimization_barrier, is_in_xla

HALF_DTYPES = (tf.bfloat16, tf.float16)


def get_accumulation_dtype(dtype: tf.DType) -> tf.DType:
    """Returns the dtype of sums and activations when matmul operands have `dtype`."""
    return tf.float32 if dtype in HALF_DTYPES else dtype


def compute_matmul(
    a: tf.Tensor, b: tf.Tensor, dtype: tf.DType, transpose_a: bool = False, transpose_b: bool = False
) -> tf.Tensor:
    """Returns `a · b` in the accumulation dtype of `dtype`, with both matrices first rounded to `dtype`."""
    # Only XLA has a kernel for half-precision operands with a float32 result.
    uses_half_kernel = dtype in HALF_DTYPES and is_in_xla() and supports_half_matmul()
    row_count = a.shape[int(transpose_a)]
    depth = a.shape[int(not transpose_a)]
    column_count = b.shape[int(not transpose_b)]
    if is_in_xla() and row_count and depth and column_count:
        if depth <= 4 and not transpose_a and dtype not in HALF_DTYPES:  # as elementwise ops, which XLA fuses
            if transpose_b:
                b = tf.transpose(b)
            a = tf.cast(a, dtype)
            b = tf.cast(b, dtype)
            return tf.add_n([a[:, k : k + 1] * b[k] for k in range(depth)])
        if _should_swap_operands(row_count, depth, column_count, transpose_a, transpose_b):
            transposed_result = compute_matmul(b, a, dtype, not transpose_b, not transpose_a)
            return tf.transpose(apply_optimization_barrier(transposed_result))
        if transpose_a and (
            uses_half_kernel or _should_materialize_transpose(row_count, depth, column_count)
        ):
            a = materialize_transpose(a)
            transpose_a = False
    a = tf.cast(a, dtype)
    b = tf.cast(b, dtype)
    if uses_half_kernel:
        return tf.matmul(a, b, transpose_a, transpose_b, output_type=tf.float32)
    accumulation_dtype = get_accumulation_dtype(dtype)
    return tf.matmul(tf.cast(a, accumulation_dtype), tf.cast(b, accumulation_dtype), transpose_a, transpose_b)


def materialize_transpose(x: tf.Tensor) -> tf.Tensor:
    """Returns a copy of `x` with the last two axes swapped, which XLA cannot fold back into a matmul."""
    transposed = tf.linalg.matrix_transpose(x)
    # Flatten around the barrier to force a row-major copy. Otherwise XLA upcasts bfloat16.
    flat = apply_optimization_barrier(tf.reshape(transposed, [-1]))
    return tf.reshape(flat, transposed.shape)


def _should_swap_operands(
    row_count: int, depth: int, column_count: int, transpose_a: bool, transpose_b: bool
) -> bool:
    """Returns whether to compute the transpose of the result, as bᵀ · aᵀ."""
    if transpose_a:  # a kernel's gradient with few columns would not fill the vector registers
        return not transpose_b and column_count <= 40 and row_count >= 2 * column_count and depth >= 64
    # A small batch is cheaper to repack than the kernel that it multiplies.
    return transpose_b and row_count <= 32 and column_count > row_count and depth >= 128


def _should_materialize_transpose(row_count: int, depth: int, column_count: int) -> bool:
    """Returns whether to copy a transposed left operand, which XLA's fast matmul needs in row-major order.

    XLA's general matmul dispatches even tiny sizes to a thread pool, and is slower at large sizes and in half
    precision. At the sizes in between, it is faster than the copy.
    """
    return row_count * depth * column_count <= 2**18 or column_count >= 512
