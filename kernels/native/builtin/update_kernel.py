"""Generates the kernel that evaluates elementwise arithmetic and stores several results, in one pass."""

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from fusetape.kernels.native.builtin.update_program import ARITHMETIC, ARRAY, SCALAR, SPARSE_ROWS, Program
from fusetape.kernels.native.builtin.vector_code import (
    Array,
    Value,
    broadcast,
    iterate,
    iterate_vectors,
    load,
    load_float,
    load_integer,
    store,
    vector_function,
)
from fusetape.kernels.native.builtin.vectors import FLOAT_SIZE


@functools.cache
def create_kernel(program: Program) -> Callable[..., None]:
    """Returns the kernel for `emit_kernel`.

    A task is the byte offset of a matrix in every dense array, a range of its rows, and its width.
    """

    def run_task(task: Array, arrays: Sequence[Array]) -> None:
        base_offset, first_row, row_stop, width = (load_integer(task.address, index) for index in range(4))
        scalars = {
            index: broadcast(load_float(arrays[operands[0]].address))
            for index, (opcode, operands) in enumerate(program.instructions)
            if opcode == SCALAR
        }
        for row in iterate(first_row, row_stop):
            row_offset = base_offset + row * width * FLOAT_SIZE
            addresses = _get_row_addresses(program, arrays, row, row_offset, width)
            for offset, mask in iterate_vectors(width):
                vectors = {index: load(address + offset, mask) for index, address in addresses.items()}
                values = _evaluate_program(program, scalars | vectors)
                for output, index in zip(arrays[-len(program.results) :], program.results, strict=True):
                    store(output.address + row_offset + offset, values[index], mask)

    # The name identifies the code in the disk cache.
    run_task.__name__ += hashlib.sha256(repr(program).encode()).hexdigest()
    run_vector_code = vector_function(run_task)

    def update_variables(task: np.ndarray, *arrays: np.ndarray) -> None:
        run_vector_code(task, arrays)

    return update_variables


def _get_row_addresses(
    program: Program, arrays: Sequence[Array], row: Value, row_offset: Value, width: Value
) -> dict[int, Value]:
    """Returns the address of `row` for each instruction that loads one."""
    addresses = {}
    for index, (opcode, operands) in enumerate(program.instructions):
        if opcode == ARRAY:
            addresses[index] = arrays[operands[0]].address + row_offset
        elif opcode == SPARSE_ROWS:
            row_indices, rows = (arrays[operand] for operand in operands)
            addresses[index] = rows.address + load_integer(row_indices.address, row) * width * FLOAT_SIZE
    return addresses


def _evaluate_program(program: Program, loaded_values: Mapping[int, Value]) -> list[Value]:
    values: list[Value] = []
    for index, (opcode, operands) in enumerate(program.instructions):
        if index in loaded_values:
            values.append(loaded_values[index])
        else:
            values.append(ARITHMETIC[opcode](*(values[operand] for operand in operands)))
    return values
