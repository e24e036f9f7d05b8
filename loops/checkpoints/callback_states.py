"""Matches the callback states in a checkpoint with the callbacks of the run that resumes."""

import collections
import logging
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fusetape.layers.introspection.keras_versions import get_keras_module
from fusetape.layers.saving import checkpoint_keys as keys
from fusetape.layers.saving import plain_values

logger = logging.getLogger(__name__)

# Keras's callbacks that have state but only write files, so that a run is the same without them.
_OUTPUT_ONLY_CALLBACKS = frozenset({"BackupAndRestore", "ModelCheckpoint", "TensorBoard"})
# The roots of the signature entries whose change makes earlier values of a monitor incomparable.
_COMMON_ROOTS = frozenset({keys.LOSS, keys.LOSS_WEIGHTS, keys.WEIGHTS_GROUP})
_VALIDATION_ROOTS = _COMMON_ROOTS | {keys.VALIDATION_DATA, keys.VALIDATION_SOURCES, keys.VALIDATE_EMA}
_TRAINING_ROOTS = _COMMON_ROOTS | {keys.DATA, keys.SOURCES, keys.STEP}


class StatefulCallback(NamedTuple):
    """A callback whose state goes into checkpoints, as JSON and a list of arrays.

    Attributes:
        key_prefix: Precedes the callback's key in the checkpoint, to name its member of a Population.
    """

    callback: Any
    get_state: Callable[[], tuple[Any, Sequence[np.ndarray]]]
    set_state: Callable[[Any, Sequence[np.ndarray]], None]
    key_prefix: str = ""


def get_checkpoint_key(callback: object) -> str:
    """Returns the `checkpoint_key` attribute of the callback's class, or else the name of that class.

    The attribute is not inherited, so that a subclass never receives the state of its base class.
    """
    callback_class = type(callback)
    key: str = vars(callback_class).get("checkpoint_key", callback_class.__name__)
    return key


def get_monitor(callback: object) -> str | None:
    """Returns the name of the reported value that `callback` acts on, or None."""
    monitor = getattr(callback, "monitor", None)
    return monitor if isinstance(monitor, str) else None


def assign_callback_keys(callbacks: Sequence[StatefulCallback]) -> dict[str, StatefulCallback]:
    """Returns the callbacks under keys such as "EarlyStopping 0", which count those of each class."""
    callbacks_by_key = {}
    counts: collections.Counter[str] = collections.Counter()
    for stateful in callbacks:
        name = stateful.key_prefix + get_checkpoint_key(stateful.callback)
        callbacks_by_key[f"{name} {counts[name]}"] = stateful
        counts[name] += 1
    return callbacks_by_key


def check_callback_states(
    saved_states: Mapping[str, Any], callbacks: Mapping[str, object], directory: Path, allow_changes: bool
) -> None:
    """Rejects a callback that may have been renamed, and logs each one that was removed or added.

    Args:
        saved_states: The checkpoint's section of callback states, by key.
        callbacks: The stateful callbacks of the run that resumes, by key.
        directory: The checkpoint directory, for the error message.
        allow_changes: Whether one callback may replace another.

    Raises:
        ValueError: A state has no callback, and a callback has no state.
    """
    unused_keys = [
        key
        for key, (state, _, _) in saved_states.items()
        if key not in callbacks and not _is_discardable(key, state)
    ]
    new_keys = [key for key in callbacks if key not in saved_states]
    if unused_keys and new_keys and not allow_changes:
        raise ValueError(
            f"{directory} holds a different run. The checkpoint has the state of the callback "
            f"{unused_keys[0]!r}, but `callbacks` has {new_keys[0]!r} in its place. If the class was "
            "renamed, set its class attribute `checkpoint_key` to the previous name. Otherwise pass the "
            "original callback too, another `checkpoint_dir`, or `allow_changes=True` to drop that state."
        )
    for key in unused_keys:
        logger.warning(
            "The run in %s resumes without its callback %r, whose state is dropped.", directory, key
        )
    for key in new_keys:
        if _requires_state(callbacks[key]):
            logger.warning(
                "The callback %r is new to the run in %s, and has seen no epoch of it.", key, directory
            )


def discard_outdated_states(
    saved_states: dict[str, Any], callbacks: Mapping[str, StatefulCallback], changed_keys: Collection[str]
) -> None:
    """Removes from `saved_states` each state that the signature entries in `changed_keys` invalidate.

    Otherwise EarlyStopping would compare losses on different data, and might restore the old weights.
    """
    for key, stateful in callbacks.items():
        if key in saved_states and _is_outdated(key, stateful, changed_keys):
            del saved_states[key]
            if hasattr(stateful.callback, "reset_state"):  # the object may be that of the saved run
                stateful.callback.reset_state()
            logger.warning("The callback %r starts again, since its saved state no longer applies.", key)


def _is_outdated(key: str, stateful: StatefulCallback, changed_keys: Collection[str]) -> bool:
    if get_checkpoint_key(stateful.callback) == keys.LBFGS_CALLBACK:  # it stores gradients of the old loss
        return any(not changed_key.startswith(keys.EARLY_STOPPING_CALLBACK) for changed_key in changed_keys)
    monitor = get_monitor(stateful.callback)
    if monitor is None:
        return False
    if any(changed_key.startswith(keys.format_monitored_metric_prefix(key)) for changed_key in changed_keys):
        return True
    if f"{key}.monitor" in changed_keys or f"{key}.mode" in changed_keys:
        return True
    member_keys = (changed_key.removeprefix(stateful.key_prefix) for changed_key in changed_keys)
    changed_roots = {re.split(r"[.\[]| \(", member_key)[0] for member_key in member_keys}
    return bool(changed_roots & (_VALIDATION_ROOTS if monitor.startswith("val_") else _TRAINING_ROOTS))


def _is_discardable(key: str, state: object) -> bool:
    """Returns whether `state` is that of a Keras callback that changed no attribute or only writes files."""
    class_name, _, _ = key.rpartition(" ")
    empty_state, _ = plain_values.pack_value({})
    return class_name in _OUTPUT_ONLY_CALLBACKS or state == empty_state


def _requires_state(callback: object) -> bool:
    """Returns whether `callback` would act differently if it had seen the earlier epochs.

    Every Keras callback counts as stateful, even a logger. Only one with a `patience` is known to need the
    results of earlier epochs.
    """
    is_keras_callback = isinstance(callback, get_keras_module(callback).callbacks.Callback)
    return not is_keras_callback or hasattr(callback, "patience")
