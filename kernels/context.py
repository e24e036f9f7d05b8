"""Implicit state that a loop passes to its step, and a layer to its sublayers."""

import contextlib
import random
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import tensorflow as tf

if TYPE_CHECKING:
    from fusetape.kernels.logits import AffineOperands


class SeedSource(Protocol):
    """A source of seeds for stateless random ops, with the interface of Keras's `SeedGenerator`."""

    def next(self) -> tf.Tensor:
        """Returns a pair of integers that this source has not returned before."""


class Context(NamedTuple):
    """The implicit state. Each field has its default outside the scope that sets it.

    Attributes:
        step_seeds: Seeds for dropout masks. Set by a loop while it runs or traces its step.
        weight_seeds: Seeds for weight initializers. Set by a loop, so that its seed determines them too.
        training: The training flag. Set by the outermost layer for one forward pass.
        penalties: The losses added during the forward pass. Set by the outermost layer.
        dense_outputs: Maps the `id` of each dense output without an activation to that tensor and its
            operands. Set by a `Trainer`, whose loss can then be computed from the operands.
        row_penalties: The losses added in a `Switch` branch, each with one value per row.
        kernel_graph: The graph that may hold built-in native kernels. Set by a loop while it traces for XLA.
        trace_attention: Replaces the core of each `Attention` layer. Set while `generate_tokens` traces a
            model to analyze it.
    """

    step_seeds: SeedSource | None = None
    weight_seeds: random.Random | None = None
    training: bool | tf.Tensor = False
    penalties: list[tf.Tensor] | None = None
    dense_outputs: "dict[int, tuple[tf.Tensor, AffineOperands]] | None" = None
    row_penalties: list[tf.Tensor] | None = None
    kernel_graph: tf.Graph | None = None
    trace_attention: Callable[..., tf.Tensor] | None = None

    @property
    def is_in_step(self) -> bool:
        """Whether a loop is running or tracing its step, in which case a failed assertion raises."""
        return self.step_seeds is not None

    @property
    def is_in_layer(self) -> bool:
        """Whether a layer's forward pass is in progress."""
        return self.penalties is not None


_DEFAULT_CONTEXT = Context()
_context = ContextVar("context", default=_DEFAULT_CONTEXT)
get_context = _context.get


@contextlib.contextmanager
def override_context(**fields: Any) -> Iterator[Context]:
    """Sets `fields` of the context within a `with` block, and yields the new context."""
    token = _context.set(_context.get()._replace(**fields))
    try:
        yield _context.get()
    finally:
        _context.reset(token)
