"""Writes, reads and compares absl flag files, which are UTF-8 on every platform."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from absl import flags

from fusetape.scripts import run_format
from fusetape.scripts.flag_format import format_flag
from fusetape.scripts.run_format import CHECKSUM_PREFIX, MODEL_PREFIX, SCRIPT_PREFIX, UNSET_FLAG_TEMPLATE

# The keys under which `find_differences` reports the first line of a flag file. No flag has such a name.
CHECKSUM_KEY = "data checksum"
SCRIPT_KEY = "script name"

# These apply to one invocation, so a stored flag file must not repeat them.
_TRANSIENT_FLAGS = {"overwrite", "allow_changes", "compile_cache", "debug"}
# These do not affect the trained model.
_UNCOMPARED_FLAGS = {*_TRANSIENT_FLAGS, "out", "tensorboard"}


def list_flags(flag_values: flags.FlagValues) -> list["flags.Flag[Any]"]:
    """Returns each flag once, although `flag_values` also lists a flag under its short name."""
    return [flag_values[name] for name in flag_values if flag_values[name].name == name]


def peek_flag(arguments: Sequence[str], name: str, is_boolean: bool = False) -> Any:
    """Returns the value of one flag in `arguments`, or None, without knowing the other flags."""
    flag_values = flags.FlagValues()
    flag_values.set_gnu_getopt(True)
    define_flag = flags.DEFINE_bool if is_boolean else flags.DEFINE_string
    define_flag(name, None, "", flag_values=flag_values)
    flag_values(["", *arguments], known_only=True)
    return flag_values[name].value


def serialize_flags(flag_values: flags.FlagValues, data_checksum: str) -> str:
    """Returns a flag file with `data_checksum` in its first line, and then every flag of `fusetape train`."""
    lines = [CHECKSUM_PREFIX + data_checksum, *_serialize_values(flag_values, {"data", "model"})]
    if flag_values.model is not None:
        lines.append(MODEL_PREFIX + flag_values.model.spec)
    if flag_values.data is not None:
        data_path = Path(flag_values.data).expanduser()
        if data_path.is_file() or data_path.is_dir():  # a pipe has no stable absolute path
            data_path = data_path.resolve()
        lines.append(f"--data={data_path}")
    return "\n".join(lines) + "\n"


def serialize_script_flags(flag_values: flags.FlagValues, script_name: str) -> str:
    """Returns a flag file with `script_name` in its first line, and then every flag of its train command."""
    return "\n".join([SCRIPT_PREFIX + script_name, *_serialize_values(flag_values, set())]) + "\n"


def _serialize_values(flag_values: flags.FlagValues, excluded_names: set[str]) -> list[str]:
    lines = []
    for flag in sorted(list_flags(flag_values), key=lambda flag: flag.name):
        if flag.name in _TRANSIENT_FLAGS | excluded_names:
            continue
        text = flag.serialize() or "# " + UNSET_FLAG_TEMPLATE.format(name=flag.name)
        if isinstance(flag.value, bool) and flag.name.startswith("no"):  # --noise would read as "not ise"
            text = f"--{flag.name}={str(flag.value).lower()}"
        # A flag that may be repeated has a line for each value.
        if not all(line.startswith(f"--{flag.name}=") for line in text.split("\n")[1:]):
            raise ValueError(f"The value of --{flag.name} has a line break, which a flag file cannot store.")
        lines.append(text)
    return lines


def get_flag_name(line: str) -> str | None:
    """Returns the name in --name=value, --name, --noname or `UNSET_FLAG_TEMPLATE`, or None for other text."""
    if not line.startswith("--"):
        return None
    name, separator, _ = line[2:].replace(" ", "=").partition("=")
    return name if separator else name.removeprefix("no")


def find_comment(lines: Sequence[str], prefix: str) -> str | None:
    """Returns the rest of the first line that starts with `prefix`, or None."""
    return next((line.removeprefix(prefix) for line in lines if line.startswith(prefix)), None)


def read_lines(path: Path) -> list[str]:
    """Returns the non-empty lines of a flag file, stripped of whitespace unless it is a run's record."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeError:
        raise ValueError(f"The flag file {path} is not UTF-8. Save it in that encoding.") from None
    lines = [line for line in text.split("\n") if line.strip()]
    if path.name == run_format.FLAGS_RECORD_FILE:
        return lines
    return [line.strip() for line in lines]


def is_generated_flag_file(path: Path) -> bool:
    """Returns whether `path` is a file that starts as a run's flag file does."""
    if not path.is_file():
        return False
    start = path.read_bytes()[:100]
    return any(prefix.encode() in start for prefix in (CHECKSUM_PREFIX, SCRIPT_PREFIX))


def expand_flag_files(arguments: Sequence[str]) -> list[str]:
    """Returns `arguments` with each --flagfile replaced by its content, recursively.

    absl does the same, but decodes the file in the locale's encoding.
    """
    return [argument for argument, _ in _iter_arguments(arguments) if not argument.startswith(MODEL_PREFIX)]


def find_builder_spec(arguments: Sequence[str]) -> str | None:
    """Returns the value of --model in `arguments` or their flag files, except for those of a run directory.

    Raises:
        ValueError: A flag file refers to a --model that the user did not pass.
    """
    user_arguments = []
    run_arguments = []
    for argument, paths in _iter_arguments(arguments):
        is_in_run = any(path.with_name(run_format.FLAGS_RECORD_FILE).exists() for path in paths)
        if is_in_run or argument.startswith(MODEL_PREFIX):
            run_arguments.append(argument.removeprefix("# "))
        else:
            user_arguments.append(argument)
    builder_spec: str | None = peek_flag(user_arguments, "model")
    stored_spec = peek_flag(run_arguments, "model")
    if builder_spec is None and stored_spec is not None:
        raise ValueError(describe_missing_builder("The run of this --flagfile", stored_spec))
    return builder_spec


def describe_missing_builder(subject: str, builder_spec: str) -> str:
    """Returns the error message for a run, named by `subject`, that is used without its --model."""
    return (
        f"{subject} was trained with {format_flag('model', builder_spec)}. "
        "A run directory never causes code to be imported, so pass --model again."
    )


def find_differences(stored_lines: Sequence[str], current_lines: Sequence[str]) -> dict[str, str]:
    """Describes each difference that affects training between two flag files, by flag name or key."""
    stored_settings = _parse_settings(stored_lines)
    current_settings = _parse_settings(current_lines)
    differences = {}
    # A flag that was added or removed after the run was stored counts as unset.
    for name in current_settings | stored_settings:
        unset_line = UNSET_FLAG_TEMPLATE.format(name=name)
        stored_line = stored_settings.get(name, unset_line)
        current_line = current_settings.get(name, unset_line)
        if stored_line == current_line:
            continue
        if name == CHECKSUM_KEY:
            differences[name] = "other data"
        elif name == SCRIPT_KEY:
            differences[name] = f"the script {stored_line}" if name in stored_settings else "no script"
        else:
            differences[name] = f"{_quote_line(stored_line)}, not {_quote_line(current_line)}"
    return differences


def _iter_arguments(
    arguments: Sequence[str], including_files: tuple[Path, ...] = ()
) -> Iterator[tuple[str, tuple[Path, ...]]]:
    """Yields each argument with the paths of the flag files that contain it, and `MODEL_PREFIX` comments."""
    remaining_arguments = iter(arguments)
    for argument in remaining_arguments:
        name, separator, value = argument.partition("=")
        if name not in ("--flagfile", "-flagfile"):
            yield argument, including_files
            continue
        if not separator:
            value = next(remaining_arguments, "")
        path = Path(value).expanduser()
        if path.resolve() in including_files:
            raise ValueError(f"The flag file {path} includes itself. Remove the cyclic --flagfile.")
        lines = read_lines(path)
        is_generated = bool(lines) and lines[0].startswith(CHECKSUM_PREFIX)
        lines = [
            line
            for line in lines
            if not line.startswith(("#", "//")) or (is_generated and line.startswith(MODEL_PREFIX))
        ]
        yield from _iter_arguments(lines, (*including_files, path.resolve()))


def _quote_line(line: str) -> str:
    name, separator, value = line.removeprefix("--").partition("=")
    if not separator or "\n" in line:
        return line
    return format_flag(name, value)


def _parse_settings(lines: Sequence[str]) -> dict[str, str]:
    """Maps the first line's key, and the name of each flag that affects training, to its lines."""
    settings = {}
    uncompared_names = set(_UNCOMPARED_FLAGS)
    for line in lines:
        if line.startswith(CHECKSUM_PREFIX):
            settings[CHECKSUM_KEY] = line
            uncompared_names.add("data")  # its checksum is compared instead of its path
        elif line.startswith(SCRIPT_PREFIX):
            settings[SCRIPT_KEY] = line.removeprefix(SCRIPT_PREFIX)
            uncompared_names.add("report_every")
        elif line.startswith(MODEL_PREFIX):  # the file's directory may change
            settings["model"] = f"--model={Path(line.removeprefix(MODEL_PREFIX)).name}"
        elif name := get_flag_name(line.removeprefix("# ")):
            previous_lines = [settings[name]] if name in settings else []
            settings[name] = "\n".join([*previous_lines, line.removeprefix("# ")])
    return {name: line for name, line in settings.items() if name not in uncompared_names}
