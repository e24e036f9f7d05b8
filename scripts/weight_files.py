"""Writes and reads the weights of a model that the user's code builds. The file names no code."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fusetape.kernels.types import Nest
from fusetape.layers.introspection import object_graph, tracking
from fusetape.layers.saving import archive
from fusetape.layers.saving.derived_state import update_derived_state
from fusetape.loops.checkpoints.variable_layout import get_models, get_named_weights
from fusetape.loops.engine.variables import get_local_variables
from fusetape.scripts import run_format

_REMEDY = "Build the model as it was trained."


def write_weights(path: Path, state: Nest, content: dict[str, Any]) -> None:
    """Writes the weights of the modules and the variables in `state`, with `content` in the manifest."""
    # Only the chief worker writes, so a distributed weight must be read without a collective op.
    arrays = [np.asarray(get_local_variables([weight])[0].numpy()) for weight in _list_weights(state)]
    archive.write_archive(path, run_format.WEIGHTS_KIND, content, arrays)


def read_weights(path: Path) -> tuple[dict[str, Any], list[np.ndarray]]:
    """Returns the manifest and the arrays, or raises `ValueError` if the file is damaged."""
    return archive.read_archive(path, run_format.WEIGHTS_KIND)


def assign_weights(state: Nest, arrays: Sequence[np.ndarray], path: Path) -> None:
    """Assigns `arrays`, which were read from `path`, to the built `state`.

    Raises:
        ValueError: The number of weights, or the shape or dtype of one, differs.
    """
    weights = _list_weights(state)
    if len(weights) != len(arrays):
        raise ValueError(f"The model has {len(weights)} weights, but {path} has {len(arrays)}. {_REMEDY}")
    for weight, array in zip(weights, arrays, strict=True):
        variable = tracking.get_tf_variable(weight)
        model_spec = f"{variable.dtype.name}{list(variable.shape)}"
        stored_spec = f"{array.dtype.name}{list(array.shape)}"
        if model_spec != stored_spec:
            name = tracking.get_variable_name(weight)
            raise ValueError(f"The weight {name} is {model_spec}, but {stored_spec} in {path}. {_REMEDY}")
    for weight, array in zip(weights, arrays, strict=True):
        weight.assign(array)
    update_derived_state(state)


def list_weight_paths(state: Nest) -> list[str]:
    """Returns the attribute path of each weight of `state`, in the order of the stored arrays."""
    paths: dict[int, str] = {}
    for label, model in get_models(state).items():
        for name, weight in get_named_weights(model).items():
            paths.setdefault(id(tracking.get_tf_variable(weight)), f"state[{label}]{name}")
    return [paths[id(tracking.get_tf_variable(weight))] for weight in _list_weights(state)]


def sort_arrays(
    state: Nest, arrays: Sequence[np.ndarray], stored_paths: Sequence[str], path: Path
) -> list[np.ndarray]:
    """Returns `arrays` in the order of the weights of `state`. After a rename, they keep their order.

    Raises:
        ValueError: Weights were both renamed and reordered.
    """
    weight_paths = list_weight_paths(state)
    if sorted(weight_paths) == sorted(stored_paths) and len(stored_paths) == len(arrays):
        arrays_by_path = dict(zip(stored_paths, arrays, strict=True))
        return [arrays_by_path[weight_path] for weight_path in weight_paths]
    if len(weight_paths) == len(stored_paths):
        for weight_path, stored_path in zip(weight_paths, stored_paths, strict=True):
            if weight_path != stored_path and weight_path in stored_paths:
                raise ValueError(f"The weight {weight_path} has another index in {path}. {_REMEDY}")
    return list(arrays)


def find_other_variables(step: object, state: Nest) -> dict[str, tracking.Variable]:
    """Returns, by attribute path, the trainable variables that `step` references but `state` lacks."""
    known_ids = {id(tracking.get_tf_variable(weight)) for weight in _list_weights(state)}
    variables = {}
    for path, _, value in object_graph.walk_object_graph({"step": step}, settings_only=True):
        if tracking.is_variable(value) and id(tracking.get_tf_variable(value)) not in known_ids:
            known_ids.add(id(tracking.get_tf_variable(value)))
            if value.trainable:
                variables[object_graph.format_path(path)] = value
    return variables


def _list_weights(state: Nest) -> list[Any]:
    plain_variables = filter(tracking.is_variable, tracking.iter_leaves(state))
    return tracking.deduplicate_variables([*tracking.get_weights(state), *plain_variables])
