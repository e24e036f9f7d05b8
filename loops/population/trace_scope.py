"""Decides how much of a member's step must be traced to compare it with another member's.

Settings are compared without a trace, which takes longer than training a small model. That is enough only
for objects whose settings are known to determine their ops. Every other object is traced.
"""

import enum
from collections.abc import Mapping
from types import FunctionType, MethodType, ModuleType

import keras
import numpy as np
import tensorflow as tf

from fusetape.layers.introspection import object_graph, tracking
from fusetape.layers.introspection.code_origin import is_framework
from fusetape.layers.introspection.keras_versions import is_keras_layer, is_optimizer_v2
from fusetape.layers.saving import checkpoint_keys as keys

# These treat every weight alike. Muon and MultiOptimizer, for example, choose a rule by the weight's path.
_UNIFORM_OPTIMIZERS = frozenset(
    """Adadelta Adafactor Adagrad Adam AdamW Adamax Ftrl Lamb Lion LossScaleOptimizer LossScaleOptimizerV3
    Nadam RMSprop SGD""".split()  # noqa: SIM905
)
# Attributes that are not settings, and either change no op or are compared through `Member.roots`.
_IGNORED_ATTRIBUTES = frozenset(
    """_allow_sum_over_batch_size _built _distribution_strategy _dtype _exclude_from_weight_decay
    _exclude_from_weight_decay_names _exclude_from_weight_decay_pattern _index_dict _lock _name _name_scope
    _record _run_with_dtensor _stream _tracker _trainable_variables_indices _weight_decay_by_var_key built
    name""".split()  # noqa: SIM905
)
_DATA_TYPES = (
    dict,
    *object_graph.SEQUENCE_TYPES,
    np.ndarray,
    np.generic,
    tf.Tensor,
    tf.DType,
    tf.TensorShape,
)
_KNOWN_PACKAGES = ("fusetape", "keras", "tensorflow", "tf_keras")
_UPDATE_ROOTS = (keys.CONSTRAINTS, keys.OPTIMIZER)


class TraceScope(enum.Flag):
    """The parts of a step whose ops are compared."""

    NONE = 0
    FORWARD = enum.auto()
    GRADIENTS = enum.auto()
    UPDATE = enum.auto()


def get_trace_scope(path: object_graph.ObjectPath, value: object) -> TraceScope:
    """Returns the parts of the step that may depend on `value` in a way that its settings do not show.

    Args:
        path: The path to `value` from a key of `Member.roots`.
        value: An object that the step reads.
    """
    is_data = type(value) in object_graph.SCALAR_TYPES or isinstance(value, _DATA_TYPES)
    if is_data or tracking.is_variable(value):
        return TraceScope.NONE
    has_hidden_state = _has_hidden_state(value)
    if not has_hidden_state and _has_known_ops(value):
        return TraceScope.NONE
    if path[0] in _UPDATE_ROOTS:
        return TraceScope.FORWARD | TraceScope.GRADIENTS | TraceScope.UPDATE
    # A custom gradient may read state that no forward op shows. Keras's private state is only topology.
    if has_hidden_state and not _is_keras_layer_or_metric(value):
        return TraceScope.FORWARD | TraceScope.GRADIENTS
    return TraceScope.FORWARD


def _has_known_ops(value: object) -> bool:
    """Returns whether `value` is a framework's object whose state alone determines its ops."""
    if _is_keras_layer_or_metric(value) or is_optimizer_v2(value):
        return False
    if hasattr(value, "apply_gradients") and type(value).__name__ not in _UNIFORM_OPTIMIZERS:
        return False
    definition = value if isinstance(value, FunctionType) else type(value)
    return (definition.__module__ or "").partition(".")[0] in _KNOWN_PACKAGES


def _has_hidden_state(value: object) -> bool:
    """Returns whether `value` may hold anything but settings, variables and `_IGNORED_ATTRIBUTES`."""
    if isinstance(value, FunctionType):
        return is_framework(value.__module__) and _has_closure(value)
    if isinstance(value, type | ModuleType | keras.Initializer | keras.DTypePolicy):
        return False
    if not hasattr(value, "__dict__"):
        return True
    if isinstance(value, MethodType) and not object_graph.get_children(value):
        return True
    settings = object_graph.get_children(value, settings_only=True)
    for name, attribute in vars(value).items():
        is_known = name in settings or name in _IGNORED_ATTRIBUTES or name.startswith("_self_")
        if not is_known and not _holds_only_variables(attribute):
            return True
    return False


def _is_keras_layer_or_metric(value: object) -> bool:
    return is_keras_layer(value) or hasattr(value, "update_state")


def _has_closure(function: FunctionType) -> bool:
    """Returns whether `function` has closure cells, unless it only decorates a framework's function."""
    wrapped = getattr(function, "__wrapped__", None)
    if isinstance(wrapped, FunctionType) and is_framework(wrapped.__module__):
        return _has_closure(wrapped)
    return bool(function.__closure__)


def _holds_only_variables(value: object) -> bool:
    """Returns whether `value` is a nest of variables, whose values may differ even in a shared step."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return all(map(_holds_only_variables, value))
    return value is None or tracking.is_variable(value)
