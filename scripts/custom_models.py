"""Adapts the model that --model builds to the target, and stores it without its code."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from fusetape import layers
from fusetape.kernels.logits import cast_output
from fusetape.kernels.types import TrainingFlag
from fusetape.layers.core import calling
from fusetape.layers.introspection import tracking
from fusetape.layers.saving.archive import DamagedFileError
from fusetape.layers.saving.models import deserialize_model, serialize_model
from fusetape.scripts import run_format, weight_files
from fusetape.scripts.global_seed import set_global_seed
from fusetape.scripts.model_builder import ModelBuilder

_PROBE_SIZE = 4
# The rounding error of outputs, relative to the largest one, on other hardware. Half precision has more.
_TOLERANCE = 1e-3
_HALF_PRECISION_TOLERANCE = 0.03


@dataclasses.dataclass(frozen=True)
class NetworkSpec:
    """What a builder needs to create a run's network again."""

    arguments: dict[str, Any]
    input_shape: tuple[int, ...]
    output_size: int
    is_classifier: bool
    seed: int


class CustomNetwork(layers.Layer):
    """A built model from `builder`, followed by softmax if it is a classifier that returns logits.

    Raises:
        ValueError: `builder` returns no module, or the outputs do not have the shape that `spec` requires.
    """

    def __init__(self, builder: ModelBuilder, spec: NetworkSpec) -> None:
        super().__init__(dtype="float32")
        self.spec = spec
        set_global_seed(spec.seed)  # random constants are not weights, so loading must draw them again
        self.network = builder.build_model(spec.output_size, spec.input_shape, spec.arguments)
        if not (tracking.is_module(self.network) and callable(self.network)):
            raise ValueError(
                f"The function of {builder} must return a callable tf.Module or a Keras model. "
                f"Received: {type(self.network).__name__}."
            )
        outputs = self.compute_probe_outputs()
        if not tf.is_tensor(outputs) or outputs.shape != (_PROBE_SIZE, spec.output_size):
            received = tuple(outputs.shape) if tf.is_tensor(outputs) else type(outputs).__name__
            raise ValueError(
                f"For inputs of shape {(_PROBE_SIZE, *spec.input_shape)}, the model of {builder} must return "
                f"a tensor of shape {(_PROBE_SIZE, spec.output_size)}. Received: {received}."
            )
        # The values decide, since a cast or a tf.function would hide a final softmax in the graph.
        needs_softmax = spec.is_classifier and not _are_probabilities(np.asarray(outputs, float))
        self.output_activation = layers.Activation("softmax" if needs_softmax else None)

    def call(self, x: tf.Tensor, training: TrainingFlag = False) -> tf.Tensor:
        outputs = calling.call_layer(self.network, x, training)
        return self.output_activation(cast_output(outputs, tf.float32))

    def compute_probe_outputs(self) -> Any:
        """Returns the network's outputs for fixed synthetic inputs. The first call builds it."""
        shape = (_PROBE_SIZE, *self.spec.input_shape)
        inputs = np.random.RandomState(0).random_sample(shape)  # this generator's stream never changes
        return calling.call_layer(self.network, tf.constant(inputs, tf.float32), False)


def is_custom_model(model: layers.Layer) -> bool:
    """Returns whether `model` contains a network from --model."""
    return any(isinstance(module, CustomNetwork) for module in tracking.iter_modules(model))


def save_custom_model(model: Any, path: Path) -> None:
    """Writes a `Sequential` of an encoder and then one member's layers, or an `Ensemble` of members."""
    encoder, *member_layers = model.layers
    members = [member_layers]
    if isinstance(member_layers[0], layers.Ensemble):
        members = [member.layers for member in member_layers[0].members]
    content = {
        run_format.ENCODER: serialize_model(encoder),
        run_format.MEMBERS: [_describe_member(member[:-1], member[-1]) for member in members],
    }
    weight_files.write_weights(path, model, content)


def load_custom_model(path: Path, builder: ModelBuilder) -> layers.Layer:
    """Returns the model that `save_custom_model` wrote, with networks from `builder`.

    Raises:
        ValueError: The file is damaged, or `builder` does not create the network that was trained.
    """
    manifest, arrays = weight_files.read_weights(path)
    try:
        encoder = deserialize_model(manifest[run_format.ENCODER])
        descriptions = [_decode_member(entry) for entry in manifest[run_format.MEMBERS]]
    except (LookupError, TypeError) as error:
        raise DamagedFileError(f"{path} does not describe a model: {error!r}") from None
    members = [
        layers.Sequential([*input_layers, CustomNetwork(builder, spec)])
        for input_layers, spec, _ in descriptions
    ]
    model = layers.Sequential([encoder, layers.Ensemble(members)])
    weight_files.assign_weights(model, arrays, path)

    _, _, expected_outputs = descriptions[0]
    if expected_outputs is not None and not _matches_outputs(members[0].layers[-1], expected_outputs):
        raise ValueError(
            f"With the weights in {path}, the model of {builder} computes other outputs than the trained "
            "model did. Pass the function that the run was trained with, or undo the edit to its code."
        )
    return model


def _describe_member(input_layers: list[layers.Layer], network: CustomNetwork) -> dict[str, Any]:
    outputs = np.asarray(network.compute_probe_outputs(), float)
    # A model that samples in inference has no outputs to compare.
    is_deterministic = np.array_equal(outputs, np.asarray(network.compute_probe_outputs(), float))
    return {
        run_format.INPUT_LAYERS: list(map(serialize_model, input_layers)),
        run_format.BUILDER_ARGUMENTS: network.spec.arguments,
        run_format.INPUT_SHAPE: network.spec.input_shape,
        run_format.OUTPUT_SIZE: network.spec.output_size,
        run_format.IS_CLASSIFIER: network.spec.is_classifier,
        run_format.BUILDER_SEED: network.spec.seed,
        run_format.PROBE_OUTPUTS: outputs.tolist() if is_deterministic else None,
    }


def _decode_member(entry: dict[str, Any]) -> tuple[list[layers.Layer], NetworkSpec, Any]:
    """Returns the input layers, the network's spec and its probe outputs."""
    spec = NetworkSpec(
        arguments=dict(entry[run_format.BUILDER_ARGUMENTS]),
        input_shape=tuple(entry[run_format.INPUT_SHAPE]),
        output_size=entry[run_format.OUTPUT_SIZE],
        is_classifier=entry[run_format.IS_CLASSIFIER],
        seed=entry.get(run_format.BUILDER_SEED, 0),
    )
    return list(map(deserialize_model, entry[run_format.INPUT_LAYERS])), spec, entry[run_format.PROBE_OUTPUTS]


def _matches_outputs(network: CustomNetwork, expected_outputs: list[list[float]]) -> bool:
    compute_dtypes = {getattr(module, "compute_dtype", None) for module in tracking.iter_modules(network)}
    tolerance = _HALF_PRECISION_TOLERANCE if compute_dtypes & {"bfloat16", "float16"} else _TOLERANCE
    outputs = np.asarray(network.compute_probe_outputs(), float)
    return np.allclose(outputs, expected_outputs, rtol=0, atol=tolerance * np.abs(expected_outputs).max())


def _are_probabilities(outputs: np.ndarray) -> bool:
    return bool((outputs >= 0).all()) and np.allclose(outputs.sum(axis=1), 1, atol=_HALF_PRECISION_TOLERANCE)
