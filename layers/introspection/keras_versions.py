"""Distinguishes Keras 3 from tf-keras. No other module imports from the private modules of either.

tf-keras is slow to import, so it is read from `sys.modules` only after the user's program has imported it.
"""

import contextlib
import importlib
import sys
from types import ModuleType
from typing import Any, TypeAlias

import keras
from keras.src.losses.loss import reduce_weighted_values
from keras.src.losses.losses import LossFunctionWrapper
from keras.src.trainers.compile_utils import CompileLoss, CompileMetrics, MetricsList, get_metric
from keras.src.trainers.data_adapters import array_slicing
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter
from keras.src.trainers.data_adapters.tf_dataset_adapter import TFDatasetAdapter

__all__ = [
    "ArrayDataAdapter",
    "CompileLoss",
    "CompileMetrics",
    "LossFunctionWrapper",
    "MetricsList",
    "TFDatasetAdapter",
    "array_slicing",
    "get_metric",
    "reduce_weighted_values",
]

KERAS_MODULE_NAMES = ("keras", "tf_keras")

# Each alias also annotates the tf-keras class of the same name.
Model: TypeAlias = keras.Model
Optimizer: TypeAlias = keras.Optimizer
Metric: TypeAlias = keras.Metric


def get_keras_module_name(value: object) -> str:
    """Returns "keras" or "tf_keras": the package that a layer, optimizer or other object belongs to."""
    is_legacy = any(cls.__module__.startswith("tf_keras.") for cls in type(value).__mro__)
    return "tf_keras" if is_legacy else "keras"


def get_keras_module(value: object) -> ModuleType:
    """Returns the `keras` or `tf_keras` module that `value` belongs to."""
    return sys.modules[get_keras_module_name(value)]


def is_keras_layer(value: object) -> bool:
    """Returns whether `value` is a layer or model of Keras 3 or tf-keras."""
    tf_keras = sys.modules.get("tf_keras")
    return isinstance(value, keras.Layer) or (
        tf_keras is not None and isinstance(value, tf_keras.layers.Layer)
    )


def is_keras_loss(value: object) -> bool:
    """Returns whether `value` is a Loss object of Keras 3 or tf-keras."""
    tf_keras = sys.modules.get("tf_keras")
    return isinstance(value, keras.Loss) or (tf_keras is not None and isinstance(value, tf_keras.losses.Loss))


def is_optimizer_v2(value: object) -> bool:
    """Returns whether `value` is from `tf_keras.optimizers.legacy`, whose base class is OptimizerV2."""
    tf_keras = sys.modules.get("tf_keras")
    return tf_keras is not None and isinstance(value, tf_keras.optimizers.legacy.Optimizer)


def is_tf_keras_tensor(value: object) -> bool:
    """Returns whether `value` is a KerasTensor of tf-keras, which TensorFlow's ops accept as an input."""
    module = sys.modules.get("tf_keras.src.engine.keras_tensor")
    return module is not None and isinstance(value, module.KerasTensor)


def get_node_arguments(layer: keras.Layer) -> list[Any]:
    """Returns the flat arguments of the functional API's calls of a layer, or of a model's operations."""
    if get_keras_module_name(layer) == "tf_keras":
        return [argument for node in layer._inbound_nodes for argument in node._flat_arguments]
    nodes = (node for operation in getattr(layer, "_operations", ()) for node in operation._inbound_nodes)
    return [argument for node in nodes for argument in node.arguments._flat_arguments]


def get_variables(owner: object) -> list[Any]:
    """Returns the variables of an optimizer or metric. `variables` is a method in an OptimizerV2."""
    variables: Any = getattr(owner, "variables", [])
    return list(variables() if callable(variables) else variables)


def is_keras_builtin(function_or_class: object) -> bool:
    """Returns whether Keras 3 or tf-keras defines a function or class."""
    module_name = getattr(function_or_class, "__module__", None) or ""
    return module_name.partition(".")[0] in KERAS_MODULE_NAMES


def import_legacy_data_adapter() -> ModuleType:
    """Returns the private module that reads the data of tf-keras's `Model.fit`."""
    return importlib.import_module("tf_keras.src.engine.data_adapter")


def import_legacy_recurrent_module(name: str) -> ModuleType:
    """Returns the private module of tf-keras's LSTM or GRU, for the `name` "lstm" or "gru"."""
    return importlib.import_module(f"tf_keras.src.layers.rnn.{name}")


def use_compiled_trainable_state(model: Model) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which layers are trainable as they are in `Model.fit`.

    tf-keras trains the layers that were trainable when the model was compiled.
    """
    if get_keras_module(model) is keras:
        return contextlib.nullcontext()
    return sys.modules["tf_keras.src.engine.training_utils"].RespectCompiledTrainableState(model)
