"""Collects the elementwise arithmetic that computes a variable's new value, as a program for a kernel."""

import math
from collections.abc import Hashable, Mapping, Sequence

import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.native.builtin import launch
from fusetape.kernels.native.builtin.update import emit_update
from fusetape.kernels.native.builtin.update_program import (
    ARITHMETIC,
    ARRAY,
    SCALAR,
    SPARSE_ROWS,
    Instruction,
    Program,
)
from fusetape.loops.rewrites.optimizations import sparse_rows

_MAX_DEPTH = 16


class UpdateExpression:
    """The ops above a tensor that the update kernel can compute. Any other tensor is an input.

    Args:
        root: A float32 tensor with a static shape.
        read_values: For each tracked read of a variable, an earlier tensor that has the same value.

    Attributes:
        reads: The tracked reads in the expression.
    """

    def __init__(self, root: Tensor, read_values: Mapping[tf.Operation, Tensor]) -> None:
        self.reads: list[Tensor] = []
        self._read_values = read_values
        self._nodes: list[tuple[Tensor, tuple[int, ...]]] = []  # with the indices of their operands
        self._indices: dict[Hashable, int] = {}
        self._add_tensor(root, _MAX_DEPTH)

    def contains(self, x: Tensor) -> bool:
        """Returns whether the expression computes or loads `x`."""
        return x.ref() in self._indices

    def find_other_consumers(self, reads: Sequence[Tensor]) -> set[tf.Operation]:
        """Returns the ops outside the expression that use `reads`, or a value that follows from them."""
        own_ops = {x.op for x, operands in self._nodes if operands}
        visited_ops: set[tf.Operation] = set()
        pending = list(reads)
        while pending:
            for op in set(pending.pop().consumers()) - visited_ops:
                visited_ops.add(op)
                if op in own_ops:
                    pending += op.outputs
        return visited_ops - own_ops

    def has_narrow_sparse_rows(self) -> bool:
        """Returns whether the kernel would loop over rows that are shorter than its vectors."""
        tables = [x for x, _ in self._nodes if sparse_rows.is_sparse_segment_sum(x)]
        return any(math.prod(x.shape[1:]) < launch.VECTOR_LENGTH for x in tables)

    def emit_kernel(self, results: Sequence[Tensor], buffers: Sequence[Tensor]) -> list[Tensor]:
        """Returns new tensors for `results`, which are in the expression. They overwrite `buffers`."""
        input_indices = {x.ref(): index for index, x in enumerate(buffers)}

        def add_input(x: Tensor) -> int:
            return input_indices.setdefault(x.ref(), len(input_indices))

        instructions = []
        for x, operands in self._nodes:
            if operands:
                instruction = Instruction(x.op.type, operands)
            elif sparse_rows.is_sparse_segment_sum(x):
                values, segment_ids, _ = x.op.inputs
                compacted = sparse_rows.compact_rows(values, segment_ids, x.shape[0])
                instruction = Instruction(SPARSE_ROWS, tuple(map(add_input, compacted)))
            else:
                opcode = ARRAY if x.shape.rank else SCALAR
                instruction = Instruction(opcode, (add_input(x),))
            instructions.append(instruction)
        program = Program(tuple(instructions), tuple(self._indices[x.ref()] for x in results))
        return emit_update(program, [reference.deref() for reference in input_indices])

    def _add_tensor(self, x: Tensor, max_depth: int) -> int:
        """Returns the index of the node for `x`."""
        if self.contains(x):
            return self._indices[x.ref()]
        value = self._read_values.get(x.op, x)
        if value is not x:
            self.reads.append(x)
            index = self._add_tensor(value, max_depth)
        else:
            inputs = x.op.inputs if max_depth and _is_arithmetic(x) else []
            operands = tuple(self._add_tensor(operand, max_depth - 1) for operand in inputs)
            index = len(self._nodes)
            self._nodes.append((x, operands))
        self._indices[x.ref()] = index
        return index


def _is_arithmetic(x: Tensor) -> bool:
    if x.op.type not in ARITHMETIC or not x.shape.rank:
        return False
    return all(operand.shape.rank == 0 or operand.shape == x.shape for operand in x.op.inputs)
