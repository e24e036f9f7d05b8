"""The case-folded markers of a missing value."""

from collections.abc import Sequence

from fusetape.scripts.readers.table import normalize_casefold

_SPREADSHEET_ERRORS = "#n/a #na #div/0! #value! #ref! #num! #name? #null! #nv #wert!".split()  # noqa: SIM905

TEXT_MARKERS = (
    "na",
    "n/a",
    "n.a.",
    "nan",
    "-nan",
    "null",
    "<na>",
    "\\n",
    "?",
    "#n/a n/a",
    *_SPREADSHEET_ERRORS,
)
# In a text column, the additional ones can be categories.
NUMBER_MARKERS = (*TEXT_MARKERS, "none", "nil", "missing", "unknown", "-", "--", "–", "—", ".", "..", "...")


def resolve_markers(
    defaults: Sequence[str], overrides: Sequence[str] | None, extras: Sequence[str] = ()
) -> list[str]:
    """Returns the markers in effect, which always include the empty cell.

    Args:
        defaults: `TEXT_MARKERS` or `NUMBER_MARKERS`.
        overrides: The value of --missing in training, which replaces `defaults` unless it is None.
        extras: The value of --missing for new data, which adds to the others.
    """
    markers = defaults if overrides is None else overrides
    return ["", *map(normalize_casefold, [*markers, *extras])]
