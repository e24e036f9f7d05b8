"""Writes text and CSV files atomically."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# Matches text that a spreadsheet would evaluate as a formula. A signed number is not one.
_FORMULA_PATTERN = re.compile(r"(?![+-]?\d+([.,]\d+)?$)[=+\-@\t\r＝＋－＠]")
_BYTE_ORDER_MARK = "\ufeff"


def write_text(path: Path, text: str) -> None:
    """Writes `text` to `path` as UTF-8, without translating newlines."""
    from fusetape.layers.saving.archive import write_atomically  # deferred, since it imports TensorFlow

    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, "utf-8", newline="")


def write_csv(path: Path, header: Sequence[str], columns: Sequence[Sequence[Any]]) -> None:
    """Writes `columns` below `header`, escaped so that a spreadsheet evaluates no cell as a formula."""
    stream = io.StringIO()
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(_escape_formulas(header))
    writer.writerows(map(_escape_formulas, zip(*columns, strict=True)))
    text = stream.getvalue()
    if not text.isascii():
        text = _BYTE_ORDER_MARK + text  # without it, Excel decodes UTF-8 in the locale's code page
    write_text(path, text)


def _escape_formulas(row: Sequence[Any]) -> list[Any]:
    """Prefixes an apostrophe to each cell that matches `_FORMULA_PATTERN`."""
    return [f"'{cell}" if isinstance(cell, str) and _FORMULA_PATTERN.match(cell) else cell for cell in row]
