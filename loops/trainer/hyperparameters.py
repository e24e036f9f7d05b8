"""Passes dropout rates, decays and regularization factors to a step as inputs instead of constants.

Trainers that differ only in these hyperparameters then share a compiled program, and a Population can give
each member its own values. A constant learning rate is not among them, since Keras keeps it in a variable.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras.optimizers.schedules import LearningRateSchedule

from fusetape.layers.bindings.binding import bind_layers, use_drop_in_layer
from fusetape.layers.core.layer import Layer
from fusetape.layers.dropout import Dropout
from fusetape.layers.introspection import object_graph, tracking
from fusetape.layers.introspection.keras_versions import Optimizer, get_keras_module, is_keras_builtin
from fusetape.layers.introspection.tracking import Module
from fusetape.layers.saving import checkpoint_keys as keys

# TensorFlow embeds a captured tensor with fewer elements in the graph as a constant.
_MIN_CAPTURED_SIZE = 129


class HyperparameterRef(NamedTuple):
    """The object and the name of the attribute that hold a hyperparameter."""

    owner: Any
    name: str

    @property
    def value(self) -> float:
        return float(getattr(self.owner, self.name))

    @property
    def is_disabled(self) -> bool:
        """Whether this is a dropout rate of 0, which as a constant removes the dropout from the step."""
        return self.name == "rate" and not self.value

    @property
    def is_traced(self) -> bool:
        """Whether `read_from_vector` has replaced the attribute with a `TracedFloat`."""
        return isinstance(getattr(self.owner, self.name), TracedFloat)


class TracedFloat(float):
    """A Python float that converts to a tensor by reading an element of a vector.

    Attributes:
        source: The vector, and the index of the element.
        is_read: Whether it has been converted to a tensor.
    """

    source: tuple[tf.Tensor | tf.Variable, int]
    is_read = False

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        self.is_read = True
        vector, index = self.source
        return tf.cast(tf.convert_to_tensor(vector)[index], dtype or tf.float32)


def get_roots(model: Module, optimizer: Optimizer) -> dict[str, Any]:
    """Returns the model, the optimizer, and the regularizers that fusetape's layers store privately."""
    regularizers = []
    for module in tracking.iter_modules(model):
        if isinstance(module, Layer):
            pairs = module._record.regularized
            regularizers.append({weight.path.rpartition("/")[2]: penalty for weight, penalty in pairs})
    return {keys.MODEL: model, keys.OPTIMIZER: optimizer, keys.REGULARIZERS: regularizers}


def find_hyperparameters(model: Module, optimizer: Optimizer) -> dict[str, HyperparameterRef]:
    """Returns the hyperparameters that a step can take as inputs, by attribute path."""
    refs = {}
    roots = get_roots(model, optimizer)
    for path, parent, value in object_graph.walk_object_graph(roots, settings_only=True):
        if _is_numeric_scalar(value) and _can_be_input(parent, path):
            refs[object_graph.format_path(path)] = HyperparameterRef(parent, path[-1])
    return refs


def _is_numeric_scalar(value: object) -> bool:
    if isinstance(value, bool):
        return False
    return isinstance(value, int | float | np.number | np.ndarray) and np.ndim(value) == 0


def _can_be_input(owner: object, path: object_graph.ObjectPath) -> bool:
    """Returns whether the attribute at `path` can be passed to the trace as a tensor instead of a constant.

    Limited to the Dropout, regularizer, optimizer and schedule classes for which tests confirm identical
    results.
    """
    owner_class = type(owner)
    name = path[-1]
    keras_module = get_keras_module(owner)
    if owner_class is Dropout:
        return name in ("rate", "seed")
    if owner_class in (keras_module.layers.Dropout, bind_layers(keras_module).Dropout):
        return bool(name == "rate")
    if not is_keras_builtin(owner_class):
        return False
    if owner_class.__name__ in ("L1", "L2", "L1L2"):
        return name in ("l1", "l2")
    if isinstance(owner, keras.Optimizer):
        has_default_decay = owner._apply_weight_decay.__func__ is keras.Optimizer._apply_weight_decay
        return name == "weight_decay" and has_default_decay
    return isinstance(owner, LearningRateSchedule) and path[:-1] == (keys.OPTIMIZER, "_learning_rate")


@contextlib.contextmanager
def read_from_vector(
    refs: Sequence[HyperparameterRef], vector: tf.Tensor | tf.Variable
) -> Iterator[list[TracedFloat]]:
    """Makes a trace read each hyperparameter from `vector`, at its index in `refs`."""
    traced_floats = [TracedFloat(ref.value) for ref in refs]
    with contextlib.ExitStack() as stack:
        for index, (ref, traced_float) in enumerate(zip(refs, traced_floats, strict=True)):
            traced_float.source = vector, index
            replacement = traced_float
            if isinstance(ref.owner, LearningRateSchedule):  # would compute with a float in Python
                replacement = tf.convert_to_tensor(traced_float)
            stack.enter_context(tracking.patch_attributes(ref.owner, **{ref.name: replacement}))
            stack.enter_context(use_drop_in_layer(ref.owner))
        yield traced_floats


def create_vector(refs: Sequence[HyperparameterRef]) -> tf.Tensor:
    """Returns the current values as a tensor, padded so that a trace captures it as an input."""
    values = [ref.value for ref in refs]
    with tf.init_scope():
        return tf.constant(np.pad(values, (0, _MIN_CAPTURED_SIZE)))


def capture_hyperparameters(model: Module, optimizer: Optimizer) -> contextlib.AbstractContextManager[object]:
    """Returns a scope in which a trace takes the hyperparameters as an input, unless it already does."""
    all_refs = find_hyperparameters(model, optimizer).values()
    refs = [ref for ref in all_refs if not (ref.is_disabled or ref.is_traced)]
    return read_from_vector(refs, create_vector(refs))
