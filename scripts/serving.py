"""Wraps a run's model for export, with its input and output scaling built in."""

import dataclasses

import numpy as np
import tensorflow as tf

from fusetape import layers
from fusetape.layers.columns import zero_where_nan
from fusetape.scripts.preprocessing.array_features import ArrayFeatures
from fusetape.scripts.preprocessing.pipeline import Preprocessor
from fusetape.scripts.preprocessing.scaling import fits_float32
from fusetape.scripts.preprocessing.table_features import TableFeatures
from fusetape.scripts.preprocessing.targets import RegressionTarget

# A scaling is a mean and a scale, stacked along the first axis.
_IDENTITY_SCALING = (0.0, 1.0)


class ServingModel(tf.Module):
    """Maps raw numbers, with NaN for a missing value, to probabilities or to values in the target's units.

    Attributes:
        input_spec: The spec of a batch of inputs.
        caller_preprocessor: The processing that remains for the caller. It contains a scaling only where
            float32 is too imprecise to apply it in the model.
    """

    def __init__(self, model: layers.Layer, preprocessor: Preprocessor) -> None:
        super().__init__()
        self._model = model
        self._input_scaling: np.ndarray | None = None
        self._output_scaling: np.ndarray | None = None

        features = preprocessor.features
        self.input_spec = tf.TensorSpec([None, *_get_input_shape(features)], tf.float32)
        if features.imputes_missing:  # otherwise the model's encoder standardizes and imputes the inputs
            self._input_scaling, features = _split_input_scaling(features)

        target = preprocessor.target
        if isinstance(target, RegressionTarget):
            self._output_scaling, (mean, scale) = _split_scaling(target.mean, target.scale)
            target = RegressionTarget(target.name, float(mean), float(scale))
        self.caller_preprocessor = dataclasses.replace(preprocessor, features=features, target=target)

    def __call__(self, x: tf.Tensor) -> tf.Tensor:  # `x` is the input name in the exported signature
        if self._input_scaling is not None:
            mean, scale = self._input_scaling
            x = zero_where_nan(x, (x - mean) / scale)
        outputs = self._model(x)
        if self._output_scaling is not None:
            mean, scale = self._output_scaling
            outputs = outputs * scale + mean
        return outputs


def _get_input_shape(features: ArrayFeatures | TableFeatures) -> list[int]:
    """Returns the shape of one example."""
    if isinstance(features, ArrayFeatures):
        return list(features.shape)
    last_slice = list(features.input_slices.values())[-1]
    return [last_slice.stop]


def _split_input_scaling(
    features: ArrayFeatures | TableFeatures,
) -> tuple[np.ndarray, ArrayFeatures | TableFeatures]:
    """Returns the scaling that the model applies, and a copy of `features` with what the caller applies."""
    if isinstance(features, ArrayFeatures):
        model_scaling, caller_scaling = _split_scaling(features.mean, features.scale)
        mean, scale = caller_scaling.tolist()
        return model_scaling, dataclasses.replace(features, mean=mean, scale=scale, imputes_missing=False)

    # The numeric columns come first. The inputs after them are not scaled.
    (input_count,) = _get_input_shape(features)
    scalings = list(features.numbers.values())
    scalings += [_IDENTITY_SCALING] * (input_count - len(scalings))
    model_scaling, caller_scaling = _split_scaling(*np.transpose(scalings))
    numbers = dict(zip(features.numbers, map(tuple, caller_scaling.T.tolist()), strict=False))
    return model_scaling, dataclasses.replace(features, numbers=numbers, imputes_missing=False)


def _split_scaling(mean: float | list[float], scale: float | list[float]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the scaling for the model and the scaling for the caller. For each element, one is identity."""
    scaling = np.array([mean, scale])
    is_in_model = fits_float32(*scaling)
    identity = np.reshape(_IDENTITY_SCALING, [2] + [1] * np.ndim(mean))
    return np.where(is_in_model, scaling, identity), np.where(is_in_model, identity, scaling)
