"""Records how to emit a kernel again for another batch size, since its task table is fixed to one."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import tensorflow as tf
from tensorflow import Tensor

_GRAPH_ATTRIBUTE = "_fusetape_batched_calls"


class BatchedCall(NamedTuple):
    """One call of `call_batched`: its arguments, its results, and the ops that it emitted."""

    function: Callable[..., Sequence[Tensor]]
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    batched_inputs: Sequence[bool]
    batched_outputs: Sequence[bool]
    is_always_split: bool
    ops: Collection[tf.Operation]


def call_batched(
    function: Callable[..., Sequence[Tensor]],
    batched: Sequence[Tensor | None],
    shared: Sequence[Tensor | None] = (),
    summed_outputs: Collection[int] = (),
    is_always_split: bool = False,
) -> list[Tensor]:
    """Returns `function(*batched, *shared)`, and lets a distributed step run it on each shard of the batch.

    Args:
        function: Treats examples independently, for any batch size. It must use no tensor but its arguments.
        batched: The inputs whose first axis is proportional to the batch size, or is broadcast to it.
        shared: The other inputs, such as weights.
        summed_outputs: The indices of the outputs that are sums over the examples. The others are batched.
        is_always_split: Whether the batch is split evenly even if every replica holds it whole. Two calls
            need that to exchange a tensor whose row order depends on the batch size.
    """
    arguments = [*batched, *shared]
    indices = [index for index, x in enumerate(arguments) if x is not None]
    inputs = [tf.identity(arguments[index]) for index in indices]  # which captures those of another graph

    def call_function(*tensors: Tensor) -> Sequence[Tensor]:
        by_index = dict(zip(indices, tensors, strict=True))
        return function(*map(by_index.get, range(len(arguments))))

    graph = tf.compat.v1.get_default_graph()
    op_count = len(graph.get_operations())
    outputs = list(call_function(*inputs))
    call = BatchedCall(
        call_function,
        inputs,
        outputs,
        batched_inputs=[index < len(batched) for index in indices],
        batched_outputs=[index not in summed_outputs for index in range(len(outputs))],
        is_always_split=is_always_split,
        ops=set(graph.get_operations()[op_count:]),
    )
    setattr(graph, _GRAPH_ATTRIBUTE, [*get_batched_calls(graph), call])
    return outputs


def get_batched_calls(graph: tf.Graph) -> list[BatchedCall]:
    """Returns the calls in `graph` itself, without those in its loops and branches."""
    return getattr(graph, _GRAPH_ATTRIBUTE, [])
