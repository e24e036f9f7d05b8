"""Checks on the values of tensors, and the error that a failed check raises."""

import contextlib
from collections.abc import Sequence

import tensorflow as tf

from fusetape.kernels import context
from fusetape.kernels.xla import private

SKIP_CHECKS_MARKER = "_fusetape_skip_checks"  # the op attribute that `skip_checks` sets


class CheckError(tf.errors.InvalidArgumentError, ValueError):
    """A runtime check failed: an index was out of range, or an assertion did not hold.

    It is a `tf.errors.InvalidArgumentError`, which eager TensorFlow raises for the same inputs, and also a
    `ValueError`.

    Args:
        message: What failed, with the invalid value.
        *op_error_arguments: Keras recreates an error of a layer with the arguments of `tf.errors.OpError`,
            `(node_def, op, message, error_code)`, so that signature is accepted too.
    """

    def __init__(self, message: str, *op_error_arguments: object) -> None:
        if op_error_arguments:
            _, message, *_ = map(str, op_error_arguments)
        super().__init__(None, None, message)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return CheckError, (self.message,)


def assert_all_valid(is_valid: tf.Tensor, message: Sequence[str | tf.Tensor]) -> None:
    """Checks that every element of `is_valid` is True, in eager execution or in the step of a `Loop`.

    In any other graph it does nothing, since XLA may drop an assertion there.

    Args:
        is_valid: A boolean tensor.
        message: Strings, and tensors with the shape of `is_valid`. Each tensor stands for its element at the
            first invalid index.

    Raises:
        CheckError: An element is False. For a step, the `Loop` raises it when the step runs.
    """
    is_eager = tf.executing_eagerly()
    if not (is_eager or context.get_context().is_in_step):
        return
    all_valid = tf.reduce_all(is_valid)
    if is_eager and all_valid:
        return
    index = find_first_invalid(is_valid)
    parts = [part if isinstance(part, str) else get_flat_element(part, index) for part in message]
    if is_eager:
        words = [part if isinstance(part, str) else format_check_value(part) for part in parts]
        raise CheckError(" ".join(words))
    tf.raw_ops.Assert(condition=all_valid, data=list(map(tf.convert_to_tensor, parts)))


def skip_checks() -> contextlib.AbstractContextManager[None]:
    """Returns a context whose ops, and their gradient ops, get no runtime check or NaN handling."""
    if tf.executing_eagerly():
        return contextlib.nullcontext()
    return private.mark_ops(SKIP_CHECKS_MARKER)


def is_valid_index(values: tf.Tensor, size: int) -> tf.Tensor:
    """Returns whether each of `values`, in any dtype, is an integer from 0 to `size` − 1."""
    if values.dtype.is_floating:
        if values.dtype != tf.float64:
            values = tf.cast(values, tf.float32)
        return (values >= 0) & (values < size) & (values == tf.floor(values))
    values = tf.cast(values, tf.int64)
    return (values >= 0) & (values < size)


def find_first_invalid(is_valid: tf.Tensor) -> tf.Tensor:
    """Returns the flat index of the first False in `is_valid`, or its size if there is none."""
    flat = tf.reshape(is_valid, [-1])
    invalid_indices = tf.where(flat, tf.int32.max, tf.range(tf.size(flat)))  # XLA's argmin is slower
    return tf.minimum(tf.reduce_min(invalid_indices), tf.size(flat))


def get_flat_element(values: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
    """Returns the element of `values` at the flat `index`, or zero if `index` equals their size."""
    with skip_checks():
        padded = tf.pad(tf.reshape(values, [-1]), [[0, 1]])
        return tf.gather(padded, index)


def format_check_value(number: float) -> str:
    """Formats an integer in full, and any other number to six significant digits."""
    number = float(number)
    if number.is_integer() and abs(number) < 1e15:
        return f"{number:.0f}"
    return f"{number:g}"
