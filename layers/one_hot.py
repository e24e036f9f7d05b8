"""The OneHot layer, for categorical columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fusetape.layers.columns import gather_columns, split_code_columns
from fusetape.layers.core.layer import Layer


class OneHot(Layer):
    """One-hot encodes the last `len(sizes)` columns, so that a dataset can store compact category codes.

    The preceding columns pass through. A code other than the integers 0 to `size − 1` is encoded as zeros.

    Args:
        sizes: The number of categories in each categorical column.
        **kwargs: The arguments of `Layer`, such as `name` and `dtype`.

    Example:
        >>> OneHot([3])(tf.constant([[0.5, 2.0]])).numpy()
        array([[0.5, 0. , 0. , 1. ]], dtype=float32)
    """

    autocast = False

    def __init__(self, sizes: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sizes = tuple(sizes)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        """Encodes the categorical columns.

        Args:
            x: A tensor of shape `(..., columns)`. If it is not a float tensor, it is cast to float32.

        Returns:
            The preceding columns, followed by `sum(sizes)` indicator columns.

        Raises:
            ValueError: If `x` has fewer than `len(sizes)` columns.
        """
        if not x.dtype.is_floating:
            x = tf.cast(x, tf.float32)
        if not self.sizes:
            return x
        leading_columns, codes = split_code_columns(self, x, len(self.sizes))
        # For each indicator column, the code column that it reads and the code for which it is 1.
        source_columns = np.repeat(np.arange(len(self.sizes)), self.sizes)
        matching_codes = tf.constant(np.concatenate([np.arange(size) for size in self.sizes]), x.dtype)
        indicators = tf.cast(gather_columns(codes, source_columns) == matching_codes, x.dtype)
        return tf.concat([*leading_columns, indicators], -1)
