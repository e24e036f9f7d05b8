"""The interface between a run and the program that executes its steps."""

import abc
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from fusetape.layers.introspection.keras_versions import Metric
from fusetape.loops.data.chunks import Chunk
from fusetape.loops.data.run_state import Logs
from fusetape.loops.engine.compiler import Compiler
from fusetape.loops.engine.failures import is_region_error
from fusetape.loops.engine.rollback import VariableSnapshot
from fusetape.loops.engine.variables import get_local_variables, get_state_variables


class StepRange(NamedTuple):
    """The steps of a chunk that one call runs.

    Attributes:
        start: The index of the first step in the chunk.
        step_count: The number of steps in each epoch of the call.
        ends_with_tail: Whether the last step of each epoch has a partial batch.
        epoch_count: The number of epochs.
    """

    start: int
    step_count: int
    ends_with_tail: bool
    epoch_count: int


class CallResult(NamedTuple):
    """The result of one call of a program.

    Attributes:
        totals: For each epoch, the sums of the step's scalars, weighted by batch size.
        metric_results: For each epoch, the flattened results of the metrics.
        weights_are_finite: False if a trainable weight holds a NaN or infinity.
        failure: The message of the first runtime check that failed, if any.
        snapshot: The values that roll the call back.
    """

    totals: np.ndarray
    metric_results: np.ndarray
    weights_are_finite: bool
    failure: str | None
    snapshot: VariableSnapshot


class Program(abc.ABC):
    """Runs many steps in one call.

    Attributes:
        scalar_names: The names of the scalars that the step returns.
        result_shapes: The shapes of the metrics' results, by name.
        graph: The traced step, or None if it is not traced.
        untracked_handles: The resources that the step uses, other than those of `get_variables`.
        metric_variables: The variables that only the metrics own, which each epoch resets or overwrites.
        summary_step_index: The default step of the step's summaries, if the program increments it.
        steps_per_call: The number of steps that last fitted into one call. Runs update it.
    """

    def __init__(self, compiler: Compiler, metrics: Sequence[Metric] = ()) -> None:
        self.scalar_names: list[str] = []
        self.result_shapes: dict[str, tuple[int, ...]] = {}
        self.graph: tf.Graph | None = None
        self.untracked_handles: list[Tensor] = []
        self.metric_variables: list[tf.Variable] = []
        self.summary_step_index: tf.Variable | None = None
        self.steps_per_call = 1
        self.state = compiler.tracer.state
        self.uses_xla = compiler.uses_xla
        self.is_eager = compiler.options.run_eagerly
        self._compiler = compiler
        self._metrics = metrics
        self._captured_variables: list[tf.Variable] = []

    def load_chunk(self, chunk: Chunk) -> list[Tensor]:
        """Returns the arguments that all calls on `chunk` share."""
        return []

    @abc.abstractmethod
    def run_steps(self, inputs: list[Tensor], steps: StepRange, totals: Sequence[float] | None) -> CallResult:
        """Runs a range of a chunk's steps.

        Args:
            inputs: The result of `load_chunk`.
            steps: The steps to run.
            totals: The sums of the scalars earlier in the epoch, or None to start an epoch.
        """

    def disable_xla(self, error: tf.errors.OpError) -> bool:
        """Turns XLA off for later programs, and returns True, if `error` is a region's compile error."""
        return is_region_error(error) and self._compiler.xla_status.disable_xla(error)

    def get_variables(self) -> list[tf.Variable]:
        """Returns the seed stream's variable, those of the state and metrics, and other captured ones."""
        seed_state = self._compiler.tracer.seed_stream.state
        state_variables = get_state_variables([self.state, self._metrics])
        return get_local_variables([seed_state, *state_variables, *self._captured_variables])

    def get_objective_tensors(self) -> list[Tensor]:
        """Returns the tensors of `graph` that affect training other than through a variable."""
        return [] if self.graph is None else list(self.graph.outputs)

    def unflatten_results(self, flat_results: np.ndarray) -> Logs:
        """Returns one epoch's metric results by name, with scalars as floats."""
        results: Logs = {}
        start = 0
        for name, shape in self.result_shapes.items():
            end = start + math.prod(shape)
            if shape:
                results[name] = flat_results[start:end].reshape(shape)
            else:
                results[name] = float(flat_results[start])
            start = end
        return results
