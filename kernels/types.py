"""Type aliases for the arguments and results of TensorFlow and Keras."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

# A tensor, a variable, an array, a number or nested lists of numbers.
TensorLike: TypeAlias = tf.types.experimental.TensorLike
# A `tf.nest` structure of TensorLikes or TensorSpecs.
Nest: TypeAlias = TensorLike | tf.TensorSpec | Sequence["Nest"] | Mapping[Any, "Nest"]
ConcreteFunction: TypeAlias = tf.types.experimental.ConcreteFunction
# Shapes in the structure of a layer's inputs.
Shapes: TypeAlias = tf.TensorShape | Sequence[int | None] | Sequence["Shapes"] | Mapping[Any, "Shapes"]
# A layer's `training` argument. None inherits the value of the enclosing layer.
TrainingFlag: TypeAlias = bool | tf.Tensor | None
# A JSON-serializable value. A recursive union would need a cast at every use.
Json: TypeAlias = Any
