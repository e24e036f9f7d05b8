"""The loop over one step: compiled whole, compiled up to each deferred side effect, or on TensorFlow."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.xla.tracing import is_in_xla
from fusetape.loops.engine.step import EagerStep, TracedStep
from fusetape.loops.rewrites.check_registry import may_continue
from fusetape.loops.rewrites.graph_rewriter import Tensors
from fusetape.loops.rewrites.pipeline import RewrittenStep


class LoopState(NamedTuple):
    """The index of the next step, the weighted sums of the steps' scalars, and the check status."""

    step_index: Tensor
    totals: Tensor
    check_status: Tensor


# Returns the batch of the step at an index, and the weight of that step's scalars.
BatchGetter = Callable[[Tensor], tuple[Tensors, Tensor | int]]


def has_compiled_loop(step: EagerStep) -> bool:
    """Returns whether XLA gathers the batches of `step`."""
    return isinstance(step, TracedStep) and step.rewritten_step.fits_compiled_loop


def repeat_step(step: EagerStep, get_batch: BatchGetter, state: LoopState, end: Tensor) -> LoopState:
    """Returns the state after the steps up to index `end`. Outside XLA, a failed check ends the loop."""
    if isinstance(step, TracedStep) and is_in_xla():
        return _run_compiled_loop(step.rewritten_step, get_batch, state, end)[0]

    def run_step(state: LoopState) -> list[LoopState]:
        batch, weight = get_batch(state.step_index)
        (scalars,), check_status = step(batch, state.check_status)
        return [_advance_state(state, scalars * weight, check_status)]

    def run_until_side_effect(state: LoopState) -> list[LoopState]:
        assert isinstance(step, TracedStep)
        compiled = tf.function(
            lambda: _run_compiled_loop(step.rewritten_step, get_batch, state, end),
            jit_compile=True,
            autograph=False,
        )
        new_state, pending = compiled()
        return [
            new_state._replace(check_status=step.rewritten_step.run_deferred(pending, new_state.check_status))
        ]

    def should_continue(state: LoopState) -> Tensor:
        return (state.step_index < end) & may_continue(state.check_status)

    body = run_until_side_effect if has_compiled_loop(step) else run_step
    (state,) = tf.while_loop(should_continue, body, [state], parallel_iterations=1)
    return state


def _run_compiled_loop(
    step: RewrittenStep, get_batch: BatchGetter, state: LoopState, end: Tensor
) -> tuple[LoopState, Tensors]:
    """Returns the state, and the inputs of the last step's deferred ops."""

    def should_continue(state: LoopState, carry: Tensors) -> Tensor:
        is_in_range = state.step_index < end
        if step.is_compiled:
            return is_in_range
        return is_in_range & ~step.has_pending_effects(carry)

    def run_step(state: LoopState, _: Tensors) -> tuple[LoopState, Tensors]:
        batch, weight = get_batch(state.step_index)
        (scalars,), check_status, carry = step.run_iteration(batch, state.check_status)
        return _advance_state(state, scalars * weight, check_status), list(carry)

    state, carry = tf.while_loop(
        should_continue, run_step, (state, step.create_carry()), parallel_iterations=1
    )
    return state, step.get_deferred_inputs(carry)


def _advance_state(state: LoopState, scalars: Tensor, check_status: Tensor) -> LoopState:
    # In an eager run, the number of scalars is not known before the first step.
    return LoopState(state.step_index + 1, state.totals[: scalars.shape[0]] + scalars, check_status)
