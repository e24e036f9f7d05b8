"""The elementwise arithmetic from which an update kernel is generated."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

# The opcodes whose operands are indices of the kernel's inputs.
ARRAY = "array"
SCALAR = "scalar"
SPARSE_ROWS = "sparse_rows"  # a matrix whose row i is `rows[row_indices[i]]`, for the operands in that order
# The other opcodes are TensorFlow's op types, and their operands are indices of earlier instructions.
ARITHMETIC: dict[str, Callable[..., Any]] = {
    "AddV2": operator.add,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "RealDiv": operator.truediv,
    "Sqrt": lambda x: x.call_intrinsic("sqrt"),
    "Square": lambda x: x * x,
    "Sub": operator.sub,
}


class Instruction(NamedTuple):
    """A load, or an elementwise op."""

    opcode: str
    operands: tuple[int, ...]


class Program(NamedTuple):
    """Float32 arithmetic, and the index of the instruction that computes each output."""

    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]
