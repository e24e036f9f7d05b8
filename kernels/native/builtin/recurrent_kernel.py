"""The forward and backward kernels of an LSTM or GRU. A task runs some examples through all time steps.

Tasks therefore never wait for each other. A task works in chunks of time steps, so that the matmuls which do
not depend on the previous step are large, while their operands are still in the cache.

Every array is a matrix, and a sequence is one row with all its steps. The forward kernel saves `gates` (see
`recurrent_cells.py`) and `operands`, whose rows hold a step's input and then the state before that step. In
both, each task has consecutive rows, ordered by step and then by example.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fusetape.kernels.native.builtin import recurrent_cells
from fusetape.kernels.native.builtin.matmul import matmul
from fusetape.kernels.native.builtin.vector_code import (
    Array,
    Value,
    broadcast,
    iterate,
    iterate_vectors,
    load,
    store,
    vector_function,
    view_matrix,
)
from fusetape.kernels.native.builtin.vectors import FLOAT_SIZE, WORD, get_address
from fusetape.kernels.native.intrinsics import Numba

# The fields of a task.
_INDEX, _FIRST_EXAMPLE, _EXAMPLE_COUNT, _CHUNK_LENGTH, _LENGTH, _INPUT_SIZE, _UNITS = range(7)
_SAVES_STEPS = 7  # of a forward task
_COMPUTES_X_GRADIENT = 7  # of a backward task
# Numba would compile `matmul` again for each literal.
_OVERWRITE: Any = np.bool_(False)
_ACCUMULATE: Any = np.bool_(True)


@functools.cache
def create_forward_kernel(is_lstm: bool) -> Callable[..., None]:
    """Returns the kernel that computes the last hidden states that fit in `outputs`, and the final state."""
    run_cell = recurrent_cells.run_lstm_cell if is_lstm else recurrent_cells.run_gru_cell

    def run_forward(
        task: np.ndarray,
        x: np.ndarray,
        mask: np.ndarray,
        initial_state: np.ndarray,
        kernel: np.ndarray,
        recurrent_kernel: np.ndarray,
        bias: np.ndarray,
        outputs: np.ndarray,
        final_state: np.ndarray,
        operands: np.ndarray,
        gates: np.ndarray,
        scratch: np.ndarray,
    ) -> None:
        first = task[_FIRST_EXAMPLE]
        count = task[_EXAMPLE_COUNT]
        length = task[_LENGTH]
        input_size = task[_INPUT_SIZE]
        units = task[_UNITS]
        state_size = final_state.shape[1]
        width = scratch.shape[1]
        state = _slice_matrix(final_state, first, count, 0, state_size)
        hidden = _slice_matrix(final_state, first, count, 0, units)
        recurrent_terms = _slice_matrix(scratch, first, count, 0, width)
        biases = view_matrix(get_address(bias), count, bias.shape[1], 0)
        _copy_matrix(_slice_matrix(initial_state, first, count, 0, state_size), state)
        for start in range(0, length, task[_CHUNK_LENGTH]):
            stop = min(start + task[_CHUNK_LENGTH], length)
            first_row = first * length + start * count if task[_SAVES_STEPS] else first * task[_CHUNK_LENGTH]
            row_count = (stop - start) * count
            for step in range(start, stop):
                target = _slice_matrix(operands, first_row + (step - start) * count, count, 0, input_size)
                _copy_matrix(_slice_matrix(x, first, count, step * input_size, input_size), target)
            inputs = _slice_matrix(operands, first_row, row_count, 0, input_size)
            input_terms = _slice_matrix(gates, first_row, row_count, 0, width)
            matmul(inputs, _slice_matrix(kernel, 0, input_size, 0, width), input_terms, _OVERWRITE)

            for step in range(start, stop):
                row = first_row + (step - start) * count
                _copy_matrix(state, _slice_matrix(operands, row, count, input_size, state_size))
                _multiply_panels(hidden, recurrent_kernel, recurrent_terms, _OVERWRITE)
                step_gates = _slice_matrix(gates, row, count, 0, 4 * units)
                for index in range(count):
                    if mask[first + index, step]:
                        run_cell(units, index, step_gates, recurrent_terms, biases, state)
                column = outputs.shape[1] - (length - step) * units
                if column >= 0:
                    _copy_matrix(hidden, _slice_matrix(outputs, first, count, column, units))

    return run_forward


@functools.cache
def create_backward_kernel(is_lstm: bool) -> Callable[..., None]:
    """Returns the kernel that computes the gradients, those of the weights as one term for each task.

    A task's rows of `weight_gradients` are those of the kernel and then of the recurrent kernel. A row of
    `scratch` has the gradients that a cell function writes, and then that of the step's input.
    """
    differentiate_cell = (
        recurrent_cells.differentiate_lstm_cell if is_lstm else recurrent_cells.differentiate_gru_cell
    )

    def run_backward(
        task: np.ndarray,
        output_gradients: np.ndarray,
        final_state_gradient: np.ndarray,
        mask: np.ndarray,
        transposed_kernel: np.ndarray,
        transposed_recurrent_kernel: np.ndarray,
        operands: np.ndarray,
        gates: np.ndarray,
        x_gradient: np.ndarray,
        initial_state_gradient: np.ndarray,
        weight_gradients: np.ndarray,
        bias_gradients: np.ndarray,
        scratch: np.ndarray,
    ) -> None:
        first = task[_FIRST_EXAMPLE]
        count = task[_EXAMPLE_COUNT]
        length = task[_LENGTH]
        input_size = task[_INPUT_SIZE]
        units = task[_UNITS]
        state_size = final_state_gradient.shape[1]
        width = weight_gradients.shape[1]
        bias_size = bias_gradients.shape[1]
        scratch_row = first * task[_CHUNK_LENGTH]
        weight_row = task[_INDEX] * (input_size + units)
        state_gradient = _slice_matrix(initial_state_gradient, first, count, 0, state_size)
        hidden_gradient = _slice_matrix(initial_state_gradient, first, count, 0, units)
        bias_gradient = _slice_matrix(bias_gradients, task[_INDEX], 1, 0, bias_size)
        _copy_matrix(_slice_matrix(final_state_gradient, first, count, 0, state_size), state_gradient)
        _clear_matrix(bias_gradient)
        for stop in range(length, 0, -task[_CHUNK_LENGTH]):
            start = max(0, stop - task[_CHUNK_LENGTH])
            for step in range(stop - 1, start - 1, -1):
                column = output_gradients.shape[1] - (length - step) * units
                if column >= 0:
                    _add_matrix(_slice_matrix(output_gradients, first, count, column, units), hidden_gradient)
                step_gates = _slice_matrix(gates, first * length + step * count, count, 0, 4 * units)
                previous_state = _slice_matrix(
                    operands, first * length + step * count, count, input_size, state_size
                )
                row = scratch_row + (step - start) * count
                gradients = _slice_matrix(scratch, row, count, 0, bias_size)
                for index in range(count):
                    if mask[first + index, step]:
                        differentiate_cell(
                            units, index, step_gates, previous_state, state_gradient, gradients
                        )
                    else:
                        _clear_matrix(_slice_matrix(gradients, index, 1, 0, bias_size))
                _add_matrix(gradients, view_matrix(get_address(bias_gradient), count, bias_size, 0))
                step_terms = _slice_matrix(gradients, 0, count, bias_size - width, width)
                _multiply_panels(step_terms, transposed_recurrent_kernel, hidden_gradient, _ACCUMULATE)

            first_row = first * length + start * count
            row_count = (stop - start) * count
            input_terms = _slice_matrix(scratch, scratch_row, row_count, 0, width)
            inputs = _slice_matrix(operands, first_row, row_count, 0, input_size)
            kernel_gradient = _slice_matrix(weight_gradients, weight_row, input_size, 0, width)
            matmul(inputs.T, input_terms, kernel_gradient, stop < length)
            recurrent_terms = _slice_matrix(scratch, scratch_row, row_count, bias_size - width, width)
            hidden = _slice_matrix(operands, first_row, row_count, input_size, units)
            recurrent_gradient = _slice_matrix(weight_gradients, weight_row + input_size, units, 0, width)
            matmul(hidden.T, recurrent_terms, recurrent_gradient, stop < length)
            if not task[_COMPUTES_X_GRADIENT]:
                continue
            input_gradients = _slice_matrix(scratch, scratch_row, row_count, bias_size, input_size)
            input_weights = _slice_matrix(transposed_kernel, 0, width, 0, input_size)
            matmul(input_terms, input_weights, input_gradients, _OVERWRITE)
            for step in range(start, stop):
                source = _slice_matrix(input_gradients, (step - start) * count, count, 0, input_size)
                _copy_matrix(source, _slice_matrix(x_gradient, first, count, step * input_size, input_size))

    return run_backward


def _multiply_panels(a: np.ndarray, panels: np.ndarray, c: np.ndarray, accumulate: bool) -> None:
    """As `matmul`, where `panels` has the blocks of columns of the right operand, one below the other."""
    depth = a.shape[1]
    panel_row = 0
    for column in range(0, c.shape[1], panels.shape[1]):
        width = min(panels.shape[1], c.shape[1] - column)
        matmul(
            a,
            _slice_matrix(panels, panel_row, depth, 0, width),
            _slice_matrix(c, 0, len(c), column, width),
            accumulate,
        )
        panel_row += depth


@intrinsic
def _slice_matrix(
    _: Numba, matrix: Numba, row: Numba, row_count: Numba, column: Numba, column_count: Numba
) -> Numba:
    """Returns `matrix[row : row + row_count, column : column + column_count]`, and compiles far faster."""
    view_signature = types.Array(types.float32, 2, "A")(*[types.int64] * 4)

    def emit_slice(context: Numba, builder: ir.IRBuilder, _: Numba, args: Sequence[ir.Value]) -> ir.Value:
        array = context.make_array(matrix)(context, builder, args[0])
        stride = builder.extract_value(array.strides, 0)
        offset = builder.add(builder.mul(args[1], stride), builder.mul(args[3], WORD(FLOAT_SIZE)))
        address = builder.add(builder.ptrtoint(array.data, WORD), offset)
        view_type = context.typing_context.resolve_value_type(view_matrix)
        view_type.get_call_type(context.typing_context, view_signature.args, {})
        return context.get_function(view_type, view_signature)(builder, [address, args[2], args[4], stride])

    return view_signature.return_type(matrix, *[types.int64] * 4), emit_slice


@vector_function
def _copy_matrix(source: Array, target: Array) -> None:
    _fill_matrix(target, lambda row, offset, mask: load(source.get_row_address(row) + offset, mask))


@vector_function
def _add_matrix(source: Array, target: Array) -> None:
    def load_sum(row: Value, offset: Value, mask: Value | None) -> Value:
        return load(target.get_row_address(row) + offset, mask) + load(
            source.get_row_address(row) + offset, mask
        )

    _fill_matrix(target, load_sum)


@vector_function
def _clear_matrix(target: Array) -> None:
    _fill_matrix(target, lambda *_: broadcast(0))


def _fill_matrix(target: Array, get_vector: Callable[[Value, Value, Value | None], Value]) -> None:
    for row in iterate(0, target.shape[0]):
        for offset, mask in iterate_vectors(target.shape[1]):
            store(target.get_row_address(row) + offset, get_vector(row, offset, mask), mask)
