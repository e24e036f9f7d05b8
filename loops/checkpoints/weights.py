"""Records where each model's weights are in a checkpoint, and loads them without the run."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from fusetape.kernels.types import Json, Nest
from fusetape.layers.core.layer import Layer
from fusetape.layers.introspection import tracking
from fusetape.layers.introspection.keras_versions import is_keras_layer
from fusetape.layers.saving import checkpoint_keys as keys
from fusetape.layers.saving import migrations, plain_values
from fusetape.layers.saving.config import Decoder, Encoder
from fusetape.layers.saving.derived_state import update_derived_state
from fusetape.loops.checkpoints.manager import Checkpoint, CheckpointManager
from fusetape.loops.checkpoints.variable_layout import (
    format_spec,
    get_models,
    get_named_weights,
    has_dict_key,
)
from fusetape.loops.engine.variables import get_local_variables, get_state_variables

_MAX_LISTED_MISMATCHES = 8
_NESTED_CHECKPOINT_GLOBS = ("*/checkpoint-*.fusetape", "*/*/checkpoint-*.fusetape")

Model = tracking.Module | tracking.Variable
Assignments = list[tuple[tracking.Variable, np.ndarray]]


class SavedModel(NamedTuple):
    """A module or bare variable of a run's state. A checkpoint stores the fields in this order.

    Attributes:
        class_name: The name of its class.
        weight_indices: The index of each weight's array, by attribute path.
        build_records: For each module under it, the class name and the input shapes that it was built for.
        label: Its dict keys and its position in the state.
    """

    class_name: str
    weight_indices: Mapping[str, int]
    build_records: Sequence[tuple[str, Json]]
    label: str = ""


def restore_weights(model: Nest, checkpoint_dir: str | os.PathLike[str]) -> int:
    """Loads a model's weights from the latest checkpoint of a run, in any process, also during the run.

    If the run has finished, these are the weights that it ended with, such as the best epoch's under
    `EarlyStopping`, or the moving averages under `use_ema`. No weight is assigned unless all of them match.

    Args:
        model: A fusetape layer, tf.Module, Keras layer or variable with the structure of one that the run
            trained, or a list or dict of them. A dict is matched by key with a `state` that was a dict.
            Unbuilt fusetape and Keras layers are built for the run's inputs. Optimizers are ignored.
        checkpoint_dir: The `checkpoint_dir` of the run.

    Returns:
        The number of steps that the run had completed.

    Raises:
        FileNotFoundError: `checkpoint_dir` has no checkpoint.
        TypeError: `model` holds no module or variable.
        ValueError: A weight is missing on one side or has another shape or dtype, several saved models
            match, the checkpoint is of a vectorized Population, or every checkpoint is damaged.

    Example:
        >>> import tempfile
        >>> import numpy as np
        >>> from fusetape import layers, loops
        >>> x = np.ones((8, 3))
        >>> trainer = loops.Trainer(layers.Dense(3), "mse")
        >>> model = layers.Dense(3)
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     history = trainer.fit(x, x, epochs=2, checkpoint_dir=directory, verbose=0)
        ...     loops.restore_weights(model, directory)
        2
        >>> np.array_equal(model.kernel, trainer.model.kernel)
        True
    """
    models = get_models(model)
    if not models:
        raise TypeError(f"`model` must be a module, a variable or a list of them. Received: {model!r}.")
    directory = Path(checkpoint_dir)
    checkpoint = _load_checkpoint(directory)
    manifest = checkpoint.manifest
    migrations.remove_replica_copies(manifest, checkpoint.arrays, len(get_state_variables(model)))
    arrays = _get_final_arrays(checkpoint)
    try:
        if keys.MODELS in manifest:
            saved_models = [SavedModel(*fields) for fields in manifest[keys.MODELS]]
            assignments = _match_models(models, saved_models, arrays)
        else:
            variable_count = len(manifest[keys.SIGNATURE][keys.VARIABLE_SPECS])
            assignments = _match_by_order(list(models.values()), arrays[:variable_count])
    except ValueError as error:
        raise ValueError(f"Cannot restore weights from {directory}. {error}") from None
    for weight, array in assignments:
        weight.assign(array)
    update_derived_state(model)
    return int(manifest[keys.RUN_STATE][keys.RUN_TOTAL_STEPS])


def describe_models(state: object, variables: Sequence[tf.Variable]) -> list[SavedModel]:
    """Returns the checkpoint's section on the models in `state`, whose arrays are those of `variables`."""
    indices = {id(variable): index for index, variable in enumerate(variables)}
    saved_models = []
    for label, model in get_models(state).items():
        weight_indices = {
            name: indices[id(get_local_variables([weight])[0])]
            for name, weight in get_named_weights(model).items()
        }
        modules = tracking.iter_modules(model, into_keras=False)
        build_records = [(type(module).__name__, _get_build_record(module)) for module in modules]
        saved_models.append(SavedModel(type(model).__name__, weight_indices, build_records, label))
    return saved_models


def _load_checkpoint(directory: Path) -> Checkpoint:
    checkpoint = CheckpointManager(directory).load_latest()
    if checkpoint is not None:
        _check_not_population(checkpoint, directory)
        return checkpoint
    message = f"{directory} has no checkpoint. Pass the `checkpoint_dir` of a run"
    nested_paths = [path for pattern in _NESTED_CHECKPOINT_GLOBS for path in directory.glob(pattern)]
    if directory.is_file():
        message += ", not a file"
    elif nested_paths:
        nested_directory = min(nested_paths).parent
        if nested_checkpoint := CheckpointManager(nested_directory).load_latest():
            _check_not_population(nested_checkpoint, nested_directory)
        message += f", such as {nested_directory}"
    raise FileNotFoundError(f"{message}.")


def _check_not_population(checkpoint: Checkpoint, directory: Path) -> None:
    if keys.MEMBERS in checkpoint.manifest[keys.SIGNATURE]:
        raise ValueError(
            f"{directory} holds the stacked weights of a Population. To restore its members, repeat the "
            "call of `Population.fit`, which trains no further if the run has finished. If `fusetape train` "
            "wrote it, let that command finish, and then use `fusetape predict` or `fusetape export`, or "
            "call `layers.load` on the model.fusetape in the run directory."
        )


def _get_final_arrays(checkpoint: Checkpoint) -> list[np.ndarray]:
    """Returns the arrays, with the values that the callbacks assigned at the end of the run."""
    arrays = list(checkpoint.arrays)
    indices, start, stop = checkpoint.manifest.get(keys.FINAL_VALUES, ([], 0, 0))
    for index, array in zip(indices, checkpoint.arrays[start:stop], strict=True):
        arrays[index] = array
    return arrays


def _match_models(
    models: Mapping[str, Model], saved_models: Sequence[SavedModel], arrays: Sequence[np.ndarray]
) -> Assignments:
    """Pairs the models by dict key, else in order if their counts are equal, else with their only match."""
    if not saved_models:
        raise ValueError("The run had no module or variable in its `state`.")
    assignments = []
    used_indices = set()
    saved_labels = [saved_model.label for saved_model in saved_models]
    for position, (label, model) in enumerate(models.items()):
        if has_dict_key(label) and label in saved_labels:
            index = saved_labels.index(label)
        elif len(models) == len(saved_models):
            index = position
        else:
            index = _find_saved_model(model, saved_models, arrays)
        if index in used_indices:
            raise ValueError(f"Several items of `model` match the saved {saved_models[index].class_name}.")
        used_indices.add(index)
        saved_model = saved_models[index]
        _build_model(model, saved_model)
        mismatches = _list_mismatches(model, saved_model, arrays)
        if mismatches:
            raise ValueError(_format_mismatches(model, mismatches))
        named_weights = get_named_weights(model)
        assignments += [
            (weight, arrays[saved_model.weight_indices[name]]) for name, weight in named_weights.items()
        ]
    return assignments


def _find_saved_model(model: Model, saved_models: Sequence[SavedModel], arrays: Sequence[np.ndarray]) -> int:
    """Returns the index of the only saved model that `model` can be, or else that of the most similar one."""
    if get_named_weights(model):
        mismatch_counts = [len(_list_mismatches(model, saved, arrays)) for saved in saved_models]
        candidates = [index for index, count in enumerate(mismatch_counts) if count == 0]
        if not candidates:
            return mismatch_counts.index(min(mismatch_counts))
    else:
        class_names = [type(module).__name__ for module in tracking.iter_modules(model, into_keras=False)]
        candidates = [
            index
            for index, saved in enumerate(saved_models)
            if [class_name for class_name, _ in saved.build_records] == class_names
        ]
    if len(candidates) != 1:
        saved_names = ", ".join(saved.class_name for saved in saved_models)
        raise ValueError(
            f"{len(candidates)} of the run's models ({saved_names}) match the {type(model).__name__}. "
            "Build it first, or pass a list of all the models in the order of the run's `state`."
        )
    return candidates[0]


def _list_mismatches(model: Model, saved_model: SavedModel, arrays: Sequence[np.ndarray]) -> list[str]:
    specs = {name: format_spec(weight) for name, weight in get_named_weights(model).items()}
    saved_specs = {name: format_spec(arrays[index]) for name, index in saved_model.weight_indices.items()}
    return [
        _describe_mismatch(name, saved_specs.get(name), specs.get(name))
        for name in saved_specs | specs
        if saved_specs.get(name) != specs.get(name)
    ]


def _match_by_order(models: Sequence[Model], arrays: Sequence[np.ndarray]) -> Assignments:
    """Matches a checkpoint without names: the seed stream, all weights, and then an optimizer's counter."""
    named_weights = [item for model in models for item in get_named_weights(model).items()]
    names = {id(weight): name for name, weight in named_weights}
    weights = tracking.deduplicate_variables(
        [*tracking.get_weights(models), *filter(tracking.is_variable, models)]
    )
    saved_arrays = arrays[1:]
    mismatches = []
    for index, weight in enumerate(weights):
        saved_spec = format_spec(saved_arrays[index]) if index < len(saved_arrays) else None
        if saved_spec != format_spec(weight):
            mismatches.append(_describe_mismatch(names[id(weight)], saved_spec, format_spec(weight)))
    if len(saved_arrays) > len(weights) and saved_arrays[len(weights)].ndim:
        next_spec = format_spec(saved_arrays[len(weights)])
        mismatches.append(_describe_mismatch(f".weights[{len(weights)}]", next_spec, None))
    if mismatches or not weights:
        raise ValueError(
            "Its checkpoint is from a release that stored no names, so `model` must be all the built models "
            f"of the run's `state`, in order. {_format_mismatches(models[0], mismatches)}"
        )
    return list(zip(weights, saved_arrays, strict=False))


def _describe_mismatch(name: str, saved_spec: str | None, spec: str | None) -> str:
    return f"model{name}: {saved_spec or 'absent'} in the checkpoint, {spec or 'absent'} in the model"


def _format_mismatches(model: Model, mismatches: Sequence[str]) -> str:
    lines = [f"The {type(model).__name__} does not match:", *mismatches[:_MAX_LISTED_MISMATCHES]]
    if len(mismatches) > _MAX_LISTED_MISMATCHES:
        lines.append(f"and {len(mismatches) - _MAX_LISTED_MISMATCHES} more")
    if not get_named_weights(model):
        lines.append("The model has no weights yet. Call it on one batch first.")
    return "\n  ".join(lines)


def _get_build_record(module: tracking.Module) -> Json:
    """Returns the input specs of a fusetape layer or the build config of a Keras layer, or else None."""
    record = None
    if isinstance(module, Layer):
        with contextlib.suppress(TypeError):  # a spec that the file format lacks
            record = Encoder().encode(module._record.input_spec)
    elif is_keras_layer(module) and plain_values.is_plain_value(config := module.get_build_config()):
        record = Encoder().encode(config)
    return record


def _build_model(model: Model, saved_model: SavedModel) -> None:
    """Builds the unbuilt layers under `model`, up to the first module whose class is not the saved one."""
    modules = tracking.iter_modules(model, into_keras=False)
    for module, (class_name, record) in zip(modules, saved_model.build_records, strict=False):
        if type(module).__name__ != class_name:
            return
        if record is None or getattr(module, "built", True):
            continue
        arguments: Any = Decoder().decode(record)
        if isinstance(module, Layer):
            module.build_for(arguments)
        else:
            module.build_from_config(arguments)
