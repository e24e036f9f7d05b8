"""The program that runs many steps in one call: gathers batches, sums scalars and checks for divergence."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.graph.allowlist import COMPILABLE_DTYPES
from fusetape.kernels.native.builtin import gather
from fusetape.kernels.types import ConcreteFunction, Nest, TensorLike
from fusetape.kernels.xla.tracing import is_in_xla
from fusetape.layers.introspection.keras_versions import Metric
from fusetape.loops.data import array_buffers
from fusetape.loops.data.chunks import MAX_EPOCHS_PER_CALL, Chunk, get_max_steps_per_chunk
from fusetape.loops.data.sample_feed import sample_row_indices
from fusetape.loops.engine.compiler import Compiler, FlatCall
from fusetape.loops.engine.failures import StepFailedError
from fusetape.loops.engine.program import CallResult, Program, StepRange
from fusetape.loops.engine.rollback import VariableSnapshot, call_with_rollback
from fusetape.loops.engine.step import EagerStep, TracedStep
from fusetape.loops.engine.step_loop import LoopState, has_compiled_loop, repeat_step
from fusetape.loops.engine.step_summaries import get_used_step_index
from fusetape.loops.engine.variables import are_all_finite, get_read_handles, get_state_variables
from fusetape.loops.rewrites.check_registry import CheckRegistry, create_ok_status

BatchStep = Callable[[Nest], Mapping[str, Tensor]]

MAX_SCALARS = 256
# A call's control vector is [start, full_step_count, tail_step_count, epoch_count, starts_epoch], followed by
# the totals so far.
_HEADER_SIZE = 5
_CONTROL_SIZE = _HEADER_SIZE + MAX_SCALARS


class MultiStepProgram(Program):
    """One step, for one data structure and batch size, inside while loops over steps and epochs.

    The bounds of both loops are arguments, so the program compiles once. An epoch's partial last batch has
    its own trace in the same program, so it costs no further call.

    Args:
        compiler: Traces and compiles the program.
        step: Maps one batch to named scalars.
        metrics: Reset at the start of each epoch, and read at the end of each call.
        chunk: An example of the data.
        batch_shapes: One shape for each array, possibly with unknown dimensions. With them, the program
            accepts any chunk whose batches fit, and XLA must be off.
    """

    def __init__(
        self,
        compiler: Compiler,
        step: BatchStep,
        metrics: Sequence[Metric],
        chunk: Chunk,
        batch_shapes: Sequence[tf.TensorShape] | None = None,
    ) -> None:
        super().__init__(compiler, metrics)
        self._user_step = step
        self._structure = chunk.bundle.structure
        self._sample_specs = chunk.sample_specs
        self._has_flat_inputs = not batch_shapes
        self._cast_inputs = compiler.create_input_cast(chunk.bundle.keeps_dtype)
        self._check_registry = CheckRegistry()
        self._traced_losses: list[Tensor] = []  # one for each trace of the step

        self._steps = self._create_steps(chunk, batch_shapes)
        # Metrics are user code too, so they are rewritten and may have fallback ops.
        self._metric_steps = []
        if metrics:
            self._metric_steps.append(self._wrap_function(self._reset_metrics, None, []))
            self._metric_steps.append(self._wrap_function(self._compute_metric_results, None, []))
        self._classify_variables()
        self.untracked_handles = [handle for step in self._steps for handle in step.untracked_handles]
        self.graph = self._steps[0].graph
        self._steps = self._specialize_steps()
        self._is_compiled = all(step.is_compiled for step in (*self._steps, *self._metric_steps))
        self._allows_offset = all(map(has_compiled_loop, self._steps))
        self._layouts = [flat_array[1:] for flat_array in chunk.bundle.get_flat_arrays(self._allows_offset)]

        self._variables: list[tf.Variable] = []  # those that the traced call reads and checks
        self._call: FlatCall
        if self.is_eager:
            compiler.tracer.seed_keras_layers()
            self._call = self._run_eagerly
        else:
            inputs = self.load_chunk(chunk)
            self._call = self._create_call(inputs)
            if self._is_compiled:  # a call of zero epochs compiles it, or fails before any variable changes
                self._call(tf.zeros(_CONTROL_SIZE, tf.float64), *inputs)

    def load_chunk(self, chunk: Chunk) -> list[Tensor]:
        batch_size = chunk.row_indices.shape[1]
        indices_shape = get_max_steps_per_chunk(batch_size), batch_size
        row_indices = array_buffers.allocate_aligned(indices_shape, np.dtype(np.int32))
        row_indices[: len(chunk.row_indices)] = chunk.row_indices
        flat_arrays = [
            array_buffers.to_tensor_zero_copy(row_indices, allow_offset=False),
            *chunk.bundle.get_flat_arrays(self._allows_offset),
        ]
        if self._has_flat_inputs:
            return [flat_array.tensor for flat_array in flat_arrays]
        return [array_buffers.reshape_flat_array(*flat_array) for flat_array in flat_arrays]

    def run_steps(self, inputs: list[Tensor], steps: StepRange, totals: Sequence[float] | None) -> CallResult:
        control = _create_control_vector(steps, totals)
        if self._is_compiled:
            log, status, *previous_values = self._call(control, *inputs)
            snapshot = VariableSnapshot(self._variables[: len(previous_values)], previous_values)
        else:  # outside XLA a failed check raises, so the call cannot return the previous values
            variables = self.get_variables() if self.is_eager else self._variables
            snapshot = VariableSnapshot.capture_values(variables)
            call = functools.partial(self._call, control, *inputs)
            try:
                log, status = call_with_rollback(call, snapshot, self._check_registry)
            except StepFailedError as error:
                return CallResult(np.empty(0), np.empty(0), True, str(error), VariableSnapshot())

        log = np.asarray(log)[: steps.epoch_count]
        weights_are_finite, *check_status = np.asarray(status).tolist()
        scalar_count = len(self.scalar_names)
        return CallResult(
            totals=log[:, :scalar_count],
            metric_results=log[:, scalar_count:],
            weights_are_finite=bool(weights_are_finite),
            failure=self._check_registry.describe_status(check_status),
            snapshot=snapshot,
        )

    def get_objective_tensors(self) -> list[Tensor]:
        """Returns the loss. The step's other values are only reported."""
        return [loss for loss in self._traced_losses if loss.graph is self.graph]

    def _classify_variables(self) -> None:
        for step in self._steps:
            self._captured_variables += [
                variable for variable in step.captured_variables if variable is not self.summary_step_index
            ]
        state_ids = set(map(id, get_state_variables(self.state)))
        candidates = get_state_variables(self._metrics)
        if self._metric_steps:
            reset_step, result_step = self._metric_steps
            candidates += reset_step.captured_variables
            # `result` may also read a variable on which training depends.
            read_ids = {id(handle) for step in self._steps for handle in get_read_handles(step.graph)}
            candidates += [x for x in result_step.captured_variables if id(x.handle) not in read_ids]
        self.metric_variables = [variable for variable in candidates if id(variable) not in state_ids]

    def _create_steps(self, chunk: Chunk, batch_shapes: Sequence[tf.TensorShape] | None) -> list[EagerStep]:
        """Returns the step for a full batch, followed by that for a partial batch if there is one."""
        flat_arrays = chunk.bundle.get_flat_arrays(self._compiler.uses_xla)
        dtypes = [flat_array.tensor.dtype for flat_array in flat_arrays]
        if batch_shapes:
            batch_size = None
            shapes = list(batch_shapes)
        else:
            batch_size = chunk.row_indices.shape[1]
            shapes = [tf.TensorShape([batch_size, *array.shape[1:]]) for array in chunk.bundle.arrays]

        def create_step(batch_size: int | None, row_counts: Iterable[int | None]) -> EagerStep:
            specs = [
                tf.TensorSpec([row_count, *shape[1:]], dtype)
                for row_count, shape, dtype in zip(row_counts, shapes, dtypes, strict=False)
            ]
            return self._wrap_function(self._run_user_step, batch_size, specs)

        if chunk.sample_specs:
            steps = [create_step(batch_size, [row_count for _, row_count in chunk.sample_specs])]
        else:
            steps = [create_step(batch_size, [shape[0] for shape in shapes])]
        if chunk.compiled_tail_size:
            steps.append(create_step(chunk.compiled_tail_size, itertools.repeat(chunk.compiled_tail_size)))
        return steps

    def _wrap_function(
        self, function: Callable[..., list[Tensor]], batch_size: int | None, specs: list[tf.TensorSpec]
    ) -> EagerStep:
        if self.is_eager:
            return EagerStep(function, batch_size)
        return TracedStep(function, batch_size, specs, self._compiler, self._check_registry)

    def _specialize_steps(self) -> list[EagerStep]:
        """Returns the steps to run in place of those that were traced for whole batches."""
        return self._steps

    def _create_call(self, inputs: list[Tensor]) -> FlatCall:
        return self._compiler.create_flat_call(self._trace_call(self._steps, inputs), self._is_compiled)

    def _trace_call(self, steps: Sequence[EagerStep], inputs: list[Tensor]) -> ConcreteFunction:
        specs = [tf.TensorSpec([_CONTROL_SIZE], tf.float64)]
        for tensor in inputs:
            shape = tensor.shape if self._has_flat_inputs else [None] * tensor.shape.rank
            specs.append(tf.TensorSpec(shape, tensor.dtype))
        function = tf.function(lambda *arguments: self._run_in_graph(steps, *arguments), autograph=False)
        return function.get_concrete_function(*specs)

    def _run_eagerly(self, *arguments: Tensor) -> list[Tensor]:
        with self._compiler.tracer.enter_step():
            log, check_status = self._run_epochs(self._steps, *arguments)
        # Listed only now, because the first step may create the variables.
        return [log, self._create_status(self.get_variables(), check_status)]

    def _run_in_graph(self, steps: Sequence[EagerStep], *arguments: Tensor) -> list[Tensor]:
        """Reads the variables before all steps and checks them after, so neither adds to a step's cost."""
        options = self._compiler.options
        run_epochs = functools.partial(self._run_epochs, steps, *arguments)
        needs_snapshot = False
        if self._is_compiled:
            run_epochs = tf.function(run_epochs, jit_compile=True, autograph=False).get_concrete_function()
            needs_snapshot = options.stop_on_divergence or bool(self._check_registry)
        self._variables = self.get_variables()
        snapshot = VariableSnapshot.capture_values(self._variables if needs_snapshot else [])
        log, check_status = run_epochs()
        return [log, self._create_status(self._variables, check_status), *snapshot.values]

    def _create_status(self, variables: Sequence[tf.Variable], check_status: Tensor) -> Tensor:
        """Returns whether the weights are finite, followed by `check_status`, as one vector."""
        weights = []
        if self._compiler.options.stop_on_divergence:
            weights = [variable for variable in variables if variable.trainable]
        is_finite = tf.cast(are_all_finite(weights), tf.float64)
        return tf.concat([[is_finite], check_status], 0)

    def _run_epochs(
        self, steps: Sequence[EagerStep], control: Tensor, row_indices: Tensor, *arrays: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns a row of totals and metric results for each epoch, and the check status."""
        start, *step_counts, epoch_count, starts_epoch = tf.unstack(tf.cast(control[:_HEADER_SIZE], tf.int32))
        if self._has_flat_inputs:
            row_indices = tf.reshape(row_indices, [-1, self._steps[0].batch_size])

        def reset_metrics(check_status: Tensor) -> Tensor:
            return self._metric_steps[0]([], check_status)[1]

        def run_epoch(
            epoch: Tensor, log: tf.TensorArray, check_status: Tensor
        ) -> tuple[Tensor, tf.TensorArray, Tensor]:
            if self._metrics:
                check_status = tf.cond(
                    starts_epoch > 0, lambda: reset_metrics(check_status), lambda: check_status
                )
            totals = control[_HEADER_SIZE:]
            if not self.is_eager:  # an eager step names its scalars only when it first runs
                totals = totals[: len(self.scalar_names)]
            state = LoopState(start + epoch * sum(step_counts), totals, check_status)
            for step, step_count in zip(steps, step_counts, strict=False):
                get_batch = functools.partial(self._gather_batch, row_indices, arrays, step)
                state = repeat_step(step, get_batch, state, state.step_index + step_count)
            metric_results: Sequence[Tensor] = []
            check_status = state.check_status
            if self._metrics:
                metric_results, check_status = self._metric_steps[1]([], check_status)
            log = log.write(epoch, tf.concat([state.totals, *metric_results], 0))
            return epoch + 1, log, check_status

        log = tf.TensorArray(tf.float64, epoch_count if self.is_eager else MAX_EPOCHS_PER_CALL)
        loop_variables = tf.constant(0), log, create_ok_status()
        _, log, check_status = tf.while_loop(
            lambda epoch, *_: epoch < epoch_count, run_epoch, loop_variables, parallel_iterations=1
        )
        return log.stack(), check_status

    def _gather_batch(
        self, row_indices: Tensor, arrays: Sequence[Tensor], step: EagerStep, step_index: Tensor
    ) -> tuple[list[Tensor], Tensor | int]:
        """Returns the batch of one step, and its size. A replica gathers only its own rows."""
        batch_size = step.batch_size
        step_indices = tf.gather(row_indices, step_index)[:batch_size]
        indices_by_array: Iterable[Tensor] = itertools.repeat(step_indices)
        if self._sample_specs is not None:
            indices_by_array = sample_row_indices(step_indices, self._sample_specs)
        if step.row_slices:
            pairs = zip(indices_by_array, step.row_slices, strict=False)
            indices_by_array = [indices if rows is None else indices[rows] for indices, rows in pairs]
        batch: list[Tensor] = []
        for array, layout, indices in zip(arrays, self._layouts, indices_by_array, strict=False):
            if is_in_xla() and array.dtype not in COMPILABLE_DTYPES:
                batch.append(None)  # such as a string field, which a compiled step does not read
                continue
            if not self._has_flat_inputs:
                batch.append(tf.gather(array, indices))
            elif is_in_xla() and gather.can_gather(array.dtype, layout[1], indices):
                batch.append(gather.gather_rows(array, *layout, indices))
            else:
                batch.append(tf.gather(array_buffers.reshape_flat_array(array, *layout), indices))
        return batch, batch_size or tf.cast(tf.size(step_indices), tf.float64)

    def _run_user_step(self, *flat_batch: Tensor) -> list[Tensor]:
        batch = array_buffers.pack_structure(self._structure, self._cast_inputs(flat_batch))
        scalars = self._user_step(batch)
        if len(scalars) > MAX_SCALARS:
            raise ValueError(f"A step may return up to {MAX_SCALARS} values, but returned {len(scalars)}.")
        self.scalar_names = list(scalars)
        if (step_index := get_used_step_index()) is not None:
            self.summary_step_index = step_index
            step_index.assign_add(1)
        if not scalars:
            return [tf.zeros(0, tf.float64)]
        means = compute_batch_means(scalars)
        if "loss" in scalars and not self.is_eager:
            self._traced_losses.append(means[self.scalar_names.index("loss")])
        return [tf.stack(means)]

    def _reset_metrics(self) -> list[Tensor]:
        for metric in self._metrics:
            metric.reset_state()
        return []

    def _compute_metric_results(self) -> list[Tensor]:
        results: dict[str, Tensor] = {}
        for metric in self._metrics:
            result = metric.result()
            if isinstance(result, Mapping):
                results.update(result)
            else:
                results[metric.name] = result
        results = {name: tf.cast(value, tf.float64) for name, value in results.items()}
        self.result_shapes = {name: tuple(value.shape) for name, value in results.items()}
        return [tf.reshape(value, [-1]) for value in results.values()]


def compute_batch_means(values: Mapping[str, TensorLike]) -> list[Tensor]:
    """Returns the mean of each value that a step returned, as a float64 scalar."""
    means = []
    for value in map(tf.convert_to_tensor, values.values()):
        if value.dtype not in (tf.float32, tf.float64):
            value = tf.cast(value, tf.float32)
        means.append(tf.cast(tf.reduce_mean(value), tf.float64))
    return means


def _create_control_vector(steps: StepRange, totals: Sequence[float] | None) -> Tensor:
    tail_step_count = int(steps.ends_with_tail)
    full_step_count = steps.step_count - tail_step_count
    control = np.zeros(_CONTROL_SIZE)
    control[:_HEADER_SIZE] = steps.start, full_step_count, tail_step_count, steps.epoch_count, totals is None
    if totals is not None:
        control[_HEADER_SIZE : _HEADER_SIZE + len(totals)] = totals
    return tf.constant(control)
