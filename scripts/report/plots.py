"""Draws report.png: the learning curves, predictions against targets, and permutation importance."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fusetape.loops.plots import draw_curve, get_curve_names
from fusetape.scripts import run_format
from fusetape.scripts.preprocessing.targets import ClassificationTarget, RegressionTarget

_MAX_CLASSES = 25
_MAX_SCATTER_POINTS = 5000
_MAX_IMPORTANCE_BARS = 20
# In inches.
_CURVE_PANEL_WIDTH = 4.2
_RESULT_PANEL_WIDTH = 5.4
_FIGURE_HEIGHT = 4.8


def draw_report(
    path: Path,
    history: dict[str, list[float]],
    importance: dict[str, float],
    target: ClassificationTarget | RegressionTarget,
    actual: np.ndarray,
    predicted: np.ndarray,
    split_name: str,
) -> None:
    """Saves the report as a PNG file.

    Args:
        path: The file to write.
        history: The training history, with one panel for each metric.
        importance: The loss increase for each column, in descending order. If empty, its panel is omitted.
        target: Selects a confusion matrix or a scatter plot.
        actual: The class index or target value of each example.
        predicted: The predicted class index or value of each example.
        split_name: The split that the examples come from, such as "test".
    """
    curve_names = get_curve_names(history)
    widths = [_CURVE_PANEL_WIDTH] * len(curve_names) + [_RESULT_PANEL_WIDTH]
    if importance:
        widths.append(_RESULT_PANEL_WIDTH)
    figure = Figure(figsize=(sum(widths), _FIGURE_HEIGHT), layout="constrained")
    panels = list(figure.subplots(1, len(widths), width_ratios=widths))
    if importance:
        _draw_importance(panels.pop(), importance)
    *curve_panels, prediction_panel = panels
    for axes, name in zip(curve_panels, curve_names, strict=True):
        draw_curve(axes, history, name)

    if isinstance(target, ClassificationTarget):
        _draw_confusion_matrix(
            prediction_panel, target.labels, target.encode_values(actual), target.encode_values(predicted)
        )
    else:
        for axes in curve_panels:
            axes.set_ylabel("in standard deviations of the target")
        _draw_scatter_plot(prediction_panel, actual, predicted, target.mean)
    target_name = _choose_renderable_text(target.name[:40], "target")
    prediction_panel.set_title(f"{target_name}: {len(actual):,} {split_name} rows", parse_math=False)
    figure.savefig(path, format="png", dpi=120)


def _choose_renderable_text(text: str, fallback: str) -> str:
    """Returns `text` if the default font has a glyph for each of its characters, and `fallback` otherwise."""
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    if all(font.get_char_index(ord(character)) for character in text):
        return text
    return fallback


def _draw_scatter_plot(axes: Axes, actual: np.ndarray, predicted: np.ndarray, target_mean: float) -> None:
    stride = math.ceil(len(actual) / _MAX_SCATTER_POINTS)
    axes.scatter(actual[::stride], predicted[::stride], s=12, alpha=0.5, linewidths=0)
    axes.axline((target_mean, target_mean), slope=1, color="gray", linewidth=1)
    axes.set(xlabel="actual", ylabel="predicted")


def _draw_importance(axes: Axes, importance: dict[str, float]) -> None:
    names = list(importance)[:_MAX_IMPORTANCE_BARS]
    axes.barh(range(len(names)), [importance[name] for name in names])
    tick_labels = [
        _choose_renderable_text(name[:24], f"number {rank} in {run_format.METRICS_FILE}")
        for rank, name in enumerate(names, 1)
    ]
    axes.set_yticks(range(len(names)), tick_labels, parse_math=False)
    axes.set(
        title="which columns mattered", xlabel="rise in the loss when shuffled", ylim=(max(len(names), 6), -1)
    )


def _draw_confusion_matrix(axes: Axes, labels: list[str], actual: np.ndarray, predicted: np.ndarray) -> None:
    """Draws the `_MAX_CLASSES` most frequent classes. All others share one row and one column."""
    class_counts = np.bincount(actual, minlength=len(labels))
    shown_classes = np.sort(np.argsort(-class_counts, kind="stable")[:_MAX_CLASSES])
    names = [_choose_renderable_text(labels[index][:16], f"class {index + 1}") for index in shown_classes]
    if len(labels) > len(shown_classes):
        names.append("(others)")
    matrix_indices = np.full(len(labels), len(shown_classes))
    matrix_indices[shown_classes] = range(len(shown_classes))
    matrix = np.zeros((len(names), len(names)), int)
    np.add.at(matrix, (matrix_indices[actual], matrix_indices[predicted]), 1)

    axes.imshow(matrix, cmap="Blues", vmin=0)
    font_size = min(10, 80 / len(names))
    for row, column in np.argwhere(matrix):
        count = matrix[row, column]
        color = "white" if count > matrix.max() / 2 else "black"
        axes.text(column, row, count, ha="center", va="center", color=color, fontsize=font_size)
    rotation_options: dict[str, Any] = {}
    if max(map(len, names)) > 3:
        rotation_options = {"rotation": 45, "ha": "right"}
    tick_font_size = max(font_size, 6)
    axes.set_xticks(range(len(names)), names, parse_math=False, fontsize=tick_font_size, **rotation_options)
    axes.set_yticks(range(len(names)), names, parse_math=False, fontsize=tick_font_size)
    axes.set(xlabel="predicted", ylabel="actual")
