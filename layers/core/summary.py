"""Formats the table that `Layer.summary` prints."""

import io
import math
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from fusetape.layers.introspection import tracking
from fusetape.layers.introspection.keras_versions import is_keras_layer
from fusetape.layers.introspection.tracking import Module


def format_summary(model: Module) -> str:
    """Returns a table with one row for each submodule of a built model, followed by the parameter counts."""
    table = Table("Layer", "Output shape", Column("Parameters", justify="right"), title=Text(model.name))
    modules = tracking.get_submodules(model) or [model]
    for row in _iter_rows(modules, indent="", ancestor_ids={id(model)}):
        table.add_row(*map(Text, row))
    buffer = io.StringIO()
    Console(file=buffer, width=100, force_jupyter=False).print(table)
    total_count = _count_parameters(tracking.get_weights(model))
    trainable_count = _count_parameters(tracking.get_trainable_weights(model))
    return f"{buffer.getvalue()}Total parameters: {total_count:,} ({trainable_count:,} trainable)"


def _iter_rows(modules: list[Any], indent: str, ancestor_ids: set[int]) -> Iterator[tuple[str, str, str]]:
    """Yields the label, output shapes and parameter count of each module, followed by its submodules'."""
    for module in modules:
        record = getattr(module, "_record", None)  # only fusetape layers record their output shapes
        shapes = getattr(record, "output_shape", None) or ["?"]
        label = f"{indent}{module.name} ({type(module).__name__})"
        parameter_count = _count_parameters(tracking.get_weights(module))
        yield label, ", ".join(map(str, shapes)), f"{parameter_count:,}"
        if not is_keras_layer(module):
            submodules = [child for child in tracking.get_submodules(module) if id(child) not in ancestor_ids]
            yield from _iter_rows(submodules, indent + "  ", ancestor_ids | {id(module)})


def _count_parameters(weights: list[Any]) -> int:
    return sum(math.prod(weight.shape) for weight in weights)
