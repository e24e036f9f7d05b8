"""The Dates layer, which encodes timestamps."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from fusetape.kernels import runtime_checks
from fusetape.layers.columns import cast_to_full_precision, gather_columns, sample_rows, zero_where_nan
from fusetape.layers.core.layer import Layer
from fusetape.layers.piecewise_linear import PiecewiseLinear, compute_quantile_edges

_SECONDS_PER_DAY = 86_400
_DAYS_PER_400_YEARS = 146_097  # the period of the Gregorian calendar, and a multiple of 7
_CYCLE_DAYS = np.array([365, 30, 7, 1])  # year, month, week and day, in the order of the phases
# The fraction of a cycle that the training data must span for the cycle to be encoded.
_MIN_CYCLE_COVERAGE = 0.9
_TRIANGLE_HEIGHT = 1.5


class Dates(Layer):
    """Encodes a timestamp as a trend and as its phase in the year, month, week and day.

    Call `adapt` before use. The input has two columns, days since 1970-01-01 and seconds since midnight,
    because one float32 cannot hold both. `Dates.columns` creates them. NaN in both is a missing value.

    The trend, and each cycle that the training data spans, are encoded as by `PiecewiseLinear`. Each such
    cycle also has its sine and cosine.

    Args:
        bins: The maximum number of quantile bins for the trend and for each cycle.
        local_bins: The number of further quantile bins along the trend, with a triangular basis function
            at each edge. They let a model fit an autocorrelated target, and add noise for any other.
        origin: The day at which the trend is zero. Set by `adapt`.
        cycles: The encoded cycles: 0 for the year, 1 the month, 2 the week and 3 the day. Set by `adapt`.
        steps: The `PiecewiseLinear` encoder of the trend and the phases. Set by `adapt`.
        knots: The knots of the triangular basis functions, or None. Set by `adapt`.
        **kwargs: The arguments of `Layer`, such as `name` and `dtype`.

    Example:
        >>> days = Dates.columns(np.arange("2024-01-01", "2024-01-15", dtype="datetime64[D]"))
        >>> layer = Dates(bins=0).adapt(days)
        >>> layer(days).shape  # the trend, and the weekly phase with its sine and cosine
        TensorShape([14, 4])
    """

    autocast = False

    def __init__(
        self,
        bins: int = 48,
        local_bins: int = 0,
        origin: float = 0.0,
        cycles: Sequence[int] = (),
        steps: PiecewiseLinear | None = None,
        knots: np.ndarray | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.bins = bins
        self.local_bins = local_bins
        self.origin = origin
        self.cycles = tuple(cycles)
        self.steps = steps
        self.knots = knots

    @staticmethod
    def columns(moments: ArrayLike) -> np.ndarray:
        """Converts timestamps to the input of this layer.

        Args:
            moments: NumPy or pandas timestamps, `datetime` objects or ISO 8601 strings. NaT is missing.

        Returns:
            A float32 array with a new last axis of size 2: days since 1970-01-01 and seconds since midnight.
        """
        elapsed = np.asarray(moments, "datetime64[us]") - np.datetime64("1970-01-01")
        seconds = elapsed / np.timedelta64(1, "s")
        with np.errstate(invalid="ignore"):
            return np.stack(np.divmod(seconds, _SECONDS_PER_DAY), -1).astype(np.float32)

    def adapt(self, data: ArrayLike) -> Self:
        """Computes the origin, the cycles and the bins from training data.

        Args:
            data: An array from `Dates.columns`. About 50,000 rows are sampled from a larger one.

        Returns:
            This layer.

        Raises:
            ValueError: If `data` does not have two columns, has an infinite value, or is all missing.
        """
        rows = sample_rows(data)
        is_present = ~np.isnan(rows).any(1)
        if not is_present.any():
            raise ValueError("`data` must contain at least one date that is not missing.")
        self.origin = float(np.median(rows[is_present, 0]).round())
        trend, phases = map(np.asarray, self._compute_trend_and_phases(tf.constant(rows, tf.float32)))
        spans_cycle = np.ptp(trend[is_present]) >= _MIN_CYCLE_COVERAGE * _CYCLE_DAYS
        phase_varies = np.ptp(phases[is_present], 0) > 0
        is_encoded = spans_cycle & phase_varies
        self.cycles = tuple(np.flatnonzero(is_encoded).tolist())
        self.steps = PiecewiseLinear(self.bins).adapt(np.hstack([trend, phases[:, is_encoded]]))
        edges = compute_quantile_edges(trend[is_present].astype(float), self.local_bins)
        if len(edges) > 2:
            self.knots = np.pad(edges, 1, "reflect", reflect_type="odd")
        else:
            self.knots = None
        return self

    def call(self, x: tf.Tensor) -> tf.Tensor:
        """Encodes timestamps.

        Args:
            x: A tensor of shape `(..., 2)`, as from `Dates.columns`.

        Returns:
            The concatenation, along the last axis, of the piecewise-linear encoding, the sines, the
            cosines and the triangular basis functions.

        Raises:
            ValueError: If `adapt` has not been called, or `x` does not have two columns.
        """
        if self.steps is None:
            raise ValueError(f"{self.name} has not been adapted. Call `adapt` on the training data first.")
        trend, phases = self._compute_trend_and_phases(cast_to_full_precision(x))
        encoded_columns = [0, *(cycle + 1 for cycle in self.cycles)]
        features = [self.steps(gather_columns(tf.concat([trend, phases], -1), encoded_columns))]
        if self.cycles:
            # A phase shift of a quarter cycle turns the second copy's sines into cosines.
            shifted_phases = gather_columns(phases, self.cycles * 2) + np.repeat([0, 0.25], len(self.cycles))
            features.append(zero_where_nan(trend, tf.sin(2 * np.pi * shifted_phases)))
        if self.knots is not None:
            widths = np.diff(self.knots)
            rising = (trend - self.knots[:-2]) / widths[:-1]
            falling = (self.knots[2:] - trend) / widths[1:]
            triangles = tf.maximum(tf.minimum(rising, falling), 0)
            features.append(zero_where_nan(trend, _TRIANGLE_HEIGHT * triangles))
        return tf.concat(features, -1)

    def _compute_trend_and_phases(self, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the days since `origin`, and the phase in [0, 1) of each cycle. Both are NaN if missing."""
        if x.shape[-1] != 2:
            raise ValueError(
                f"{self.name} takes two columns, days and seconds, as `Dates.columns` returns. "
                f"Received: x.shape={x.shape}."
            )
        days = gather_columns(x, [0])
        day_phase = gather_columns(x, [1]) / _SECONDS_PER_DAY
        trend = days - self.origin + day_phase
        integer_days = tf.cast(zero_where_nan(days, tf.floor(days))[..., 0], tf.int32)
        phases = tf.concat([tf.cast(_compute_calendar_phases(integer_days), x.dtype), day_phase], -1)
        return trend, tf.where(tf.math.is_nan(trend), trend, phases)


def _compute_calendar_phases(days: tf.Tensor) -> tf.Tensor:
    """Returns the fraction of its year, month and week that precedes each day, in a new last axis.

    Args:
        days: int32 days since 1970-01-01.
    """
    year_starts = np.arange("1970", "2372", dtype="datetime64[Y]").astype("datetime64[D]").astype(np.int32)
    # The table holds the common year 1971 and then the leap year 1972.
    table_days = np.arange("1971", "1973", dtype="datetime64[D]")
    table_columns = []
    for unit in "Y", "M":
        start = table_days.astype(f"datetime64[{unit}]")
        length = (start + np.timedelta64(1, unit)).astype(table_days.dtype) - start
        table_columns.append((table_days - start) / length)
    table = np.stack(table_columns, -1, dtype=np.float32)
    table_offsets = 365 * (np.diff(year_starts) - 365) - year_starts[:-1]
    week_table = (np.arange(7)[:, None] / 7).astype(np.float32)

    days %= _DAYS_PER_400_YEARS
    # A year starts within two days of its multiple of the mean length, so this is at most one too large.
    years = (days + 2) * 400 // _DAYS_PER_400_YEARS
    with runtime_checks.skip_checks():
        years -= tf.cast(days < tf.gather(year_starts, years), tf.int32)
        year_and_month_phases = tf.gather(table, days + tf.gather(table_offsets, years))
        week_phase = tf.gather(week_table, days % 7)
    return tf.concat([year_and_month_phases, week_phase], -1)
