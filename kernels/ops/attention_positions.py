"""Aligns the queries of attention with its keys, when their lengths differ."""

import contextlib
import numbers
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TypeAlias

import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels import context, runtime_checks
from fusetape.kernels.xla.tracing import is_in_xla

# The position of the first query among the keys: an integer, or a scalar integer tensor.
PositionOffset: TypeAlias = int | Tensor

_AMBIGUOUS_ALIGNMENT = (
    "`is_causal=True` is ambiguous for queries and keys of different lengths. Pass `position_offset`, the "
    "position of the first query among the keys: key_length - query_length if the queries are the last "
    "positions, as in decoding, or 0 if they are the first."
)
_allows_unequal_lengths = ContextVar("allows_unequal_lengths", default=False)


@contextlib.contextmanager
def allow_unequal_lengths() -> Iterator[None]:
    """Accepts eager calls without a `position_offset`, for a `build` that discards their outputs."""
    token = _allows_unequal_lengths.set(True)
    try:
        yield
    finally:
        _allows_unequal_lengths.reset(token)


def validate_position_offset(offset: object) -> PositionOffset:
    """Returns `offset` as an int, or as an int32 scalar if it is a tensor or variable.

    Raises:
        TypeError: `offset` is not an integer or a scalar integer tensor.
        ValueError: `offset` is a negative number.
    """
    if isinstance(offset, Tensor | tf.Variable) and offset.dtype.is_integer and offset.shape.rank == 0:
        return tf.cast(offset, tf.int32)
    if not isinstance(offset, numbers.Integral) or isinstance(offset, bool):
        raise TypeError(
            f"`position_offset` must be an integer or a scalar integer tensor. Received: {offset!r}."
        )
    if int(offset) < 0:
        raise ValueError(f"`position_offset` must not be negative. Received: position_offset={offset}.")
    return int(offset)


def is_zero_offset(offset: PositionOffset) -> bool:
    """Returns whether `offset` is known to be 0 while tracing."""
    return isinstance(offset, int) and offset == 0


def add_causal_mask(mask: Tensor | None, query: Tensor, key: Tensor, offset: PositionOffset) -> Tensor:
    """Returns `mask`, restricted so that query i attends only to keys 0 to `offset` + i."""
    query_positions = offset + tf.range(tf.shape(query)[1])
    causal_mask = tf.range(tf.shape(key)[1]) <= query_positions[:, None]
    return causal_mask if mask is None else causal_mask & mask


def validate_static_lengths(query: Tensor, key: Tensor) -> None:
    """Raises ValueError if the lengths of `query` and `key` are known to differ."""
    if not (query.shape[1:2].is_compatible_with(key.shape[1:2]) or _are_unequal_lengths_allowed()):
        raise ValueError(
            f"{_AMBIGUOUS_ALIGNMENT} Received: query_length={query.shape[1]}, key_length={key.shape[1]}."
        )


def check_equal_lengths(query: Tensor, key: Tensor) -> Tensor:
    """Returns `query`, after a runtime check that it has the length of `key`."""
    if (query.shape[1] is not None and query.shape[1] == key.shape[1]) or _are_unequal_lengths_allowed():
        return query
    return check_query(query, tf.shape(query)[1] == tf.shape(key)[1], _AMBIGUOUS_ALIGNMENT)


def check_query(query: Tensor, is_valid: Tensor, message: str) -> Tensor:
    """Returns `query` after a runtime check. Under XLA outside a `Loop`, an invalid one becomes NaN."""
    if tf.executing_eagerly() or context.get_context().is_in_step:
        runtime_checks.assert_all_valid(is_valid, [message])
        return query
    if not is_in_xla():
        tf.debugging.Assert(is_valid, [message])
    return tf.where(is_valid, query, float("nan"))


def _are_unequal_lengths_allowed() -> bool:
    return _allows_unequal_lengths.get() and tf.executing_eagerly()  # real calls may reuse a trace
