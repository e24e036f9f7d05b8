"""Evaluates a model's trace on a few new positions, with a key-value cache for each Attention call.

Each op is emitted only if its result for a position is the same in a sequence of any length. By induction
over the graph, the logits then equal those of a call on the whole sequence. Any other op raises
`UncacheableError`.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels import runtime_checks
from fusetape.kernels.graph.blocks import READ_OPS, Node, Stage, Value
from fusetape.kernels.graph.interpreter import Interpreter
from fusetape.kernels.native.builtin import streaming_matmul
from fusetape.kernels.ops.attention_positions import is_zero_offset
from fusetape.kernels.ops.cached_attention import KeyValueCache, create_empty_cache
from fusetape.kernels.xla import private
from fusetape.layers.attention_cache import attend_with_cache, find_cache_obstacle
from fusetape.loops.generation import shape_ops
from fusetape.loops.generation.axis_maps import Signature, get_axis_maps
from fusetape.loops.generation.sizes import get_sizes, run_size_op
from fusetape.loops.generation.tracing import ModelTrace
from fusetape.loops.generation.values import (
    Chunk,
    Operand,
    Sizes,
    UncacheableError,
    create_length_error,
    create_op_error,
    get_tensor,
    is_constant,
)

Caches = list[KeyValueCache]


class IncrementalModel(Interpreter[Any]):
    """Emits a model into the graph that is being traced. The constructor emits the invariants, once.

    Args:
        trace: The model.
        max_length: The number of positions that each cache holds.

    Raises:
        UncacheableError: The model has a side effect, or calls an Attention layer inside control flow.
    """

    def __init__(self, trace: ModelTrace, max_length: int) -> None:
        super().__init__()
        self._trace = trace
        self._max_length = max_length
        self._start = tf.constant(0)
        self._positions = tf.range(1)
        self._previous_caches: Caches = []
        self._new_caches: Caches = []
        _check_effects(trace)
        block = trace.block
        self._conditions = [_get_condition(node) for node in block.nodes if node.type == "Assert"]
        varying_values = {block.inputs[0]}
        self._varying_nodes: list[Node] = []
        invariant_nodes = []
        for node in _find_ancestors(block.nodes, [*block.outputs, *self._conditions]):
            if node in trace.attention_calls or not varying_values.isdisjoint(node.inputs):
                varying_values.update(node.outputs)
                self._varying_nodes.append(node)
            else:
                invariant_nodes.append(node)
        self._invariants = {value: value.captured for value in block.inputs[1:]}
        self.run_stages([Stage(False, invariant_nodes)], self._invariants, [])

    def run_positions(self, tokens: Tensor, start: Tensor, caches: Caches) -> tuple[Tensor, Caches]:
        """Returns the logits for `tokens`, and the caches that include their positions.

        Args:
            tokens: A matrix of a static shape (batch, count).
            start: The position of its first column.
            caches: Those of the earlier positions. An empty list stands for empty caches.

        Raises:
            UncacheableError: An op combines positions, or depends on the length.
        """
        block = self._trace.block
        self._start = start
        self._positions = start + tf.range(tokens.shape[1])
        self._previous_caches = caches
        self._new_caches = []
        environment = self._invariants | {block.inputs[0]: Chunk(tokens, axis=1)}
        stage = Stage(False, self._varying_nodes)
        logits, *conditions = self.run_stages([stage], environment, [*block.outputs, *self._conditions])
        for condition in conditions:
            is_valid = condition.tensor if isinstance(condition, Chunk) else condition
            runtime_checks.assert_all_valid(is_valid, ["an assertion of the model does not hold"])
        if not self._has_one_row_per_position(logits):
            raise UncacheableError("axis 1 of its output is not the position")
        return logits.tensor, self._new_caches

    def run_node(self, node: Node, inputs: Sequence[Operand]) -> Sequence[Operand]:
        """Returns the outputs of `node` for the current positions."""
        if node in self._trace.attention_calls:
            return [self._run_attention(node, inputs)]
        if all(isinstance(x, Tensor) for x in inputs):
            return self._run_invariant_op(node, inputs)
        has_chunk = any(isinstance(x, Chunk) for x in inputs)
        if node.type == "Shape" and isinstance(inputs[0], Chunk):
            return [get_sizes(inputs[0], self._positions.shape[0], node.outputs[0].dtype)]
        if node.type in ("Fill", "Range") or (node.type in shape_ops.EMITTERS and not _is_size_op(inputs)):
            return [shape_ops.EMITTERS[node.type](node, inputs, self._positions)]
        if has_chunk:
            return self._run_chunk_op(node, inputs)
        return run_size_op(node, inputs)

    def _run_invariant_op(self, node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Evaluates an op on constants at once, because they may be axes or sizes."""
        if node.blocks or not all(map(is_constant, inputs)) or any(x.dtype == tf.string for x in inputs):
            return self.copy_node(node, inputs)
        with tf.init_scope():
            if node.type == "Const":
                return [tf.constant(tf.make_ndarray(node.get_attr("value")), node.outputs[0].dtype)]
            return private.execute_op(node.op, inputs)

    def _run_chunk_op(self, node: Node, inputs: Sequence[Operand]) -> list[Chunk]:
        """Copies an op whose inputs all have their positions on the same axis of its outputs."""
        tensors = [get_tensor(node, x) for x in inputs]
        shapes = [x.shape for x in tensors]
        if node.type == "ResourceGather":
            shapes[0] = tf.raw_ops.ReadVariableOp(resource=tensors[0], dtype=node.get_attr("dtype")).shape
        axis_maps = get_axis_maps(Signature(node, inputs, shapes))
        layouts = {
            (axis_map[x.axis], x.stride, x.tensor.shape[x.axis])
            for x, axis_map in zip(inputs, axis_maps, strict=True)
            if isinstance(x, Chunk)
        }
        axis, stride, _ = layouts.pop()
        if layouts or axis is None:
            raise create_op_error(node)
        for x, shape, axis_map in zip(inputs, shapes, axis_maps, strict=True):
            if not isinstance(x, Chunk) and axis in axis_map and shape[axis_map.index(axis)] != 1:
                raise create_length_error(node)
        matmul_output = streaming_matmul.try_matmul(*tensors) if _is_plain_matmul(node) else None
        outputs = self.copy_op(node, tensors) if matmul_output is None else [matmul_output]
        if not all(y.shape.is_fully_defined() for y in outputs):
            raise create_op_error(node, "has a shape that depends on data")
        return [Chunk(y, axis, stride) for y in outputs]

    def _run_attention(self, node: Node, inputs: Sequence[Operand]) -> Chunk:
        layer, traced_operands = self._trace.attention_calls[node]
        tensors = [get_tensor(node, x) for x in inputs]
        operands = traced_operands._replace(**dict(zip(traced_operands._fields, tensors, strict=False)))
        query, *context = inputs
        has_fixed_context = not layer.is_causal and all(isinstance(x, Tensor) for x in context)
        obstacle = None
        if operands.attention_mask is not None:
            obstacle = "it receives an `attention_mask`"
        elif not (operands.position_offset is None or is_zero_offset(operands.position_offset)):
            obstacle = "it receives a `position_offset`"
        elif tf.is_tensor(operands.training) or (operands.training and layer.dropout):
            obstacle = "it may be in training mode"
        elif not all(map(self._has_one_row_per_position, [query] if has_fixed_context else inputs)):
            obstacle = "axis 1 of its input is not the position"
        elif not has_fixed_context:
            obstacle = find_cache_obstacle(layer, operands)
        if obstacle is not None:
            name = node.scope.name.rpartition("/")[0]
            raise UncacheableError(f"the Attention layer {name!r} cannot use a cache: {obstacle}")
        if has_fixed_context:
            return Chunk(layer._attend(operands._replace(position_offset=self._start)), axis=1)

        if self._previous_caches:
            cache = self._previous_caches[len(self._new_caches)]
        else:
            batch_size, _, key_heads, depth = operands.key.shape
            cache = create_empty_cache((batch_size, key_heads, self._max_length, depth), operands.key.dtype)
        # With one length for all caches, XLA computes what depends on it once.
        cache = cache._replace(length=self._start)
        output, cache = attend_with_cache(layer, operands._replace(position_offset=None), cache)
        self._new_caches.append(cache)
        return Chunk(output, axis=1)

    def _has_one_row_per_position(self, x: Operand) -> bool:
        return isinstance(x, Chunk) and x.axis == 1 and x.tensor.shape[1] == self._positions.shape[0]


def _is_size_op(inputs: Sequence[Operand]) -> bool:
    return isinstance(inputs[0], Sizes)


def _is_plain_matmul(node: Node) -> bool:
    is_transposed = any(map(node.get_attr, ("transpose_a", "transpose_b", "adj_x", "adj_y")))
    return node.type in ("MatMul", "BatchMatMulV2") and not is_transposed


def _check_effects(trace: ModelTrace) -> None:
    """Raises unless evaluating the model fewer times, on fewer positions, is unobservable."""
    for outer in trace.block.nodes:
        for node in outer.iter_nodes():
            if node is not outer and node in trace.attention_calls:
                raise create_op_error(outer, "calls an Attention layer inside control flow")
            is_supported = node.blocks or node.type in READ_OPS or (node is outer and node.type == "Assert")
            if node.op.op_def.is_stateful and not is_supported:
                raise create_op_error(node, "is random, or has a side effect")


def _get_condition(assertion: Node) -> Value:
    """Returns the tensor whose elements must all be True."""
    condition = assertion.inputs[0]
    if condition.producer is not None and condition.producer.type == "All":
        return condition.producer.inputs[0]
    return condition


def _find_ancestors(nodes: Sequence[Node], values: Sequence[Value]) -> list[Node]:
    """Returns the nodes that `values` depend on, in program order. That omits penalties, for example."""
    needed_values = set(values)
    ancestors = []
    for node in reversed(nodes):
        if not needed_values.isdisjoint(node.outputs):
            ancestors.append(node)
            needed_values.update(node.inputs)
    return ancestors[::-1]
