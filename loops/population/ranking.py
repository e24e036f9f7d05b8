"""Ranks the members by a score, and formats the ranking as a table."""

import io
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import rich.box
import rich.console
import rich.table

from fusetape.layers.introspection import tracking
from fusetape.layers.introspection.keras_versions import is_optimizer_v2
from fusetape.loops.callbacks import Callback, EarlyStopping, get_monitor_sign
from fusetape.loops.trainer.hyperparameters import find_hyperparameters
from fusetape.loops.trainer.trainer import Trainer

Row = dict[str, object]


def rank_members(
    trainers: Sequence[Trainer],
    callbacks: Sequence[Sequence[Callback]],
    failures: Mapping[int, str],
    by: str | None,
    mode: str,
) -> list[Row]:
    """Implements `Population.ranking`."""
    final_logs = list(map(_get_final_logs, trainers, callbacks))
    names = _merge_keys(final_logs)
    if not by:
        by = "val_loss" if "val_loss" in names else "loss"
    if by not in names:
        reason = f"They report only {', '.join(names)}" if names else "They have not been trained"
        raise ValueError(f"The members cannot be ranked by {by!r}. {reason}.")
    for index in failures:
        # The last successful epoch must not give a good rank to hyperparameters that later diverged.
        logs = final_logs[index]
        final_logs[index] = dict.fromkeys(logs or names, np.nan) | {"epoch": logs.get("epoch", 0)}
    sign = get_monitor_sign(by, mode, trainers[0].metric_collection.metrics)
    scores = np.nan_to_num([sign * logs.get(by, np.nan) for logs in final_logs], nan=np.inf)
    hyperparameter_columns = _get_varying_hyperparameters(trainers)
    rows = []
    for index in sorted(range(len(trainers)), key=lambda index: (index in failures, scores[index])):
        row: Row = {"member": index}
        row.update({name: values[index] for name, values in hyperparameter_columns.items()})
        row.update(final_logs[index])
        if index in failures:
            row["failure"] = failures[index]
        rows.append(row)
    return rows


def format_table(rows: Sequence[Row]) -> str:
    """Returns `rows` as a plain-text table, with a column for each key."""
    column_names = _merge_keys(rows)
    table = rich.table.Table(*column_names, box=rich.box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*(_format_cell(row.get(name)) for name in column_names))
    buffer = io.StringIO()
    rich.console.Console(file=buffer, width=1000, markup=False, emoji=False).print(table)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def _format_cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.4g}"
    return str(value)


def _merge_keys(mappings: Iterable[Mapping[str, object]]) -> list[str]:
    """Returns the distinct keys of `mappings`, in order of first occurrence."""
    return list(dict.fromkeys(key for mapping in mappings for key in mapping))


def _get_final_logs(trainer: Trainer, callbacks: Sequence[Callback]) -> dict[str, float]:
    """Returns the number and the scalars of the epoch whose weights the member has, or {} if it has none."""
    best_epoch = None
    for callback in callbacks:
        if isinstance(callback, EarlyStopping) and callback.restore_best_weights:
            best_epoch = callback.best_epoch
    epoch = best_epoch or len(trainer.history.get("loss", ()))
    if not epoch:
        return {}
    scalars = {name: values[epoch - 1] for name, values in trainer.history.items() if np.ndim(values) == 1}
    return {"epoch": epoch, **scalars}


def _get_hyperparameters(trainer: Trainer) -> dict[str, float]:
    """Returns the hyperparameters that may differ within a group, by attribute path."""
    optimizer = trainer.optimizer
    if is_optimizer_v2(optimizer):
        learning_rate = optimizer.learning_rate
    else:
        # The public property would evaluate a schedule.
        learning_rate = getattr(optimizer, "_learning_rate", None)
    values = {}
    if learning_rate is not None and tracking.is_variable(learning_rate):
        values["optimizer.learning_rate"] = float(learning_rate.numpy())
    for path, ref in find_hyperparameters(trainer.model, optimizer).items():
        values[path] = ref.value
    return values


def _get_varying_hyperparameters(trainers: Sequence[Trainer]) -> dict[str, tuple[float | None, ...]]:
    """Returns each member's value of the hyperparameters that differ between members, by column name.

    A column is named after its attribute, or after the full path if that is ambiguous. Attributes with the
    same name and values, such as the rates of several Dropout layers, share a column.
    """
    member_values = [_get_hyperparameters(trainer) for trainer in trainers]
    paths: dict[tuple[str, tuple[float | None, ...]], str] = {}
    for path in _merge_keys(member_values):
        values = tuple(hyperparameters.get(path) for hyperparameters in member_values)
        if len(set(values)) > 1:
            attribute = path.rpartition(".")[2]
            name = "dropout" if attribute == "rate" else attribute
            paths.setdefault((name, values), path)
    names = [name for name, _ in paths]
    columns = {}
    for (name, values), path in paths.items():
        column_name = name if names.count(name) == 1 else path
        columns[column_name] = values
    return columns
