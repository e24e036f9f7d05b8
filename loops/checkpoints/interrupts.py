"""Defers SIGINT and SIGTERM until the run can save a checkpoint."""

import signal
import threading
from typing import Any, NoReturn, Self


class DeferredInterrupts:
    """A context manager that records the first signal in `pending_signal`, and delivers a second at once.

    A signal that the process ignores stays ignored, as SIGINT is in a shell's background job.
    """

    def __init__(self) -> None:
        self.pending_signal: int | None = None
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(signal_number) != signal.SIG_IGN:
                    self._previous_handlers[signal_number] = signal.signal(signal_number, self._handle_signal)
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        for signal_number, handler in self._previous_handlers.items():
            # None stands for a handler that was not installed from Python, which cannot be reinstalled.
            signal.signal(signal_number, signal.SIG_DFL if handler is None else handler)
        if exception_type is None and self.pending_signal is not None:
            self.deliver_signal()

    def deliver_signal(self) -> NoReturn:
        """Calls the previous handler of the pending signal, and raises if that handler returns."""
        signal_number = self.pending_signal or signal.SIGINT
        handler = self._previous_handlers.get(signal_number)
        if callable(handler):
            handler(signal_number, None)
        if signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + signal_number)

    def _handle_signal(self, signal_number: int, _: object) -> None:
        is_second_signal = self.pending_signal is not None
        self.pending_signal = signal_number
        if is_second_signal:
            self.deliver_signal()
