"""Learning curves."""

from fusetape import loops


def test_plot_history_returns_figure_that_notebook_renders():
    figure = loops.plot_history({"loss": [0.9, 0.5], "val_loss": [1.0, 0.7]})
    (axes,) = figure.axes
    assert [list(line.get_ydata()) for line in axes.lines] == [[0.9, 0.5], [1.0, 0.7]]
    assert figure._repr_png_().startswith(b"\x89PNG")
