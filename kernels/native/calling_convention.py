"""The operands that every native call has beside the op's own, and the messages of its error codes.

The last argument is an int64 scalar that selects one of the modes below. The last result is an int64 error
code, which is 0 after a call that succeeded or was skipped.
"""

import threading

RAISE_MODE = 0  # a failure aborts the XLA program with an error
REPORT_MODE = 1  # a failure only sets the error code
SKIP_MODE = 2  # the outputs are zeros, and the kernel does not run

_messages: list[str] = []
_lock = threading.Lock()


def encode_error(message: str) -> int:
    """Returns the error code for `message`."""
    with _lock:
        if message not in _messages:
            _messages.append(message)
        return _messages.index(message) + 1


def decode_error(code: float) -> str:
    """Returns the message for a nonzero error code."""
    return _messages[int(code) - 1]
