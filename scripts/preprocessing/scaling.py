"""Standardizes numbers in float64, for a model whose inputs are float32."""

import numpy as np


def standardize_values(
    values: np.ndarray, mean: float | np.ndarray, scale: float | np.ndarray, imputes_missing: bool = True
) -> np.ndarray:
    """Returns (values − mean) / scale as float32. With `imputes_missing`, NaN becomes 0."""
    result = np.empty(values.shape, np.float32)
    with np.errstate(over="ignore"):
        np.divide(values - mean, scale, out=result)
    if imputes_missing:
        result[np.isnan(result)] = 0
    return result


def fits_float32(mean: float | np.ndarray, scale: float | np.ndarray) -> np.ndarray:
    """Returns whether float32 resolves unscaled values of this mean and standard deviation."""
    has_resolution = np.abs(mean) * np.finfo(np.float32).eps < scale / 1000
    has_range = np.abs(np.log10(scale)) < 15
    return np.asarray(has_resolution & has_range)
