"""Applies the data options of `Model.fit` as Keras defines them."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from fusetape.kernels.types import Nest, TensorLike
from fusetape.layers.core.inputs import map_arrays
from fusetape.layers.introspection.keras_versions import (
    ArrayDataAdapter,
    TFDatasetAdapter,
    array_slicing,
    import_legacy_data_adapter,
)
from fusetape.loops.data import checks
from fusetape.loops.data.stream_feed import is_stream
from fusetape.loops.trainer.feeds import Batch

ClassWeights = Mapping[Any, float] | None


def split_validation_data(
    keras_module: ModuleType, inputs: Batch, validation_split: float
) -> tuple[Batch, Batch]:
    """Returns the training and the validation examples, split where Keras splits them, without a copy."""
    if is_stream(inputs.x):
        raise ValueError(
            f"`validation_split` requires `x` to be arrays. Received: {type(inputs.x).__name__}. "
            "Pass `validation_data` instead."
        )
    adapters = array_slicing if keras_module is keras else import_legacy_data_adapter()
    indices = np.arange(checks.count_rows(checks.to_arrays(inputs)))
    train_indices = adapters.train_validation_split((indices,), validation_split)[0][0]
    train_count = len(train_indices)
    train_inputs = map_arrays(lambda array: get_row_indexer(array)[:train_count], inputs)
    validation_inputs = map_arrays(lambda array: get_row_indexer(array)[train_count:], inputs)
    return train_inputs, validation_inputs


def apply_data_options(
    data: Batch, validation_data: Nest, validation_split: float, class_weight: ClassWeights
) -> tuple[Batch, Nest]:
    """Returns the training data and the validation data for these arguments of `Trainer.fit`."""
    if not 0 <= validation_split < 1:
        raise ValueError(f"`validation_split` must be in [0, 1). Received: {validation_split!r}.")
    if validation_split:
        if validation_data is not None:
            raise ValueError("Pass `validation_data` or `validation_split`, not both.")
        if not is_stream(data.x):
            data = checks.to_arrays(data)
        data, validation_data = split_validation_data(keras, data, validation_split)
    if class_weight:
        data = _apply_class_weight(data, class_weight)
    return data, validation_data


def _apply_class_weight(data: Batch, class_weight: Mapping[Any, float]) -> Batch:
    """Returns `data` with the sample weights that Keras 3 derives from `class_weight`."""
    if not isinstance(class_weight, Mapping) or min(class_weight.values()) < 0:
        raise ValueError(
            f"`class_weight` must map class indices to non-negative weights. Received: {class_weight!r}."
        )
    if isinstance(data.x, tf.data.Dataset):
        return data._replace(x=TFDatasetAdapter(data.x, class_weight).get_tf_dataset())
    if is_stream(data.x):
        raise ValueError(
            f"`class_weight` requires arrays or a tf.data.Dataset. Received: {type(data.x).__name__}. "
            "Yield sample weights in its batches instead."
        )
    if data.y is None:  # which the feed reports
        return data
    y = checks.to_arrays(data.y)
    # The adapter would copy the inputs, which do not affect the weights, so the targets replace them.
    adapter = ArrayDataAdapter(y, y, data.sample_weight, class_weight=class_weight)
    _, _, sample_weight = adapter._inputs
    return data._replace(sample_weight=sample_weight)


def get_row_indexer(array: TensorLike) -> Any:
    """Returns the object that slices an array, DataFrame or Series by position."""
    return getattr(array, "iloc", array)
