"""Permutation feature importance: the increase in the loss when one column is shuffled across rows."""

import numpy as np

from fusetape.scripts.preprocessing.pipeline import Preprocessor
from fusetape.scripts.preprocessing.table_features import TableFeatures
from fusetape.scripts.preprocessing.targets import PredictFunction

_MAX_COLUMNS = 1024  # the time is quadratic in the column count
_MAX_ROWS_PER_COLUMN = 2048
_MAX_TOTAL_ROWS = 2**17


def compute_permutation_importance(
    preprocessor: Preprocessor, predictor: PredictFunction, inputs: np.ndarray, targets: np.ndarray
) -> dict[str, float]:
    """Returns the loss increase for each column name, in descending order.

    The result is empty for arrays, and for tables with more than `_MAX_COLUMNS` columns.
    """
    features = preprocessor.features
    if not isinstance(features, TableFeatures) or len(features.names) > _MAX_COLUMNS:
        return {}
    log2_column_count = (len(features.names) - 1).bit_length()  # rounded up
    sample_size = min(_MAX_ROWS_PER_COLUMN, _MAX_TOTAL_ROWS >> log2_column_count)
    rng = np.random.default_rng(0)
    # A small data set is repeated to fill the sample, so each row is paired with several others.
    sample_indices = np.resize(rng.permutation(len(targets)), sample_size)
    inputs = inputs[sample_indices]
    targets = targets[sample_indices]
    permutation = rng.permutation(sample_size)

    def compute_loss(shuffled_slice: slice) -> float:
        shuffled_inputs = inputs.copy()
        shuffled_inputs[:, shuffled_slice] = inputs[permutation, shuffled_slice]
        predictions = preprocessor.target.predict(predictor, shuffled_inputs, targets)
        return preprocessor.target.compute_metrics(targets, predictions)["loss"]

    baseline_loss = compute_loss(slice(0))
    importance = {}
    for name, input_slice in features.input_slices.items():
        importance[name] = compute_loss(input_slice) - baseline_loss
    return dict(sorted(importance.items(), key=lambda item: -item[1]))
