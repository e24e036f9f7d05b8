"""Runtime checks for compiled code, which cannot raise.

A program threads a check status through its ops, and returns it. This float64 vector is all zeros until a
check fails. From then on it holds that check's 1-based id, followed by the values for its message.

A check on one replica's shard stores its id negated. That replica must keep up with the collective ops of the
others, so its failure stops nothing, and is found when the call returns.
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.runtime_checks import find_first_invalid, format_check_value, get_flat_element
from fusetape.kernels.xla.tracing import apply_optimization_barrier, is_in_xla

_MAX_VALUE_COUNT = 4
_STATUS_SIZE = 1 + _MAX_VALUE_COUNT
_ASSERTION_TAG = "fusetape check"


def create_ok_status() -> Tensor:
    """Returns the check status before any check has failed."""
    status = tf.zeros(_STATUS_SIZE, tf.float64)
    if is_in_xla():
        # TensorFlow's bridge to XLA can fail on a constant that passes unchanged from one loop into the next.
        status = apply_optimization_barrier(status)
    return status


def may_continue(status: Tensor) -> Tensor:
    """Returns whether no check has failed, other than one on a shard."""
    return status[0] <= 0


class FormattedValue(NamedTuple):
    """A tensor in a check's message, with the function that turns its element into text."""

    tensor: Tensor
    format_element: Callable[[float], str]


# Strings, and tensors that stand for one of their elements.
Message: TypeAlias = Sequence[str | Tensor | FormattedValue]


class _Check(NamedTuple):
    op_name: str
    message_parts: list[str | Callable[[float], str]]  # a function formats the next value of the status


class CheckRegistry:
    """Emits the checks of one program, and decodes its check status. It is false until it has a check."""

    def __init__(self) -> None:
        self._checks: list[_Check] = []

    def __bool__(self) -> bool:
        return bool(self._checks)

    def add_check(
        self, status: Tensor, op_name: str, is_valid: Tensor, message: Message, is_on_shard: bool = False
    ) -> Tensor:
        """Emits a check that every element of `is_valid` is True.

        Args:
            status: The check status so far. An earlier failure in it takes precedence.
            op_name: The name of the checked op, for the message.
            is_valid: A boolean tensor of any shape.
            message: Strings and tensors. A tensor with the shape of `is_valid` stands for its element at the
                first invalid index, and any other tensor for its first element.
            is_on_shard: Whether the check may fail on only some of the replicas.

        Returns:
            The new check status, which is `status` itself if the check is known to pass.
        """
        static_is_valid = tf.get_static_value(is_valid)
        if static_is_valid is not None and static_is_valid.all():
            return status
        check = _Check(op_name, [])
        tensors = []
        for part in message:
            if isinstance(part, str):
                check.message_parts.append(part)
                continue
            if not isinstance(part, FormattedValue):
                part = FormattedValue(part, format_check_value)
            tensors.append(part.tensor)
            check.message_parts.append(part.format_element)
        self._checks.append(check)
        invalid_index = find_first_invalid(is_valid)
        failure: list[int | Tensor] = [-len(self._checks) if is_on_shard else len(self._checks)]
        for tensor in tensors[:_MAX_VALUE_COUNT]:
            is_aligned = tensor.shape.rank != 0 and tensor.shape.is_compatible_with(is_valid.shape)
            index = invalid_index if is_aligned else 0
            failure.append(tf.cast(get_flat_element(tensor, index), tf.float64))
        failure += [0] * (_STATUS_SIZE - len(failure))
        is_writable = status[0] == 0 if is_on_shard else may_continue(status)
        is_first_failure = (invalid_index < tf.size(is_valid)) & is_writable
        return tf.where(is_first_failure, tf.convert_to_tensor(failure, tf.float64), status)

    def assert_passed(self, status: Tensor) -> tf.Operation:
        """Outside XLA, returns an op that raises if `status` is a failure. `describe_error` decodes that."""
        bits = tf.bitcast(status, tf.int64)  # which the message prints without rounding
        data = [tf.constant(_ASSERTION_TAG), bits]
        return tf.raw_ops.Assert(condition=may_continue(status), data=data, summarize=_STATUS_SIZE)

    def describe_error(self, error: tf.errors.InvalidArgumentError) -> str:
        """Returns the cause of an error that `assert_passed` or a kernel of TensorFlow raised."""
        if match := re.search(rf"\[{_ASSERTION_TAG}\] \[([-\d ]+)\]", error.message):
            status = np.array(match[1].split(), np.int64).view(np.float64)
            return str(self.describe_status(status.tolist()))
        return extract_error_cause(error)

    def describe_status(self, status: Sequence[float]) -> str | None:
        """Returns the message of the check that failed, or None if none did."""
        if not status[0]:
            return None
        check = self._checks[int(abs(status[0])) - 1]
        values = list(status[1:])
        words = []
        for part in check.message_parts:
            if isinstance(part, str):
                words.append(part)
            else:
                words.append(part(values.pop(0)) if values else "...")
        return f"{' '.join(words)} (in {check.op_name})"


def extract_error_cause(error: tf.errors.InvalidArgumentError) -> str:
    """Returns the cause of an error from a TensorFlow kernel on one line, with the name of its op."""
    text = re.sub(r"\x1b\[\d+m", "", error.message)  # Keras formats the cause in bold
    cause = re.sub(r"\[\[\{\{.*|\{\{.*?\}\}|\n\nArguments received(?s:.*)", "", text)
    cause = " ".join(cause.split())
    if match := re.search(r"\[\[.*\{\{node (\S+)\}\}", text):
        return f"{cause} (in {match[1]})"
    return cause
