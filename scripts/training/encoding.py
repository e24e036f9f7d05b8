"""Builds the encoder: the first layer of a model, which maps preprocessed inputs to dense features."""

from typing import Any

import numpy as np

from fusetape import layers
from fusetape.scripts.preprocessing.array_features import ArrayFeatures
from fusetape.scripts.preprocessing.pipeline import PreparedData
from fusetape.scripts.preprocessing.table_features import TableFeatures
from fusetape.scripts.preprocessing.targets import ClassificationTarget
from fusetape.scripts.preprocessing.versions import get_run_features

_MAX_ONE_HOT_SIZE = 64
_MAX_BINS_PER_COLUMN = 48
_MAX_TOTAL_BINS = 768  # more would make the first Dense layer slow
_EXAMPLES_PER_BIN = 100
_MAX_LOCAL_BINS = 256
_MIN_AUTOCORRELATION_EXAMPLES = 200
_AUTOCORRELATION_THRESHOLD = 0.85


def choose_bin_count(data: PreparedData) -> int:
    """Returns the default number of quantile bins per numeric column."""
    example_limit = len(data.training_indices) // _EXAMPLES_PER_BIN + 1
    width_limit = _MAX_TOTAL_BINS // data.inputs[0].size
    return max(1, min(_MAX_BINS_PER_COLUMN, example_limit, width_limit))


def get_embedding_vocabulary_sizes(data: PreparedData) -> list[int]:
    """Returns the sizes of the categorical columns that are too large for one-hot encoding.

    The encoder passes the codes of these columns through as its last outputs.
    """
    features = data.preprocessor.features
    if not isinstance(features, TableFeatures) or features.imputes_missing:
        return []
    return [len(keys) for keys in features.categories.values() if len(keys) > _MAX_ONE_HOT_SIZE]


def build_encoder(data: PreparedData, bin_count: int) -> layers.Layer:
    """Returns an encoder adapted to the training split. It has no trainable weights, so members share it."""
    features = data.preprocessor.features
    if isinstance(features, ArrayFeatures):
        return layers.Flatten()
    vocabulary_sizes = np.array([len(keys) for keys in features.categories.values()], int)
    if features.imputes_missing:  # format version 1 standardizes and imputes numbers before the model
        if vocabulary_sizes.size:
            return layers.OneHot(vocabulary_sizes.tolist())
        return layers.Flatten()

    boundaries = np.cumsum([len(features.numbers), len(vocabulary_sizes)])
    numeric_columns, categorical_columns, date_columns = np.split(np.arange(data.inputs.shape[1]), boundaries)
    training_inputs = data.inputs[data.training_indices]
    is_embedded = vocabulary_sizes > _MAX_ONE_HOT_SIZE

    encoders: list[layers.Layer] = []
    column_groups: list[Any] = []  # arrays of column indices
    if numeric_columns.size:
        resolves_ties = get_run_features(data.preprocessor.version).resolves_ties
        numeric_inputs = training_inputs[:, : len(numeric_columns)]
        encoders.append(layers.PiecewiseLinear(bin_count).adapt(numeric_inputs, resolves_ties))
        column_groups.append(numeric_columns)
    if not is_embedded.all():
        encoders.append(layers.OneHot(vocabulary_sizes[~is_embedded].tolist()))
        column_groups.append(categorical_columns[~is_embedded])
    for day_and_second_columns in date_columns.reshape(-1, 2):
        encoders.append(_build_date_encoder(data, training_inputs[:, day_and_second_columns], bin_count))
        column_groups.append(day_and_second_columns)
    if is_embedded.any():
        encoders.append(layers.Flatten())
        column_groups.append(categorical_columns[is_embedded])
    return layers.Columns(tuple(encoders), tuple(column_groups))


def _build_date_encoder(data: PreparedData, timestamps: np.ndarray, bin_count: int) -> layers.Layer:
    """Returns the encoder of one date column, whose training values are `timestamps`."""
    local_bin_count = 0
    if bin_count and _has_autocorrelation(data, timestamps):
        local_bin_count = min(_MAX_LOCAL_BINS, len(timestamps) // 4)
    return layers.Dates(bin_count, local_bin_count).adapt(timestamps)


def _has_autocorrelation(data: PreparedData, timestamps: np.ndarray) -> bool:
    """Returns whether the training targets, in time order, differ less at a short lag than at 8 times that.

    Args:
        data: The data whose training targets are tested.
        timestamps: The day and the second of each training example, or NaN if they are missing.
    """
    known_count = np.count_nonzero(~np.isnan(timestamps[:, 0]))
    if known_count < _MIN_AUTOCORRELATION_EXAMPLES:
        return False
    time_order = np.lexsort(timestamps.T[::-1])[:known_count]  # NaN sorts last
    targets = data.targets[data.training_indices][time_order]

    def compute_mean_distance(lag: int) -> float:
        differences = targets[lag:] - targets[:-lag]
        if isinstance(data.preprocessor.target, ClassificationTarget):
            return float(np.mean(differences != 0))
        return float(np.mean(differences**2))

    short_lag = max(1, int(known_count) // 1024)
    long_lag = 8 * short_lag
    return compute_mean_distance(short_lag) < _AUTOCORRELATION_THRESHOLD * compute_mean_distance(long_lag)
