"""How a value of a step is distributed over the replicas, and how one node runs on them."""

import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.graph.allowlist import COMPILABLE_DTYPES
from fusetape.kernels.graph.blocks import Value


class Sharded(NamedTuple):
    """Replica `i` holds the indices from `bounds[i]` to `bounds[i + 1]` of `axis`. No shard is empty."""

    axis: int
    bounds: tuple[int, ...]

    def get_slice(self, replica_index: int) -> slice:
        """Returns the indices of `axis` that a replica holds."""
        return slice(*self.bounds[replica_index : replica_index + 2])

    def move_to_axis(self, axis: int, length: int) -> "Sharded | None":
        """Returns the same fractions of an axis of `length`, or None if they are not whole indices."""
        total = self.bounds[-1]
        if any(bound * length % total for bound in self.bounds):
            return None
        return Sharded(axis, tuple(bound * length // total for bound in self.bounds))


class Unsharded(enum.Enum):
    """The layouts in which each replica holds a tensor of the value's whole shape."""

    REPLICATED = "each replica holds the value"
    PARTIAL = "the value is the sum of the replicas' tensors"


REPLICATED = Unsharded.REPLICATED
PARTIAL = Unsharded.PARTIAL
Layout: TypeAlias = Sharded | Unsharded


class NodePlan(NamedTuple):
    """How one node runs.

    Attributes:
        inputs: The layout to which each input is converted.
        outputs: The layout of each output.
        emit: Maps the local inputs and the replica's index to the local outputs. None copies the node.
    """

    inputs: Sequence[Layout]
    outputs: Sequence[Layout]
    emit: Callable[[Sequence[Tensor], int], Sequence[Tensor]] | None = None


def is_distributable(value: Value | tf.TensorSpec) -> bool:
    """Returns whether `value` may have a layout other than `REPLICATED`."""
    return value.dtype in COMPILABLE_DTYPES and bool(value.shape.num_elements())


def split_evenly(value: Value | tf.TensorSpec, axis: int, replica_count: int) -> Layout:
    """Returns shards of `axis` whose lengths differ by at most 1, or `REPLICATED` if there are none."""
    if not (is_distributable(value) and axis < value.shape.rank and 1 < replica_count <= value.shape[axis]):
        return REPLICATED
    length = value.shape[axis]
    return Sharded(axis, tuple(length * index // replica_count for index in range(replica_count + 1)))


def get_local_shape(shape: tf.TensorShape, layout: Layout, replica_index: int) -> tf.TensorShape:
    """Returns the shape of the tensor that a replica holds of a value of `shape`."""
    if not isinstance(layout, Sharded):
        return shape
    indices = layout.get_slice(replica_index)
    sizes = shape.as_list()
    sizes[layout.axis] = indices.stop - indices.start
    return tf.TensorShape(sizes)


def convert_from_replicated(tensor: Tensor, layout: Layout, replica_index: int) -> Tensor:
    """Returns a replica's tensor in `layout`, which needs no communication.

    XLA fuses the slice with its producer, so a random mask or a broadcast is computed only for the shard.
    """
    if isinstance(layout, Sharded):
        begin = [0] * tensor.shape.rank
        begin[layout.axis] = layout.bounds[replica_index]
        return tf.slice(tensor, begin, get_local_shape(tensor.shape, layout, replica_index))
    if layout is PARTIAL and replica_index > 0:
        return tf.zeros_like(tensor)
    return tensor
