"""Wraps a module's tf.Variables as Keras 3 variables that share their storage.

Checkpoints store the names of these classes, as the fingerprints of their instances.
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from fusetape.layers.introspection import tracking
from fusetape.layers.introspection.tracking import Module, Variable


def wrap_as_keras_variable(weight: Variable, index: int, owner: Module | None) -> Any:
    """Returns `weight` as a Keras 3 variable.

    Args:
        weight: A weight of a module. A Keras 3 variable is returned unchanged.
        index: The weight's index in the module, which makes its name unique.
        owner: The layer that can freeze the weight, if any.
    """
    if isinstance(weight, keras.Variable):
        return weight
    base_name = tracking.get_variable_name(weight).rpartition("/")[2]
    variable = _ModuleVariable(
        weight,
        dtype=weight.dtype.name,
        trainable=weight.trainable,
        name=f"{base_name}_{index}",
        autocast=False,
    )
    variable.__dict__["_owner"] = owner  # hidden from Keras's tracking
    if weight.constraint is not None:
        variable.constraint = _Constraint(weight.constraint)
    return variable


class _ModuleVariable(keras.Variable):
    """A module's weight, which is frozen whenever the layer that owns it inside the module is frozen."""

    @property
    def trainable(self) -> bool:
        owner = vars(self).get("_owner")
        return bool(self._trainable and (owner is None or owner.trainable))

    @trainable.setter
    def trainable(self, value: bool) -> None:
        self._trainable = bool(value)


class _Constraint(keras.constraints.Constraint):
    """Adapts a function to the Constraint class, which Keras 3 variables require."""

    def __init__(self, function: Callable[[tf.Tensor], tf.Tensor]) -> None:
        self.function = function

    def __call__(self, weight: Variable) -> Any:
        return self.function(tf.convert_to_tensor(weight))
