"""A Matplotlib figure that a notebook displays without `pyplot`."""

import io

from matplotlib.figure import Figure


class NotebookFigure(Figure):
    """IPython renders a plain `Figure` only after `pyplot` has activated its inline backend."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()
