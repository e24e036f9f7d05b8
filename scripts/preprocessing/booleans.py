"""The spellings of true and false, which pandas, databases and spreadsheets each write differently."""

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

_PAIRS = (
    ("true", "false"),
    ("1", "0"),
    ("yes", "no"),
    ("t", "f"),
    ("y", "n"),
    ("wahr", "falsch"),
    ("vrai", "faux"),
    ("verdadero", "falso"),
    ("истина", "ложь"),
)


def get_boolean_aliases(keys: Mapping[str, str]) -> dict[str, str]:
    """Returns the category that each spelling of true and false means, or {} if the column is not boolean.

    Args:
        keys: A column's categories, except the missing one, by their case-folded text.
    """
    for true_text, false_text in _PAIRS:
        if true_text in keys and set(keys) <= {true_text, false_text}:
            aliases = {true_alias: keys[true_text] for true_alias, _ in _PAIRS}
            if false_text in keys:
                aliases |= {false_alias: keys[false_text] for _, false_alias in _PAIRS}
            return aliases
    return {}


def merge_boolean_keys(keys: list[str]) -> list[str]:
    """Returns `keys` with 1 and 0 as true and false, if they mix those four and have no others."""
    present = set(keys) - {""}
    if not (present <= {"true", "false", "1", "0"} and present & {"true", "false"}):
        return keys
    return [{"1": "true", "0": "false"}.get(key, key) for key in keys]


def replace_boolean_words(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Returns text cells with true as 1 and false as 0."""
    cells = pc.replace_substring_regex(cells, r"(?i)^\s*true\s*$", "1")
    return pc.replace_substring_regex(cells, r"(?i)^\s*false\s*$", "0")
