"""Shows a run's progress on stderr: a bar on a terminal, and rate-limited lines in a log."""

import sys
import time
from typing import Self

from tqdm import tqdm

from fusetape.loops.data.run_state import Logs

_MIN_LINE_INTERVAL_SECONDS = 10
_BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"


class Progress:
    """A context manager that displays progress. On exit, it prints the last line that was held back.

    Args:
        epoch_count: The total number of epochs.
        verbose: 0 for no output, 1 for a progress bar, 2 for a line after every epoch.
        initial_epoch: The number of epochs that a resumed run has already completed.
    """

    def __init__(self, epoch_count: int, verbose: int, initial_epoch: int = 0) -> None:
        self._epoch_count = epoch_count
        self._verbose = verbose
        self._bar = None
        if verbose == 1 and sys.stderr.isatty():
            self._bar = tqdm(total=epoch_count, initial=initial_epoch, bar_format=_BAR_FORMAT)
        self._summary = ""
        self._pending_line = ""
        self._last_print_time = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
        self._print_pending_line()

    def show_progress(self, label: str, completed_epochs: float, epoch_logs: Logs | None) -> None:
        """Updates the display.

        Args:
            label: The position in the run, such as "Epoch 2/10".
            completed_epochs: The number of epochs so far, with the fraction of the current one.
            epoch_logs: The logs of the epoch that just ended, or None within an epoch.
        """
        if not self._verbose:
            return
        if epoch_logs is not None:
            scalars = {name: value for name, value in epoch_logs.items() if isinstance(value, float)}
            self._summary = ", ".join(f"{name} {value:.4g}" for name, value in scalars.items())
        if self._bar is not None:
            self._bar.set_description_str(label, refresh=False)
            self._bar.set_postfix_str(self._summary, refresh=False)
            self._bar.update(min(self._epoch_count, completed_epochs) - self._bar.n)
        elif epoch_logs is not None:
            self._pending_line = f"{label}: {self._summary}"
            if self._verbose == 2 or time.monotonic() - self._last_print_time > _MIN_LINE_INTERVAL_SECONDS:
                self._print_pending_line()

    def _print_pending_line(self) -> None:
        if self._pending_line:
            print(self._pending_line, file=sys.stderr, flush=True)
        self._pending_line = ""
        self._last_print_time = time.monotonic()
