"""Converts images or other arrays to the model's inputs, with statistics from the training rows only."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from fusetape.scripts.preprocessing.column_kinds import CellReaders
from fusetape.scripts.preprocessing.scaling import standardize_values
from fusetape.scripts.readers.source import DataSource

_SAMPLE_SIZE = 1000
# A shorter flat row is not checked for its scale, because its peak varies too much.
_MIN_CHECKED_ROW_SIZE = 32


@dataclasses.dataclass
class ArrayFeatures:
    """The inputs are (value − mean) / scale, or 0 if missing.

    Attributes:
        shape: The shape of one row.
        mean: The mean of each feature, or 0 for pixels.
        scale: The standard deviation of each feature, or one divisor for all pixels.
        peak: The median, over training rows, of a row's maximum magnitude.
        is_signed: True if every training image had a negative pixel, False if none had, and otherwise None.
        imputes_missing: Whether a missing value is imputed. False in an export, which accepts NaN.
    """

    shape: list[int]
    mean: float | list[float]
    scale: float | list[float]
    peak: float | None = None
    is_signed: bool | None = None
    imputes_missing: bool = True

    @classmethod
    def fit(
        cls, array: np.ndarray, training_indices: np.ndarray, test_row_count: int, report: list[str]
    ) -> tuple[Self, np.ndarray]:
        """Returns the features and the inputs of all rows, and appends a line to `report`.

        The last `test_row_count` rows are the file's test split, whose scale is checked.
        """
        rows = array[training_indices]
        if array.dtype.kind == "f":
            rows = np.ma.masked_invalid(rows, copy=False)
        minimum = float(rows.min())
        maximum = float(rows.max())
        sample = array[_sample_rows(training_indices)]
        shape = list(array.shape[1:])
        has_flat_pixels = shape[0] >= 256 and 0 <= minimum <= maximum <= 255
        if array.ndim > 2 or array.dtype == np.uint8 or has_flat_pixels:
            features = cls(shape, 0.0, _choose_pixel_scale(minimum, maximum))
            if minimum >= 0:
                features.is_signed = False
            elif (sample < 0).reshape(len(sample), -1).any(1).all():
                features.is_signed = True
            report.append(f"  inputs: pixels of shape {array.shape[1:]}, divided by {features.scale:g}")
        else:
            mean = np.ma.filled(rows.mean(0, dtype=float), 0)
            deviation = np.ma.filled(rows.std(0, dtype=float), 0)
            features = cls(shape, mean.tolist(), np.where(deviation > 0, deviation, 1).tolist())
            report.append(f"  inputs: {shape[0]:,} numbers, standardized")
        features.peak = _compute_peak(sample)
        if test_row_count:
            features._check_scale(array[-test_row_count:])
        return features, features._standardize_array(array)

    @property
    def names(self) -> list[str]:
        """An empty list, because an array has no named columns."""
        return []

    def transform(self, source: DataSource, readers: CellReaders, report: list[str]) -> np.ndarray:
        """Returns the inputs for new rows."""
        expectation = f"This run was trained on arrays with rows of shape {tuple(self.shape)}"
        if source.array is None:
            raise ValueError(f"{expectation}, but got a table.")
        if not _is_same_layout(source.array.shape[1:], self.shape):
            raise ValueError(f"{expectation}, but got rows of shape {source.array.shape[1:]}.")
        self._check_scale(source.array)
        return self._standardize_array(source.array.reshape(-1, *self.shape))

    def _check_scale(self, array: np.ndarray) -> None:
        """Raises ValueError if the range of `array` differs clearly from that of training."""
        if isinstance(self.scale, list):
            if not self.peak or self.shape[0] < _MIN_CHECKED_ROW_SIZE:
                return
            noun = "numbers"
            pixel_scale = 0.0
        else:
            noun = "pixels"
            pixel_scale = self.scale
        sample = _sample_rows(array)
        peak = _compute_peak(sample)
        expected_peak = self.peak or pixel_scale
        is_dark_image = sample.dtype == np.uint8 and pixel_scale == 255 and peak > 1
        is_too_large = peak > 8 * max(expected_peak, pixel_scale / 4)
        is_too_small = 0 < peak < expected_peak / 8 and not is_dark_image
        if is_too_large or is_too_small:
            problem = f"reach about {expected_peak:g}, but these reach {peak:g}"
        elif self.is_signed is False and np.mean(sample < -0.1 * expected_peak) > 0.01:
            problem = "are never negative, but these are"
        elif self.is_signed and not (sample < 0).any():
            problem = "have negative values, but these have none"
        else:
            return
        raise ValueError(f"The {noun} that this run trains on {problem}. Give them on the same scale.")

    def _standardize_array(self, array: np.ndarray) -> np.ndarray:
        if array.dtype.kind == "f" and np.isinf(array).any():
            row = np.argwhere(np.isinf(array))[0, 0]
            raise ValueError(f"Row {row + 1} of the inputs contains an infinite value.")
        dtype = np.result_type(array, np.float32)
        return standardize_values(array, np.array(self.mean, dtype), np.array(self.scale, dtype))


def _sample_rows(array: np.ndarray) -> np.ndarray:
    stride = math.ceil(len(array) / _SAMPLE_SIZE)
    return array[::stride]


def _choose_pixel_scale(minimum: float, maximum: float) -> float:
    if 128 < maximum <= 255:
        return 255.0
    return max(maximum, -minimum) or 1.0


def _compute_peak(rows: np.ndarray) -> float:
    """Returns the median, over rows, of a row's maximum magnitude."""
    flat_rows = np.nan_to_num(rows.reshape(len(rows), -1).astype(np.float32))
    return float(np.median(np.abs(flat_rows).max(1)))


def _is_same_layout(shape: Sequence[int], training_shape: Sequence[int]) -> bool:
    """Returns whether two shapes are equal, apart from axes of size one and a flattened grey image.

    A flattened colour image does not match, because its channels could come first or last.
    """
    sizes = [size for size in shape if size > 1]
    training_sizes = [size for size in training_shape if size > 1]
    shorter, longer = sorted([sizes, training_sizes], key=len)
    return shorter == longer or (len(longer) == 2 and shorter == [math.prod(longer)])
