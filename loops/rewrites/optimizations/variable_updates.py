"""Runs an optimizer's assignments to a weight and to its slot variables as one native kernel.

XLA has one loop for each assignment, so Adam makes three passes over memory. The arithmetic is taken from the
graph, so no optimizer is restated. Each assignment is emitted as usual. When a later one turns out to depend
on it, the kernel assigns both variables again, and XLA removes the first assignment as dead code.
"""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.graph.blocks import READ_OPS
from fusetape.kernels.native.builtin import launch
from fusetape.loops.rewrites.graph_rewriter import RewriteContext, Rule, Tensors, is_static_float
from fusetape.loops.rewrites.optimizations.update_expression import UpdateExpression

_ASSIGNMENTS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "AssignAddVariableOp": tf.add,
    "AssignSubVariableOp": tf.subtract,
    "AssignVariableOp": lambda _, value: value,
}


class _Version(NamedTuple):
    """The value of a variable between two writes.

    Attributes:
        initial_value: The read that precedes the assignments which led to this version.
        value: The result of those assignments as plain ops, or `initial_value` if there are none.
        write_count: The number of ops in the graph that may have written the variable so far.
    """

    initial_value: Tensor
    value: Tensor
    write_count: int

    @property
    def handle(self) -> Tensor:
        return self.initial_value.op.inputs[0]


class _UpdateFuser:
    """Tracks the reads and assignments of each variable, in the order in which they are emitted."""

    def __init__(self) -> None:
        self._latest_versions: dict[tf.Operation, _Version] = {}  # by the op of the handle
        self._read_values: dict[tf.Operation, Tensor] = {}

    def track_read(self, context: RewriteContext) -> Tensors:
        outputs = context.apply_next_rule()
        if _is_supported(outputs[0]):
            self._record_read(outputs[0])
        return outputs

    def fuse_assignments(self, context: RewriteContext) -> Tensors:
        handle, operand = context.inputs
        if not (_is_supported(operand) and launch.is_available()):
            return context.apply_next_rule()
        previous_value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=operand.dtype)
        may_be_alias = previous_value.op.inputs[0].op.type != "Placeholder"
        is_captured = operand.graph is not previous_value.graph  # from outside a loop or branch
        if may_be_alias or is_captured or previous_value.shape != operand.shape:
            return context.apply_next_rule()
        version = self._record_read(previous_value)
        version = version._replace(value=_ASSIGNMENTS[context.op.type](previous_value, operand))
        # An optimizer's last assignment is an increment. Its other ones wait for that.
        if context.op.type != "AssignVariableOp" and self._try_emit_kernel(version):
            return []
        outputs = context.apply_next_rule()
        self._latest_versions[version.handle.op] = version._replace(write_count=_count_writes(version.handle))
        return outputs

    def _record_read(self, value: Tensor) -> _Version:
        handle = value.op.inputs[0]
        version = self._get_current_version(handle) or _Version(value, value, _count_writes(handle))
        self._latest_versions[handle.op] = version
        self._read_values[value.op] = version.value
        return version

    def _get_current_version(self, handle: Tensor) -> _Version | None:
        """Returns None if an op that is not tracked, such as a scatter, may have written the variable."""
        version = self._latest_versions.get(handle.op)
        return version if version is not None and version.write_count == _count_writes(handle) else None

    def _try_emit_kernel(self, root: _Version) -> bool:
        """Assigns `root`, and the assigned variables that it depends on, unless that gains nothing."""
        expression = UpdateExpression(root.value, self._read_values)
        assigned_reads = [x for x in expression.reads if not self._is_initial_value(x)]
        versions = {root.handle.op: root}
        for read in assigned_reads:
            version = self._get_current_version(read.op.inputs[0])
            if version is None or not expression.contains(version.value):
                return False
            versions.setdefault(version.handle.op, version)
        # XLA would keep its own loop for any other use of an assigned value, such as Lamb's norm.
        other_consumers = expression.find_other_consumers(assigned_reads)
        has_other_uses = any(op.type not in _ASSIGNMENTS for op in other_consumers)
        if len(versions) < 2 or has_other_uses or expression.has_narrow_sparse_rows():
            return False
        results = [version.value for version in versions.values()]
        outputs = expression.emit_kernel(results, [version.initial_value for version in versions.values()])
        for version, value in zip(versions.values(), outputs, strict=True):
            tf.raw_ops.AssignVariableOp(resource=version.handle, value=value)
        return True

    def _is_initial_value(self, read: Tensor) -> bool:
        """Returns whether `read` only repeats an earlier read of its variable."""
        source = self._read_values[read.op].op
        return source.type == "ReadVariableOp" and source.inputs[0] is read.op.inputs[0]


def _is_supported(x: Tensor) -> bool:
    return tf.is_symbolic_tensor(x) and x.dtype == tf.float32 and is_static_float(x) and x.shape.rank > 0


def _count_writes(handle: Tensor) -> int:
    return sum(op.type not in READ_OPS for op in handle.consumers())


def create_rules() -> list[Rule]:
    """Returns the rules for one step. They share their state."""
    fuser = _UpdateFuser()
    return [Rule({"ReadVariableOp"}, fuser.track_read), Rule(_ASSIGNMENTS, fuser.fuse_assignments)]
