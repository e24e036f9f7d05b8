"""Names the variables of a run, and matches them with those in a checkpoint."""

import collections
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from fusetape.layers.introspection import object_graph, tracking
from fusetape.layers.introspection.fingerprints import compute_fingerprint
from fusetape.layers.introspection.keras_versions import get_variables
from fusetape.layers.saving import checkpoint_keys as keys
from fusetape.loops.checkpoints.differences import Difference
from fusetape.loops.engine.program import Program
from fusetape.loops.engine.variables import get_local_variables, get_state_variables

# A run cannot resume if it would lose a saved variable of these groups.
_REQUIRED_GROUPS = (keys.WEIGHTS_GROUP, keys.STATE_GROUP)


class VariableEntry(NamedTuple):
    """The description of one variable. A checkpoint stores the fields in this order.

    Attributes:
        group: The role of the variable. Variables are matched within their group.
        name: An attribute path that is equal in every process, or "" if only the order identifies it.
        spec: The dtype and the shape.
    """

    group: str
    name: str
    spec: str


class VariableMatch(NamedTuple):
    """The result of matching a run's variables with a checkpoint's.

    Attributes:
        saved_indices: By the index of each variable that is restored, the index of its saved array.
        differences: The groups that differ, other than that of the metrics.
    """

    saved_indices: dict[int, int]
    differences: list[Difference]


def format_spec(variable: tracking.Variable) -> str:
    """Returns the dtype and shape of a variable or array, such as "float32[6, 4]"."""
    return f"{tf.as_dtype(variable.dtype).name}{list(variable.shape)}"


def get_models(state: object) -> dict[str, tracking.Module | tracking.Variable]:
    """Returns the modules and the bare variables in `state`, by label."""
    return _label_leaves(state, lambda leaf: tracking.is_module(leaf) or tracking.is_variable(leaf))


def has_dict_key(label: str) -> bool:
    """Returns whether `label` identifies a model by a dict key, and not only by its position."""
    return not label.isdigit()


def get_named_weights(model: tracking.Module | tracking.Variable) -> dict[str, tracking.Variable]:
    """Returns the weights of `model` by attribute path, such as ".layers[0].kernel", or a variable under "".

    The names of the variables would not do: Keras numbers them by the layers that the process has created.
    """
    if tracking.is_variable(model):
        return {"": model}
    paths = _find_variable_paths({"": model})
    named_weights = {}
    for index, weight in enumerate(tracking.get_weights(model)):
        path = paths.get(id(tracking.get_tf_variable(weight)), f"weights[{index}]")
        named_weights[f".{path.removeprefix('.')}"] = weight
    return named_weights


def describe_variables(program: Program, roots: Mapping[str, object]) -> list[VariableEntry]:
    """Returns an entry for each of `program.get_variables()`. `roots` are the objects that its step reads."""
    variables = program.get_variables()
    labels = {id(variables[0]): (keys.SEED_GROUP, "")}
    for group, name, variable in _iter_labelled_variables(program):
        for local_variable in get_local_variables([variable]):
            labels.setdefault(id(local_variable), (group, name))
    paths = _find_variable_paths(roots)
    entries = []
    for variable in variables:
        group = keys.WEIGHTS_GROUP if variable.trainable else keys.OTHER_GROUP
        label = labels.get(id(variable), (group, paths.get(id(variable), "")))
        entries.append(VariableEntry(*label, format_spec(variable)))
    return entries


def match_variables(saved: Sequence[VariableEntry], current: Sequence[VariableEntry]) -> VariableMatch:
    """Matches the variables of each group by name, or else by order if all their specs are equal."""
    saved_indices = {}
    differences = []
    for group in dict.fromkeys(entry.group for entry in (*current, *saved)):
        saved_group = {index: entry for index, entry in enumerate(saved) if entry.group == group}
        current_group = {index: entry for index, entry in enumerate(current) if entry.group == group}
        group_indices = _match_by_name(saved_group, current_group)
        if len(group_indices) == len(saved_group) == len(current_group):
            saved_indices.update(group_indices)
        elif _get_specs(saved_group.values()) == _get_specs(current_group.values()):
            saved_indices.update(zip(current_group, saved_group, strict=True))
        elif group != keys.METRICS_GROUP:
            saved_indices.update(group_indices)
            dropped = [entry for index, entry in saved_group.items() if index not in group_indices.values()]
            added = [entry for index, entry in current_group.items() if index not in group_indices]
            differences.append(_create_group_difference(group, dropped, added))
    return VariableMatch(saved_indices, differences)


def has_same_weight_order(layout: Sequence[VariableEntry], match: VariableMatch) -> bool:
    """Returns whether each weight and bare variable in `layout` was saved, in the same order."""
    indices = [index for index, entry in enumerate(layout) if entry.group in _REQUIRED_GROUPS]
    if not match.saved_indices.keys() >= set(indices):
        return False
    saved_indices = [match.saved_indices[index] for index in indices]
    return saved_indices == sorted(saved_indices)


def match_unnamed_variables(
    saved_specs: Sequence[str], current: Sequence[VariableEntry], state: object
) -> VariableMatch:
    """As `match_variables`, for a checkpoint that has only specs. Only the metrics' variables may differ.

    The seed stream and the variables of `state` come first, in the same order in both runs. The others must
    be identifiable by their specs.
    """
    current_specs = _get_specs(current)
    if list(saved_specs) == current_specs:
        return VariableMatch({index: index for index in range(len(current))}, [])
    mismatch = Difference(keys.VARIABLE_SPECS, list(saved_specs), current_specs, is_fatal=True)
    state_count = 1 + len(get_state_variables(state))
    if list(saved_specs[:state_count]) != current_specs[:state_count]:
        return VariableMatch({}, [mismatch])

    saved_indices = {index: index for index in range(state_count)}
    unmatched_indices = collections.defaultdict(list)
    for index, spec in enumerate(saved_specs[state_count:], state_count):
        unmatched_indices[spec].append(index)
    required_indices = collections.defaultdict(list)
    metric_specs: collections.Counter[str] = collections.Counter()
    for index, entry in enumerate(current[state_count:], state_count):
        if entry.group == keys.METRICS_GROUP:
            metric_specs[entry.spec] += 1
        else:
            required_indices[entry.spec].append(index)
    for spec, indices in required_indices.items():
        candidates = unmatched_indices.pop(spec, [])
        if len(candidates) != len(indices):
            return VariableMatch({}, [mismatch])
        saved_indices.update(zip(indices, candidates, strict=True))
    # A saved variable that no metric of this run explains may be part of the training state.
    if any(len(indices) > metric_specs[spec] for spec, indices in unmatched_indices.items()):
        difference = mismatch._replace(is_fatal=False, consequence="Unmatched saved values are dropped.")
        return VariableMatch(saved_indices, [difference])
    return VariableMatch(saved_indices, [])


def _iter_labelled_variables(program: Program) -> Iterator[tuple[str, str, tracking.Variable]]:
    """Yields the group and name of variables. If a variable recurs, its first label counts."""
    for variable in program.metric_variables:
        yield keys.METRICS_GROUP, "", variable
    for label, model in get_models(program.state).items():
        group = keys.STATE_GROUP if tracking.is_variable(model) else keys.WEIGHTS_GROUP
        for name, weight in get_named_weights(model).items():
            yield group, f"{keys.STATE}[{label}]{name}", weight
    optimizers = _label_leaves(program.state, lambda leaf: hasattr(leaf, "apply_gradients"))
    for label, optimizer in optimizers.items():
        inner_optimizer = getattr(optimizer, "inner_optimizer", optimizer)
        # In its own group, so that replacing it with a schedule keeps the slot variables.
        learning_rate = getattr(inner_optimizer, "_learning_rate", None)
        if tracking.is_variable(learning_rate):
            yield keys.format_learning_rate_group(label), "", learning_rate
        for variable in get_variables(optimizer):
            yield keys.format_optimizer_group(label, type(inner_optimizer).__name__), "", variable


def _label_leaves(state: object, predicate: Callable[[object], bool]) -> dict[str, Any]:
    """Returns the leaves that satisfy `predicate`, under labels such as "0", "1" and "'critic', 0".

    A label is the dict keys above a leaf, and its index among the selected leaves under those keys.
    """
    leaves_by_label = {}
    counts: collections.Counter[str] = collections.Counter()
    for prefix, leaf in _iter_keyed_leaves(state, ""):
        if predicate(leaf):
            leaves_by_label[f"{prefix}{counts[prefix]}"] = leaf
            counts[prefix] += 1
    return leaves_by_label


def _iter_keyed_leaves(value: object, prefix: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _iter_keyed_leaves(item, f"{prefix}{compute_fingerprint(key)}, ")
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iter_keyed_leaves(item, prefix)
    else:
        yield prefix, value


def _find_variable_paths(roots: Mapping[str, object]) -> dict[int, str]:
    """Returns the shortest attribute path to each variable under `roots`, by the id of its tf.Variable."""
    paths: dict[int, str] = {}
    for path, _, value in object_graph.walk_object_graph(roots, settings_only=True):
        if tracking.is_variable(value):
            # Some versions of Keras 3 store `kernel` as `_kernel`.
            name = object_graph.format_path(path).replace("._kernel", ".kernel")
            paths.setdefault(id(tracking.get_tf_variable(value)), name)
    return paths


def _match_by_name(
    saved: Mapping[int, VariableEntry], current: Mapping[int, VariableEntry]
) -> dict[int, int]:
    """Returns the saved index for each current index. The copies of a distributed variable share a name."""
    indices_by_entry = collections.defaultdict(list)
    for index, entry in saved.items():
        indices_by_entry[entry].append(index)
    saved_indices = {}
    for index, entry in current.items():
        if entry.name and indices_by_entry[entry]:
            saved_indices[index] = indices_by_entry[entry].pop(0)
    return saved_indices


def _create_group_difference(
    group: str, dropped: Sequence[VariableEntry], added: Sequence[VariableEntry]
) -> Difference:
    consequences = []
    if dropped:
        consequences.append("The saved values are dropped.")
    if added:
        consequences.append("The new variables keep their initial values.")
    is_fatal = bool(dropped) and group in _REQUIRED_GROUPS
    return Difference(group, _summarize(dropped), _summarize(added), is_fatal, " ".join(consequences))


def _summarize(entries: Sequence[VariableEntry]) -> str:
    if not entries:
        return "no counterpart"
    summary = f"{entries[0].name} {entries[0].spec}".strip()
    if len(entries) > 1:
        summary += f" and {len(entries) - 1} more"
    return summary


def _get_specs(entries: Iterable[VariableEntry]) -> list[str]:
    return [entry.spec for entry in entries]
