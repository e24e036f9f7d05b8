"""Saves a model to one file, and loads it as the same classes."""

import contextlib
import itertools
import math
import os
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
import tensorflow as tf

from fusetape.layers.core.layer import Layer
from fusetape.layers.introspection import object_graph, tracking
from fusetape.layers.introspection.keras_versions import get_keras_module, is_keras_layer
from fusetape.layers.saving import archive, migrations
from fusetape.layers.saving import model_keys as keys
from fusetape.layers.saving.config import Decoder, Encoder
from fusetape.layers.saving.model_diff import ModelDiff, apply_edits, format_model_path

# The allowance for variables that are not weights, such as the state of seed streams.
_MAX_NON_WEIGHT_ELEMENTS = 2**20
# An edit may insert a layer that needs edits itself, which the next round applies.
_MAX_EDIT_ROUNDS = 8


def save(model: Layer, path: str | os.PathLike[str]) -> None:
    """Atomically writes a model's classes, constructor arguments, mutations and weights, but no code.

    Args:
        model: A built `Layer`.
        path: The output file. An existing file is replaced only if it is empty or is a fusetape model.

    Raises:
        TypeError: `model` is not a `Layer`, or has an argument or attribute of an unsupported type.
        ValueError: `model` is not built, or would not load in its current state.
        FileExistsError: `path` is some other file.

    Example:
        >>> import tempfile
        >>> from fusetape import layers
        >>> model = layers.Dense(2, input_shape=(3,))
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     layers.save(model, f"{directory}/model.fusetape")
        ...     layers.load(f"{directory}/model.fusetape").count_params()
        8
    """
    if not isinstance(model, Layer):
        raise TypeError(
            f"`model` must be a layers.Layer. Received: {type(model).__name__}. "
            "Save a Keras model with model.save."
        )
    path = Path(path)
    if path.exists() and path.stat().st_size and archive.detect_file_kind(path) != keys.MODEL_KIND:
        raise FileExistsError(f"{path} is not a fusetape model, so save will not replace it.")
    weights = model.get_weights()
    archive.write_archive(path, keys.MODEL_KIND, serialize_model(model), weights)


def load(path: str | os.PathLike[str]) -> Layer:
    """Reads a model that `save` wrote. Import its custom layers and register its custom activations first.

    Args:
        path: The model file.

    Returns:
        A built model of the saved classes, with the saved weights.

    Raises:
        ValueError: The file is a checkpoint, is damaged or has a later format version, or it uses a class
            that is not imported or an activation that is not registered.
    """
    _check_not_checkpoint(Path(path))
    manifest, arrays = archive.read_archive(Path(path), keys.MODEL_KIND)
    size_error = archive.DamagedFileError(
        f"{path} describes a model that is larger than the weights it stores."
    )
    try:
        with _limit_variable_elements(arrays, size_error):
            model = deserialize_model(manifest)
    except (LookupError, RecursionError) as error:
        raise archive.DamagedFileError(f"{path} does not describe a model: {error!r}") from None
    model.set_weights(arrays)
    return model


def serialize_model(model: Layer) -> dict[str, Any]:
    """Returns the description of a model as JSON: everything except for the values of its weights.

    The model is recreated from its constructor arguments, and each difference is stored as an edit.
    """
    encoder = Encoder()
    layer_states = [
        {
            keys.INPUT_SPEC: encoder.encode(layer._record.input_spec),
            keys.TRAINABLE: layer.trainable,
            keys.DTYPE_POLICY: [layer.dtype_policy, layer.compute_dtype, layer.variable_dtype],
        }
        for layer in _iter_layers(model)
    ]
    description = {keys.MODEL: encoder.encode(model), keys.LAYER_STATES: layer_states}
    size_error = ValueError(f"Cannot save {model.name}: its code creates weights that it no longer has.")

    def add_edits(edit_before_build: bool) -> dict[str, Any]:
        with _enter_copy_scope(model), _limit_variable_elements(tracking.get_weights(model), size_error):
            return description | {
                keys.EDIT_ROUNDS: _compute_edit_rounds(model, description, edit_before_build)
            }

    try:
        return add_edits(edit_before_build=False)
    except (TypeError, ValueError):
        # An edit that determines which weights exist must be applied before they are created.
        with contextlib.suppress(TypeError, ValueError):
            return add_edits(edit_before_build=True)
        raise


def deserialize_model(description: dict[str, Any]) -> Layer:
    """Returns a built model with newly initialized weights, from the result of `serialize_model`."""
    description = migrations.migrate_model_description(description)
    model = Decoder().decode(description[keys.MODEL])
    if not isinstance(model, Layer):
        raise ValueError(f"A model's description must encode a Layer. Received: {type(model).__name__}.")
    for edits in description[keys.EDIT_ROUNDS]:
        apply_edits(model, edits)
        _build_layers(model, description[keys.LAYER_STATES])
    return model


def _check_not_checkpoint(path: Path) -> None:
    """Raises ValueError if `path` is a checkpoint file or a directory of them."""
    for candidate in (path, *path.glob("checkpoint-*")):
        if archive.detect_file_kind(candidate) == "checkpoint":
            raise ValueError(
                f"{candidate} is a checkpoint, which has a model's weights but not its classes. Create the "
                f"model, and call loops.restore_weights(model, {str(candidate.parent)!r})."
            )


@contextlib.contextmanager
def _enter_copy_scope(model: Layer) -> Iterator[None]:
    """Registers the model's classes and functions with Keras, and restores the random state on exit."""
    nodes = object_graph.walk_object_graph({"model": model}, settings_only=True)
    definitions = [node.value for node in nodes if isinstance(node.value, type | FunctionType)]
    keras_layers = filter(is_keras_layer, tracking.iter_modules(model))
    with contextlib.ExitStack() as stack:
        stack.enter_context(tf.init_scope())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for keras_module in set(map(get_keras_module, keras_layers)):
            saving = keras_module.saving
            custom_objects = {saving.get_registered_name(value): value for value in definitions}
            stack.enter_context(saving.custom_object_scope(custom_objects))
        yield


def _limit_variable_elements(weights: list[Any], error: Exception) -> contextlib.AbstractContextManager[None]:
    """Returns a context that raises `error` before it allocates far more variable elements than `weights`."""
    remaining_elements = sum(math.prod(weight.shape) for weight in weights) + _MAX_NON_WEIGHT_ELEMENTS

    def create_variable(next_creator: Callable[..., tf.Variable], **kwargs: Any) -> tf.Variable:
        nonlocal remaining_elements
        remaining_elements -= math.prod(kwargs.get("shape") or ())
        if remaining_elements < 0:
            raise error
        return next_creator(**kwargs)

    return tf.variable_creator_scope(create_variable)


def _compute_edit_rounds(
    model: Layer, description: dict[str, Any], edit_before_build: bool
) -> list[list[Any]]:
    """Returns the rounds of edits that turn a new copy into `model`. The copy is built after each round."""
    model_copy = Decoder().decode(description[keys.MODEL])
    first_round = []
    if edit_before_build:
        diff = ModelDiff(model, model_copy)
        for difference in diff.differences:
            with contextlib.suppress(TypeError, ValueError):  # such as a weight, which building will create
                first_round.append(diff.encode_difference(difference))
    rounds = [first_round]
    while True:
        apply_edits(model_copy, rounds[-1])
        _build_layers(model_copy, description[keys.LAYER_STATES])
        diff = ModelDiff(model, model_copy)
        if not diff.differences:
            break
        if len(rounds) == _MAX_EDIT_ROUNDS:
            path = format_model_path(diff.differences[0].path)
            raise ValueError(f"Cannot save {path}: it would not load with its current value.")
        rounds.append([diff.encode_difference(difference) for difference in diff.differences])
    _check_weight_order(model, model_copy, diff)
    _check_untracked_variables(model, diff)
    return rounds


def _check_weight_order(model: Layer, model_copy: Layer, diff: ModelDiff) -> None:
    """Raises ValueError unless each weight has the same index as its counterpart in the copy."""
    for weight, copied in itertools.zip_longest(
        tracking.get_weights(model), tracking.get_weights(model_copy)
    ):
        if weight is None or copied is None or diff.counterparts.get(id(weight), copied) is not copied:
            name = tracking.get_variable_name(copied if weight is None else weight)
            raise ValueError(
                f"Cannot save the weight {name}: the model's code would not create it at the same index."
            )


def _check_untracked_variables(model: Layer, diff: ModelDiff) -> None:
    """Raises ValueError if a variable that is not a weight differs from its initial value."""
    weight_ids = {id(tracking.get_tf_variable(weight)) for weight in tracking.get_weights(model)}
    for path, variable in diff.variables.items():
        if id(variable) not in weight_ids and not np.array_equal(variable, diff.counterparts[id(variable)]):
            raise ValueError(
                f"Cannot save {format_model_path(path)}: a variable is a weight only if it is an attribute "
                "of a layer, or is in a list, tuple or dict that is one."
            )


def _build_layers(model: Layer, states: list[dict[str, Any]]) -> None:
    """Builds each layer of `model`, and restores its dtype policy and trainable flag from `states`."""
    # Policies are restored first if all layers exist: a custom layer may have taken Keras's global policy.
    layers = list(_iter_layers(model))
    if len(layers) == len(states):
        for layer, state in zip(layers, states, strict=True):
            layer.dtype_policy, layer.compute_dtype, layer.variable_dtype = state[keys.DTYPE_POLICY]
    for layer, state in zip(_iter_layers(model), states, strict=False):
        if state[keys.INPUT_SPEC] is not None and not layer.built:
            layer.build_for(Decoder().decode(state[keys.INPUT_SPEC]))
        layer._trainable = state[keys.TRAINABLE]  # the `trainable` setter would also unfreeze sublayers


def _iter_layers(model: Layer) -> Iterator[Layer]:
    modules = tracking.iter_modules(model, into_keras=False)
    return (module for module in modules if isinstance(module, Layer))
