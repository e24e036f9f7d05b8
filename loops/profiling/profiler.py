"""Builds a separate copy of a loop's program, and runs it under the profiler."""

import collections
import contextlib
import dataclasses
import functools
import re
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from fusetape.kernels.graph.blocks import Block
from fusetape.kernels.native import custom_call
from fusetape.kernels.runtime_checks import CheckError
from fusetape.kernels.types import ConcreteFunction
from fusetape.kernels.xla import compile_limit, private
from fusetape.layers.introspection import tracking
from fusetape.loops.data import checks
from fusetape.loops.data.chunks import Chunk, DataCheck, EpochLength, get_max_steps_per_chunk
from fusetape.loops.data.feeds import Data, create_feed
from fusetape.loops.data.stream_feed import is_stream
from fusetape.loops.engine.cluster import Cluster
from fusetape.loops.engine.compiler import Compiler, FlatCall
from fusetape.loops.engine.program import Program, StepRange
from fusetape.loops.engine.program_factory import ProgramFactory
from fusetape.loops.engine.rollback import VariableSnapshot
from fusetape.loops.engine.sharded_program import ShardedProgram
from fusetape.loops.loop import Loop
from fusetape.loops.profiling import attribution, hlo, op_times
from fusetape.loops.profiling.report import StepProfile
from fusetape.loops.rewrites.pipeline import RewrittenStep
from fusetape.loops.runner import Runner
from fusetape.loops.trainer.trainer import Trainer

T = TypeVar("T")

# A timed call runs enough steps to amortize its overhead.
_SECONDS_PER_CALL = 0.1
_MAX_TIMED_STEPS = 1000
_TIMED_CALL_COUNT = 3  # each time is the minimum over these calls, which discards preemptions
_MAX_PROFILED_STEPS = 20  # each adds two events for every instruction


class _RecordingCompiler(Compiler):
    """Builds one program outside the caches, and keeps its traces.

    The compile cache ignores op names, so a cached program may have the layer names of another model.

    Attributes:
        rewritten_steps: The training step, followed by the functions that reset and read the metrics,
            and then by the step of each local replica.
        latest_call: The trace of the whole program, and the arguments of its latest call.
    """

    def __init__(self, original: Compiler) -> None:
        options = original.options
        if not original.uses_xla:
            options = dataclasses.replace(options, jit_compile=False, jit_reason=original.xla_status.reason)
        super().__init__(original.tracer, original.trace_cache, options, original.cluster)
        self.rewritten_steps: list[RewrittenStep] = []
        self.latest_call: tuple[ConcreteFunction, Sequence[tf.Tensor]]

    def get_program(self, key: Hashable, create_program: Callable[[], T]) -> T:
        self.rewritten_steps.clear()  # those of an attempt that XLA failed to compile
        with private.GRADIENT_SCOPE_PATCH:
            return self.trace_cache.create_uncached(create_program)

    def rewrite_trace(self, *args: Any, **kwargs: Any) -> RewrittenStep:
        rewritten_step = super().rewrite_trace(*args, **kwargs)
        self.rewritten_steps.append(rewritten_step)
        return rewritten_step

    def create_flat_call(self, trace: ConcreteFunction, is_compiled: bool) -> FlatCall:
        if self.uses_xla:
            compile_limit.check_mmap_limit()

        def call_trace(*arguments: tf.Tensor) -> Sequence[tf.Tensor]:
            self.latest_call = trace, arguments
            outputs: Sequence[tf.Tensor] = trace(*arguments)
            return outputs

        return call_trace


def profile_step(
    loop_or_trainer: Loop | Trainer, data: Data = None, batch_size: int | None = None
) -> StepProfile:
    """Reports how a training step is compiled, and where its time goes.

    It compiles a separate copy of the step, runs it on the first batches, and then restores every variable:
    weights, optimizer slots, metrics and seeds. An unbuilt model is built, as by the first run. Effects
    outside variables remain: the step's prints and summaries, and one batch read from a Dataset or generator.

    The time of each op on the CPU is measured by `tf.profiler`, and attributed by the op's name scopes. A
    fusion that spans layers counts toward one of them. Ops can overlap, and the profiler adds time to each,
    so their sum may exceed the step time. Under a distribution strategy, every worker must call it.

    Args:
        loop_or_trainer: A `Loop`, whose layers must be in its `state`, or a `Trainer`.
        data: As for `Loop.run`. For a Trainer, `(x, y)`, `(x, y, sample_weight)`, or a Dataset of those.
        batch_size: As for `Loop.run`.

    Returns:
        A printable report with the attributes `step_seconds`, `regions`, `native_kernels`, `fallback_ops`,
        `fired_rules`, `exchange_count`, `gathering_ops`, `layer_times`, `other_times` and `hlo`, the
        optimized HLO as text.

    Raises:
        CheckError: A runtime check in the step failed.
        TypeError: `loop_or_trainer` has another type, or a Trainer's `data` is not a tuple or a Dataset.
        ValueError: The data is invalid, or the loop has `run_eagerly`.

    Example:
        >>> import numpy as np
        >>> from fusetape import layers, loops
        >>> trainer = loops.Trainer(layers.Dense(64, name="head"), "mse")
        >>> x = np.ones((32, 64), "float32")
        >>> report = loops.profile_step(trainer, (x, x))
        >>> len(report.regions), list(report.layer_times)
        (1, ['head'])
    """
    runner = _get_runner(loop_or_trainer)
    chunk = _load_chunk(loop_or_trainer, data, batch_size)
    compiler = _RecordingCompiler(runner.compiler)
    assert isinstance(runner.program_factory, ProgramFactory)
    program = runner.program_factory.copy_with_compiler(compiler)(chunk)
    cluster = compiler.cluster
    with contextlib.nullcontext() if cluster is None else cluster.enter_run(runner.state):
        step_seconds, op_seconds = _measure_program(program, chunk, cluster)

    layer_names = {module.name for module in tracking.iter_modules(runner.state) if hasattr(module, "name")}
    step = compiler.rewritten_steps[0]
    exchange_count = 0
    gathering_ops = {}
    if cluster is not None and isinstance(program, ShardedProgram) and program.sharded_traces:
        step = compiler.rewritten_steps[-len(cluster.replicas)]
        exchange_count = program.sharded_traces[0].count_exchanges()
        gathering_ops = program.sharded_traces[0].count_gathering_ops()
    op_names = [node.scope.name for node in step.block.iter_nodes()]
    layer_times, other_times = attribution.group_op_times(op_seconds, layer_names, op_names)
    return StepProfile(
        step_seconds=step_seconds,
        regions=list(_iter_region_sizes(step.block)),
        native_kernels=_count_names(_iter_native_op_names(step.block)),
        fallback_ops=compiler.xla_status.fallback_ops,
        jit_reason=compiler.xla_status.reason,
        fired_rules=_count_names(name for name, _ in step.fired_rules),
        exchange_count=exchange_count,
        gathering_ops=gathering_ops,
        layer_times=layer_times,
        other_times=other_times,
        _compile_hlo=functools.partial(hlo.compile_hlo, *compiler.latest_call),
    )


def _get_runner(loop_or_trainer: Loop | Trainer) -> Runner:
    runner: Runner
    if isinstance(loop_or_trainer, Trainer):
        runner = loop_or_trainer.loop
    elif isinstance(loop_or_trainer, Loop):
        runner = loop_or_trainer
    else:
        raise TypeError(f"`loop_or_trainer` must be a Loop or a Trainer. Received: {loop_or_trainer!r}.")
    if runner.compiler.options.run_eagerly:
        raise ValueError("profile_step needs a traced step. Create the loop without run_eagerly=True.")
    return runner


def _load_chunk(loop_or_trainer: Loop | Trainer, data: Data, batch_size: int | None) -> Chunk:
    """Returns a chunk that repeats the first full batches of `data`, and builds a Trainer for them."""
    check_data: DataCheck
    if isinstance(loop_or_trainer, Loop):
        check_data = checks.check_all_finite if loop_or_trainer.check_finite else lambda _: None
    elif is_stream(data) or (isinstance(data, tuple) and len(data) in (2, 3)):
        check_data = functools.partial(_build_trainer, loop_or_trainer, batch_size, is_stream(data))
    else:
        raise TypeError(
            "For a Trainer, `data` must be (x, y), (x, y, sample_weight) or a Dataset. "
            f"Received: {type(data).__name__}."
        )
    feed = create_feed(data, batch_size, True, check_data, EpochLength(_MAX_TIMED_STEPS, _MAX_TIMED_STEPS))
    if is_stream(data):
        chunk = feed.get_example_chunk()
    else:
        chunk = next(feed.iter_chunks(_get_runner(loop_or_trainer).create_run_state()))
    batches = chunk.row_indices[:-1] if chunk.tail_size else chunk.row_indices
    row_count = batches.shape[1]
    step_count = min(_MAX_TIMED_STEPS, get_max_steps_per_chunk(row_count))
    row_indices = np.resize(batches, (step_count, row_count))
    return chunk._replace(row_indices=row_indices, tail_size=0, compiled_tail_size=0)


def _build_trainer(trainer: Trainer, batch_size: int | None, is_batched: bool, arrays: Any) -> None:
    if is_batched:
        batch_size = checks.count_rows(arrays)
    trainer.check_data(arrays, batch_size)
    trainer.build(arrays[0], batch_size)


def _measure_program(
    program: Program, chunk: Chunk, cluster: Cluster | None
) -> tuple[float, dict[str, float]]:
    """Returns the seconds of one step, and of each op in one step."""
    inputs = program.load_chunk(chunk)
    snapshot = VariableSnapshot.capture_values(program.get_variables())

    def run_steps(step_count: int) -> None:
        result = program.run_steps(inputs, StepRange(0, step_count, False, 1), None)
        if result.failure:
            raise CheckError(result.failure)

    def time_steps(step_count: int) -> float:
        snapshot.restore_values()
        start_time = time.perf_counter()
        run_steps(step_count)
        return (time.perf_counter() - start_time) / step_count

    try:
        run_steps(1)  # compiles the regions between fallback ops
        step_count = 1
        step_seconds = time_steps(step_count)
        for _ in range(_TIMED_CALL_COUNT):
            step_count = int(np.clip(_SECONDS_PER_CALL / step_seconds, 1, len(chunk.row_indices)))
            if cluster is not None:
                step_count = min(cluster.workers.all_gather(step_count))
            step_seconds = min(step_seconds, time_steps(step_count))
        step_count = min(step_count, _MAX_PROFILED_STEPS)
        op_seconds: dict[str, float] = {}
        for _ in range(_TIMED_CALL_COUNT):
            snapshot.restore_values()
            for name, seconds in op_times.measure_op_times(lambda: run_steps(step_count)).items():
                op_seconds[name] = min(seconds / step_count, op_seconds.get(name, np.inf))
        return step_seconds, op_seconds
    finally:
        snapshot.restore_values()


def _iter_region_sizes(block: Block) -> Iterator[int]:
    for stage in block.stages:
        if stage.is_compiled:
            yield sum(1 for node in stage.nodes for _ in node.iter_nodes())
            continue
        for node in stage.nodes:
            for inner_block in node.blocks:
                yield from _iter_region_sizes(inner_block)


def _iter_native_op_names(block: Block) -> Iterator[str]:
    for node in block.iter_nodes():
        target = custom_call.get_target(node.op)
        if target is not None:
            yield re.sub(r"^fusetape_|_[0-9a-f]+_\d+$", "", target)


def _count_names(names: Iterator[str]) -> dict[str, int]:
    return dict(collections.Counter(sorted(names)))
