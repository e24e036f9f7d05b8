"""Plots learning curves. Matplotlib is slow to import, so only the functions that need it import it."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_DPI = 120
_MAX_MARKED_EPOCHS = 29
_LEGEND_ENTRIES_PER_PANEL_ROW = 12


def plot_history(
    history: Mapping[str, Sequence[Any]], path: str | os.PathLike[str] | None = None
) -> "Figure":
    """Plots learning curves, with one panel for each scalar and its validation curve.

    Args:
        history: The values of each epoch by name, as `Trainer.fit` and `Loop.run` return them.
        path: The image file to write, if any. Its extension selects the format, such as ".png" or ".svg".

    Returns:
        The Matplotlib figure, which a notebook displays if it is the value of a cell.

    Raises:
        ValueError: `history` has no scalar values.

    Example:
        >>> import os, tempfile
        >>> from fusetape import loops
        >>> history = {"loss": [0.9, 0.5, 0.3], "val_loss": [1.0, 0.7, 0.6]}
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     figure = loops.plot_history(history, os.path.join(directory, "curves.png"))
        ...     os.listdir(directory)
        ['curves.png']
    """
    from fusetape.loops.notebook_figure import NotebookFigure

    names = get_curve_names(history)
    if not names:
        raise ValueError("The history has no epochs to plot.")
    figure = NotebookFigure(figsize=(4.5 * len(names), 3.6), layout="constrained")
    (panels,) = figure.subplots(1, len(names), squeeze=False)
    for axes, name in zip(panels, names, strict=True):
        draw_curve(axes, history, name)
    if path is not None:
        figure.savefig(path, dpi=_DPI)
    return figure


def plot_histories(histories: Sequence[Mapping[str, Sequence[Any]]], path: str | os.PathLike[str]) -> None:
    """Saves an image with a curve for each history in each panel, and validation below training."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(name for history in histories for name in get_curve_names(history)))
    if not names:
        raise ValueError("The histories have no epochs to plot.")
    prefixes = [""]
    if any("val_loss" in history for history in histories):
        prefixes.append("val_")
    figure = Figure(figsize=(4.5 * len(names) + 1.5, 3.4 * len(prefixes)), layout="constrained")
    colors = colormaps["turbo"](np.linspace(0.05, 0.95, len(histories)))
    panel_rows = figure.subplots(len(prefixes), len(names), squeeze=False)
    for prefix, panels in zip(prefixes, panel_rows, strict=True):
        for name, axes in zip(names, panels, strict=True):
            curves = [history.get(prefix + name, []) for history in histories]
            for index, (values, color) in enumerate(zip(curves, colors, strict=True)):
                axes.plot(range(1, len(values) + 1), values, color=color, label=str(index), linewidth=1)
            if name == "loss" and all(value > 0 for values in curves for value in values):
                axes.set_yscale("log")  # on a linear scale, one diverged member would flatten the others
            _format_axes(axes, prefix + name)
    max_legend_rows = _LEGEND_ENTRIES_PER_PANEL_ROW * len(prefixes)
    figure.legend(
        handles=figure.axes[0].lines,
        title="member",
        loc="outside right upper",
        ncols=1 + len(histories) // (max_legend_rows + 1),
        fontsize="small",
    )
    figure.savefig(path, dpi=_DPI)


def get_curve_names(history: Mapping[str, Sequence[Any]]) -> list[str]:
    """Returns the distinct names of the scalars in a history, without the prefix "val_"."""
    names = [name for name, values in history.items() if np.ndim(values) == 1]
    return list(dict.fromkeys(name.removeprefix("val_") for name in names))


def draw_curve(axes: "Axes", history: Mapping[str, Sequence[Any]], name: str) -> None:
    """Draws the training and validation values of `name` against the epoch."""
    for key, label in ((name, "training"), (f"val_{name}", "validation")):
        values = list(history.get(key, ()))
        if values:
            marker = "." if len(values) <= _MAX_MARKED_EPOCHS else ""
            axes.plot(range(1, len(values) + 1), values, label=label, marker=marker)
    _format_axes(axes, name)
    axes.legend()


def _format_axes(axes: "Axes", title: str) -> None:
    axes.set_xlabel("epoch")
    axes.set_title(title, parse_math=False)
    axes.locator_params("x", integer=True)
    axes.grid(alpha=0.3)
