"""A traced graph as a flat list of nodes, with calls inlined and identities removed."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.graph.subgraphs import (
    CALL_OPS,
    CASE_OPS,
    IDENTITY_OPS,
    IF_OPS,
    LOOP_OPS,
    get_subgraphs,
    is_jit_call,
)
from fusetape.kernels.runtime_checks import SKIP_CHECKS_MARKER

READ_OPS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape")
# Op attributes that the sharding pass sets. The first marks an op whose inputs differ between the replicas.
SHARD_MARKER = "_fusetape_runs_on_shard"
IN_JIT_CALL_MARKER = "_fusetape_in_jit_call"


@dataclasses.dataclass(eq=False)
class Value:
    """A tensor of a block. `placement.place_block` sets the last four fields.

    Attributes:
        dtype: The tensor's dtype.
        shape: Its inferred static shape. For a variable's handle, that is the scalar shape.
        producer: The node that computes it, or None for an input of the block.
        outer: For an input of a loop or conditional, the enclosing block's value that initializes it.
        captured: The eager tensor behind an input that the trace captured.
        is_static: Whether its shape is independent of the data, even where `shape` has unknown sizes.
        is_constant: Whether its elements are independent of the data.
        is_compilable: Whether a compiled region can take it as an input.
        evaluated: Its elements, once `folding` has computed them.
    """

    dtype: tf.DType
    shape: tf.TensorShape
    producer: "Node | None" = None
    outer: "Value | None" = None
    captured: Tensor | None = None
    is_static: bool = False
    is_constant: bool = False
    is_compilable: bool = False
    evaluated: Tensor | None = None

    @property
    def is_folded(self) -> bool:
        """Whether it is a constant that needs no op at run time."""
        return self.producer is not None and self.producer.is_folded


class Scope(NamedTuple):
    """The properties that an op has itself, or inherits from the calls and control flow ops around it.

    Attributes:
        name: The op's full name. It appears only in messages.
        device: The requested device, or an empty string.
        in_jit_call: Whether the op is, or is inside, a call of a function with `jit_compile=True`.
        skips_checks: Whether the op is, or is inside, an op with the attribute `SKIP_CHECKS_MARKER`.
    """

    name: str = ""
    device: str = ""
    in_jit_call: bool = False
    skips_checks: bool = False

    def enter_op(self, op: tf.Operation) -> "Scope":
        """Returns the scope of `op` itself, and of the ops inside it."""
        # TensorFlow prefixes the names inside some ops with that op's name, but not inside all.
        name = op.name if op.name.startswith(self.name) else f"{self.name}/{op.name}"
        return Scope(
            name=name,
            device=op.device or self.device,
            in_jit_call=self.in_jit_call or is_jit_call(op) or _get_attr(op, IN_JIT_CALL_MARKER, False),
            skips_checks=self.skips_checks or _get_attr(op, SKIP_CHECKS_MARKER, False),
        )


@dataclasses.dataclass(eq=False)
class Node:
    """One op, at one call site.

    Attributes:
        op: The op in the traced graph.
        scope: Its full name, device and inherited flags.
        inputs: Its inputs, with identities skipped.
        outputs: One value for each output of `op`.
        blocks: A loop's condition and body, a conditional's branches, or the function of a call.
        is_compiled: Whether XLA may compile it. Otherwise it is a fallback op.
        is_folded: Whether its outputs are constants that need no op at run time.
    """

    op: tf.Operation
    scope: Scope
    inputs: list[Value]
    outputs: list[Value] = dataclasses.field(default_factory=list)
    blocks: list["Block"] = dataclasses.field(default_factory=list)
    is_compiled: bool = False
    is_folded: bool = False

    def __post_init__(self) -> None:
        self.type: str = self.op.type

    @property
    def skips_checks(self) -> bool:
        """Whether the op, or a call or control flow op around it, was created under `skip_checks`."""
        return self.scope.skips_checks

    @property
    def runs_on_shard(self) -> bool:
        """Whether the op's inputs differ between the replicas, so that it may fail on only one of them."""
        return bool(self.get_attr(SHARD_MARKER))

    def get_attr(self, name: str, default: Any = None) -> Any:
        """Returns an attribute of the op with strings decoded, or `default` if it has none of that name."""
        return _get_attr(self.op, name, default)

    def iter_nodes(self) -> Iterator["Node"]:
        """Yields this node, and then every node inside it."""
        yield self
        for block in self.blocks:
            yield from block.iter_nodes()

    def get_inner_inputs(self, index: int) -> list[tuple["Block", Value]]:
        """Returns each inner block with its value for the node's input at `index`."""
        pairs = []
        for block in self.blocks:
            # A conditional's first input selects the branch, and is no input of it.
            inner_index = index - (len(self.inputs) - len(block.inputs))
            if inner_index >= 0:
                pairs.append((block, block.inputs[inner_index]))
        return pairs

    def link_inner_inputs(self) -> None:
        """Sets `outer` on the inputs of the inner blocks."""
        if not self.blocks:
            return
        for index, outer in enumerate(self.inputs):
            for _, value in self.get_inner_inputs(index):
                value.outer = outer

    def writes_input(self, index: int) -> bool:
        """Returns whether the node may change the resource that is its input at `index`."""
        if not self.blocks:
            return self.type not in READ_OPS
        return any(block.writes_value(value) for block, value in self.get_inner_inputs(index))


class Stage(NamedTuple):
    """Consecutive nodes: either one compiled region, or ops that TensorFlow's own kernels run."""

    is_compiled: bool
    nodes: list[Node]


@dataclasses.dataclass(eq=False)
class Block:
    """The contents of one traced graph.

    Attributes:
        inputs: The arguments, followed by the captured tensors.
        nodes: In program order.
        outputs: The results.
        values: By tensor name, the value of each tensor of the graph itself.
        values_by_graph: `values`, and the same for each inlined graph, at its last call site.
        stages: The execution order. It is one fallback stage in program order until
            `placement.place_block` replaces it.
    """

    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]
    values: dict[str, Value]
    values_by_graph: dict[tf.Graph, dict[str, Value]]
    stages: list[Stage]

    @property
    def is_compiled(self) -> bool:
        """Whether no stage has a fallback op."""
        return all(stage.is_compiled for stage in self.stages)

    def iter_nodes(self) -> Iterator[Node]:
        """Yields every node at any depth, in program order."""
        for node in self.nodes:
            yield from node.iter_nodes()

    def writes_value(self, resource: Value) -> bool:
        """Returns whether any node may change `resource`."""
        return any(
            value is resource and node.writes_input(index)
            for node in self.nodes
            for index, value in enumerate(node.inputs)
        )

    def replace_reads(self, handle: Value, outer: Value) -> None:
        """Turns the input `handle` into the variable's value, which the enclosing block has as `outer`."""
        reads = [node for node in self.nodes if handle in node.inputs]
        replaced = {read.outputs[0] for read in reads}
        vars(handle).update(vars(outer), producer=None, outer=outer)
        self.nodes = [node for node in self.nodes if node not in reads]
        for values in (self.outputs, *(node.inputs for node in self.nodes)):
            values[:] = [handle if value in replaced else value for value in values]
        for node in self.nodes:
            node.link_inner_inputs()


def build_block(
    graph: tf.Graph,
    inlines_jit_calls: bool,
    get_predicate: Callable[[Tensor], object] = tf.get_static_value,
) -> Block:
    """Returns the block of a concrete function's graph.

    Args:
        graph: The function's graph.
        inlines_jit_calls: Whether to also inline calls of functions with `jit_compile=True`.
        get_predicate: Returns the value of a conditional's predicate, or None if that depends on data.
            The branch that a known predicate selects is inlined.
    """
    block = _Builder(inlines_jit_calls, get_predicate, {}).build_block(graph, Scope())
    for outer, inner in graph.captures:
        block.values[inner.name].captured = outer
    return block


class _Builder(NamedTuple):
    """Converts graphs to blocks, with the options of `build_block`."""

    inlines_jit_calls: bool
    get_predicate: Callable[[Tensor], object]
    values_by_graph: dict[tf.Graph, dict[str, Value]]  # of the current block

    def build_block(self, graph: tf.Graph, scope: Scope) -> Block:
        inputs = [Value(x.dtype, x.shape) for x in graph.inputs]
        nodes: list[Node] = []
        builder = self._replace(values_by_graph={})
        values = builder.append_graph(nodes, graph, inputs, scope)
        outputs = [values[y.name] for y in graph.outputs]
        return Block(inputs, nodes, outputs, values, builder.values_by_graph, [Stage(False, nodes)])

    def append_graph(
        self, nodes: list[Node], graph: tf.Graph, inputs: Sequence[Value], scope: Scope
    ) -> dict[str, Value]:
        """Appends a node for each op of `graph`, and returns the value of each tensor by name."""
        values = {x.name: value for x, value in zip(graph.inputs, inputs, strict=True)}
        self.values_by_graph[graph] = values
        visited = {x.op for x in graph.inputs}

        def visit_op(op: tf.Operation) -> None:
            if op in visited:
                return
            visited.add(op)
            for x in op.inputs:  # a loop's gradient gives the loop inputs that were created after it
                visit_op(x.op)
            outputs = self.append_op(nodes, op, [values[x.name] for x in op.inputs], scope)
            # A gradient may have given a function more outputs than its call has.
            for tensor, value in zip(op.outputs, outputs, strict=False):
                _refine_shape(value, tensor.shape)
                values[tensor.name] = value

        for op in graph.get_operations():
            visit_op(op)
        return values

    def append_op(
        self, nodes: list[Node], op: tf.Operation, inputs: list[Value], scope: Scope
    ) -> list[Value]:
        """Appends the nodes that compute `op`, and returns its outputs."""
        if op.type in IDENTITY_OPS or op.type == "NoOp":
            return inputs
        scope = scope.enter_op(op)
        graphs = get_subgraphs(op)
        inlined = None
        if op.type in CALL_OPS and (self.inlines_jit_calls or not is_jit_call(op)):
            inlined = graphs[0]
        elif op.type in IF_OPS:
            predicate = self.get_predicate(op.inputs[0])
            if predicate is not None:
                inlined = graphs[0] if predicate else graphs[1]
                inputs = inputs[1:]
        if inlined is not None:
            values = self.append_graph(nodes, inlined, inputs, scope)
            return [values[y.name] for y in inlined.outputs]

        node = Node(op, scope, inputs)
        node.outputs = [Value(y.dtype, y.shape, node) for y in op.outputs]
        builder = self._replace(inlines_jit_calls=self.inlines_jit_calls or op.type in CALL_OPS)
        node.blocks = [builder.build_block(graph, scope) for graph in graphs]
        node.link_inner_inputs()
        if op.type in (*IF_OPS, *CASE_OPS):
            for index, value in enumerate(node.outputs):
                shapes = (block.outputs[index].shape for block in node.blocks)
                value.shape = functools.reduce(tf.TensorShape.most_specific_compatible_shape, shapes)
        nodes.append(node)
        return [_find_forwarded_input(node, index) or value for index, value in enumerate(node.outputs)]


def _get_attr(op: tf.Operation, name: str, default: Any) -> Any:
    try:
        value = op.get_attr(name)
    except ValueError:
        return default
    if isinstance(value, bytes):
        return value.decode()
    return value


def _refine_shape(value: Value, shape: tf.TensorShape) -> None:
    """Merges `shape` into that of `value`, unless it is empty: under XLA, a conditional's 0 means unknown."""
    if (
        not value.shape.is_fully_defined()
        and value.shape.is_compatible_with(shape)
        and shape.num_elements() != 0
    ):
        value.shape = value.shape.merge_with(shape)


def _find_forwarded_input(node: Node, index: int) -> Value | None:
    """Returns the input that a loop or conditional returns unchanged as its output at `index`, if any."""
    if node.type in LOOP_OPS:
        body = node.blocks[1]
        if body.outputs[index] is body.inputs[index]:
            return node.inputs[index]
        return None
    candidates = {block.outputs[index].outer for block in node.blocks}
    return candidates.pop() if len(candidates) == 1 else None
