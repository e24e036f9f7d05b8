"""Plots the results of the `training` section."""

from pathlib import Path

from matplotlib.figure import Figure


def plot_relative_times(relative_times: dict[str, dict[str, float]], path: Path) -> None:
    """Saves one panel per workload. `relative_times[workload][implementation]` is relative to Trainer."""
    figure = Figure(figsize=(2.4 * len(relative_times) + 1, 2.8), layout="constrained")
    panels = figure.subplots(1, len(relative_times), sharey=True)
    for axes, (workload_name, times) in zip(panels, relative_times.items(), strict=True):
        colors = ["tab:blue" if name == "Trainer" else "darkgray" for name in times]
        bars = axes.barh(list(times), list(times.values()), color=colors)
        axes.bar_label(bars, fmt="%.2f", padding=2)
        axes.set(title=workload_name, xlim=(0, 1.2 * max(times.values())), xticks=[])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.suptitle("Training time relative to fusetape's Trainer (shorter is faster)")
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=100)
