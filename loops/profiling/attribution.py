"""Sums the times of ops by the layer, or the other name scope, in their names."""

import re
from collections.abc import Collection, Iterable, Mapping

from fusetape.loops.profiling.report import ScopeTime

UNSCOPED = "(no name scope)"
_GRADIENT_SCOPES = frozenset({"gradient_tape", "gradients"})
# The scopes that TensorFlow adds for control flow and calls, without their numeric suffixes.
_STRUCTURAL_SCOPES = frozenset(
    {"", "PartitionedCall", "StatefulPartitionedCall", "body", "cond", "else", "then", "while"}
)


def group_op_times(
    op_seconds: Mapping[str, float], layer_names: Collection[str], step_op_names: Iterable[str]
) -> tuple[dict[str, ScopeTime], dict[str, ScopeTime]]:
    """Returns the time of each layer, and of each name scope of the step's ops outside the layers."""
    named_scopes = _get_named_scopes(step_op_names)
    layer_times: dict[str, ScopeTime] = {}
    other_times: dict[str, ScopeTime] = {}
    for op_name, seconds in op_seconds.items():
        scopes = op_name.split("/")[:-1]
        is_backward = any(_remove_suffix(scope) in _GRADIENT_SCOPES for scope in scopes)
        key = _get_layer_path(scopes, layer_names)
        times = layer_times
        if not key:
            key = _find_named_scope(scopes, named_scopes)
            times = other_times
        forward, backward = times.get(key, (0.0, 0.0))
        if is_backward:
            backward += seconds
        else:
            forward += seconds
        times[key] = ScopeTime(forward, backward)
    return _sort_times(layer_times), _sort_times(other_times)


def _get_layer_path(scopes: list[str], layer_names: Collection[str]) -> str:
    """Joins the scopes that are layers. The names inside a loop's gradient repeat the path of the loop."""
    path: list[str] = []
    follows_layer = False
    for scope in scopes:
        is_layer = scope in layer_names or _remove_suffix(scope) in layer_names
        if path[:1] == [scope] and not follows_layer:
            path.clear()
        if is_layer:
            path.append(scope)
        follows_layer = is_layer
    return "/".join(path)


def _find_named_scope(scopes: list[str], candidates: Collection[str]) -> str:
    for scope in map(_remove_suffix, scopes):
        if scope in candidates:
            return scope
    return UNSCOPED


def _get_named_scopes(op_names: Iterable[str]) -> set[str]:
    """Returns the name scopes in `op_names` that TensorFlow did not add itself."""
    scopes = {_remove_suffix(scope) for name in op_names for scope in name.split("/")[:-1]}
    return scopes - _STRUCTURAL_SCOPES - _GRADIENT_SCOPES


def _remove_suffix(scope: str) -> str:
    """Removes the number with which TensorFlow makes a repeated scope unique, as in "dense_1"."""
    return re.sub(r"_\d+$", "", scope)


def _sort_times(times: Mapping[str, ScopeTime]) -> dict[str, ScopeTime]:
    return dict(sorted(times.items(), key=lambda item: -item[1].total))
