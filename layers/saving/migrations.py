"""Converts files of older format versions to the current ones. No other module knows an older format.

Models and checkpoints share one format version, `archive.VERSION`. A run directory has its own. The keys in
this module are literals, because they describe files that already exist.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fusetape.layers.introspection import tracking
from fusetape.layers.introspection.keras_versions import is_keras_layer

# The format version of a run directory that does not record one.
UNRECORDED_RUN_VERSION = 1
# For each format version of a run directory, the fields of the command line's `RunFeatures` that it added.
_RUN_FEATURES_BY_VERSION = {
    2: ("detects_dates", "detects_units", "encodes_in_model", "has_table_defaults", "keeps_codes"),
    3: (
        "merges_booleans",
        "normalizes_width",
        "reads_short_years",
        "rejects_case_variants",
        "rejects_serial_dates",
    ),
    4: ("keeps_genotypes", "regularizes_tables", "resolves_ties"),
}
# The keys of the current signature that a checkpoint of version 1 has too.
_V1_SIGNATURE_KEYS = frozenset({"batch size", "rows", "seed", "shuffling", "variables"})
# The keys that were added to the signature during version 2, so that its earlier checkpoints lack them.
_V2_ADDED_KEY = re.compile(
    r"callbacks that set the learning rate|loss_weights|steps in an epoch"
    r"|member \d+'s weights with overwrite_with_gradient"
)
# The specs of the state of a Keras seed generator.
_GENERATOR_SPECS = ("int64[2]", "uint32[2]")


def migrate_model_description(description: dict[str, Any]) -> dict[str, Any]:
    """Returns a model's description in the current format. Version 1 has no "edits"."""
    return {"edits": [[]], **description}


def migrate_run_state(content: dict[str, Any]) -> dict[str, Any]:
    """Returns a serialized `RunState` with the fields that version 1 and early files of version 2 lack."""
    return {
        "gaps": {},
        "earlier_steps": 0,
        "shapes": {},
        "batch_offset": 0,
        "shuffle_offset": None,
        **content,
    }


def migrate_trainer_state(state: dict[str, Any]) -> dict[str, Any]:
    """Returns the state of a pickled `Trainer` in the current format. Release 0.2.0 has no "history"."""
    return {"history": {}, **state}


def migrate_checkpoint(manifest: dict[str, Any], signature: dict[str, Any], state: object) -> None:
    """Converts a checkpoint's manifest to the current format, in place.

    A signature entry that the checkpoint's version did not record is set to None, which matches any value.

    Args:
        manifest: The manifest as it was read.
        signature: The signature of the run that resumes. Entries that only version 1 compares are added.
        state: The modules and optimizers of that run.
    """
    # Without this entry, validation draws from the start of its random streams.
    manifest.setdefault("validation state", (None, 0, 0))
    if manifest["version"] == 1:
        _migrate_v1_checkpoint(manifest, signature, state)
    else:
        _migrate_v2_checkpoint(manifest, signature)


def remove_replica_copies(manifest: dict[str, Any], arrays: list[np.ndarray], state_count: int) -> None:
    """Converts the checkpoint of a `Trainer` under a strategy to that of one device, in place.

    Without a "variable layout", it has each local replica's copy of every distributed variable, and a seed
    stream for each of those replicas. Any other checkpoint stays as it is.

    Args:
        manifest: The manifest as it was read.
        arrays: Its arrays. Those after the variables keep their indices.
        state_count: The number of distributed variables that follow the run's seed stream.
    """
    if "variable layout" in manifest:
        return
    specs = manifest["identity"]["variables"]
    indices = [index for index in range(1, len(specs)) if not _is_replica_stream(arrays[index], arrays[0])]
    replica_count = len(specs) - 1 - len(indices)
    if not replica_count:
        return
    state_end = state_count * replica_count
    generator_indices = [index for index in indices[state_end:] if specs[index] in _GENERATOR_SPECS]
    other_indices = {*indices[state_end:]} - {*generator_indices}
    if manifest["version"] == 1:  # each replica also had a record of a bad index, which was all zeros
        other_indices -= {index for index in other_indices if np.array_equal(arrays[index], np.zeros(3))}
    primary_indices = {*indices[:state_end:replica_count], *generator_indices[::replica_count]}
    kept_indices = sorted({0, *primary_indices, *other_indices})
    manifest["identity"]["variables"] = [specs[index] for index in kept_indices]
    arrays[: len(kept_indices)] = [arrays[index] for index in kept_indices]


def _is_replica_stream(array: np.ndarray, run_stream: np.ndarray) -> bool:
    """A replica's stream has the run's key, and a counter that advances by 2²⁰ or more in each step."""
    if array.dtype != np.int64 or array.shape != (2,) or run_stream.shape != (2,):
        return False
    return bool(array[0] == run_stream[0] and 0 < run_stream[1] <= 2 * (array[1] >> 20))


def _migrate_v2_checkpoint(manifest: dict[str, Any], signature: dict[str, Any]) -> None:
    saved_signature = manifest["identity"]
    for key in filter(_V2_ADDED_KEY.fullmatch, signature):
        saved_signature.setdefault(key, None)
    # A run that began under version 1 keeps this entry.
    saved_signature.pop("layers or optimizer", None)
    # Early checkpoints list the names of each callback's settings.
    for callback_key in manifest["callbacks"]:
        saved_signature.pop(callback_key, None)


def _migrate_v1_checkpoint(manifest: dict[str, Any], signature: dict[str, Any], state: object) -> None:
    """Version 1 has a list of layers instead of settings."""
    signature["layers or optimizer"] = _describe_v1_layers(state)
    saved_signature = manifest["identity"]
    saved_signature["steps in an epoch"] = "all"
    # Unlike "reported values", this omits the results of Keras metrics, so the two cannot be compared.
    saved_signature.pop("scalars", None)
    for key in signature.keys() - _V1_SIGNATURE_KEYS:
        saved_signature.setdefault(key, None)

    manifest["changes"] = ({}, {"dict": []}, 0, 0)


def _describe_v1_layers(state: object) -> list[str]:
    """Returns the class name, activation and rate of each layer and optimizer, as version 1 stored them."""
    modules = tracking.iter_modules(state, into_keras=False)
    optimizers = [leaf for leaf in tracking.iter_leaves(state) if hasattr(leaf, "apply_gradients")]
    descriptions = []
    for module in itertools.chain.from_iterable(map(_iter_with_keras_sublayers, [*modules, *optimizers])):
        activation = getattr(module, "activation", None)
        options = [getattr(activation, "__name__", None), getattr(module, "rate", None)]
        formatted_options = [str(option) for option in options if isinstance(option, str | float)]
        descriptions.append(" ".join([type(module).__name__, *formatted_options]))
    return descriptions


def _iter_with_keras_sublayers(module: object) -> Iterator[object]:
    yield module
    if is_keras_layer(module):
        for layer in getattr(module, "layers", ()):
            yield from _iter_with_keras_sublayers(layer)


def list_missing_run_features(version: int) -> list[str]:
    """Returns the fields of `RunFeatures` that are off for a run that began under format `version`."""
    missing_features: list[str] = []
    for added_in, features in _RUN_FEATURES_BY_VERSION.items():
        if version < added_in:
            missing_features.extend(features)
    return missing_features


def find_v1_flags_record(run_path: Path, is_generated_flag_file: Callable[[Path], bool]) -> Path | None:
    """Returns the flag file of a run with weights, or None. Version 1 has no separate record of its flags."""
    flags_path = run_path / "flags.txt"
    return flags_path if is_generated_flag_file(flags_path) else None


def migrate_metrics(content: dict[str, Any]) -> dict[str, Any]:
    """Returns the content of metrics.json in the current format. Version 1 has no baseline metrics."""
    return {"baseline": {}, **content}


def migrate_preparation(content: dict[str, Any]) -> None:
    """Converts the content of an older preparation.json to the current fields, in place."""
    if content["version"] == 1:
        _migrate_v1_preparation(content)
    content.setdefault("encoding", None)


def _migrate_v1_preparation(content: dict[str, Any]) -> None:
    """Of its number formats, version 1 stored only whether any column had a decimal comma."""
    features = content["features"]
    target = content["target"]
    numeric_columns = list(features.get("numbers", ()))
    if target["kind"] == "quantity":
        numeric_columns.append(target["name"])
    decimal = "," if features.pop("had_decimal_commas", False) else None
    content["formats"] = {name: {"decimal": decimal} for name in numeric_columns}
    content.update(missing=None, columns=[], has_header=True, separator=None, version=2)
