"""Each built-in Keras 3 layer in a small model, to find any that trains slower in fusetape than in Keras.

Layers are classified by their class names, so that a new Keras release's layers are included automatically.
"""

import inspect
from typing import Any

import keras
import numpy as np
from harness import Job
from keras import layers

from jobs.keras_programs import FitMethod, Program, create_fit_job

STEP_COUNT = 30
_BATCH_SIZE = 32

_VECTOR_SHAPE = (64,)
_SEQUENCE_SHAPE = (32, 16)
_IMAGE_SHAPE = (16, 16, 3)
_VOLUME_SHAPE = (8, 8, 8, 3)
_SPECIAL_SHAPES = {
    "ConvLSTM1D": (4, 16, 3),
    "ConvLSTM2D": (4, 8, 8, 3),
    "ConvLSTM3D": (4, 4, 4, 4, 3),
    "HashedCrossing": (1,),
    "MelSpectrogram": (1024,),
    "STFTSpectrogram": (1024, 1),
}

# Base classes, wrappers of other frameworks, and text or bounding box layers, which `loops.keras.fit`
# delegates to Keras or rejects.
_EXCLUDED_LAYERS = {
    "FlaxLayer",
    "InputLayer",
    "JaxLayer",
    "Layer",
    "MaxNumBoundingBoxes",
    "StringLookup",
    "TFSMLayer",
    "TextVectorization",
    "TorchModuleWrapper",
    "Wrapper",
}
_IMAGE_PREFIXES = (
    "Aug",
    "Auto",
    "Center",
    "Contrast",
    "Cut",
    "Equal",
    "Mix",
    "Mosaic",
    "Pipeline",
    "Rand",
    "Resiz",
    "Solar",
)
_SEQUENCE_SUBSTRINGS = (
    "RNN",
    "LSTM",
    "GRU",
    "Attention",
    "Bidirectional",
    "TimeDistributed",
    "Permute",
    "Masking",
)
_ID_INPUT_SUBSTRINGS = ("Embedding", "CategoryEncoding", "Hash", "IntegerLookup")
_LIST_INPUT_LAYERS = {
    "Add",
    "AdditiveAttention",
    "Attention",
    "Average",
    "Concatenate",
    "Dot",
    "HashedCrossing",
    "Maximum",
    "Minimum",
    "Multiply",
    "Subtract",
}

# Values for required constructor parameters, by parameter name.
_REQUIRED_ARGUMENTS: dict[str, Any] = {
    **dict.fromkeys(("rate", "stddev", "factor", "height_factor", "width_factor"), 0.2),
    **dict.fromkeys(("units", "filters", "output_dim", "key_dim", "head_dim", "output_shape"), 16),
    **dict.fromkeys(("pool_size", "num_heads", "num_key_value_heads", "n"), 2),
    **dict.fromkeys(("input_dim", "num_bins"), 50),
    **dict.fromkeys(("kernel_size", "output_size"), 3),
    **dict.fromkeys(("height", "width"), 12),
    "activation": "gelu",
    "axes": 1,
    "dims": (2, 1),
    "equation": "ab,bc->ac",
    "function": lambda x: x * x,
    "num_query_heads": 4,
    "scale": 0.5,
    "target_shape": (8, 8),
}
# Further arguments, by layer name, without which a layer would fail or have no effect.
_LAYER_ARGUMENTS: dict[str, dict[str, Any]] = {
    "ActivityRegularization": {"l2": 0.01},
    "AugMix": {"num_chains": 1, "chain_depth": 1},  # with its defaults, tracing takes minutes
    "CategoryEncoding": {"num_tokens": 50},
    "Discretization": {"bin_boundaries": [-0.5, 0, 0.5]},
    "GroupNormalization": {"groups": 8},
    "IntegerLookup": {"vocabulary": list(range(40))},
    "MelSpectrogram": {"fft_length": 256, "sequence_stride": 128, "num_mel_bins": 16},
    "Normalization": {"mean": 0.5, "variance": 2.0},
    "RandomPosterization": {"factor": 4},
    "RandomShear": {"x_factor": 0.2},
    "Solarization": {"threshold_factor": 0.2},
}


def list_layer_names() -> list[str]:
    """Returns the names of the layer classes to benchmark, without aliases."""
    names = set()
    for value in vars(layers).values():
        if inspect.isclass(value) and issubclass(value, keras.Layer) and hasattr(layers, value.__name__):
            names.add(value.__name__)
    return sorted(names - _EXCLUDED_LAYERS)


def create_layer_job(name: str, fit_method: FitMethod) -> Job:
    shape = _get_input_shape(name)
    has_id_inputs = any(substring in name for substring in _ID_INPUT_SUBSTRINGS)
    is_preprocessing = name.startswith(_IMAGE_PREFIXES) or "Spectrogram" in name
    rng = np.random.default_rng(0)
    example_count = STEP_COUNT * _BATCH_SIZE
    x: np.ndarray
    if has_id_inputs:
        x = rng.integers(50, size=(example_count, *shape), dtype="int32")
    else:
        x = rng.random((example_count, *shape), "float32")
    y = rng.random((example_count, 1), "float32")

    inputs = keras.Input(shape, dtype=x.dtype.name)
    hidden = inputs
    if not has_id_inputs and not is_preprocessing:
        hidden = layers.Dense(shape[-1])(hidden)  # so that the layer's input gradient is timed too
    hidden = _apply_layer(name, hidden)
    hidden = layers.Flatten()(keras.ops.cast(hidden, "float32"))
    model = keras.Model(inputs, layers.Dense(1)(hidden))
    return create_fit_job(Program(model, "adam", "mse", x, y, _BATCH_SIZE), fit_method)


def _get_input_shape(name: str) -> tuple[int, ...]:
    if name in _SPECIAL_SHAPES:
        return _SPECIAL_SHAPES[name]
    for rank, shape in [("1D", _SEQUENCE_SHAPE), ("2D", _IMAGE_SHAPE), ("3D", _VOLUME_SHAPE)]:
        if rank in name:
            return shape
    if name.startswith(_IMAGE_PREFIXES):
        return _IMAGE_SHAPE
    if any(substring in name for substring in _SEQUENCE_SUBSTRINGS):
        return _SEQUENCE_SHAPE
    return _VECTOR_SHAPE


def _apply_layer(name: str, inputs: Any) -> Any:
    layer = _build_layer(name)
    if name in _LIST_INPUT_LAYERS:
        return layer([inputs, inputs])
    if "Attention" in name:
        return layer(inputs, inputs)
    if "Cell" in name:
        return layers.RNN(layer)(inputs)
    return layer(inputs)


def _build_layer(name: str) -> Any:
    layer_class = getattr(layers, name)
    arguments = {}
    for parameter in inspect.signature(layer_class).parameters.values():
        if parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            arguments[parameter.name] = _create_required_argument(name, parameter.name)
    arguments.update(_LAYER_ARGUMENTS.get(name, {}))
    return layer_class(**arguments)


def _create_required_argument(layer_name: str, parameter_name: str) -> Any:
    match parameter_name:
        case "layer":
            return layers.LSTM(16) if layer_name == "Bidirectional" else layers.Dense(16)
        case "layers":
            return [layers.RandomFlip(), layers.Rescaling(2.0)]
        case "cell":
            return layers.GRUCell(16)
        case "cells":
            return [layers.GRUCell(16), layers.LSTMCell(16)]
    return _REQUIRED_ARGUMENTS[parameter_name]
