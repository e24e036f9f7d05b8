"""A trace holds the summary writer, condition and step that were the thread's defaults when it was made."""

from collections.abc import Hashable

import tensorflow as tf

from fusetape.kernels.types import ConcreteFunction
from fusetape.kernels.xla import private
from fusetape.kernels.xla.tracing import iter_node_defs
from fusetape.layers.introspection import tracking


class SummarySettings:
    """Computes the part of a trace's cache key that depends on the default summary settings."""

    def __init__(self) -> None:
        # The default writer and step of the first trace with a summary.
        self._first_logged_target: list[Hashable] = []

    def get_key(self) -> Hashable:
        """Returns a value that is equal for defaults under which a step has the same trace."""
        writer, condition, step = private.get_summary_state()
        if writer is None:
            return None
        # Keras's TensorBoard callback makes an equal condition for each validation.
        condition_key = _convert_to_key(getattr(condition, "__code__", condition))
        # Programs replace the default writer and step often, so they count only once a summary has read them.
        target = writer, _convert_to_key(step)
        if self._first_logged_target in ([], [target]):
            return (condition_key,)
        return condition_key, target

    def record_trace(self, trace: ConcreteFunction) -> None:
        """Records whether `trace` uses the default writer or step."""
        writer, _, step = private.get_summary_state()
        if writer is None or self._first_logged_target:
            return
        reads_step = tracking.is_variable(step) and any(variable is step for variable in trace.variables)
        if reads_step or any("Summary" in node.op for node in iter_node_defs(trace.graph)):
            self._first_logged_target.append((writer, _convert_to_key(step)))


def _convert_to_key(setting: object) -> Hashable:
    if isinstance(setting, tf.Tensor):
        return setting.numpy().item()
    if tracking.is_variable(setting):
        return tracking.get_tf_variable(setting).ref()
    return setting
