"""Measures an op's time, memory and fusion under XLA, beside a baseline."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fusetape.kernels.op_arguments import convert_inputs, get_leaves
from fusetape.kernels.types import Nest
from fusetape.kernels.xla import private

_TIMING_SECONDS = 1.0
_MIN_ROUNDS = 5
_MAX_ROUNDS = 200
# By the dtype's size in bytes, the allowed difference as a fraction of the array's largest magnitude.
_TOLERANCES = {2: 5e-2, 4: 1e-3, 8: 1e-6}
_PASS_NAMES = ("forward", "forward+backward")


class Measurement(NamedTuple):
    """The cost of one compiled function.

    Attributes:
        seconds: The median wall time of a call.
        peak_bytes: The size of the outputs and temporary buffers in XLA's buffer assignment.
        fusion_count: The number of fusion instructions in the optimized HLO.
        native_call_count: The number of its calls to native kernels.
    """

    seconds: float
    peak_bytes: int
    fusion_count: int
    native_call_count: int


class OpMeasurements(NamedTuple):
    """The measurements of one op. If `forward_backward` is None, `no_gradient_reason` says why."""

    forward: Measurement
    forward_backward: Measurement | None = None
    no_gradient_reason: str | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class OpBenchmark:
    """The result of `benchmark_op`. It prints as a table.

    Attributes:
        op: The op's measurements.
        baseline: The baseline's, if there is one.
        mismatch: How the baseline's outputs or gradients differ from the op's, or None if they agree.
    """

    op: OpMeasurements
    baseline: OpMeasurements | None
    mismatch: str | None

    @property
    def forward_speedup(self) -> float | None:
        """The baseline's forward time divided by the op's, or None without a baseline."""
        if self.baseline is None:
            return None
        return self.baseline.forward.seconds / self.op.forward.seconds

    @property
    def forward_backward_speedup(self) -> float | None:
        """The same for both passes together, or None unless the op and the baseline have a gradient."""
        if not (self.baseline and self.baseline.forward_backward and self.op.forward_backward):
            return None
        return self.baseline.forward_backward.seconds / self.op.forward_backward.seconds

    def __repr__(self) -> str:
        subjects = {"op": self.op}
        if self.baseline is not None:
            subjects["baseline"] = self.baseline
        lines = [f"{'':<26}{'Time µs':>12}{'Peak KiB':>12}{'Fusions':>9}{'Native calls':>14}"]
        for label, measurements in subjects.items():
            lines.append(_format_row(f"{label} forward", measurements.forward))
            if measurements.forward_backward is None:
                lines.append(f"{label} has no backward pass: {measurements.no_gradient_reason}")
            else:
                lines.append(_format_row(f"{label} forward+backward", measurements.forward_backward))
        for name, speedup in zip(
            _PASS_NAMES, [self.forward_speedup, self.forward_backward_speedup], strict=True
        ):
            if speedup is not None:
                lines.append(f"Speedup, {name}: {speedup:.2f}x")
        if self.mismatch is not None:
            lines.append(f"WARNING: {self.mismatch}")
        return "\n".join(lines)


class _CompileError(Exception):
    """XLA cannot compile a traced function."""


class _NoGradientError(Exception):
    """The op has no gradient with respect to any input."""


class _CompiledPass:
    """One XLA-compiled function with its arguments, its results and the durations of its calls."""

    def __init__(self, function: Callable[..., list[tf.Tensor]], arguments: Sequence[tf.Tensor]) -> None:
        compiled = tf.function(function, jit_compile=True, autograph=False)
        self._trace = compiled.get_concrete_function(*arguments)
        try:
            serialized = compiled.experimental_get_compiler_ir(*arguments)("optimized_hlo_proto_serialized")
        except (ValueError, tf.errors.OpError) as error:
            raise _CompileError(str(error).partition("\n")[0]) from error
        self._hlo = private.HloProto.FromString(serialized)
        self.results: list[tf.Tensor] = self._trace(*arguments)
        # Calling the trace would add its Python overhead to every time, and so understate a speedup.
        signature = self._trace.function_def.signature
        self._call = functools.partial(
            private.quick_execute,
            signature.name,
            len(signature.output_arg),
            [*arguments, *self._trace.captured_inputs],
            None,
            private.eager_context(),
        )
        self._call()
        self._needs_sync = len(tf.config.list_logical_devices()) > 1  # a call on the CPU is synchronous
        self._durations: list[float] = []

    def time_call(self) -> None:
        start_time = time.perf_counter()
        self._call()
        if self._needs_sync:
            tf.test.experimental.sync_devices()
        self._durations.append(time.perf_counter() - start_time)

    def get_measurement(self) -> Measurement:
        computations = self._hlo.hlo_module.computations
        instructions = [x for computation in computations for x in computation.instructions]
        peak_bytes = sum(
            buffer.size
            for buffer in self._hlo.buffer_assignment.buffer_allocations
            if not (buffer.is_entry_computation_parameter or buffer.is_constant or buffer.is_thread_local)
        )
        return Measurement(
            seconds=statistics.median(self._durations),
            peak_bytes=peak_bytes,
            fusion_count=sum(x.opcode == "fusion" for x in instructions),
            native_call_count=sum(x.custom_call_target.startswith("fusetape_") for x in instructions),
        )


class _CompiledOp:
    """The forward pass of an op, followed in `passes` by both passes together if it has a gradient."""

    def __init__(self, label: str, op: Callable[..., Any], inputs: list[Nest]) -> None:
        self._op = op
        self._inputs = inputs
        self._no_gradient_reason: str | None = None
        tensors = get_leaves(inputs)
        try:
            self.passes = [_CompiledPass(self._compute_outputs, tensors)]
        except _CompileError as error:
            raise ValueError(f"XLA cannot compile `{label}`, so it cannot be benchmarked: {error}") from error
        self.outputs = self.passes[0].results
        self.gradients: list[tf.Tensor] | None = None

        # They are arguments, since XLA would simplify the backward pass for constant upstream gradients.
        rng = np.random.default_rng(0)
        upstream = [tf.cast(rng.normal(size=y.shape), y.dtype) for y in _get_floats(self.outputs)]
        try:
            self.passes.append(_CompiledPass(self._compute_gradients, [*tensors, *upstream]))
        except (LookupError, _NoGradientError) as error:
            self._no_gradient_reason = str(error).partition("\n")[0]
        except _CompileError as error:
            self._no_gradient_reason = f"XLA cannot compile it: {error}"
        else:
            self.gradients = self.passes[1].results[: len(_get_floats(tensors))]

    def get_measurements(self) -> OpMeasurements:
        forward = self.passes[0].get_measurement()
        if self.gradients is None:
            return OpMeasurements(forward, None, self._no_gradient_reason)
        return OpMeasurements(forward, self.passes[1].get_measurement())

    def _compute_outputs(self, *tensors: tf.Tensor) -> list[tf.Tensor]:
        remaining = iter(tensors)
        inputs = tf.nest.map_structure(lambda x: None if x is None else next(remaining), self._inputs)
        return get_leaves(self._op(*inputs))

    def _compute_gradients(self, *arguments: tf.Tensor) -> list[tf.Tensor]:
        """Returns the gradients of the float inputs and the captured variables, and then the outputs."""
        input_count = len(get_leaves(self._inputs))
        tensors = arguments[:input_count]
        with tf.GradientTape() as tape:
            tape.watch(_get_floats(tensors))
            outputs = self._compute_outputs(*tensors)
        sources = [*_get_floats(tensors), *tape.watched_variables()]
        gradients = []
        if sources and _get_floats(outputs):
            gradients = tape.gradient(_get_floats(outputs), sources, list(arguments[input_count:]))
        if not get_leaves(gradients):
            raise _NoGradientError("No float output has a gradient with respect to a float input.")
        dense_gradients = [
            tf.zeros_like(source) if gradient is None else tf.convert_to_tensor(gradient)
            for source, gradient in zip(sources, gradients, strict=True)
        ]
        return [*dense_gradients, *outputs]


def benchmark_op(
    op: Callable[..., Any], *inputs: Nest, baseline: Callable[..., Any] | None = None, **static: object
) -> OpBenchmark:
    """Measures the forward pass of `op`, and both passes together, each as one XLA program.

    A time is the median of calls that alternate between the op and the baseline for about a second. It
    includes TensorFlow's dispatch of one XLA call, so use inputs of a realistic size.

    Peak memory is read from XLA's buffer assignment: the outputs and the temporary buffers, which XLA
    allocates together for a call. It excludes the inputs, and arrays that a native kernel allocates itself.

    Args:
        op: A fused op, a native op, or any function of tensors.
        *inputs: Its positional arguments: tensors, arrays, None, or nests of them. The backward pass
            computes the gradient of every float input, and of every trainable variable that `op` reads.
        baseline: Another implementation, which receives the same arguments. If its outputs or input
            gradients differ from the op's by more than rounding, the result's `mismatch` says how.
        **static: Keyword arguments for `op` and `baseline`.

    Returns:
        A printable result with `op`, `baseline`, `forward_speedup`, `forward_backward_speedup` and
        `mismatch`. `op` and `baseline` each have `forward` and `forward_backward`, with the fields `seconds`,
        `peak_bytes`, `fusion_count` and `native_call_count`. Without a gradient, `forward_backward` is None
        and `no_gradient_reason` says why.

    Raises:
        ValueError: XLA cannot compile the forward pass of `op` or `baseline`.

    Example:
        >>> from fusetape import kernels
        >>> swish = kernels.fused_op(lambda x: x * tf.sigmoid(x))
        >>> result = benchmark_op(swish, tf.ones((64, 64)), baseline=tf.nn.silu)
        >>> result.op.forward.fusion_count, result.op.forward.peak_bytes, result.mismatch
        (1, 16384, None)
    """
    converted_inputs = convert_inputs(inputs)
    compiled_op = _CompiledOp("op", functools.partial(op, **static), converted_inputs)
    if baseline is None:
        _time_passes(compiled_op.passes)
        return OpBenchmark(compiled_op.get_measurements(), None, None)
    compiled_baseline = _CompiledOp("baseline", functools.partial(baseline, **static), converted_inputs)
    _time_passes([*compiled_op.passes, *compiled_baseline.passes])
    mismatch = _describe_mismatch("output", compiled_op.outputs, compiled_baseline.outputs)
    if mismatch is None and compiled_op.gradients and compiled_baseline.gradients:
        mismatch = _describe_mismatch("gradient", compiled_op.gradients, compiled_baseline.gradients)
    return OpBenchmark(compiled_op.get_measurements(), compiled_baseline.get_measurements(), mismatch)


def _time_passes(passes: Sequence[_CompiledPass]) -> None:
    """Interleaves the calls, so that a change in the machine's load affects all passes equally."""
    deadline = time.perf_counter() + _TIMING_SECONDS
    for round_index in range(_MAX_ROUNDS):
        if round_index >= _MIN_ROUNDS and time.perf_counter() > deadline:
            return
        for compiled_pass in passes:
            compiled_pass.time_call()


def _describe_mismatch(
    kind: str, op_values: Sequence[tf.Tensor], baseline_values: Sequence[tf.Tensor]
) -> str | None:
    if len(op_values) != len(baseline_values):
        return f"The baseline has {len(baseline_values)} {kind}s, and the op has {len(op_values)}."
    for index, (actual, expected) in enumerate(zip(op_values, baseline_values, strict=True)):
        if actual.shape != expected.shape or actual.dtype != expected.dtype:
            return (
                f"The baseline's {kind} {index} is {expected.dtype.name} of shape {expected.shape}, and the "
                f"op's is {actual.dtype.name} of shape {actual.shape}."
            )
        tolerance = 0.0
        if actual.dtype.is_floating or actual.dtype.is_complex:
            tolerance = _TOLERANCES[actual.dtype.real_dtype.size]
        actual_array = np.asarray(actual).astype("complex128" if actual.dtype.is_complex else "float64")
        expected_array = np.asarray(expected).astype(actual_array.dtype)
        magnitude = np.max(np.abs(expected_array), initial=0, where=np.isfinite(expected_array))
        is_close = np.isclose(actual_array, expected_array, 0, tolerance * magnitude, equal_nan=True)
        if not is_close.all():
            difference = np.abs(actual_array[~is_close] - expected_array[~is_close]).max()
            return f"The baseline's {kind} {index} differs from the op's by up to {difference:.3g}."
    return None


def _get_floats(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    return [x for x in tensors if x.dtype.is_floating]


def _format_row(label: str, measurement: Measurement) -> str:
    return (
        f"{label:<26}{measurement.seconds * 1e6:>12,.1f}{measurement.peak_bytes / 1024:>12,.1f}"
        f"{measurement.fusion_count:>9}{measurement.native_call_count:>14}"
    )
