"""Emits the nodes of a block into the graph that is being traced. Each pass over a graph subclasses it."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Generic, TypeVar

import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.graph.blocks import Block, Node, Stage, Value
from fusetape.kernels.graph.schedule import has_collective
from fusetape.kernels.graph.subgraphs import CALL_OPS, CASE_OPS, LOOP_OPS
from fusetape.kernels.types import Nest
from fusetape.kernels.xla import private
from fusetape.kernels.xla.tracing import is_in_xla

T = TypeVar("T")


class Interpreter(Generic[T]):
    """Runs a block node by node, with an environment that maps each `Value` to its result of type `T`.

    This class emits an equivalent graph, in which each compiled stage is one XLA call. A pass overrides
    `run_node`, and calls `copy_node` for the nodes that it leaves unchanged. `copy_node` needs tensors, so a
    pass with another `T` converts its inputs first.

    Args:
        state: The initial value of `state`.

    Attributes:
        state: A structure of tensors that a pass may replace at any node. It is threaded through regions,
            branches and loops, so its shapes must stay the same.
        is_in_xla: Whether XLA will compile the ops that are emitted now.
        control_inputs: Ops that the copied nodes wait for. Each block starts with none.
        loop_counters: The int64 iteration index of each loop around the current node, outermost first.
    """

    def __init__(self, state: Nest = ()) -> None:
        self.state = state
        self.is_in_xla = is_in_xla()
        self.control_inputs: list[tf.Operation] = []
        self.loop_counters: list[Tensor] = []

    def run_block(self, block: Block, inputs: Sequence[T], extra_outputs: Sequence[Value] = ()) -> list[T]:
        """Returns the outputs of `block` for `inputs`, followed by its values `extra_outputs`."""
        environment = dict(zip(block.inputs, inputs, strict=True))
        return self.run_stages(block.stages, environment, [*block.outputs, *extra_outputs])

    def run_stages(
        self, stages: Sequence[Stage], environment: dict[Value, T], outputs: Sequence[Value]
    ) -> list[T]:
        """Runs `stages`, whose inputs are in `environment`, and returns the results for `outputs`."""
        outer_control_inputs = self.control_inputs
        self.control_inputs = []
        for index, stage in enumerate(stages):
            if stage.is_compiled and not self.is_in_xla:
                live_values = {*_iter_inputs(stages[index + 1 :]), *outputs}
                self._run_region(stage, environment, live_values)
                continue
            for node in stage.nodes:
                inputs = [self.read_value(environment, value) for value in node.inputs]
                environment.update(zip(node.outputs, self.run_node(node, inputs), strict=True))
        self.control_inputs = outer_control_inputs
        return [self.read_value(environment, value) for value in outputs]

    def run_node(self, node: Node, inputs: Sequence[T]) -> Sequence[T]:
        """Returns one result for each output of `node`. It is called for the nodes at every depth."""
        return self.copy_node(node, inputs)

    def copy_node(self, node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Emits the op of `node` on `inputs`. The nodes of its inner blocks go through `run_node`."""
        with tf.control_dependencies(self.control_inputs):
            if not node.blocks:
                return self.copy_op(node, inputs)
            if node.type in CALL_OPS:
                return self.run_inner_block(node, node.blocks[0], inputs)
            if node.type in LOOP_OPS:
                outputs, _ = self.run_loop(node, inputs)
                return outputs
            return self._run_conditional(node, inputs)

    def copy_op(self, node: Node, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Emits the op of `node` on `inputs`, with the functions that it calls unchanged."""
        private.copy_called_functions(node.op)
        return private.copy_op(node.op, inputs)

    def copy_constant(self, op: tf.Operation) -> Tensor:
        """Emits a `Const` op."""
        return private.copy_op(op, [])[0]

    def run_inner_block(self, node: Node, block: Block, inputs: Sequence[T]) -> list[T]:
        """Returns the outputs of `node` as computed by `block`, its function or one of its branches."""
        # Differentiation may have given the function more outputs than the op has.
        return self.run_block(block, inputs)[: len(node.outputs)]

    def run_loop_condition(self, node: Node, inputs: Sequence[Tensor]) -> Tensor:
        """Returns whether the loop `node` continues with the loop variables `inputs`."""
        (should_continue,) = self.run_block(node.blocks[0], inputs)
        return should_continue

    def run_loop(
        self,
        node: Node,
        inputs: Sequence[Tensor],
        frozen_indices: Collection[int] = (),
        recorded_tensors: Sequence[Tensor] = (),
        max_iterations: int = 0,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Emits the loop `node` as a `tf.while_loop`.

        A condition returns only its predicate. If it replaces `state`, then under XLA it is evaluated once
        more after the loop. Outside XLA it may have side effects, so that update is discarded.

        Args:
            node: A loop.
            inputs: The initial values of its loop variables.
            frozen_indices: The loop variables that keep their initial values, whatever the body returns.
            recorded_tensors: Tensors of the traced body whose value is recorded in each iteration.
            max_iterations: The length of each record. It is padded with zeros after the last iteration.

        Returns:
            The final values of the loop variables, and the stacked record of each of `recorded_tensors`.
        """
        body = node.blocks[1]
        # Loop invariants stay outside the loop, where XLA can see which of them are constants.
        carried_indices = [
            index
            for index, value in enumerate(body.inputs)
            if index not in frozen_indices and body.outputs[index] is not value
        ]
        recorded_values = [body.values[tensor.name] for tensor in recorded_tensors]
        condition_updates_state = False

        def merge_invariants(carried: Sequence[Tensor]) -> list[Tensor]:
            by_index = dict(zip(carried_indices, carried, strict=True))
            return [by_index.get(index, tensor) for index, tensor in enumerate(inputs)]

        def run_condition(counter: Tensor, state: Nest, _records: object, *carried: Tensor) -> Tensor:
            nonlocal condition_updates_state
            with self._enter_iteration(counter, state):
                should_continue = self.run_loop_condition(node, merge_invariants(carried))
            condition_updates_state = self.state is not state
            return should_continue

        def run_body(counter: Tensor, state: Nest, records: list[tf.TensorArray], *carried: Tensor) -> Any:
            with self._enter_iteration(counter, state):
                outputs = self.run_block(body, merge_invariants(carried), recorded_values)
            entries = zip(records, outputs[len(body.outputs) :], strict=True)
            records = [record.write(tf.cast(counter, tf.int32), entry) for record, entry in entries]
            return [counter + 1, self.state, records, *(outputs[index] for index in carried_indices)]

        records = [tf.TensorArray(x.dtype, max_iterations, element_shape=x.shape) for x in recorded_tensors]
        initial_values = [tf.constant(0, tf.int64), self.state, records]
        initial_values += [inputs[index] for index in carried_indices]
        state_shapes = tf.nest.map_structure(lambda tensor: tensor.shape, self.state)
        shape_invariants = [tf.TensorShape([]), state_shapes, [tf.TensorShape(None)] * len(records)]
        shape_invariants += [self.get_shape(body.inputs[index]) for index in carried_indices]
        counter, self.state, records, *carried = tf.while_loop(
            run_condition,
            run_body,
            initial_values,
            shape_invariants,
            parallel_iterations=1 if has_collective(node) else node.get_attr("parallel_iterations"),
        )
        if condition_updates_state and self.is_in_xla:
            run_condition(counter, self.state, records, *carried)
        return merge_invariants(carried), [record.stack() for record in records]

    def get_shape(self, value: Value) -> tf.TensorShape:
        """Returns the shape that `value` has in the emitted graph."""
        return value.shape

    def read_value(self, environment: dict[Value, Any], value: Value) -> Any:
        """Returns the result for `value`. A folded constant is emitted at its first use in each region."""
        if value not in environment:
            assert value.producer is not None and value.producer.is_folded
            if value.producer.type == "Const":
                environment[value] = self.copy_constant(value.producer.op)
            else:
                environment[value] = tf.identity(value.evaluated)
        return environment[value]

    @contextlib.contextmanager
    def _enter_iteration(self, counter: Tensor, state: Nest) -> Iterator[None]:
        self.state = state
        self.loop_counters.append(counter)
        yield
        self.loop_counters.pop()

    def _run_conditional(self, node: Node, inputs: Sequence[Tensor]) -> list[Tensor]:
        selector, *branch_inputs = inputs
        initial_state = self.state

        def run_branch(block: Block) -> list[Any]:
            self.state = initial_state
            outputs: list[Tensor] = self.run_inner_block(node, block, branch_inputs)
            if self.is_in_xla:
                # XLA's branches cannot return a resource. Its consumers use the conditional's input instead.
                outputs = [tf.constant(0) if y.dtype == tf.resource else y for y in outputs]
            return [*outputs, self.state]

        branches = [functools.partial(run_branch, block) for block in node.blocks]
        if node.type in CASE_OPS:
            *outputs, self.state = tf.switch_case(selector, branches)
        else:
            *outputs, self.state = tf.cond(selector, *branches)
        return outputs

    def _run_region(self, stage: Stage, environment: dict[Value, Tensor], live_values: set[Value]) -> None:
        """Runs `stage` as one XLA call, and adds those of its results in `live_values` to `environment`."""
        outputs = [value for node in stage.nodes for value in node.outputs if value in live_values]
        inputs = [value for value in _iter_inputs([stage]) if value in environment and not value.is_folded]
        initial_state = self.state

        def run_nodes() -> tuple[list[Tensor], Nest]:
            region_environment = {x: _capture_input(x, environment[x]) for x in dict.fromkeys(inputs)}
            results = self.run_stages([stage], region_environment, outputs)
            if self.state is initial_state:
                return results, None
            return results, self.state

        self.is_in_xla = True
        with tf.control_dependencies(self.control_inputs):
            results, new_state = tf.function(run_nodes, jit_compile=True, autograph=False)()
        self.is_in_xla = False
        self.state = initial_state if new_state is None else new_state
        environment.update(zip(outputs, results, strict=True))


def enter_name_scope(node: Node) -> contextlib.AbstractContextManager[object]:
    """Enters the name scope of `node`, so that a profile attributes the ops that replace it to its layer."""
    scope, separator, _ = node.scope.name.rpartition("/")
    return tf.compat.v1.get_default_graph().name_scope(scope + separator)  # a final slash makes it absolute


def _iter_inputs(stages: Sequence[Stage]) -> Iterator[Value]:
    for stage in stages:
        for node in stage.nodes:
            yield from node.inputs


def _capture_input(value: Value, tensor: Tensor) -> Tensor:
    """Hides the producer of a region's input, so that no pass matches a pattern across the boundary."""
    if value.is_compilable and not value.is_constant and value.dtype != tf.resource:
        return tf.identity(tensor)
    return tensor
