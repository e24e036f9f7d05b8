"""The CategoryEmbedding layer, for categorical columns of high cardinality."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fusetape.kernels import runtime_checks
from fusetape.kernels.types import Shapes
from fusetape.layers.columns import cast_to_full_precision, split_code_columns
from fusetape.layers.core.layer import Layer
from fusetape.layers.dense import validate_positive_integer


class CategoryEmbedding(Layer):
    """Replaces each of the last `len(sizes)` columns, which hold category codes, with a trainable vector.

    The preceding columns pass through. As in `OneHot`, a code that is not an integer from 0 to `size − 1`
    is encoded as zeros.

    Args:
        sizes: The number of categories in each categorical column.
        output_dim: The length of each vector.
        **kwargs: The arguments of `Layer`, such as `name` and `dtype`.

    Raises:
        TypeError: If a size or `output_dim` is not an integer.
        ValueError: If a size or `output_dim` is less than 1.

    Example:
        >>> CategoryEmbedding([500], output_dim=4)(tf.constant([[0.5, 17.0]])).shape
        TensorShape([1, 5])
    """

    def __init__(self, sizes: Sequence[int], output_dim: int = 16, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sizes = tuple(validate_positive_integer(size, "sizes") for size in sizes)
        self.output_dim = validate_positive_integer(output_dim, "output_dim")

    def build(self, input_shape: Shapes) -> None:
        """Creates `embeddings`, one table of shape `(sum(sizes), output_dim)` for all columns.

        Args:
            input_shape: Unused.
        """
        self.embeddings = self.add_weight("embeddings", (sum(self.sizes), self.output_dim), "uniform")

    def call(self, x: tf.Tensor) -> tf.Tensor:
        """Embeds the categorical columns.

        Args:
            x: A tensor of shape `(..., columns)`.

        Returns:
            The preceding columns, followed by `output_dim` columns for each categorical column.

        Raises:
            ValueError: If `x` has fewer than `len(sizes)` columns.
        """
        leading_columns, codes = split_code_columns(self, cast_to_full_precision(x), len(self.sizes))
        sizes = np.array(self.sizes, np.int32)
        table_offsets = sizes.cumsum() - sizes
        is_valid = (codes >= 0) & (codes < sizes) & (codes == tf.floor(codes))
        indices = tf.where(is_valid, tf.cast(codes, tf.int32), 0) + table_offsets
        with runtime_checks.skip_checks():
            vectors = tf.gather(self.embeddings, indices)
        vectors *= tf.cast(is_valid, vectors.dtype)[..., None]
        embedded = tf.reshape(vectors, [-1, *codes.shape[1:-1], len(sizes) * self.output_dim])
        return tf.concat([tf.cast(block, self.compute_dtype) for block in (*leading_columns, embedded)], -1)

    def _apply_autocast_policy(self, x: tf.Tensor) -> tf.Tensor:
        """Disables the cast of the input, because half precision would round the codes."""
        return x
