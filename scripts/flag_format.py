"""Formats the flags that messages suggest, so that they can be pasted into a shell."""

import csv
import io
import shlex


def format_flag(name: str, value: object) -> str:
    """Returns `--name=value`, quoted for a POSIX shell. A list is written as absl parses one, as CSV."""
    text = str(value)
    if isinstance(value, list):
        stream = io.StringIO()
        csv.writer(stream, lineterminator="").writerow(value)
        text = stream.getvalue()
    if text:
        text = shlex.quote(text)
    return f"--{name}={text}"


def format_column_remedy(flag_name: str, column_name: str) -> str:
    """Returns the clause that offers `flag_name` or --ignore for a column that cannot be read."""
    override = format_flag(flag_name, [column_name])
    ignore = format_flag("ignore", [column_name])
    return f"give {override} or {ignore} for this column"
