"""The sharding pass: plans a traced step once, and emits the part of it that each replica runs."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.graph.blocks import IN_JIT_CALL_MARKER, SHARD_MARKER, Block, Node, Value
from fusetape.kernels.graph.interpreter import Interpreter, enter_name_scope
from fusetape.kernels.graph.subgraphs import CALL_OPS
from fusetape.kernels.runtime_checks import SKIP_CHECKS_MARKER
from fusetape.kernels.types import ConcreteFunction
from fusetape.kernels.xla import private
from fusetape.layers.introspection.fingerprints import compute_checksum
from fusetape.loops.rewrites.random import seeded_random
from fusetape.loops.sharding import layouts, side_effects
from fusetape.loops.sharding.collectives import Group, exchange_tensors
from fusetape.loops.sharding.layouts import REPLICATED, Layout, Sharded
from fusetape.loops.sharding.preparation import prepare_block
from fusetape.loops.sharding.propagation import StepPlan
from fusetape.loops.sharding.rounds import schedule_rounds
from fusetape.loops.sharding.value_hashes import hash_values, writes_variable


class Replica(NamedTuple):
    """One member of `group`. `is_first_local` is True for one replica of each worker."""

    group: Group
    position: int
    is_first_local: bool


class ShardedTrace:
    """A step that was traced for a whole batch, planned for `replica_count` replicas.

    Args:
        trace: The step. The first axis of each argument is a batch axis.
        replica_count: The number of replicas.
        use_xla: Whether the step was traced for XLA.
        variables: Those that the step has on every worker, in the same order.

    Attributes:
        input_layouts: The layout in which a replica receives each argument.
        unrepeatable_ops: The types of the ops that prevent running the step on several replicas.
    """

    def __init__(
        self, trace: ConcreteFunction, replica_count: int, use_xla: bool, variables: Sequence[tf.Variable]
    ) -> None:
        self.trace = trace
        self.block = prepare_block(trace, use_xla)
        self.unrepeatable_ops = side_effects.find_unrepeatable_ops(self.block)
        self.random_streams = seeded_random.assign_streams(self.block)
        self._use_xla = use_xla
        self._arguments = self.block.inputs[: len(self.block.inputs) - len(trace.captured_inputs)]
        self.input_layouts = [layouts.split_evenly(value, 0, replica_count) for value in self._arguments]
        self._value_hashes = hash_values(self.block, _label_inputs(self.block, variables))
        for node in self.block.iter_nodes():
            if node.type == "AddN":  # so that every worker rounds alike, whatever order its tape chose
                node.inputs.sort(key=self._value_hashes.__getitem__)
        self.plan = StepPlan(self.block, self.input_layouts, replica_count)
        self.rounds = {
            block: schedule_rounds(block, self.plan, self._value_hashes) for block in self.plan.output_layouts
        }

    def emit_replica(self, replica: Replica) -> ConcreteFunction:
        """Returns the step of `replica`. It takes its shards, and returns the whole flat outputs."""

        def run_step(*shards: Tensor) -> list[Tensor]:
            emitter = _ReplicaEmitter(self, replica)
            return emitter.run_block(self.block, [*shards, *self.trace.captured_inputs])

        specs = [
            tf.TensorSpec(layouts.get_local_shape(value.shape, layout, replica.position), value.dtype)
            for value, layout in zip(self._arguments, self.input_layouts, strict=True)
        ]
        function = tf.function(run_step, jit_compile=self._use_xla or None, autograph=False)
        return function.get_concrete_function(*specs)

    def count_exchanges(self) -> int:
        """Returns the number of exchanges. One in a loop or branch counts once."""
        return sum(bool(values) for rounds in self.rounds.values() for values, _ in rounds)

    def count_gathering_ops(self) -> dict[str, int]:
        """Returns by op type the number of nodes for which a sharded input is all-gathered."""
        op_types = []
        for node, plan in self.plan.node_plans.items():
            produced = [self.plan.layouts.get(value) for value in node.inputs]
            if any(isinstance(a, Sharded) and a != b for a, b in zip(produced, plan.inputs, strict=True)):
                op_types.append(node.type)
        return dict(collections.Counter(sorted(op_types)))

    def describe_exchanges(self) -> list[str]:
        """Returns a description of what is exchanged and assigned, which must be equal on all workers."""
        hashes = self._value_hashes
        descriptions = []
        for rounds in self.rounds.values():
            exchanges = [[(hashes[x], self.plan.layouts[x]) for x in values] for values, _ in rounds]
            if any(exchanges):
                descriptions.append(repr(list(filter(None, exchanges))))
        for node in filter(writes_variable, self.block.iter_nodes()):
            if hashes[node.inputs[0]]:  # which is empty for a variable that only this worker has
                descriptions.append(repr([hashes[value] for value in node.inputs]))
        return sorted(descriptions)


def _label_inputs(block: Block, variables: Sequence[tf.Variable]) -> dict[Value, str]:
    """Returns a name for each input that is the same on every worker, whatever else a worker has captured."""
    variable_labels = {id(variable.handle): f"variable {index}" for index, variable in enumerate(variables)}
    labels = {}
    for index, value in enumerate(block.inputs):
        if value.captured is None:
            labels[value] = f"argument {index}"
        elif value.is_constant:
            labels[value] = compute_checksum(value.captured)
        else:
            labels[value] = variable_labels.get(id(value.captured), "")
    return labels


class _ReplicaEmitter(Interpreter[Tensor]):
    """Emits each node on a replica's tensors, and converts them between layouts."""

    def __init__(self, sharded: ShardedTrace, replica: Replica) -> None:
        super().__init__()
        self._plan = sharded.plan
        self._rounds = sharded.rounds
        self._replica = replica
        self._random_streams = sharded.random_streams

    def run_block(
        self, block: Block, inputs: Sequence[Tensor], extra_outputs: Sequence[Value] = ()
    ) -> list[Tensor]:
        position = self._replica.position
        # Each value's tensor in the layout in which it was produced, and those in further layouts.
        produced = dict(zip(block.inputs, inputs, strict=True))
        converted: dict[tuple[Value, Layout], Tensor] = {}

        def read_tensor(value: Value, layout: Layout) -> Tensor:
            if layout == self._get_layout(value):
                return self.read_value(produced, value)
            if (value, layout) not in converted:
                assert layout is not REPLICATED
                whole = tf.ensure_shape(read_tensor(value, REPLICATED), value.shape)
                converted[value, layout] = layouts.convert_from_replicated(whole, layout, position)
            return converted[value, layout]

        for values, nodes in self._rounds[block]:
            tensors = [produced[value] for value in values]
            wholes = exchange_tensors(self._replica.group, tensors, list(map(self._get_layout, values)))
            converted.update(zip(((value, REPLICATED) for value in values), wholes, strict=True))
            for node in nodes:
                tensors = list(map(read_tensor, node.inputs, self._plan.node_plans[node].inputs))
                outputs = self.run_node(node, tensors)
                produced.update(zip(node.outputs, outputs, strict=True))
        return list(map(read_tensor, block.outputs, self._plan.output_layouts[block]))

    def run_node(self, node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if side_effects.writes_output(node) and not self._replica.is_first_local:
            return []
        emit = self._plan.node_plans[node].emit
        with enter_name_scope(node), private.set_op_attributes(self._get_attributes(node)):
            if emit is not None:
                outputs = emit(inputs, self._replica.position)
            elif node.type in CALL_OPS:
                function = tf.function(
                    lambda: self.copy_node(node, inputs), jit_compile=True, autograph=False
                )
                outputs = function()
            else:
                outputs = self.copy_node(node, inputs)
        for value, tensor in zip(node.outputs, outputs, strict=True):
            if tensor.dtype not in (tf.resource, tf.variant) and not tensor.shape.is_fully_defined():
                tensor.set_shape(self.get_shape(value))
            # A mistake in a rule must not pass as a broadcast.
            assert self._get_layout(value) is REPLICATED or tensor.shape == self.get_shape(value), node.op
        return outputs

    def copy_op(self, node: Node, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Names the copy relative to the name scope that `run_node` has entered."""
        private.copy_called_functions(node.op)
        return private.copy_op(node.op, inputs, node.op.name.rpartition("/")[2])

    def get_shape(self, value: Value) -> tf.TensorShape:
        return layouts.get_local_shape(value.shape, self._get_layout(value), self._replica.position)

    def _get_layout(self, value: Value) -> Layout:
        return self._plan.layouts.get(value, REPLICATED)

    def _get_attributes(self, node: Node) -> dict[str, int]:
        """Returns what the rewrite rules need to know of `node`, and could not see in the new graph."""
        plan = self._plan.node_plans[node]
        flags = {
            SKIP_CHECKS_MARKER: node.skips_checks,
            IN_JIT_CALL_MARKER: node.scope.in_jit_call,
            SHARD_MARKER: not node.blocks and any(layout is not REPLICATED for layout in plan.inputs),
        }
        attributes: dict[str, int] = {name: True for name, is_set in flags.items() if is_set}
        if node in self._random_streams:
            attributes[seeded_random.STREAM_MARKER] = self._random_streams[node]
        return attributes
