"""Identifies a run by its data, settings and computation, so that it never resumes another's checkpoint."""

import re
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from fusetape.layers.introspection import object_graph, tracking
from fusetape.layers.introspection.fingerprints import (
    compute_code_checksum,
    compute_digest,
    compute_fingerprint,
    needs_code_checksum,
)
from fusetape.layers.introspection.keras_versions import is_keras_builtin
from fusetape.layers.saving import checkpoint_keys as keys
from fusetape.layers.saving import plain_values
from fusetape.loops.checkpoints.differences import Difference

# The attributes of a callback that affect training. Its other attributes are state or logging options.
CALLBACK_SETTINGS = frozenset(
    """baseline cooldown factor min_delta min_lr mode monitor patience restore_best_weights schedule
    start_from_epoch tie_break""".split()  # noqa: SIM905
)
# Part of the key of a code checksum, because each version compiles the same source to different bytecode.
_PYTHON_VERSION = f"Python {sys.version_info.major}.{sys.version_info.minor}"
# Matches the key of a setting, of a code checksum or of the computation, but no key of `checkpoint_keys`.
_DERIVED_KEY = re.compile(r"[.\[(]")
# The entries that only describe what is reported, and the variables, which are matched separately.
_UNCOMPARED_KEY = re.compile(
    rf"{keys.REPORTED_NAMES}|{keys.VARIABLE_SPECS}|(member \d+'s )?{keys.METRICS}([.\[].*)?", re.DOTALL
)
# A run cannot change these: its random state derives from the seeds, and its history starts at that epoch.
_FIXED_KEYS = frozenset({keys.SEED, keys.MEMBERS, keys.INITIAL_EPOCH})


class _Setting(NamedTuple):
    key: str  # the attribute path
    fingerprint: str
    node: object_graph.Node


class RunSignature:
    """The metadata of a run and the settings of its objects, as they were when the run began.

    A callback may change a setting during the run. A checkpoint stores such changes, and restores them.

    Args:
        metadata: JSON values that describe the data and the loop, by key. None matches any value.
        step_roots: The model, the optimizer, the loss and any other object that the step reads, by key.
        callback_settings: The settings of each callback, by key.
        computation: The digest of the traced step, by key. If two runs have the same digest, the step reads
            none of the settings in which they differ, such as the number of epochs in a config.

    Attributes:
        initial_entries: The metadata, the digest, and the fingerprint of each setting by attribute path.
    """

    def __init__(
        self,
        metadata: Mapping[str, object],
        step_roots: Mapping[str, object],
        callback_settings: Mapping[str, object],
        computation: Mapping[str, str],
    ) -> None:
        self._roots = {**step_roots, **callback_settings}
        self._computation = computation
        self._callback_keys = set(callback_settings)
        self.initial_entries: dict[str, Any] = dict(metadata)
        # The settings that are traced as constants, so that the digest of the computation covers them.
        self._traced_keys: set[str] = set()
        for key, fingerprint, node in self._iter_settings():
            self.initial_entries[key] = fingerprint
            if node.path[0] in step_roots and not tracking.is_variable(node.value):
                self._traced_keys.add(key)
        self.initial_entries.update(computation)

    def get_changes(self) -> tuple[dict[str, str], dict[str, Any]]:
        """Returns the fingerprints of the settings that have changed, and the values of the storable ones."""
        changed_entries = {}
        changed_values = {}
        for key, fingerprint, node in self._iter_settings():
            if fingerprint != self.initial_entries.get(key):
                changed_entries[key] = fingerprint
                if plain_values.is_plain_value(node.value):
                    changed_values[key] = node.value
        return changed_entries, changed_values

    def get_hyperparameter_variables(self) -> dict[str, tf.Variable]:
        """Returns the learning rates and other scalar variables whose values are settings, by key."""
        nodes = [(key, node) for key, _, node in self._iter_settings() if tracking.is_variable(node.value)]
        return {key: tracking.get_tf_variable(node.value) for key, node in nodes if _is_hyperparameter(node)}

    def find_differences(
        self, saved_entries: dict[str, Any], changed_entries: dict[str, str]
    ) -> list[Difference]:
        """Returns the entries in which this run differs from the saved one in a way that affects training.

        Each entry may have either its saved initial value or the value to which the saved run changed it.
        Both runs must have the same metadata and root objects. Attribute paths below the roots are compared
        only if both have them, because they vary with the versions of Keras and Python.

        Args:
            saved_entries: The `initial_entries` of the saved run.
            changed_entries: The fingerprints that `get_changes` returned for the saved run.
        """
        ignored_keys = self._get_ignored_keys(saved_entries, changed_entries)
        differences = []
        for key, current in self.initial_entries.items():
            saved = saved_entries.get(key)
            if saved is None or current is None or key in ignored_keys or _UNCOMPARED_KEY.fullmatch(key):
                continue
            if current not in (saved, changed_entries.get(key)):
                differences.append(Difference(key, saved, current, is_fatal=key in _FIXED_KEYS))
        for key in sorted(saved_entries.keys() ^ self.initial_entries.keys()):
            if not _DERIVED_KEY.search(key):
                saved = saved_entries.get(key, "no entry")
                differences.append(Difference(key, saved, self.initial_entries.get(key, "no entry")))
        return differences

    def adopt_entries(
        self, saved_entries: dict[str, Any], changed_entries: dict[str, str], differing_keys: Collection[str]
    ) -> None:
        """Takes over the saved run's initial entries, except for those in which this run may differ.

        Args:
            saved_entries: As for `find_differences`.
            changed_entries: As for `find_differences`.
            differing_keys: The keys of the differences that were accepted.
        """
        if differing_keys and self._has_saved_changes(changed_entries):
            for key in self._computation:  # neither digest is that of the new initial settings
                del self.initial_entries[key]
        unchanged_traced_keys = self._traced_keys - changed_entries.keys()
        for key in self.initial_entries.keys() - unchanged_traced_keys - set(differing_keys):
            if saved_entries.get(key) is not None and not _UNCOMPARED_KEY.fullmatch(key):
                self.initial_entries[key] = saved_entries[key]

    def restore_changes(
        self, changed_entries: dict[str, str], changed_values: dict[str, Any], directory: Path
    ) -> None:
        """Applies the changes that `get_changes` returned for the saved run.

        Raises:
            ValueError: The saved run changed a setting to a value that a checkpoint cannot store.
        """
        nodes = {}
        for node in object_graph.walk_object_graph(self._roots, settings_only=True):
            nodes[object_graph.format_path(node.path)] = node
        for key, value in changed_values.items():
            _restore_setting(nodes, key, value)
        for key, fingerprint, node in self._iter_settings():
            expected = changed_entries.get(key, fingerprint)
            if fingerprint != expected and not tracking.is_variable(node.value):
                raise ValueError(
                    f"The run in {directory} had changed {key} to {expected}, which a checkpoint cannot "
                    "store. Make that change again before resuming."
                )

    def _get_ignored_keys(
        self, saved_entries: dict[str, Any], changed_entries: dict[str, str]
    ) -> Collection[str]:
        """Returns the keys whose values may differ between two equal runs."""
        if any(saved_entries.get(key) == digest for key, digest in self._computation.items()):
            return self._traced_keys
        if self._has_saved_changes(changed_entries):
            return self._computation
        return ()

    def _has_saved_changes(self, changed_entries: dict[str, str]) -> bool:
        """Returns whether the roots are the saved run's objects, whose trace its callbacks have changed."""
        changed_keys = self._traced_keys & changed_entries.keys()
        return any(self.initial_entries[key] == changed_entries[key] for key in changed_keys)

    def _iter_settings(self) -> Iterator[_Setting]:
        for node in object_graph.walk_object_graph(self._roots, settings_only=True):
            key = object_graph.format_path(node.path)
            value = node.value
            if tracking.is_variable(value) and _is_hyperparameter(node):
                yield _Setting(key, format_hyperparameter(value.numpy()), node)
            # A callback's dict of settings has no entry itself, because a later release may add to it.
            elif not (object_graph.is_traced_output(value) or key in self._callback_keys):
                yield _Setting(key, compute_fingerprint(value), node)
            if needs_code_checksum(value):
                yield _Setting(f"{key} (in {_PYTHON_VERSION})", compute_code_checksum(value), node)


def get_callback_settings(callback: object) -> dict[str, Any]:
    """Returns the attributes of `callback` that are in `CALLBACK_SETTINGS`."""
    settings = {name: value for name, value in vars(callback).items() if name in CALLBACK_SETTINGS}
    if isinstance(settings.get("min_delta"), float | int):  # Keras flips its sign during training
        settings["min_delta"] = abs(settings["min_delta"])
    return settings


def describe_monitored_metrics(callback_key: str, monitor: str, metrics: object) -> dict[str, str]:
    """Returns the entry that identifies the objects and functions in `metrics` that `monitor` may name.

    Unlike other metrics, they affect training. The key has the versions that the digest depends on.
    """
    monitored_metrics = []
    for metric in tracking.iter_leaves(metrics):
        name = getattr(metric, "name", getattr(metric, "__name__", None))
        if f"_{monitor}".endswith(f"_{name}"):  # after "val_", or the name of an output
            monitored_metrics.append(metric)
    if not monitored_metrics:
        return {}
    entries = RunSignature({}, {keys.METRICS: monitored_metrics}, {}, {}).initial_entries
    prefix = keys.format_monitored_metric_prefix(callback_key)
    return {f"{prefix} (in {_PYTHON_VERSION}, Keras {keras.__version__})": compute_digest(entries)}


def format_hyperparameter(value: np.ndarray) -> str:
    """Returns the fingerprint of a hyperparameter variable with this value."""
    return f"{float(value):g}"


def _restore_setting(nodes: Mapping[str, object_graph.Node], key: str, value: Any) -> None:
    """Assigns `value` at the attribute path `key`."""
    node = nodes.get(key)
    if node is not None:
        # In place where possible, because the callback that changes the value may reference it too.
        current = object_graph.unwrap_container(node.value)
        if isinstance(current, np.ndarray) and current.shape == np.shape(value):
            current[...] = value
            return
        if isinstance(current, list) and isinstance(value, list):
            current[:] = value
            return
        if not isinstance(node.parent, tuple):
            object_graph.set_child(node.parent, node.path[-1], value)
            return
    parent_key, _, name = key.rpartition(".")
    if parent_key in nodes and name.isidentifier():  # an attribute that the saved run added
        parent = object_graph.unwrap_container(nodes[parent_key].value)
        object_graph.set_child(parent, name, value)


def _is_hyperparameter(node: object_graph.Node) -> bool:
    """Returns whether a variable is a learning rate, or a user-defined float scalar that is not trainable."""
    if node.path[-1] == "_learning_rate":
        return True
    variable = node.value
    if variable.trainable or len(variable.shape) or not tf.as_dtype(variable.dtype).is_floating:
        return False
    is_metric_state = hasattr(node.parent, "update_state")
    is_keras_state = is_keras_builtin(type(node.parent)) or isinstance(node.parent, list)
    return not (is_metric_state or is_keras_state)
