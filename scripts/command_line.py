"""Runs a command of `fusetape` or of a user's script: its flags, help, error messages and exit status."""

import abc
import contextlib
import importlib
import io
import logging
import os
import sys
import sysconfig
import textwrap
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from absl import flags

from fusetape.scripts import flag_files

HELP_ARGUMENTS = frozenset({"--help", "-h", "--helpfull"})
HELP_WIDTH = 100

_EXIT_SUCCESS = 0
_EXIT_FAILURE = 1
_EXIT_USAGE_ERROR = 2
_EXIT_INTERRUPTED = 130
_EXIT_BROKEN_PIPE = 141  # as a shell reports SIGPIPE
# The library's errors about checkpoints name arguments for which a command has flags.
_FLAGS_BY_ARGUMENT = {
    "`allow_changes=True`": "--allow_changes",
    "`allow_changes`": "--allow_changes",
    "`checkpoint_dir`": "--out",
}
_PACKAGE_NAMES = ("kernels", "layers", "loops", "scripts")


class Application(abc.ABC):
    """A program with commands, each of which has the flags --debug and --compile_cache.

    Attributes:
        name: The name of the program in help texts.
        commands: The description of each command, by name.
        silences_tensorflow: Whether TensorFlow's logs are hidden unless --debug is passed.
        runs_user_code: Whether an error may come from the user's code, and then needs its traceback.
    """

    name: str
    commands: Mapping[str, str]
    silences_tensorflow = False
    runs_user_code = False

    @abc.abstractmethod
    def define_flags(self, command: str, arguments: Sequence[str]) -> flags.FlagValues:
        """Returns the unparsed flags of `command`. Which flags exist may depend on `arguments`."""

    @abc.abstractmethod
    def run_command(self, command: str, flag_values: flags.FlagValues) -> None:
        """Runs `command` with its parsed flags."""

    def parse_flags(self, command: str, arguments: Sequence[str], flag_values: flags.FlagValues) -> None:
        """Parses `arguments` into `flag_values`, and rejects positional arguments."""
        positional_arguments = flag_values([f"{self.name} {command}", *arguments])[1:]
        if positional_arguments:
            raise flags.Error(
                f"Unexpected argument {positional_arguments[0]!r}. Write flags as --name=value."
            )

    def format_usage(self) -> str:
        """Returns the output of --help without a command."""
        lines = [f"Usage: {self.name} COMMAND [--flag=value ...]", ""]
        lines += [f"  {name:9} {description}" for name, description in self.commands.items()]
        lines += ["", f"For a command's flags: {self.name} COMMAND --help"]
        return "\n".join(lines)

    def format_help(self, command: str, flag_values: flags.FlagValues) -> str:
        """Returns the output of `COMMAND --help`."""
        entries = [
            (_format_flag_with_default(flag), flag.help) for flag in flag_files.list_flags(flag_values)
        ]
        entries.append(("--flagfile", "A file of additional flags, one per line."))
        lines = [f"Usage: {self.name} {command} [--flag=value ...]", self.commands[command], ""]
        for flag, description in entries:
            indent = f"  {flag:24} "
            lines.append(
                textwrap.fill(description, HELP_WIDTH, initial_indent=indent, subsequent_indent=" " * 27)
            )
        return "\n".join(lines)


def run_application(application: Application, arguments: Sequence[str], owns_process: bool) -> int:
    """Runs a command. An error in the flags, the data or the file system is printed as one line.

    Args:
        application: The program that defines the commands.
        arguments: The command's name, followed by its flags.
        owns_process: Whether process-wide settings may be changed: TensorFlow's logs, the compile cache, and
            the standard streams after a reader has closed them.

    Returns:
        The exit status: 0 on success, 1 on failure, 2 for invalid flags, 130 if interrupted, and 141 if the
        output is a closed pipe.
    """
    # The console's encoding may not cover the characters of a column name.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        status = _dispatch_command(application, arguments, owns_process)
        sys.stdout.flush()
    except BrokenPipeError:
        if owns_process:  # otherwise Python's flush at exit would print the same error
            for stream in (sys.stdout, sys.stderr):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return _EXIT_BROKEN_PIPE
    return status


def _dispatch_command(application: Application, arguments: Sequence[str], owns_process: bool) -> int:
    if not arguments or arguments[0] in (*HELP_ARGUMENTS, "help"):
        print(application.format_usage())
        return _EXIT_SUCCESS
    command, *arguments = arguments
    if command not in application.commands:
        _print_error(f"Unknown command {command!r}. The commands are {', '.join(application.commands)}.")
        return _EXIT_USAGE_ERROR

    is_debug = False
    error_status = _EXIT_USAGE_ERROR
    try:
        expanded_arguments = flag_files.expand_flag_files(arguments)
        is_debug = flag_files.peek_flag(expanded_arguments, "debug", is_boolean=True)
        # This precedes `define_flags`, which imports TensorFlow if it imports a user's model.
        if owns_process and application.silences_tensorflow and not is_debug:
            _silence_tensorflow()
        flag_values = application.define_flags(command, arguments)
        if HELP_ARGUMENTS.intersection(arguments):
            print(application.format_help(command, flag_values))
            return _EXIT_SUCCESS
        application.parse_flags(command, expanded_arguments, flag_values)

        error_status = _EXIT_FAILURE
        with _show_library_notices():
            if owns_process and flag_values.compile_cache and sys.platform == "linux":
                importlib.import_module("fusetape.loops").enable_compile_cache()
            application.run_command(command, flag_values)
    except KeyboardInterrupt:
        message = "Interrupted."
        if command == "train":
            message += " The same command resumes the run."
        _print_error(message)
        return _EXIT_INTERRUPTED
    except BrokenPipeError:
        raise
    except Exception as error:
        if is_debug or not _is_user_error(error) or (application.runs_user_code and _has_user_frame(error)):
            raise
        _print_error(error)
        return error_status
    return _EXIT_SUCCESS


def _format_flag_with_default(flag: "flags.Flag[Any]") -> str:
    if flag.default in (None, []):
        return f"--{flag.name}"
    unquoted_default = str(flag.default_as_str)[1:-1]
    return f"--{flag.name}={unquoted_default}"


def _has_user_frame(error: Exception) -> bool:
    """Returns whether the traceback passes through a file outside fusetape, Python and installed packages."""
    library_directories = [Path(__file__).resolve().parents[1] / name for name in _PACKAGE_NAMES]
    library_directories.append(Path(sysconfig.get_path("stdlib")).resolve())
    for frame, _ in traceback.walk_tb(error.__traceback__):
        path = Path(frame.f_code.co_filename).resolve()
        is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        if path.is_file() and not (is_installed or any(map(path.is_relative_to, library_directories))):
            return True
    return False


def _is_user_error(error: Exception) -> bool:
    """Returns whether `error` comes from the input or the environment, and so needs no traceback."""
    if isinstance(error, flags.Error | ValueError | OSError | MemoryError):
        return True
    # TensorFlow reports a full disk, among other things, as an OpError.
    tensorflow = sys.modules.get("tensorflow")
    return tensorflow is not None and isinstance(error, tensorflow.errors.OpError)


def _print_error(error: Exception | str) -> None:
    """Prints `error` to stderr as a single line."""
    if isinstance(error, OSError) and error.filename:
        message = f"{error.filename}: {error.strerror}."
    else:
        message = str(error) or "Out of memory."  # a MemoryError has no message
    for argument, flag in _FLAGS_BY_ARGUMENT.items():
        message = message.replace(argument, flag)
    print("fusetape:", *message.split(), file=sys.stderr)


@contextlib.contextmanager
def _show_library_notices() -> Iterator[None]:
    """Prints the warnings of the loggers under "fusetape" to stderr, as `fusetape: <message>`."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setLevel(logging.WARNING)
    handler.setFormatter(logging.Formatter("fusetape: %(message)s"))
    logger = logging.getLogger("fusetape")
    previous_propagate = logger.propagate
    logger.addHandler(handler)
    # absl installs a root handler, which would print each record again with its own prefix.
    logger.propagate = False
    try:
        yield
    finally:
        logger.propagate = previous_propagate
        logger.removeHandler(handler)


def _silence_tensorflow() -> None:
    """Hides the logs and warnings of TensorFlow and other dependencies. Call it before importing them."""
    # TensorFlow's C++ code writes to file descriptor 2 before any setting applies, so that descriptor is
    # redirected to the null device, and Python's stderr moves to a duplicate.
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    # TensorFlow and absl add handlers only if the root logger has none. Their loggers set their own levels,
    # so the threshold is on the handler. `logging.disable` would hide fusetape's notices as well.
    root_handler = logging.StreamHandler(sys.stderr)
    root_handler.setLevel(logging.ERROR)
    logging.basicConfig(handlers=[root_handler])
    warnings.filterwarnings("ignore", module="(tensorflow|keras|matplotlib).*")
    warnings.formatwarning = lambda message, *_, **__: f"fusetape: {message}\n"
    os.environ["KERAS_BACKEND"] = "tensorflow"
