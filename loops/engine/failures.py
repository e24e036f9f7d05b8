"""The errors of a step, and how they are distinguished from XLA's compile errors."""

import re

import tensorflow as tf

from fusetape.kernels.runtime_checks import CheckError

COMPILE_ERRORS = (
    tf.errors.InvalidArgumentError,
    tf.errors.UnimplementedError,
    tf.errors.NotFoundError,
    tf.errors.InternalError,
)
_MAX_REASON_LENGTH = 300
_ROLLED_BACK = "The model keeps its weights from before that step."


class DivergenceError(FloatingPointError, ValueError):
    """Raised when the loss or a trainable weight becomes NaN or infinite.

    The step is rolled back, so the model and the optimizer keep their values from just before it.
    `stop_on_divergence=False` disables the check.
    """


class StepFailedError(Exception):
    """A kernel or a runtime check raised outside XLA. The message names the cause."""


def create_check_error(location: str, failure: str, outcome: str = _ROLLED_BACK) -> CheckError:
    """Returns the error for a runtime check that reported `failure` at `location`, such as "step 7"."""
    return CheckError(f"A check failed at {location}: {failure}. {outcome}")


def create_divergence_error(location: str, value_name: str, outcome: str = _ROLLED_BACK) -> DivergenceError:
    """Returns the error for a value, such as "the loss", that is not finite at `location`."""
    return DivergenceError(
        f"Training diverged at {location}: {value_name} is not finite. {outcome} "
        "Try a lower learning rate, gradient clipping, or scaled inputs."
    )


def is_region_error(error: Exception) -> bool:
    """Returns whether a running program raised `error` because XLA could not compile one of its regions."""
    pattern = "tf2xla conversion failed|unsupported operations when trying to compile"
    return re.search(pattern, str(error)) is not None


def describe_compile_error(error: Exception) -> str:
    """Returns why a step did not compile, without the names of the enclosing functions."""
    message = re.sub(r"\{\{.*?\}\} ?", "", str(error)).strip()
    match = re.search(r"unsupported operations .* on XLA_\w+: (\w+)", message)
    if match:
        return f"it cannot compile this step's {match[1]} op."
    return message.splitlines()[0][:_MAX_REASON_LENGTH]
