"""One run through a feed: sizes each call, and bisects a failed call down to the step that failed."""

import functools
import time
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from fusetape.loops.data.chunks import Chunk, Feed
from fusetape.loops.data.run_state import Logs, RunState
from fusetape.loops.engine import failures
from fusetape.loops.engine.program import CallResult, Program, StepRange
from fusetape.loops.engine.workers import Workers

# Long enough to amortize the cost of a call and its checks, short enough to respond to Ctrl-C.
_SECONDS_PER_CALL = 0.6
_NOT_REPRODUCED = (
    "Those steps were undone, and passed when they ran again, so they depend on state outside the variables. "
    "The model has the weights from after that second run."
)


class Run:
    """Advances through a feed, one call of a program at a time. Results do not depend on where calls end.

    Args:
        program_factory: Returns the program for a chunk.
        feed: The data.
        state: The counters and history, which the run updates.
        stop_on_divergence: Whether a non-finite loss or weight is an error.
        annotate_chunk: Applies the compile budget. Without it, every shape is compiled.
        workers: The workers whose calls must have equal lengths, since collective ops are matched by order.

    Attributes:
        logs: The values of the current epoch so far.
    """

    def __init__(
        self,
        program_factory: Callable[[Chunk], Program],
        feed: Feed,
        state: RunState,
        *,
        stop_on_divergence: bool,
        annotate_chunk: Callable[[Chunk, RunState], Chunk] | None = None,
        workers: Workers | None = None,
    ) -> None:
        self.feed = feed
        self.state = state
        self.logs: Logs = {}
        self._program_factory = program_factory
        self._stop_on_divergence = stop_on_divergence
        self._annotate_chunk = annotate_chunk
        self._workers = workers if workers is not None and workers.count > 1 else None
        self._chunks: Iterator[Chunk] | None = None
        self._chunk: Chunk | None = None
        self._chunk_offset = 0  # the number of its steps that have run
        self._program: Program | None = None
        self._inputs: list[tf.Tensor] = []
        self._steps_per_call = 1
        self._bisection_step_count: int | None = None  # the maximum for a call, after one has failed
        self._pending_error: tuple[int, ValueError] | None = None  # a failed call's last step, and its error

    def resume_from(self, state: RunState) -> None:
        """Replaces the state with that of a checkpoint, before the first call."""
        self.state = state

    def run_next_call(self, max_epochs: int = 1, single_step: bool = False) -> list[Logs]:
        """Makes one call, and returns the logs of each epoch that it completed.

        Raises:
            CheckError: A runtime check failed in a call of one step.
            DivergenceError: The loss or a weight is not finite after a call of one step.
        """
        chunk = self._chunk or self._load_chunk(1 if single_step else max_epochs)
        program = self._program_factory(chunk)
        if program is not self._program:  # the chunk is new, the model was mutated, or XLA was turned off
            self._program = program
            self._inputs = program.load_chunk(chunk)
        steps = self._plan_steps(program, chunk, single_step)
        step_count = steps.step_count * steps.epoch_count

        start_time = time.perf_counter()
        try:
            result = program.run_steps(self._inputs, steps, self.state.epoch_totals)
        except tf.errors.OpError as error:
            if not program.disable_xla(error):
                raise
            return []
        self._update_steps_per_call(program, (time.perf_counter() - start_time) / step_count)

        if not self._commit_or_roll_back(program, result, step_count):
            if chunk.epoch_count > 1:
                self._chunk = None
            return []
        logs = self._record_steps(program, chunk, steps, result)
        if self._chunk_offset < len(chunk.row_indices):
            return []
        self._chunk = None
        if not chunk.ends_epoch:
            return []
        self.end_epoch(chunk.epoch_count)
        return logs

    def end_epoch(self, epoch_count: int = 1) -> None:
        """Counts `epoch_count` epochs as complete, and moves to the start of the next."""
        self.state.epoch += epoch_count
        self.state.step_in_epoch = 0
        self.state.epoch_row_count = 0
        self.state.epoch_totals = None
        self._chunk = None
        self._chunks = None

    def _load_chunk(self, max_epochs: int) -> Chunk:
        chunk = None
        steps_per_epoch = self.feed.steps_per_epoch
        if (
            self.state.step_in_epoch == 0
            and steps_per_epoch
            and not (self._bisection_step_count or self._workers)
        ):
            epoch_count = min(max_epochs, self._steps_per_call // steps_per_epoch)
            chunk = self.feed.get_multi_epoch_chunk(self.state, epoch_count)
        if chunk is None:
            self._chunks = self._chunks or self.feed.iter_chunks(self.state)
            chunk = next(self._chunks)
        if self._annotate_chunk is not None:
            chunk = self._annotate_chunk(chunk, self.state)
        self._chunk = chunk
        self._chunk_offset = 0
        self._program = None
        return chunk

    def _plan_steps(self, program: Program, chunk: Chunk, single_step: bool) -> StepRange:
        remaining_count = len(chunk.row_indices) - self._chunk_offset
        if chunk.epoch_count > 1:
            step_count = remaining_count // chunk.epoch_count
        elif single_step:
            step_count = 1
        else:
            step_count = min(remaining_count, self._bisection_step_count or program.steps_per_call)
        if self._workers is not None:
            step_count = min(self._workers.all_gather(step_count))
        ends_with_tail = chunk.tail_size > 0 and step_count * chunk.epoch_count == remaining_count
        return StepRange(self._chunk_offset, step_count, ends_with_tail, chunk.epoch_count)

    def _update_steps_per_call(self, program: Program, seconds_per_step: float) -> None:
        if program.is_eager:  # bisection would repeat a step, which may print or stop in a debugger
            self._steps_per_call = 1
        else:
            fitting_count = int(_SECONDS_PER_CALL / seconds_per_step)
            self._steps_per_call = max(1, fitting_count, program.steps_per_call // 2)
        program.steps_per_call = self._steps_per_call

    def _commit_or_roll_back(self, program: Program, result: CallResult, step_count: int) -> bool:
        """Rolls back a call of `step_count` steps if a runtime check failed or training diverged.

        Returns:
            True if the call succeeded. False if it was rolled back; later calls then run at most
            `step_count // 2` steps.

        Raises:
            CheckError: A runtime check failed and `step_count` is 1.
            DivergenceError: The loss or a weight is not finite and `step_count` is 1.
        """
        failure = result.failure
        value_name = None
        if self._stop_on_divergence and not failure:
            value_name = _find_diverged_value(program, result)
        if self._workers is not None:  # all raise the error of the first worker that has one
            failures_by_worker, value_names = zip(
                *self._workers.all_gather([failure, value_name]), strict=True
            )
            failure = next(filter(None, failures_by_worker), None)
            value_name = next(filter(None, value_names), None)
        create_error: Callable[..., ValueError]
        if failure:
            create_error = functools.partial(failures.create_check_error, failure=failure)
        elif value_name:
            create_error = functools.partial(failures.create_divergence_error, value_name=value_name)
        else:
            return True

        result.snapshot.restore_values()
        first_step = self.state.total_steps + 1
        if step_count == 1:
            location = f"step {first_step}"
            if self.feed.epoch_length.total_steps is None:
                location += f" (step {self.state.step_in_epoch + 1} of epoch {self.state.epoch + 1})"
            raise create_error(location)
        last_step = self.state.total_steps + step_count
        error = create_error(f"one of steps {first_step} to {last_step}", outcome=_NOT_REPRODUCED)
        self._pending_error = last_step, error
        self._bisection_step_count = step_count // 2
        return False

    def _record_steps(
        self, program: Program, chunk: Chunk, steps: StepRange, result: CallResult
    ) -> list[Logs]:
        """Adds a successful call to the state, and returns the logs of each epoch in it."""
        state = self.state
        self._chunk_offset += steps.step_count * steps.epoch_count
        state.step_in_epoch += steps.step_count
        state.total_steps += steps.step_count * steps.epoch_count
        if self._pending_error is not None:
            last_step, error = self._pending_error
            if state.total_steps >= last_step:
                raise error
        batch_size = chunk.row_indices.shape[1]
        state.epoch_row_count += steps.step_count * batch_size
        if steps.ends_with_tail:
            state.epoch_row_count -= batch_size - chunk.tail_size
        state.epoch_totals = result.totals[-1].tolist()

        epoch_logs = []
        for totals, metric_results in zip(result.totals, result.metric_results, strict=True):
            means = (totals / state.epoch_row_count).tolist()
            logs = dict(zip(program.scalar_names, means, strict=True))
            epoch_logs.append(logs | program.unflatten_results(metric_results))
        self.logs = epoch_logs[-1]
        return epoch_logs


def _find_diverged_value(program: Program, result: CallResult) -> str | None:
    """Returns "the loss" or "a weight" if one of them is not finite after a call."""
    losses = []
    if "loss" in program.scalar_names:
        losses.append(result.totals[:, program.scalar_names.index("loss")])
    if "loss" in program.result_shapes:
        losses += [program.unflatten_results(results)["loss"] for results in result.metric_results]
    if not np.isfinite(losses).all():
        return "the loss"
    if not result.weights_are_finite:
        return "a weight"
    return None
