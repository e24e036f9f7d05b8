"""A table as it was read: named columns of raw cells, each with its location in the file."""

import dataclasses
import unicodedata
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusetape.scripts.readers.character_width import normalize_cell_width, normalize_width

MAX_COLUMNS = 20_000

_SAMPLE_SIZE = 256
_MAX_LISTED_NAMES = 30


@dataclasses.dataclass
class Column:
    """Cells as an Arrow array of strings or, from a typed file, of numbers."""

    name: str
    cells: Any
    locate_row: Callable[[int], str]  # returns a row's location, such as "houses.csv, line 12"
    original_cells: Any = None  # as in the file, if normalization changed `cells`

    @property
    def written_cells(self) -> Any:
        """The cells as they are in the file, for messages and for output."""
        if self.original_cells is None:
            return self.cells
        return self.original_cells

    def sample_cells(self) -> Any:
        """Returns a deterministic random sample of the cells, in their order."""
        sample_size = min(len(self.cells), _SAMPLE_SIZE)
        rows = np.random.default_rng(0).choice(len(self.cells), sample_size, replace=False)
        return self.cells.take(np.sort(rows))

    def create_cell_error(self, row: int, problem: str) -> ValueError:
        """Returns an error that names the line, the column and the cell, followed by `problem`."""
        cell = str(self.written_cells[row].as_py())[:60]
        return ValueError(f"{self.locate_row(row)}, column {self.name!r}: the cell {cell!r} {problem}")


@dataclasses.dataclass
class Table:
    """Columns of equal length.

    Attributes:
        columns: The columns, in the order of the file.
        notes: Lines for the report, such as which rows were skipped.
        separator: The separator of a text file. With semicolons, the point in 1.234 may group thousands.
        is_typed: Whether the file stores numbers as numbers, and not as they were displayed.
        row_mask: For each row below the header, whether it is in `columns`. None if no row can be skipped.
        encoding: The code page of a text file that is not Unicode.
    """

    columns: list[Column]
    notes: list[str] = dataclasses.field(default_factory=list)
    separator: str | None = None
    is_typed: bool = False
    row_mask: np.ndarray | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        self._columns_by_key: dict[str, list[Column]] = {}
        for column in self.columns:
            self._columns_by_key.setdefault(normalize_name(column.name), []).append(column)
        names = self.column_names
        if len(set(names)) < len(names):
            raise ValueError(f"Two columns are named {max(names, key=names.count)!r}. Rename one of them.")

    def __len__(self) -> int:
        return len(self.columns[0].cells)

    def __getitem__(self, name: str) -> Column:
        """Returns the column with this name, in any letter case and character width."""
        loose_matches = self._columns_by_key.get(normalize_name(name), [])
        matches = [column for column in loose_matches if column.name == name] or loose_matches
        if len(matches) != 1:
            raise create_missing_column_error(name, self.column_names)
        return matches[0]

    @property
    def column_names(self) -> list[str]:
        """The name of each column."""
        return [column.name for column in self.columns]

    def normalize_cells(self) -> None:
        """Converts the characters of every cell to their usual width."""
        for column in self.columns:
            normalized = normalize_cell_width(column.cells)
            if normalized is not column.cells:
                column.original_cells = column.cells
                column.cells = normalized


class ExpectedSchema(NamedTuple):
    """What is known of a table before it is read.

    Attributes:
        names: Column names that identify the header row.
        categories: The categories of training, as `normalize_name` returns them.
        get_headerless_names: Returns the names for a column count. None if the file has a header.
        separator: The separator of training, which a file without a header tries first.
        encoding: The code page of training.
        normalizes_width: Whether full-width characters in cells are converted.
    """

    names: Sequence[str]
    categories: Container[str] = ()
    get_headerless_names: Callable[[int], list[str]] | None = None
    separator: str | None = None
    encoding: str | None = None
    normalizes_width: bool = True


def generate_column_names(column_count: int) -> list[str]:
    """Returns the column names of a training file that has no header."""
    return [f"column_{number}" for number in range(1, column_count + 1)]


def normalize_text(text: str) -> str:
    """Returns `text` in Unicode's NFC, trimmed, and with one space for each run of whitespace."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def normalize_casefold(text: str) -> str:
    """Returns the case-folded result of `normalize_text`."""
    return normalize_text(text).casefold()


def normalize_name(name: str) -> str:
    """Returns the key by which column names match, which ignores letter case and character width."""
    return normalize_casefold(normalize_width(name))


def create_missing_column_error(name: str | None, column_names: Sequence[str]) -> ValueError:
    """Returns the error for a `name` that is not in `column_names`. None means that --target is unset."""
    problem = f"The table has no column {name!r}"
    if name is None:
        problem = "Name the column to predict with --target"
    listed_names = [repr(column_name[:40]) for column_name in column_names[:_MAX_LISTED_NAMES]]
    if len(column_names) > _MAX_LISTED_NAMES:
        listed_names.append("...")
    message = f"{problem}. Its columns are {', '.join(listed_names)}."
    letterless_count = sum(not any(map(str.isalpha, column_name)) for column_name in column_names)
    if 2 * letterless_count > len(column_names):
        message += " If it has no header, give --noheader, which names them column_1 and so on."
    return ValueError(message)


def check_column_count(count: int) -> None:
    """Raises ValueError if `count` exceeds `MAX_COLUMNS`."""
    if count > MAX_COLUMNS:
        raise ValueError(f"The table has {count:,} columns, and the limit is {MAX_COLUMNS:,}.")
