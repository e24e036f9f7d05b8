"""The Embedding layer, and the output layer that shares its weights."""

from typing import Any

import tensorflow as tf

from fusetape.kernels import context, runtime_checks
from fusetape.kernels.activations.registry import get_activation
from fusetape.kernels.ops.dense import dense_op
from fusetape.kernels.types import Shapes
from fusetape.kernels.xla.matmul_layouts import HALF_DTYPES
from fusetape.layers.core import keras_objects, masks
from fusetape.layers.core.keras_objects import Identifier
from fusetape.layers.core.layer import Layer
from fusetape.layers.dense import validate_positive_integer


class Embedding(Layer):
    """Maps integer ids to trainable vectors, with the arguments of Keras's `Embedding`.

    Args:
        input_dim: The vocabulary size. Valid ids range from 0 to `input_dim − 1`.
        output_dim: The length of each vector.
        embeddings_initializer: The Keras initializer of the table, or its name.
        embeddings_regularizer: A penalty on the table, which is added to `losses`.
        embeddings_constraint: A projection that the optimizer applies to the table after each update.
        mask_zero: Whether id 0 is padding. If so, the output carries a padding mask.
        **kwargs: The arguments of `Layer`, such as `name` and `dtype`.

    Raises:
        TypeError: If `input_dim` or `output_dim` is not an integer.
        ValueError: If `input_dim` or `output_dim` is less than 1.

    Example:
        >>> Embedding(100, 8)(tf.constant([[5, 9, 2]])).shape
        TensorShape([1, 3, 8])
    """

    passes_mask = False

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        embeddings_initializer: Identifier = "uniform",
        embeddings_regularizer: Identifier = None,
        embeddings_constraint: Identifier = None,
        mask_zero: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.input_dim = validate_positive_integer(input_dim, "input_dim")
        self.output_dim = validate_positive_integer(output_dim, "output_dim")
        self.embeddings_initializer = keras_objects.resolve_identifier("initializer", embeddings_initializer)
        self.embeddings_regularizer = embeddings_regularizer
        self.embeddings_constraint = embeddings_constraint
        self.mask_zero = mask_zero

    def build(self, input_shape: Shapes) -> None:
        """Creates `embeddings`, of shape `(input_dim, output_dim)`.

        Args:
            input_shape: Unused.
        """
        self.embeddings = self.add_weight(
            "embeddings",
            (self.input_dim, self.output_dim),
            self.embeddings_initializer,
            regularizer=self.embeddings_regularizer,
            constraint=self.embeddings_constraint,
        )

    def call(self, x: tf.Tensor) -> tf.Tensor:
        """Looks up the vectors of the ids.

        Args:
            x: Ids of any shape, as integers, booleans, or integer-valued float32 or float64.

        Returns:
            A tensor of shape `(*x.shape, output_dim)`. In a graph outside a `Loop`, where XLA cannot raise,
            the vector of an out-of-range id is NaN.

        Raises:
            TypeError: If `x` has another dtype, such as float16 or string.
            CheckError: If an id is out of range, in eager code or in a `Loop`.
        """
        if x.dtype in HALF_DTYPES or not (x.dtype.is_integer or x.dtype.is_floating or x.dtype.is_bool):
            raise TypeError(f"{self.name} does not accept ids of dtype {x.dtype.name}. Pass integers.")
        is_valid = runtime_checks.is_valid_index(x, self.input_dim)
        reason = f"is out of range: {self.name} takes integers from 0 to {self.input_dim - 1}."
        runtime_checks.assert_all_valid(is_valid, ["The id", x, reason])
        with runtime_checks.skip_checks():
            y = tf.gather(self.embeddings, tf.where(is_valid, tf.cast(x, tf.int32), 0))
        if not context.get_context().is_in_step:  # other graphs skip the assertion
            y = tf.where(is_valid[..., None], y, float("nan"))
        mask = tf.cast(x, tf.bool) if self.mask_zero else masks.get_mask(x)
        return masks.attach_mask(tf.cast(y, self.compute_dtype), mask)

    def _apply_autocast_policy(self, x: tf.Tensor) -> tf.Tensor:
        """Disables the cast of the input, because half precision would round float ids."""
        return x


class TiedOutput(Layer):
    """An output layer that shares the weights of an `Embedding`, and computes `x · embeddingsᵀ`.

    Args:
        embedding: The layer whose table is the kernel.
        **kwargs: The arguments of `Layer`, such as `name` and `dtype`.

    Raises:
        TypeError: If `embedding` is not a `layers.Embedding`.

    Example:
        >>> embedding = Embedding(100, 8)
        >>> TiedOutput(embedding)(embedding(tf.constant([[5, 9, 2]]))).shape
        TensorShape([1, 3, 100])
    """

    def __init__(self, embedding: Embedding, **kwargs: Any) -> None:
        if not isinstance(embedding, Embedding):
            raise TypeError(f"`embedding` must be a layers.Embedding. Received: {embedding!r}.")
        super().__init__(**kwargs)
        self.embedding = embedding

    def build(self, input_shape: Shapes) -> None:
        """Builds the embedding if necessary. This layer creates no weights.

        Args:
            input_shape: The shape `(..., output_dim)`.
        """
        if not self.embedding.built:
            self.embedding.build(input_shape[:-1])

    def call(self, x: tf.Tensor) -> tf.Tensor:
        """Computes the logits of the embedding's ids.

        Args:
            x: A tensor of shape `(..., output_dim)`.

        Returns:
            A tensor of shape `(..., input_dim)`.
        """
        kernel = tf.transpose(self.embedding.embeddings)
        return dense_op.inline(x, kernel, None, activation=get_activation(None))
