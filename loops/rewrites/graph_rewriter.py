"""Rebuilds a traced graph stage by stage, and passes each op through a chain of rewrite rules.

Rewriting follows differentiation, so a rule also sees the gradient ops and cannot break a derivative.
At level DEBUG, this module's logger reports each rule that fires, and on which op.
"""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.graph.blocks import Node
from fusetape.kernels.graph.folding import get_constant
from fusetape.kernels.graph.interpreter import Interpreter, enter_name_scope
from fusetape.kernels.graph.schedule import calls_python, has_assertion, has_collective
from fusetape.kernels.xla import private
from fusetape.loops.rewrites.check_registry import CheckRegistry, Message, may_continue
from fusetape.loops.rewrites.common_scalars import CommonScalars

logger = logging.getLogger(__name__)

Tensors = Sequence[Tensor]

# A loop with a constant bound up to this ends by itself after a failed check, and XLA knows its trip count.
_MAX_UNGUARDED_ITERATIONS = 2**20


class Rule(NamedTuple):
    """A rewrite of single ops. `pipeline.py` lists the rules in order.

    Attributes:
        op_types: The types of the ops that the rule matches.
        rewrite: Returns the outputs that replace those of the op, or else `context.apply_next_rule()`.
        xla_only: Whether the rule applies only to ops that XLA compiles.
    """

    op_types: Collection[str]
    rewrite: Callable[["RewriteContext"], Tensors]
    xla_only: bool = True

    @property
    def name(self) -> str:
        """The module and name of `rewrite`, as "module.function"."""
        function = self.rewrite
        while isinstance(function, functools.partial):
            function = function.func
        module_name = function.__module__.rpartition(".")[2]
        return f"{module_name}.{function.__name__}"


@dataclasses.dataclass
class RewriteContext:
    """The argument of a rule's `rewrite`.

    Attributes:
        node: The matched op of the traced graph.
        inputs: Its inputs, as tensors of the new graph.
        rewriter: The running pass.
    """

    node: Node
    inputs: Tensors
    rewriter: "GraphRewriter"
    _later_rules: Sequence[Rule]
    _next_rule_outputs: Tensors | None = None
    _has_added_check: bool = False

    @property
    def op(self) -> tf.Operation:
        """The op in the traced graph."""
        return self.node.op

    def get_attr(self, name: str, default: Any = None) -> Any:
        """Returns an attribute of the op with strings decoded, or `default` if it has none of that name."""
        return self.node.get_attr(name, default)

    def add_check(self, is_valid: Tensor, message: Message) -> None:
        """Adds a runtime check. A tensor in `message` stands for its element at the first invalid index."""
        self._has_added_check |= self.rewriter.add_check(self.node, is_valid, message)

    def apply_next_rule(self) -> Tensors:
        """Returns the outputs of the next matching rule, or those of a copy of the op if there is none."""
        self._next_rule_outputs = _apply_rules(self._later_rules, self.node, self.inputs, self.rewriter)
        return self._next_rule_outputs

    def has_fired(self, outputs: Tensors) -> bool:
        """Returns whether the rule that returned `outputs` did more than delegate to the next rule."""
        return self._has_added_check or outputs is not self._next_rule_outputs


class GraphRewriter(Interpreter[Tensor]):
    """One pass of the rules over a block. The interpreter's `state` is the check status.

    Outside XLA, each op waits for the checks, the Python calls and the collective ops before it.

    Args:
        rules: In order of precedence.
        check_registry: Receives the checks that the rules add.
        check_status: The status before the block runs.
        fired_rules: Receives the name of each rule that fires, with the node that it rewrites.
    """

    def __init__(
        self,
        rules: Sequence[Rule],
        check_registry: CheckRegistry,
        check_status: Tensor,
        fired_rules: set[tuple[str, Node]],
    ) -> None:
        super().__init__(state=check_status)
        self.fired_rules = fired_rules
        self._rules = rules
        self._check_registry = check_registry
        self._asserted_status: Tensor | None = None
        self._common_scalars = CommonScalars()

    @property
    def check_status(self) -> Tensor:
        """The status after the checks that have been emitted so far."""
        return self.state

    def add_check(self, node: Node, is_valid: Tensor, message: Message) -> bool:
        """Emits a check of `node`, and returns False if it was omitted because it is known to pass."""
        previous_status = self.state
        self.state = self._check_registry.add_check(
            previous_status, node.scope.name, is_valid, message, node.runs_on_shard
        )
        if not self.is_in_xla:
            self._assert_checks_passed()
        return self.state is not previous_status

    def run_node(self, node: Node, inputs: Tensors) -> Tensors:
        """Returns the outputs of the rules that match `node`, or else those of a copy."""
        rules = [rule for rule in self._rules if node.type in rule.op_types]
        if not self.is_in_xla:
            rules = [rule for rule in rules if not rule.xla_only]
        is_ordered = not self.is_in_xla
        if is_ordered:
            self._assert_checks_passed()
        # TensorFlow orders ops by their resource inputs, and a Python call or an assertion has none.
        # A collective waits for every op, so an op that raises does so between the same two on all replicas.
        is_collective = is_ordered and has_collective(node)
        is_barrier = is_collective or (is_ordered and (calls_python(node) or has_assertion(node)))
        if is_barrier:
            self._wait_for_ops(only_stateful=not is_collective)
        with _enter_device(node.scope.device), enter_name_scope(node):
            outputs = _apply_rules(rules, node, inputs, self)
        if is_barrier:
            self._wait_for_ops(only_stateful=not is_collective)
        for value, tensor in zip(node.outputs, outputs, strict=True):
            if not tensor.shape.is_fully_defined() and tensor.dtype not in (tf.resource, tf.variant):
                tensor.set_shape(value.shape)
        return outputs

    def copy_op(self, node: Node, inputs: Tensors) -> list[Tensor]:
        """Names the copy relative to the name scope that `run_node` has entered."""
        private.copy_called_functions(node.op)
        return self._copy_once(node.op, inputs, node.op.name.rpartition("/")[2])

    def copy_constant(self, op: tf.Operation) -> Tensor:
        return self._copy_once(op, [], op.name)[0]

    def run_loop_condition(self, node: Node, inputs: Tensors) -> Tensor:
        """Also ends the loop after a failed check, as the error would in eager execution."""
        previous_status = self.state
        should_continue = super().run_loop_condition(node, inputs)
        has_checks = self.state is not previous_status
        if has_checks or not _is_bounded(node):
            should_continue &= may_continue(self.state)
        return should_continue

    def _copy_once(self, op: tf.Operation, inputs: Tensors, name: str) -> list[Tensor]:
        emit_copy = functools.partial(private.copy_op, op, inputs, name)
        if not self.is_in_xla:  # where each op has its own control inputs
            return emit_copy()
        return self._common_scalars.get_or_emit(op, inputs, emit_copy)

    def _assert_checks_passed(self) -> None:
        """Outside XLA, makes the following ops wait until the checks emitted so far have passed."""
        if self._check_registry and self.state is not self._asserted_status:
            self._asserted_status = self.state
            with tf.control_dependencies(self.control_inputs):
                self.control_inputs = [self._check_registry.assert_passed(self.state)]

    def _wait_for_ops(self, only_stateful: bool) -> None:
        ops = tf.compat.v1.get_default_graph().get_operations()
        if only_stateful:
            self.control_inputs = [op for op in ops if op.op_def.is_stateful]
            return
        predecessors = {other for op in ops for other in (*op.control_inputs, *(x.op for x in op.inputs))}
        self.control_inputs = [op for op in ops if op not in predecessors]


def is_static_float(*tensors: Tensor) -> bool:
    """Returns whether all `tensors` have a float dtype and a fully defined, nonempty shape."""
    return all(x.dtype.is_floating and x.shape.num_elements() for x in tensors)


def _apply_rules(rules: Sequence[Rule], node: Node, inputs: Tensors, rewriter: GraphRewriter) -> Tensors:
    """Returns the outputs of the first of `rules`, which may delegate to the others."""
    if not rules:
        return rewriter.copy_node(node, inputs)
    rule, *later_rules = rules
    context = RewriteContext(node, inputs, rewriter, later_rules)
    outputs = rule.rewrite(context)
    if context.has_fired(outputs):
        rewriter.fired_rules.add((rule.name, node))
        logger.debug("Rule %s fired on the %s op %s.", rule.name, node.type, node.scope.name)
    return outputs


def _enter_device(device: str) -> contextlib.AbstractContextManager[object]:
    if not device:
        return contextlib.nullcontext()
    return tf.device(device)


def _is_bounded(loop: Node) -> bool:
    """Returns whether `loop` has a small constant bound. Its second input is `maximum_iterations`, or -1."""
    max_iterations = get_constant(loop.inputs[1])
    return max_iterations is not None and bool(0 <= max_iterations <= _MAX_UNGUARDED_ITERATIONS)
