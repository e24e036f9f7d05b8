"""Replaces the ops of each recorded `BatchedCall` with one node, which is emitted again for a shard."""

import dataclasses
from collections.abc import Mapping, Sequence

from tensorflow import Tensor

from fusetape.kernels.graph.batched_calls import BatchedCall, get_batched_calls
from fusetape.kernels.graph.blocks import Block, Node, Value
from fusetape.kernels.native import custom_call
from fusetape.loops.sharding.signature import Signature


@dataclasses.dataclass(eq=False, kw_only=True)
class BatchedNode(Node):
    """A whole `call`. Its `op` is the call's first kernel, and must not be copied."""

    call: BatchedCall

    def get_signature(self) -> Signature:
        """Returns the signature that splits the first axis of the batched inputs and outputs."""
        pairs = zip(self.inputs, self.call.batched_inputs, strict=True)
        inputs = [[0] * min(is_batched, value.shape.rank) for value, is_batched in pairs]
        outputs = [[0] * is_batched for is_batched in self.call.batched_outputs]
        return Signature(inputs, outputs, is_summed=True, emit=self.emit_call)

    def emit_call(self, inputs: Sequence[Tensor], _: object) -> Sequence[Tensor]:
        """Returns the outputs for a shard, or for the whole batch."""
        return self.call.function(*inputs)


def merge_batched_calls(block: Block) -> None:
    """Changes `block` at every depth.

    That includes inlined branches: of two calls with `is_always_split`, either both or neither must be split.
    """
    for node in block.nodes:
        for inner_block in node.blocks:
            merge_batched_calls(inner_block)
    for graph, values in block.values_by_graph.items():
        for call in get_batched_calls(graph):
            _merge_call(block, call, values)


def _merge_call(block: Block, call: BatchedCall, values: Mapping[str, Value]) -> None:
    nodes = [node for node in block.nodes if node.op in call.ops and node.type != "Const"]
    kernel = next(node for node in nodes if node.type == custom_call.OP_TYPE)
    inputs = [values[tensor.name] for tensor in call.inputs]
    outputs = [values[tensor.name] for tensor in call.outputs]
    merged = BatchedNode(kernel.op, kernel.scope, inputs, outputs, call=call)
    for value in outputs:
        value.producer = merged
    # The gradient of a loop or branch may read an intermediate value, whose producers then have to stay.
    block.nodes.insert(block.nodes.index(nodes[0]), merged)
    for node in nodes:
        node.outputs = [dataclasses.replace(y, producer=node) if y in outputs else y for y in node.outputs]
        node.scope = node.scope._replace(skips_checks=True)
