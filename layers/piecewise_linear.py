"""The PiecewiseLinear layer, which encodes numeric columns with discontinuous effects or skewed scales."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from fusetape.layers.columns import cast_to_full_precision, gather_columns, sample_rows, zero_where_nan
from fusetape.layers.core.layer import Layer

# The basis functions of a column are correlated, so each has a smaller scale than the standardized value.
_BASIS_SCALE = 0.3
# The number of standard deviations beyond which a standardized value grows only logarithmically.
_OUTLIER_THRESHOLD = 3.0

# These apply with `resolve_ties`.
_MIN_BINS_FOR_TIES = 4  # a majority value, its two neighbours and the extremes are five edges
_MIN_EXAMPLES_PER_BIN = 20
_MIN_DISTINCT_VALUES = 11  # the bins already separate the values of a column with fewer
_MIN_REPEAT_COUNT = 5
_MAX_INDICATORS_PER_COLUMN = 128
_MAX_TOTAL_INDICATORS = 256


class PiecewiseLinear(Layer):
    """Encodes unscaled numeric columns with a piecewise-linear basis over their quantile bins.

    Call `adapt` before use. NaN is a missing value. The output concatenates:

    1. Each column, standardized, and compressed logarithmically beyond three standard deviations.
    2. For each quantile bin, `clip((x − low) / (high − low), 0, 1)`, centered and scaled by 0.3.
    3. A missing-value indicator for each column that had missing values in the training data.
    4. With `adapt(resolve_ties=True)`, an indicator for each repeated value of a mostly constant column.

    A missing value is encoded as zero in the first two groups.

    Args:
        bins: The maximum number of bins per column. 0 disables the bins and the compression of outliers.
        figures: The statistics of the training data. Set by `adapt`.
        **kwargs: The arguments of `Layer`, such as `name` and `dtype`.

    Raises:
        ValueError: If `bins` is negative.

    Example:
        >>> data = np.arange(10.0).reshape(10, 1)
        >>> PiecewiseLinear(bins=3).adapt(data)(data).shape  # the standardized value and three bins
        TensorShape([10, 4])
    """

    autocast = False

    def __init__(self, bins: int = 48, figures: dict[str, np.ndarray] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if bins < 0:
            raise ValueError(f"`bins` must be at least 0. Received: {bins}.")
        self.bins = bins
        self.figures = figures

    def adapt(self, data: ArrayLike, resolve_ties: bool = False) -> Self:
        """Computes the mean, standard deviation and bins of each column from training data.

        Args:
            data: An array of shape `(rows, ..., columns)`. About 50,000 rows are sampled from a larger one.
            resolve_ties: Whether a frequent value, such as 0, counts as one edge, so that the column's other
                values share the remaining bins. If one value fills over half of a column of more than 10
                distinct values, each other value that occurs at least 5 times also gets an indicator, up
                to 128 per column and 256 in total. It has no effect if `bins` is less than 4.

        Returns:
            This layer.

        Raises:
            ValueError: If `data` is empty, has a rank of less than 2, or has an infinite value.
        """
        columns = sample_rows(data).T
        resolve_ties = resolve_ties and self.bins >= _MIN_BINS_FOR_TIES
        compute_edges = _compute_tie_aware_edges if resolve_ties else compute_quantile_edges
        means = []
        scales = []
        bins = []
        for column_index, column in enumerate(columns):
            values = column[~np.isnan(column)]
            if not values.size:
                values = np.zeros(1)
            means.append(values.mean())
            scales.append(values.std() if np.ptp(values) else 1.0)
            edges = compute_edges(values, self.bins)
            bins += [(column_index, *statistics) for statistics in _compute_bins(values, edges)]
        bin_columns, lower_edges, widths, bin_means = np.reshape(bins, (-1, 4)).T
        # Saved models store these keys.
        self.figures = {
            "means": np.array(means),
            "scales": np.array(scales),
            "sources": bin_columns.astype(np.int32),
            "lows": lower_edges,
            "widths": widths,
            "centres": bin_means,
            "flagged": np.flatnonzero(np.isnan(columns).any(1)).astype(np.int32),
        }
        if resolve_ties:
            self.figures["indicator_sources"], self.figures["indicator_values"] = _select_indicators(columns)
        return self

    def call(self, x: tf.Tensor) -> tf.Tensor:
        """Encodes the columns.

        Args:
            x: A tensor of shape `(..., columns)`.

        Returns:
            The encoding along the last axis, in float64 for a float64 input and otherwise in float32.

        Raises:
            ValueError: If `adapt` has not been called, or was called with another number of columns.
        """
        statistics = self.figures
        if statistics is None:
            raise ValueError(f"{self.name} has not been adapted. Call `adapt` on the training data first.")
        column_count = len(statistics["means"])
        if x.shape[-1] != column_count:
            raise ValueError(
                f"{self.name} was adapted to {column_count} columns. Received: x.shape={x.shape}."
            )
        x = cast_to_full_precision(x)
        standardized = zero_where_nan(x, (x - statistics["means"]) / statistics["scales"])
        if self.bins:
            clipped = tf.clip_by_value(standardized, -_OUTLIER_THRESHOLD, _OUTLIER_THRESHOLD)
            standardized = clipped + tf.sign(standardized) * tf.math.log(1 + tf.abs(standardized - clipped))
        features = [standardized]
        if len(statistics["sources"]):
            fractions = (gather_columns(x, statistics["sources"]) - statistics["lows"]) / statistics["widths"]
            basis = (tf.clip_by_value(fractions, 0, 1) - statistics["centres"]) * _BASIS_SCALE
            features.append(zero_where_nan(fractions, basis))
        if len(statistics["flagged"]):
            is_missing = tf.math.is_nan(gather_columns(x, statistics["flagged"]))
            features.append(tf.cast(is_missing, x.dtype))
        if len(statistics.get("indicator_sources", ())):
            # In float32, so that a value matches whichever precision it has in `adapt` and here.
            values = tf.cast(gather_columns(x, statistics["indicator_sources"]), tf.float32)
            features.append(tf.cast(values == statistics["indicator_values"], x.dtype))
        return tf.concat(features, -1)


def compute_quantile_edges(values: np.ndarray, bins: int) -> np.ndarray:
    """Returns at most `bins + 1` quantiles of `values`, without those that are duplicates in float32."""
    edges = np.quantile(values, np.linspace(0, 1, bins + 1), method="nearest")
    _, unique_indices = np.unique(edges.astype(np.float32), return_index=True)
    return edges[unique_indices]


def _compute_tie_aware_edges(values: np.ndarray, bins: int) -> np.ndarray:
    """Returns at most `bins + 1` edges: each value that would fill two bins, and quantiles of the others."""
    _, first_indices, counts = np.unique(values.astype(np.float32), return_index=True, return_counts=True)
    distinct_values = values[first_indices]
    is_frequent = counts * bins >= 2 * len(values)
    if not is_frequent.any():
        return compute_quantile_edges(values, bins)

    is_edge = is_frequent.copy()
    if 2 * counts.max() > len(values):
        # With its neighbours as edges, the encoding has a step on each side of the majority value.
        majority_index = int(counts.argmax())
        is_edge[max(majority_index - 1, 0) : majority_index + 2] = True
    other_values = np.repeat(distinct_values[~is_frequent], counts[~is_frequent])
    if other_values.size:
        bin_count = min(bins - int(is_edge.sum()), len(other_values) // _MIN_EXAMPLES_PER_BIN)
        is_edge |= np.isin(distinct_values, compute_quantile_edges(other_values, max(bin_count, 1)))
    return distinct_values[is_edge]


def _select_indicators(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the column index and the float32 value of each indicator. The columns get equal shares."""
    repeated_values = [_find_repeated_values(column) for column in columns]
    column_count = sum(values.size > 0 for values in repeated_values)
    limit = min(_MAX_INDICATORS_PER_COLUMN, _MAX_TOTAL_INDICATORS // max(column_count, 1))
    selected_values = [values[:limit] for values in repeated_values]
    sources = np.repeat(np.arange(len(columns), dtype=np.int32), list(map(len, selected_values)))
    return sources, np.concatenate(selected_values)


def _find_repeated_values(column: np.ndarray) -> np.ndarray:
    """Returns the other repeated values of a column that has a majority value, the most frequent first."""
    values, counts = np.unique(column[~np.isnan(column)].astype(np.float32), return_counts=True)
    if len(values) < _MIN_DISTINCT_VALUES or 2 * counts.max() <= counts.sum():
        return values[:0]
    minority_indices = np.argsort(-counts, kind="stable")[1:]
    return values[minority_indices[counts[minority_indices] >= _MIN_REPEAT_COUNT]]


def _compute_bins(values: np.ndarray, edges: np.ndarray) -> Sequence[tuple[float, float, float]]:
    """Returns each bin's lower edge, its width, and the mean of its basis function over `values`."""
    if len(edges) < 3:  # a single bin would duplicate the standardized value
        return []
    lower_edges = edges[:-1]
    widths = np.maximum(np.diff(edges), 1e-30)
    means = np.clip((values[:, None] - lower_edges) / widths, 0, 1).mean(0)
    return list(zip(lower_edges, widths, means, strict=True))
