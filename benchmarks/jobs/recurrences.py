"""The examples' native ops as array programs, which TensorFlow, JAX and PyTorch all run.

Each formulation maps its inputs and an upstream gradient to the output and the inputs' gradients, either by
automatic differentiation or by a hand-written backward pass.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

Array: TypeAlias = Any  # a tensor of any of the three frameworks
Arrays = tuple[Array, ...]
Formulation = Callable[..., Arrays]

_LARGE_COST = 1e9


class Framework(NamedTuple):
    """What the formulations need of a framework.

    Attributes:
        xp: Its NumPy-like namespace.
        scan: `(step, carry, inputs, reverse)` returns the stacked outputs of `step(carry, slices)`.
        differentiate: Turns a forward function into a formulation.
        associative_scan: `(combine, elements)`, if the framework has one.
    """

    xp: ModuleType
    scan: Callable[[Callable[[Arrays, Arrays], tuple[Arrays, Arrays]], Arrays, Arrays, bool], Arrays]
    differentiate: Callable[[Callable[..., Array]], Formulation]
    associative_scan: Callable[..., Arrays] | None = None


def list_scan_formulations(framework: Framework) -> list[Formulation]:
    """Returns sequential and associative scans over the time axis of (batch, time, channels)."""
    xp = framework.xp

    def scan_sequentially(decay: Array, x: Array, reverse: bool) -> Array:
        def update_state(carry: Arrays, slices: Arrays) -> tuple[Arrays, Arrays]:
            state = slices[0] * carry[0] + slices[1]
            return (state,), (state,)

        time_major = xp.swapaxes(decay, 0, 1), xp.swapaxes(x, 0, 1)
        (states,) = framework.scan(update_state, (xp.zeros_like(x[:, 0]),), time_major, reverse)
        return xp.swapaxes(states, 0, 1)

    def scan_by_halving(decay: Array, x: Array, reverse: bool) -> Array:
        """The work-efficient parallel scan, for a length that is a power of two."""
        if x.shape[1] == 1:
            return x
        first, second = (1, 0) if reverse else (0, 1)
        pair_decay = decay[:, first::2] * decay[:, second::2]
        second_states = scan_by_halving(
            pair_decay, decay[:, second::2] * x[:, first::2] + x[:, second::2], reverse
        )
        first_states = decay[:, first::2] * _shift_time(xp, second_states, reverse) + x[:, first::2]
        pairs = (second_states, first_states) if reverse else (first_states, second_states)
        return xp.reshape(xp.stack(pairs, 2), x.shape)

    def scan_associatively(decay: Array, x: Array, reverse: bool) -> Array:
        assert framework.associative_scan is not None
        return framework.associative_scan(
            lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]), (decay, x), reverse=reverse, axis=1
        )[1]

    def run_both_passes(solve: Callable[..., Array], decay: Array, x: Array, upstream: Array) -> Arrays:
        states = solve(decay, x, False)
        x_gradient = solve(_shift_time(xp, decay, True), upstream, True)
        return states, x_gradient * _shift_time(xp, states, False), x_gradient

    solvers = [scan_sequentially, scan_by_halving]
    if framework.associative_scan is not None:
        solvers.append(scan_associatively)
    formulations: list[Formulation] = []
    for solve in solvers:
        formulations.append(functools.partial(run_both_passes, solve))
        formulations.append(framework.differentiate(functools.partial(solve, reverse=False)))
    return formulations


def list_soft_dtw_formulations(framework: Framework) -> list[Formulation]:
    """Returns scans over the anti-diagonals of costs of shape (rows, columns, batch)."""
    xp = framework.xp

    def update_diagonal(carry: Arrays, slices: Arrays) -> tuple[Arrays, Arrays]:
        diagonal, left = carry
        above = xp.concatenate([xp.full_like(left[:1], _LARGE_COST), left[:-1]])
        minimum = xp.minimum(xp.minimum(diagonal, above), left)
        above_term = xp.exp(minimum - above)
        left_term = xp.exp(minimum - left)
        term_sum = xp.exp(minimum - diagonal) + above_term + left_term
        totals = slices[0] + minimum - xp.log(term_sum)
        return (above, totals), (totals[-1], above_term / term_sum, left_term / term_sum)

    def run_forward_pass(costs: Array, output_count: int) -> Arrays:
        def run_step(carry: Arrays, slices: Arrays) -> tuple[Arrays, Arrays]:
            carry, outputs = update_diagonal(carry, slices)
            return carry, outputs[:output_count]

        row_count, column_count, batch_size = costs.shape
        # Reading padded rows with a stride that is one shorter shifts row i by i.
        padding = xp.broadcast_to(
            xp.full_like(costs[:1, :1], _LARGE_COST), (row_count, row_count, batch_size)
        )
        flat_costs = xp.reshape(xp.concatenate([costs, padding], 1), (-1, batch_size))[:-row_count]
        diagonals = xp.swapaxes(xp.reshape(flat_costs, (row_count, row_count + column_count - 1, -1)), 0, 1)
        left = xp.full_like(diagonals[0], _LARGE_COST)
        diagonal = xp.concatenate([xp.zeros_like(left[:1]), left[1:]])
        return framework.scan(run_step, (diagonal, left), (diagonals,), False)

    def propagate_gradient(carry: Arrays, weights: Arrays) -> tuple[Arrays, Arrays]:
        gradient, pending = carry
        above = gradient * weights[0]
        left = gradient * weights[1]
        zeros = xp.zeros_like(gradient[:1])
        next_gradient = pending + left + xp.concatenate([above[1:], zeros])
        return (next_gradient, xp.concatenate([(gradient - above - left)[1:], zeros])), (gradient,)

    def run_both_passes(costs: Array, upstream: Array) -> Arrays:
        row_count, column_count, batch_size = costs.shape
        totals, *weights = run_forward_pass(costs, 3)
        zeros = xp.zeros_like(weights[0][0])
        carry = xp.concatenate([zeros[1:], upstream[None]]), zeros
        (diagonals,) = framework.scan(propagate_gradient, carry, tuple(weights), True)
        flat_gradient = xp.concatenate([xp.reshape(xp.swapaxes(diagonals, 0, 1), (-1, batch_size)), zeros])
        return totals[-1], xp.reshape(flat_gradient, (row_count, -1, batch_size))[:, :column_count]

    return [run_both_passes, framework.differentiate(lambda costs: run_forward_pass(costs, 1)[0][-1])]


def _shift_time(xp: ModuleType, x: Array, reverse: bool) -> Array:
    """Returns each step's predecessor, or its successor if `reverse`, with zeros at the boundary."""
    zeros = xp.zeros_like(x[:, :1])
    return xp.concatenate([x[:, 1:], zeros] if reverse else [zeros, x[:, :-1]], 1)
