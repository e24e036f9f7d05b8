"""The Columns layer, and the helper functions of the layers that encode tabular data."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from fusetape.kernels import runtime_checks
from fusetape.kernels.types import TrainingFlag
from fusetape.layers.core import calling
from fusetape.layers.core.layer import Layer
from fusetape.layers.introspection.tracking import LayerLike
from fusetape.layers.switch import validate_branches

_MAX_ADAPT_ROWS = 50_000


class Columns(Layer):
    """Applies each layer to a subset of the columns, and concatenates the outputs along the last axis.

    Args:
        layers: Layers, modules or functions.
        columns: For each layer, the indices of its columns in the last axis.
        **kwargs: The arguments of `Layer`, such as `name` and `dtype`.

    Raises:
        ValueError: If `layers` is empty, or `columns` does not hold one list of integers per layer.

    Example:
        >>> Columns([tf.negative, tf.square], [[2], [0, 1]])(tf.constant([[1.0, 2.0, 3.0]])).numpy()
        array([[-3.,  1.,  4.]], dtype=float32)
    """

    autocast = False

    def __init__(self, layers: Sequence[LayerLike], columns: Sequence[Sequence[int]], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.layers = validate_branches(layers, "layers")
        self.columns = [np.array(indices) for indices in columns]
        are_integers = all(indices.dtype.kind in "iu" for indices in self.columns)
        if len(self.layers) != len(self.columns) or not are_integers:
            raise ValueError(
                f"`columns` must hold one list of integer indices for each of the {len(self.layers)} layers. "
                f"Received: columns={columns}."
            )

    def call(self, x: tf.Tensor, training: TrainingFlag = False) -> tf.Tensor:
        """Applies each layer to its columns.

        Args:
            x: A tensor of shape `(..., columns)`.
            training: The training flag for the layers.

        Returns:
            The concatenated outputs, in the widest float dtype among them.

        Raises:
            ValueError: If a column index is out of range for `x`.
        """
        outputs = [
            calling.call_layer(layer, gather_columns(x, indices), training)
            for layer, indices in zip(self.layers, self.columns, strict=True)
        ]
        dtype = get_widest_float_dtype([output.dtype for output in outputs])
        return tf.concat([tf.cast(output, dtype) for output in outputs], -1)


def get_widest_float_dtype(dtypes: Sequence[tf.DType]) -> tf.DType:
    """Returns the first of the widest float dtypes in `dtypes`, or the first dtype if none is a float."""
    float_dtypes = [dtype for dtype in dtypes if dtype.is_floating]
    return max(float_dtypes, key=lambda dtype: dtype.size, default=dtypes[0])


def gather_columns(x: tf.Tensor, columns: ArrayLike) -> tf.Tensor:
    """Returns `x[..., columns]`, using at most one op."""
    all_indices = np.arange(x.shape[-1], dtype=np.int32)
    try:
        indices = all_indices[np.asarray(columns)]
    except IndexError as error:
        raise ValueError(f"The input has only {len(all_indices)} columns: {error}.") from None
    if np.array_equal(indices, all_indices):
        return x
    with runtime_checks.skip_checks():
        return tf.gather(x, indices, axis=x.shape.rank - 1)


def split_code_columns(layer: Layer, x: tf.Tensor, count: int) -> tuple[list[tf.Tensor], tf.Tensor]:
    """Splits the last `count` columns, which hold category codes, from `x`.

    Returns:
        A list with one tensor of the preceding columns, which is empty if there are none, and the codes.
    """
    first_code_column = x.shape[-1] - count
    if first_code_column < 0:
        raise ValueError(f"{layer.name} takes at least {count} columns. Received: x.shape={x.shape}.")
    leading_columns = []
    if first_code_column:
        leading_columns.append(gather_columns(x, range(first_code_column)))
    return leading_columns, gather_columns(x, range(first_code_column, x.shape[-1]))


def cast_to_full_precision(x: tf.Tensor) -> tf.Tensor:
    """Casts `x` to float32 unless it is float64. Half precision would round raw values and codes."""
    if x.dtype == tf.float64:
        return x
    return tf.cast(x, tf.float32)


def zero_where_nan(x: tf.Tensor, encoded: tf.Tensor) -> tf.Tensor:
    """Returns `encoded`, with zero where `x` is NaN."""
    return tf.where(tf.math.is_nan(x), tf.zeros((), encoded.dtype), encoded)


def sample_rows(data: ArrayLike) -> np.ndarray:
    """Returns a float64 matrix of about `_MAX_ADAPT_ROWS` rows of `data` at most, for `adapt`.

    The sample includes each column's first missing value, so that rare missing values are detected.
    """
    rows = np.asarray(data)
    if rows.ndim < 2 or not rows.size:
        raise ValueError(f"`data` must be a nonempty array of rank 2 or more. Received: shape={rows.shape}.")
    rows = rows.reshape(-1, rows.shape[-1])
    if rows.dtype.kind != "f":
        rows = rows.astype(float)
    if np.isinf(rows).any():
        raise ValueError("`data` contains an infinite value. Represent a missing value as NaN.")
    if len(rows) > _MAX_ADAPT_ROWS:
        sampled_indices = np.random.default_rng(0).choice(len(rows), _MAX_ADAPT_ROWS, replace=False)
        first_missing_indices = np.isnan(rows).argmax(0)
        rows = rows[np.union1d(sampled_indices, first_missing_indices)]
    return rows.astype(float)
