"""Runs programs over feeds, and keeps the counters and history that continue from one run to the next."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fusetape.layers.introspection.keras_versions import Metric
from fusetape.layers.saving import checkpoint_keys as keys
from fusetape.loops.callbacks import Callback, Report
from fusetape.loops.checkpoints.session import RunSpec, Session, open_checkpointed_session
from fusetape.loops.data import checks
from fusetape.loops.data.array_feed import ArrayFeed
from fusetape.loops.data.chunks import Chunk, Feed
from fusetape.loops.data.cursors import DataCursors
from fusetape.loops.data.run_state import Logs, RunState
from fusetape.loops.engine.chunk_planner import ChunkPlanner, annotate_resumable_chunk
from fusetape.loops.engine.compiler import Compiler
from fusetape.loops.engine.distribution import update_distributed_copies
from fusetape.loops.engine.program import Program
from fusetape.loops.engine.run import Run
from fusetape.loops.engine.variables import get_state_variables
from fusetape.loops.epochs import Hooks, run_epochs
from fusetape.loops.reporting import ReportingHooks

DirectoryPath = str | os.PathLike[str] | None
History = dict[str, list[Any]]


class Counters(NamedTuple):
    """What determines the data order of a runner's next run."""

    seed: int
    epochs_done: int
    steps_done: int


class Runner:
    """The engine behind `Loop`, `Trainer`, `loops.keras.fit`, `Population` and `lbfgs`.

    Args:
        compiler: Holds the state, the seed, the options and the trace cache.
        program_factory: Returns the program for a chunk of data.
        user_seed: The seed that the user passed, which a checkpoint must match, or None.
        get_metrics: Returns the Keras metrics by the names under which they are reported.

    Attributes:
        history: The history of the latest run so far, even if it was interrupted.
        epochs_done: The number of epochs in all runs so far.
        steps_done: The number of steps in all runs so far.
    """

    def __init__(
        self,
        compiler: Compiler,
        program_factory: Callable[[Chunk], Program],
        *,
        user_seed: int | None = None,
        get_metrics: Callable[[], Mapping[str, Metric]] = dict,
    ) -> None:
        self.compiler = compiler
        self.state = compiler.tracer.state
        self.seed = compiler.tracer.seed
        self.user_seed = user_seed
        self.history: History = {}
        self.epochs_done = 0
        self.steps_done = 0
        self.program_factory = program_factory
        self._get_metrics = get_metrics
        self._cluster = compiler.cluster
        self._chunk_planner = ChunkPlanner()
        self._cursors = DataCursors()

    @property
    def jit_compiled(self) -> bool:
        """Whether XLA compiles the step. Under "auto", the first run decides."""
        return self.compiler.uses_xla

    @property
    def jit_reason(self) -> str:
        """A sentence that lists the fallback ops, or else explains `jit_compiled`."""
        return self.compiler.xla_status.reason

    @property
    def fallback_ops(self) -> list[str]:
        """The types of the step's ops that run on TensorFlow's kernels, between XLA regions."""
        return self.compiler.xla_status.fallback_ops

    @property
    def stop_on_divergence(self) -> bool:
        """Whether a non-finite loss or weight raises. It is compiled into the programs, and so read-only."""
        return self.compiler.options.stop_on_divergence

    def run_feed(
        self,
        feed: Feed,
        epochs: int = 1,
        callbacks: Sequence[Callback] | None = (),
        checkpoint_dir: DirectoryPath = None,
        verbose: int = 0,
        validate: Callable[[], Logs] | None = None,
        allow_changes: bool = False,
    ) -> History:
        """As `Loop.run`, on a feed."""
        epochs = checks.validate_integer("epochs", epochs, 0)
        hooks = ReportingHooks(self.create_report, epochs, callbacks, verbose, validate)
        spec = RunSpec(feed, epochs, roots=self.compiler.trace_cache.roots, allow_changes=allow_changes)
        return self.run_with_hooks(spec, hooks, checkpoint_dir)

    def run_with_hooks(self, spec: RunSpec, hooks: Hooks, checkpoint_dir: DirectoryPath = None) -> History:
        """Runs `spec`, or resumes it from `checkpoint_dir`, and returns its history."""
        self.compiler.trace_cache.invalidate_if_mutated()
        spec = spec._replace(stateful_callbacks=hooks.stateful_callbacks)
        with contextlib.ExitStack() as stack:
            if self._cluster is not None:
                stack.enter_context(self._cluster.enter_run(self.state))
            with self._open_session(spec, hooks, checkpoint_dir) as session:
                if self._cluster is not None:
                    self._cluster.workers.check_same_step(session.run.state.total_steps)
                    update_distributed_copies(get_state_variables(self.state))  # which resuming has bypassed
                run_epochs(session, spec, hooks, self.compiler.trace_cache)
            session.finish_run(lambda: hooks.on_run_end(session.run))
        return session.run.state.history

    def create_run_state(self) -> RunState:
        """Returns the initial state of a run that follows the earlier ones."""
        return RunState(self.seed, self.epochs_done, initial_step=self.steps_done)

    def record_run(self, run_state: RunState) -> None:
        """Takes over the history and the counters of a run."""
        self.history = run_state.history
        self.epochs_done = run_state.initial_epoch + run_state.epoch
        self.steps_done = run_state.initial_step + run_state.total_steps

    def get_counters(self) -> Counters:
        """Returns the seed and the numbers of epochs and steps so far."""
        return Counters(self.seed, self.epochs_done, self.steps_done)

    def set_counters(self, counters: Counters) -> None:
        """Makes the next run follow the runs of the runner that `counters` came from."""
        self.seed, self.epochs_done, self.steps_done = counters

    def create_report(self, run_state: RunState) -> Report:
        """Returns the argument of the callbacks after the latest epoch of `run_state`."""
        return Report(run_state, self.state, self._get_metrics())

    @contextlib.contextmanager
    def _open_session(self, spec: RunSpec, hooks: Hooks, checkpoint_dir: DirectoryPath) -> Iterator[Session]:
        """Starts a new run, or resumes the one in `checkpoint_dir`."""
        run_state = self.create_run_state()
        cursor = self._cursors.seek(spec.feed, run_state, checkpoint_dir is not None)
        run = self._create_run(spec, run_state, is_resumable=checkpoint_dir is not None)
        self.history = run_state.history
        try:
            if checkpoint_dir is None:
                yield Session(run)
                return
            with self._open_checkpoints(run, spec, hooks, Path(checkpoint_dir)) as session:
                self.seed = run.state.seed
                self.history = run.state.history
                self.compiler.trace_cache.invalidate_if_mutated()  # resuming restores mutated attributes
                yield session
        finally:
            cursor.update(run.state)
            self.record_run(run.state)

    def _create_run(self, spec: RunSpec, run_state: RunState, is_resumable: bool) -> Run:
        options = self.compiler.options
        annotate_chunk: Callable[[Chunk, RunState], Chunk] | None
        workers = None if self._cluster is None else self._cluster.workers
        if self._cluster is not None and self._cluster.workers.count > 1 and isinstance(spec.feed, ArrayFeed):
            spec.feed.get_local_rows = self._cluster.get_local_rows
        if options.run_eagerly or options.must_compile or self._cluster is not None:
            annotate_chunk = None
        elif is_resumable:
            annotate_chunk = annotate_resumable_chunk
        else:
            self._chunk_planner.plan_feed(spec.feed, spec.epochs)
            annotate_chunk = self._chunk_planner.annotate_chunk
        return Run(
            self.program_factory,
            spec.feed,
            run_state,
            stop_on_divergence=options.stop_on_divergence,
            annotate_chunk=annotate_chunk,
            workers=workers,
        )

    def _open_checkpoints(
        self, run: Run, spec: RunSpec, hooks: Hooks, directory: Path
    ) -> contextlib.AbstractContextManager[Session]:
        if self.compiler.options.run_eagerly:
            raise ValueError(
                "checkpoint_dir needs a trace to find every variable, so run_eagerly must be off."
            )
        with hooks.enter_steps(run.state):
            program = self.program_factory(spec.feed.get_example_chunk())
        spec = spec._replace(metadata={keys.SEED: self.user_seed, **spec.metadata})
        is_chief = self._cluster is None or self._cluster.workers.is_chief
        return open_checkpointed_session(run, program, spec, directory, is_chief)
