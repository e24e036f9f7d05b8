"""The multi-step program under a strategy: each local replica runs its own, on its shard of each batch."""

import copy
import functools
import logging
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.xla import private
from fusetape.layers.introspection.fingerprints import compute_checksum, compute_digest
from fusetape.layers.introspection.keras_versions import Metric
from fusetape.loops.data.chunks import Chunk
from fusetape.loops.engine import compile_cache
from fusetape.loops.engine.compiler import Compiler, FlatCall
from fusetape.loops.engine.distribution import update_distributed_copies
from fusetape.loops.engine.multi_step import BatchStep, MultiStepProgram
from fusetape.loops.engine.program import CallResult, StepRange
from fusetape.loops.engine.step import EagerStep, TracedStep
from fusetape.loops.engine.variables import get_local_variables
from fusetape.loops.sharding.layouts import REPLICATED, Sharded
from fusetape.loops.sharding.sharded_trace import Replica, ShardedTrace

logger = logging.getLogger(__name__)


class ShardedProgram(MultiStepProgram):
    """The program of a compiler with a cluster. The arguments are those of `MultiStepProgram`.

    A step that cannot be sharded runs on whole batches, on the first device of each worker.

    Attributes:
        sharded_traces: The step for a full batch and that for a partial one, or none if they run whole.
    """

    def __init__(self, compiler: Compiler, step: BatchStep, metrics: Sequence[Metric], chunk: Chunk) -> None:
        assert compiler.cluster is not None
        self.sharded_traces: list[ShardedTrace] = []
        self._cluster = compiler.cluster
        self._copies = compiler.cluster.copies
        self._other_steps: list[list[EagerStep]] = []  # for each local replica but the first
        self._step_digest = ""
        self._data_digests = ["", ""]  # of the loaded chunk's shapes, and of its first batch
        super().__init__(compiler, step, metrics, chunk)

    def load_chunk(self, chunk: Chunk) -> list[Tensor]:
        full_batch_layouts = [layout for trace in self.sharded_traces[:1] for layout in trace.input_layouts]
        are_all_sharded = full_batch_layouts and REPLICATED not in full_batch_layouts
        if chunk.read_all_rows is not None and not are_all_sharded:
            chunk = chunk._replace(bundle=chunk.read_all_rows())
        if self._cluster.workers.count > 1:
            shapes = [chunk.bundle.row_signature, chunk.row_indices.shape, chunk.tail_size, chunk.ends_epoch]
            rows = slice(1) if chunk.sample_specs is not None else chunk.row_indices[0]
            arrays = [array[rows] for array in chunk.bundle.arrays if chunk.read_all_rows is None]
            self._data_digests = [compute_digest(shapes), compute_digest(list(map(compute_checksum, arrays)))]
        return super().load_chunk(chunk)

    def run_steps(self, inputs: list[Tensor], steps: StepRange, totals: Sequence[float] | None) -> CallResult:
        self._check_workers_agree()
        variables = self._get_copied_variables()
        self._copies.broadcast_values(self._get_shared_variables())
        self._copies.update_local_copies(variables)
        try:
            return super().run_steps(inputs, steps, totals)
        finally:
            if not self.sharded_traces:  # only the first device has trained
                update_distributed_copies(self._get_copied_variables())
            self._copies.clear_summed_copies(variables)

    def _specialize_steps(self) -> list[EagerStep]:
        steps = [step for step in self._steps if isinstance(step, TracedStep)]
        count = self._cluster.replica_count
        variables = self.get_variables()
        traces = [ShardedTrace(step.trace, count, self.uses_xla, variables) for step in steps]
        if obstacle := self._find_obstacle(traces):
            self._warn_once(
                f"Each worker trains on whole batches with one device, because {obstacle}. The result is "
                "that of one device, but so is the speed."
            )
            return self._steps
        self.sharded_traces = traces
        self._step_digest = compute_digest([trace.describe_exchanges() for trace in traces])
        first_steps, *self._other_steps = (
            list(map(functools.partial(self._create_replica_step, replica), steps, traces))
            for replica in self._cluster.replicas
        )
        return first_steps

    def _find_obstacle(self, traces: Sequence[ShardedTrace]) -> str | None:
        """Returns why the replicas could not all compute the same update, or None."""
        if self.is_eager:
            return "run_eagerly is set"
        if op_types := sorted({op_type for trace in traces for op_type in trace.unrepeatable_ops}):
            return f"these ops have a state outside the variables: {', '.join(op_types)}"
        if any(tf.raw_ops.VarIsInitializedOp(resource=handle) for handle in self.untracked_handles):
            return "the step updates a variable that is not in `state`"
        copies = [private.get_variable_copies(variable) for variable in self._captured_variables]
        if any(x is not own[0] for x, own in zip(self._captured_variables, copies, strict=True)):
            return "the step calls a tf.function that was traced for several devices"
        return None

    def _create_replica_step(self, replica: Replica, step: TracedStep, trace: ShardedTrace) -> EagerStep:
        replica_step = copy.copy(step)
        replica_trace = trace.emit_replica(replica)
        replica_step.rewritten_step = self._compiler.rewrite_trace(replica_trace, self._check_registry)
        replica_step.is_compiled = replica_step.rewritten_step.is_compiled
        replica_step.row_slices = [
            layout.get_slice(replica.position) if isinstance(layout, Sharded) else None
            for layout in trace.input_layouts
        ]
        return replica_step

    def _create_call(self, inputs: list[Tensor]) -> FlatCall:
        calls = [super()._create_call(inputs)]
        variables = self._get_copied_variables()
        for index, steps in enumerate(self._other_steps, 1):
            trace = self._trace_call(steps, inputs)
            handles = {id(x.handle): self._copies.get_copies(x)[index].handle for x in variables}
            captures = [handles.get(id(tensor), tensor) for tensor in trace.captured_inputs]
            calls.append(compile_cache.create_cached_call(trace, self.uses_xla, self._is_compiled, captures))

        def call_replicas(*arguments: Tensor) -> list[Tensor]:
            results = self._cluster.run_on_devices([functools.partial(call, *arguments) for call in calls])
            log, _, *previous_values = results[0]
            # After the flag for finite weights comes the check status, which may differ between replicas.
            statuses = [status for _, status, *_ in results]
            return [log, max(statuses, key=lambda status: bool(np.asarray(status)[1])), *previous_values]

        return call_replicas

    def _get_shared_variables(self) -> list[tf.Variable]:
        """Returns the variables that all workers have."""
        return get_local_variables([*self.get_variables(), *self.metric_variables])

    def _get_copied_variables(self) -> list[tf.Variable]:
        """Returns the variables that each local replica has."""
        step_indices = [] if self.summary_step_index is None else [self.summary_step_index]
        return [*self._get_shared_variables(), *step_indices]

    def _check_workers_agree(self) -> None:
        digests = self._cluster.workers.all_gather([self._step_digest, *self._data_digests])
        step_count, shape_count, data_count = (len(set(column)) for column in zip(*digests, strict=True))
        if shape_count > 1:
            raise ValueError("The workers' batches differ in shape or number. Give each the whole data set.")
        if step_count > 1:
            raise ValueError(
                "The workers have traced different steps. Each must run the same code with the same "
                "settings, and have a summary writer if the step's summaries need values of other workers."
            )
        if data_count > 1:
            self._copies.forget_broadcasts()
            self._warn_once(
                "The workers' batches differ, so the result is not that of one device. Seed the shuffling "
                "and the augmentation of the data, and give each worker all of it."
            )

    def _warn_once(self, message: str) -> None:
        logged_topics = self._compiler.trace_cache.logged_topics
        if message not in logged_topics:
            logged_topics.add(message)
            logger.warning(message)
