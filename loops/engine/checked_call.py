"""Compiles a function for single calls, each of which also returns the status of its runtime checks."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from fusetape.kernels.graph.allowlist import COMPILABLE_DTYPES
from fusetape.kernels.types import ConcreteFunction, Nest
from fusetape.loops.engine.compiler import Compiler, FlatCall
from fusetape.loops.engine.rollback import VariableSnapshot, call_with_rollback
from fusetape.loops.engine.variables import get_local_variables, get_written_variables
from fusetape.loops.rewrites.check_registry import CheckRegistry, create_ok_status

# Adds ops around a rewritten step. It also receives the step's trace.
StepWrapper = Callable[[FlatCall, ConcreteFunction], FlatCall]


class CheckedCall(NamedTuple):
    """A traced and rewritten function.

    Attributes:
        call: Returns the flat outputs of `trace`, followed by the check status. If a fallback op raises, it
            restores the variables and raises `StepFailedError`.
        trace: The function before it was rewritten.
        check_registry: Decodes the check status.
    """

    call: FlatCall
    trace: ConcreteFunction
    check_registry: CheckRegistry


def create_checked_call(
    compiler: Compiler,
    function: Callable[..., Nest],
    specs: Sequence[tf.TensorSpec],
    wrap_step: StepWrapper = lambda step, _: step,
) -> CheckedCall:
    """Traces and rewrites `function` for `specs`. XLA compiles it at its first call."""
    check_registry = CheckRegistry()
    trace = compiler.trace_function(function, *specs)
    rewritten_step = compiler.rewrite_trace(trace, check_registry)
    is_compiled = rewritten_step.is_compiled and all(spec.dtype in COMPILABLE_DTYPES for spec in specs)

    def run_step(*inputs: tf.Tensor) -> list[tf.Tensor]:
        outputs, check_status = rewritten_step(inputs, create_ok_status())
        return [*outputs, check_status]

    program = tf.function(wrap_step(run_step, trace), jit_compile=is_compiled or None, autograph=False)
    call = compiler.create_flat_call(program.get_concrete_function(*specs), is_compiled)
    if is_compiled:
        return CheckedCall(call, trace, check_registry)
    variables = get_rollback_variables(compiler, trace)

    def call_or_roll_back(*inputs: tf.Tensor) -> Sequence[tf.Tensor]:
        snapshot = VariableSnapshot.capture_values(variables)
        return call_with_rollback(lambda: call(*inputs), snapshot, check_registry)

    return CheckedCall(call_or_roll_back, trace, check_registry)


def get_rollback_variables(compiler: Compiler, trace: ConcreteFunction) -> list[tf.Variable]:
    """Returns the variables that `trace` may write once it is rewritten, which adds the seed stream."""
    tracer = compiler.tracer
    return get_local_variables([*get_written_variables(trace, tracer.state), tracer.seed_stream.state])
