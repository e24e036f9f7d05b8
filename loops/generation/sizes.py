"""Follows the length of the sequence through the ops that compute shapes."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from fusetape.kernels.graph.blocks import Node
from fusetape.kernels.xla import private
from fusetape.loops.generation.values import (
    Chunk,
    Operand,
    Sizes,
    convert_to_sizes,
    create_length_error,
    get_constant,
)

# The ops that are linear in some of their inputs, with those inputs. The others must be constants.
_LINEAR_INPUTS = {
    **dict.fromkeys(("Add", "AddV2", "Neg", "Pack", "Sub"), slice(None)),
    **dict.fromkeys(
        ("Cast", "ExpandDims", "GatherV2", "Reshape", "Slice", "Squeeze", "StridedSlice", "Unpack"), slice(1)
    ),
    "ConcatV2": slice(-1),
}
_EXACT_DTYPES = (tf.int32, tf.int64, tf.float32, tf.float64)


def get_sizes(chunk: Chunk, chunk_length: int, dtype: tf.DType = tf.int32) -> Sizes:
    """Returns the shape of the whole tensor, of which `chunk` has `chunk_length` positions."""
    constant = np.array(chunk.tensor.shape, dtype.as_numpy_dtype)
    coefficient = np.zeros_like(constant)
    coefficient[chunk.axis] = constant[chunk.axis] // chunk_length
    constant[chunk.axis] = 0
    return Sizes(constant, coefficient)


def run_size_op(node: Node, inputs: Sequence[Operand]) -> list[Operand]:
    """Returns the outputs of an op on `Sizes` and constants, if they are affine in the length."""
    if any(y.dtype not in _EXACT_DTYPES for y in node.outputs):
        raise create_length_error(node)
    if node.type == "Mul":
        results = [_multiply_sizes(node, *(convert_to_sizes(node, x) for x in inputs))]
    elif node.type == "Prod":
        results = [_multiply_elements(node, convert_to_sizes(node, inputs[0]), get_constant(node, inputs[1]))]
    elif node.type in _LINEAR_INPUTS:
        results = _run_linear_op(node, inputs)
    else:
        raise create_length_error(node)
    with tf.init_scope():
        return [y if y.coefficient.any() else tf.constant(y.constant) for y in results]


def _run_linear_op(node: Node, inputs: Sequence[Operand]) -> list[Sizes]:
    linear_inputs = [convert_to_sizes(node, x) for x in inputs[_LINEAR_INPUTS[node.type]]]
    parameters = [get_constant(node, x) for x in inputs[len(linear_inputs) :]]
    has_fraction = any(np.any(array % 1) for sizes in linear_inputs for array in sizes)
    if has_fraction:  # which a cast would round
        raise create_length_error(node)

    def run_op(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        with tf.init_scope():
            outputs = private.execute_op(node.op, list(map(tf.constant, [*arrays, *parameters])))
        return list(map(np.asarray, outputs))

    constants, coefficients = map(run_op, zip(*linear_inputs, strict=True))
    return list(map(Sizes, constants, coefficients))


def _multiply_sizes(node: Node, a: Sizes, b: Sizes) -> Sizes:
    if np.any(a.coefficient * b.coefficient):
        raise create_length_error(node)
    coefficient = a.coefficient * b.constant + a.constant * b.coefficient
    return Sizes(np.asarray(a.constant * b.constant), np.asarray(coefficient))


def _multiply_elements(node: Node, vector: Sizes, axes: np.ndarray) -> Sizes:
    if vector.constant.ndim != 1 or axes.size != 1 or node.get_attr("keep_dims"):
        raise create_length_error(node)
    product, *factors = map(Sizes, *vector)
    for factor in factors:
        product = _multiply_sizes(node, product, factor)
    return product
