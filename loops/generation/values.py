"""The two ways in which a tensor of a cacheable model may depend on the sequence.

Every other tensor, such as a weight, is an invariant: it depends neither on the tokens nor on their number.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.graph.blocks import Node


class UncacheableError(Exception):
    """A model cannot be evaluated a few positions at a time. The message is a clause that names the cause."""


class Chunk(NamedTuple):
    """A tensor with one slice for each position, which later tokens never change.

    Attributes:
        tensor: The slices for the positions that are being processed.
        axis: The axis that includes the positions. A reshape may have merged other axes into it.
        stride: Index i of that axis belongs to position `i // stride % length`.
    """

    tensor: Tensor
    axis: int
    stride: int = 1


class Sizes(NamedTuple):
    """A shape or another small array with the elements `constant + coefficient · length`."""

    constant: np.ndarray
    coefficient: np.ndarray

    def evaluate_at(self, length: int) -> np.ndarray:
        """Returns the elements for a sequence of `length` positions."""
        return np.asarray(self.constant + self.coefficient * length, self.constant.dtype)


Operand: TypeAlias = Tensor | Chunk | Sizes


def create_op_error(node: Node, problem: str = "may combine different positions") -> UncacheableError:
    """Returns the error for an op that prevents caching."""
    return UncacheableError(f"the {node.type} op {node.scope.name!r} {problem}")


def create_length_error(node: Node) -> UncacheableError:
    """Returns the error for an op whose results may change when the sequence grows."""
    return create_op_error(node, "depends on the length of the sequence")


def is_constant(operand: Operand) -> bool:
    """Returns whether `operand` is an invariant whose elements are known while tracing."""
    return isinstance(operand, Tensor) and not tf.is_symbolic_tensor(operand) and operand.dtype != tf.resource


def convert_to_sizes(node: Node, operand: Operand) -> Sizes:
    """Returns an input of `node` that must be a constant or `Sizes`."""
    if isinstance(operand, Sizes):
        return operand
    constant = get_constant(node, operand)
    return Sizes(constant, np.zeros_like(constant))


def get_constant(node: Node, operand: Operand) -> np.ndarray:
    """Returns the elements of an input of `node` that must be a constant, such as an axis."""
    if isinstance(operand, Sizes):
        raise create_length_error(node)
    if not is_constant(operand):
        raise create_op_error(node, "has an axis or a size that is not constant")
    return np.asarray(operand)


def get_tensor(node: Node, operand: Operand) -> Tensor:
    """Returns the tensor of an input of `node` that must be a chunk or an invariant."""
    if isinstance(operand, Sizes):
        raise create_length_error(node)
    return operand.tensor if isinstance(operand, Chunk) else operand
