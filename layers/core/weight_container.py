"""Access to a layer's weights, with Keras's method names and weight order."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fusetape.layers.introspection import tracking
from fusetape.layers.saving.derived_state import update_derived_state


class WeightContainer(tf.Module):
    """A module that lists, reads and assigns its weights and those of its submodules."""

    @property
    def variables(self) -> list[tf.Variable]:
        """All weights in Keras's order, including those of nested Keras layers."""
        self._build_from_recorded_shape()
        return [tracking.unwrap_with_constraint(weight) for weight in tracking.get_weights(self)]

    @property
    def trainable_variables(self) -> list[tf.Variable]:
        """The weights that training updates."""
        self._build_from_recorded_shape()
        return [tracking.unwrap_with_constraint(weight) for weight in tracking.get_trainable_weights(self)]

    @property
    def non_trainable_variables(self) -> list[tf.Variable]:
        """The weights that are frozen, or were created with `trainable=False`."""
        trainable_ids = set(map(id, self.trainable_variables))
        return [variable for variable in self.variables if id(variable) not in trainable_ids]

    weights = variables
    trainable_weights = trainable_variables
    non_trainable_weights = non_trainable_variables

    def get_weights(self) -> list[np.ndarray]:
        """Reads the values of all weights.

        Returns:
            A NumPy copy of each weight, in Keras's order.

        Raises:
            ValueError: The layer is not built, and its input shape is unknown.
        """
        return [np.array(weight.numpy()) for weight in self.variables]

    def set_weights(self, arrays: Sequence[Any]) -> None:
        """Assigns all weights. If any array is invalid, no weight changes.

        Args:
            arrays: One array for each weight, in the order of `get_weights`.

        Raises:
            ValueError: The number of arrays or a shape does not match, or the layer is not built.
        """
        weights = self.variables
        if len(arrays) != len(weights):
            raise ValueError(f"{self.name} has {len(weights)} weights, but got {len(arrays)} arrays.")
        values = []
        for weight, array in zip(weights, arrays, strict=True):
            value = np.asarray(array, tf.as_dtype(weight.dtype).as_numpy_dtype)
            if tuple(weight.shape) != value.shape:
                name = tracking.get_variable_name(weight)
                raise ValueError(f"{name} has shape {tuple(weight.shape)}, but got {value.shape}.")
            values.append(value)
        for weight, value in zip(weights, values, strict=True):
            weight.assign(value)
        update_derived_state(self)

    def count_params(self) -> int:
        """Counts the parameters.

        Returns:
            The number of scalars in all weights, trainable or not.

        Raises:
            ValueError: The layer is not built, and its input shape is unknown.
        """
        return sum(math.prod(weight.shape) for weight in self.variables)

    def _build_from_recorded_shape(self) -> None:
        """Creates any missing weights, or raises ValueError if the input shape is unknown."""
        raise NotImplementedError
