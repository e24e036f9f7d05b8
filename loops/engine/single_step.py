"""Runs one checked step in each compiled call, for training loops that Python must drive."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.types import ConcreteFunction, Nest
from fusetape.layers.core.inputs import map_arrays
from fusetape.loops.data import checks
from fusetape.loops.data.array_buffers import pack_structure
from fusetape.loops.engine import failures
from fusetape.loops.engine.checked_call import CheckedCall, create_checked_call, get_rollback_variables
from fusetape.loops.engine.compile_budget import CompileBudget
from fusetape.loops.engine.compiler import Compiler, FlatCall
from fusetape.loops.engine.rollback import VariableSnapshot, call_with_rollback
from fusetape.loops.engine.step_binding import Arguments
from fusetape.loops.engine.variables import are_all_finite, get_state_variables
from fusetape.loops.rewrites.check_registry import CheckRegistry

FlatStep = Callable[..., Nest]


class _StepResult(NamedTuple):
    outputs: Nest
    are_finite: Sequence[float]  # one flag each for the arguments, the loss and the weights
    failure: str | None


class SingleStep:
    """The implementation of `Loop.run_step`.

    The traced program rolls back a failed step itself, so a successful step costs a single call.
    """

    def __init__(self, compiler: Compiler, step: Callable[[Arguments], Nest]) -> None:
        self._compiler = compiler
        self._step = step
        self._budget = CompileBudget()

    def __call__(self, arguments: Arguments, step_number: int, check_finite: bool) -> Nest:
        """Returns the step's outputs. `step_number` identifies the step in error messages."""
        inputs: list[Tensor] = []
        keeps_dtype: list[bool] = []

        def add_input(value: object) -> str:
            is_tensor = tf.is_tensor(value)
            if isinstance(value, float):
                value = np.float64(value)
            tensor = tf.convert_to_tensor(value)
            inputs.append(tensor)
            keeps_dtype.append(is_tensor and tensor.dtype == tf.float64)
            return str(len(inputs) - 1)

        structure = map_arrays(add_input, arguments)
        signature = [(tensor.dtype, tuple(tensor.shape)) for tensor in inputs]
        key = repr(structure), check_finite, *keeps_dtype, *signature
        compiler = self._compiler
        if not (compiler.options.must_compile or self._budget.should_compile(key)):
            compiler = compiler.without_xla
        compiler.trace_cache.invalidate_if_mutated()
        flat_step = functools.partial(self._call_step, structure, keeps_dtype)
        try:
            if compiler.options.run_eagerly:
                result = self._run_eagerly(flat_step, inputs, check_finite)
            else:
                result = self._run_traced(compiler, key, flat_step, inputs, check_finite)
        except failures.StepFailedError as error:
            raise failures.create_check_error(f"step {step_number}", str(error)) from None
        if not result.failure and all(result.are_finite):
            return result.outputs

        are_arguments_finite, is_loss_finite, _ = result.are_finite
        if not are_arguments_finite:
            arrays = [np.atleast_1d(tensor) for tensor in inputs]
            checks.check_all_finite(_pack_arguments(structure, arrays), "arguments")
        if result.failure:
            raise failures.create_check_error(f"step {step_number}", result.failure)
        value_name = "a weight" if is_loss_finite else "the loss"
        raise failures.create_divergence_error(f"step {step_number}", value_name)

    def _run_traced(
        self, compiler: Compiler, key: Hashable, step: FlatStep, inputs: list[Tensor], check_finite: bool
    ) -> _StepResult:
        def trace_step() -> CheckedCall:
            specs = list(map(tf.TensorSpec.from_tensor, inputs))
            add_rollback = functools.partial(self._add_rollback, check_finite)
            return create_checked_call(compiler, step, specs, add_rollback)

        def run_step() -> _StepResult:
            call, trace, check_registry = compiler.get_program(("step", key), trace_step)
            *flat_outputs, status_tensor = call(*inputs)
            status = memoryview(status_tensor).tolist()
            outputs = _pack_outputs(trace.structured_outputs, flat_outputs)
            return _StepResult(outputs, status[:3], check_registry.describe_status(status[3:]))

        return compiler.xla_status.retry_without_xla(run_step)

    def _run_eagerly(self, step: FlatStep, inputs: list[Tensor], check_finite: bool) -> _StepResult:
        tracer = self._compiler.tracer
        variables = [tracer.seed_stream.state, *get_state_variables(tracer.state)]
        snapshot = VariableSnapshot.capture_values(variables)
        with tracer.enter_step():
            outputs = call_with_rollback(lambda: step(*inputs), snapshot, CheckRegistry())
        # Listed again, because the first step may create the variables.
        are_finite = self._check_finite(inputs, outputs, get_state_variables(tracer.state), check_finite)
        if not all(are_finite):
            snapshot.restore_values()
        return _StepResult(outputs, are_finite, None)

    def _call_step(self, structure: Arguments, keeps_dtype: Sequence[bool], *inputs: Tensor) -> Nest:
        cast_inputs = self._compiler.create_input_cast(keeps_dtype)
        return self._step(_pack_arguments(structure, cast_inputs(inputs)))

    def _add_rollback(self, check_finite: bool, step: FlatCall, trace: ConcreteFunction) -> FlatCall:
        """Returns `step` with a rollback in the graph, and the three finiteness flags before its status."""

        def run_or_roll_back(*inputs: Tensor) -> list[Tensor]:
            snapshot = VariableSnapshot.capture_values(get_rollback_variables(self._compiler, trace))
            *flat_outputs, check_status = step(*inputs)
            outputs = _pack_outputs(trace.structured_outputs, flat_outputs)
            are_finite = self._check_finite(inputs, outputs, snapshot.variables, check_finite)
            snapshot.restore_unless(tf.reduce_all(are_finite) & (check_status[0] == 0))
            status = tf.concat([tf.cast(are_finite, tf.float64), check_status], 0)
            return [*flat_outputs, status]

        return run_or_roll_back

    def _check_finite(
        self, inputs: Sequence[Tensor], outputs: Nest, variables: Sequence[tf.Variable], check_inputs: bool
    ) -> list[Tensor]:
        """Returns whether the inputs, the loss and the weights are finite. A disabled check passes."""
        losses = []
        weights = []
        if self._compiler.options.stop_on_divergence:
            loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
            if tf.is_tensor(loss):
                losses.append(loss)
            weights = [variable for variable in variables if variable.trainable]
        checked_inputs = inputs if check_inputs else []
        return [are_all_finite(checked_inputs), are_all_finite(losses), are_all_finite(weights)]


def _pack_arguments(structure: Arguments, values: list[Tensor]) -> Arguments:
    return {key: pack_structure(argument, values) for key, argument in structure.items()}


def _pack_outputs(structure: Nest, tensors: Sequence[Tensor]) -> Nest:
    """Returns `tensors` in the structure of a trace's outputs, whose None entries have no tensor."""
    if structure is None:
        return None
    if tf.is_tensor(structure):
        return tensors[0]
    remaining = iter(tensors)
    leaves = tf.nest.flatten(structure, expand_composites=True)
    values = [None if leaf is None else next(remaining) for leaf in leaves]
    return tf.nest.pack_sequence_as(structure, values, expand_composites=True)
