"""Interprets the data arguments of `Model.fit` through the data adapters of the model's version of Keras."""

import itertools
from collections.abc import Generator
from types import ModuleType
from typing import Any, NamedTuple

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
from fusetape.loops.data.chunks import EpochLength, PassMode
from fusetape.loops.data.feeds import create_epoch_length
from fusetape.loops.data.stream_feed import is_stream
from fusetape.loops.trainer.data_options import ClassWeights, get_row_indexer
from fusetape.loops.trainer.feeds import Batch


class AdaptedData(NamedTuple):
    """The data as `Model.fit` would pass it to the model's step.

    Attributes:
        source: A stream of batches, or a `Batch` of whole arrays.
        dtypes: For arrays, the dtypes to which Keras casts each batch. None for a stream.
    """

    source: Any
    dtypes: Any = None


def peek_first_batch(data: Any) -> tuple[Any, Nest]:
    """Returns a replacement for `data` with nothing consumed, and a sample to pass to `is_dense`.

    The sample is the first batch of a generator or of a single-threaded PyDataset, and otherwise `data`.
    """
    if isinstance(data, Generator):
        first_batches = list(itertools.islice(data, 1))
        generator = (batch for batch in itertools.chain(first_batches, data))
        if first_batches:
            return generator, first_batches[0]
        return generator, data
    is_indexed = is_stream(data) and hasattr(data, "__getitem__")
    is_serial = getattr(data, "workers", 1) <= 1 and not getattr(data, "use_multiprocessing", False)
    if is_indexed and is_serial:
        return data, data[0]
    return data, data


def get_epoch_length(keras_module: ModuleType, data: Any, steps_per_epoch: int | None) -> EpochLength:
    """Returns the epoch length that `steps_per_epoch` selects for `data` in `keras_module`."""
    pass_mode = _get_pass_mode(keras_module, data, steps_per_epoch)
    if steps_per_epoch in (0, -1):  # tf-keras accepts -1 for None
        steps_per_epoch = None
    return create_epoch_length("steps_per_epoch", steps_per_epoch, pass_mode)


def is_dense(data: Nest | tf.data.Dataset) -> bool:
    """Returns whether the engine can store `data` as dense arrays of numbers or strings."""
    if isinstance(data, tf.data.Dataset):
        return all(
            isinstance(spec, tf.TensorSpec) and spec.shape.rank and spec.shape[1:].is_fully_defined()
            for spec in tf.nest.flatten(data.element_spec)
        )
    try:
        map_arrays(_check_array_like, data)
        checks.to_arrays(data)
    except TypeError:
        return False
    return True


def adapt_data(keras_module: ModuleType, inputs: Batch, class_weight: ClassWeights = None) -> AdaptedData:
    """Applies the conversions of `Model.fit` to `inputs`, and turns `class_weight` into sample weights."""
    if not is_stream(inputs.x):
        return _adapt_arrays(keras_module, inputs, class_weight)
    if inputs.y is not None or inputs.sample_weight is not None:
        raise ValueError(
            f"`y` and `sample_weight` must be None when `x` is a {type(inputs.x).__name__}. "
            "Include the targets and sample weights in its batches."
        )
    return AdaptedData(_adapt_stream(keras_module, inputs.x, class_weight))


def pack_batch(keras_module: ModuleType, batch: Nest, dtypes: Nest) -> Any:
    """Returns one batch of an `AdaptedData` as the argument of `train_step` or `test_step`."""
    if dtypes is None:
        return batch
    batch = tf.nest.map_structure(lambda x, dtype: x if x is None else tf.cast(x, dtype), batch, dtypes)
    return keras_module.utils.pack_x_y_sample_weight(*batch)


def _get_pass_mode(keras_module: ModuleType, data: Any, steps_per_epoch: int | None) -> PassMode:
    if keras_module is keras:
        return "cut"
    if not is_stream(data):
        return "join"
    if hasattr(data, "on_epoch_end"):
        return "restart"
    if isinstance(data, tf.data.Dataset) and data.cardinality() == steps_per_epoch:
        return "restart"
    return "once"


def _adapt_stream(keras_module: ModuleType, stream: Any, class_weight: ClassWeights) -> Any:
    if not isinstance(stream, tf.data.Dataset):
        if keras_module is keras and hasattr(stream, "on_epoch_end"):
            stream.on_epoch_end()  # as Keras 3 does before the first epoch
        return stream
    if keras_module is keras:
        return TFDatasetAdapter(stream, class_weight).get_tf_dataset()
    if class_weight:
        return stream.map(import_legacy_data_adapter()._make_class_weight_map_fn(class_weight))
    return stream


def _adapt_arrays(keras_module: ModuleType, inputs: Batch, class_weight: ClassWeights) -> AdaptedData:
    def get_batch_dtype(array: TensorLike) -> str:
        first_row = _convert_array(keras_module, get_row_indexer(array)[:1])
        return tf.as_dtype(checks.to_arrays(first_row).dtype).name

    def convert_to_source(array: TensorLike) -> Any:
        # Keras would cast a whole NumPy array. To avoid that copy, `pack_batch` casts each batch instead.
        if not isinstance(array, np.ndarray):
            array = _convert_array(keras_module, array)
        return checks.to_arrays(array)

    inputs = map_arrays(lambda array: np.asarray(array) if isinstance(array, list | tuple) else array, inputs)
    checks.count_rows(checks.to_arrays(inputs))  # raises if the arrays differ in length
    x, y, sample_weight = inputs
    if keras_module is keras:
        adapter = ArrayDataAdapter(x, y, sample_weight, class_weight=class_weight)
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(adapter._inputs)
    else:
        sample_weight = _compute_tf_keras_sample_weight(y, sample_weight, class_weight)
    inputs = Batch(*map(keras.tree.lists_to_tuples, (x, y, sample_weight)))
    return AdaptedData(map_arrays(convert_to_source, inputs), map_arrays(get_batch_dtype, inputs))


def _compute_tf_keras_sample_weight(y: Nest, sample_weight: Nest, class_weight: ClassWeights) -> Nest:
    adapters = import_legacy_data_adapter()
    sample_weight = adapters.training_utils.handle_partial_sample_weights(
        y, sample_weight, None, check_all_flat=True
    )[0]
    if class_weight:
        apply_class_weight = adapters._make_class_weight_map_fn(class_weight)
        _, _, sample_weight = apply_class_weight((), *adapters._process_tensorlike((y, sample_weight)))
    return sample_weight


def _convert_array(keras_module: ModuleType, array: TensorLike) -> Any:
    """Converts an array, DataFrame or Series to the type and dtype that Keras slices batches from."""
    if keras_module is keras:
        return array_slicing.convert_to_sliceable(array, "tensorflow")
    return import_legacy_data_adapter()._process_tensorlike(array)


def _check_array_like(value: object) -> None:
    """Raises TypeError for a PyDataset or Sequence, which NumPy would otherwise read in full."""
    if not (hasattr(value, "shape") or isinstance(value, list | tuple)):
        raise TypeError(f"Expected an array. Received: {type(value).__name__}.")
