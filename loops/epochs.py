"""The outer loop of every run. It calls a client's hooks between the calls of the compiled program."""

import contextlib
from collections.abc import Sequence

from fusetape.loops.checkpoints.callback_states import StatefulCallback
from fusetape.loops.checkpoints.session import RunSpec, Session
from fusetape.loops.data.run_state import Logs, RunState
from fusetape.loops.engine.run import Run
from fusetape.loops.engine.step_summaries import StepSummaryWriter
from fusetape.loops.engine.trace_cache import TraceCache


class Hooks:
    """A client's actions during a run. The defaults only record the history.

    Attributes:
        needs_every_epoch: Whether a hook acts after each epoch, so that no call may span several.
        needs_every_step: Whether a hook acts after each step, so that each call runs one.
        stateful_callbacks: The callbacks whose state is saved in checkpoints.
        summary_writer: Receives the `tf.summary` calls in the step.
    """

    needs_every_epoch = False
    needs_every_step = False
    stateful_callbacks: Sequence[StatefulCallback] = ()
    summary_writer: StepSummaryWriter | None = None

    def enter_steps(self, run_state: RunState) -> contextlib.AbstractContextManager[object]:
        """Returns the context in which the step is traced and run. No other hook is called inside it."""
        if self.summary_writer is None:
            return contextlib.nullcontext()
        return self.summary_writer.enter_steps(run_state.initial_step + run_state.total_steps)

    def enter_run(self, session: Session) -> contextlib.AbstractContextManager[object]:
        """Returns a context that is entered after resuming, and exited before the last checkpoint."""
        return contextlib.nullcontext()

    def on_epoch_begin(self, session: Session) -> None:
        """Called before an epoch, and when a run resumes within one."""

    def on_call_begin(self, run: Run) -> None:
        """Called before each call of the program."""

    def on_call_end(self, run: Run) -> None:
        """Called after each call of the program."""

    def should_end_epoch(self) -> bool:
        """Returns whether to end the epoch early. Called after each call that leaves it incomplete."""
        return False

    def on_epochs_end(self, run: Run, epoch_logs: list[Logs]) -> None:
        """Called with the logs of each epoch that a call has completed."""
        for logs in epoch_logs:
            run.state.record_epoch(logs)

    def on_run_end(self, run: Run) -> None:
        """Called after the last checkpoint, so a resumed run does not continue from this hook's changes."""


def run_epochs(session: Session, spec: RunSpec, hooks: Hooks, trace_cache: TraceCache) -> None:
    """Advances a run until it completes `spec` or is stopped."""
    run = session.run
    with hooks.enter_run(session):
        while (remaining_count := spec.count_remaining_epochs(run.state)) > 0 and not run.state.is_stopped:
            hooks.on_epoch_begin(session)
            max_epochs = remaining_count
            if hooks.needs_every_epoch:
                max_epochs = 1
                trace_cache.invalidate_if_mutated()  # a hook may have mutated the model
            epoch_logs: list[Logs] = []
            while not epoch_logs:
                hooks.on_call_begin(run)
                with hooks.enter_steps(run.state):
                    epoch_logs = run.run_next_call(max_epochs, hooks.needs_every_step)
                hooks.on_call_end(run)
                if not epoch_logs and hooks.should_end_epoch():
                    run.end_epoch()
                    epoch_logs = [run.logs]
                if epoch_logs:
                    hooks.on_epochs_end(run, epoch_logs)
                session.handle_safe_point()
