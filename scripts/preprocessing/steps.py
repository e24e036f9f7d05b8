"""Describes what the caller of an exported model must do to get the results of `fusetape predict`."""

from collections.abc import Sequence

from fusetape.scripts.preprocessing.array_features import ArrayFeatures
from fusetape.scripts.preprocessing.category_cells import ALIAS_STEPS, CategoryReader, find_codes
from fusetape.scripts.preprocessing.table_features import TableFeatures
from fusetape.scripts.preprocessing.targets import ClassificationTarget, RegressionTarget
from fusetape.scripts.preprocessing.versions import get_run_features

_CATEGORY_STEPS = (
    "Next come the `categories`, in order, one code each. Take the cell as text, with '' for an empty one. "
    "Trim it, replace each run of white space by one space, and normalize it to Unicode's NFC. If the "
    "column's list holds that text, the code is its position there, from 0. If not, loosen the text and look "
    "it up in the column's `spellings`. The code is -1 if it is in neither.",
    f"To loosen text: {ALIAS_STEPS}",
)
_WIDTH_STEP = (
    "Before any other step for a category, normalize each run of the characters U+FF00 to U+FFEF, which are "
    "full-width and half-width forms, to Unicode's NFKC. Leave other characters as they are."
)
_DATE_STEP = (
    "Last come the `dates`, in order, two numbers each: whole days since 1970-01-01, and seconds since "
    "midnight. Take a time with a zone in UTC. A date alone is at midnight, a month alone on its first day, "
    "and a time alone on 1970-01-01. Both are NaN if the cell is missing. Each column's entry is the order "
    "of day, month and year that its cells had in training, and whether they had zones. A year of two digits "
    "is from 1969 to 2039."
)


def describe_target_steps(target: ClassificationTarget | RegressionTarget) -> list[str]:
    """Returns the steps from the model's output to a prediction."""
    if isinstance(target, ClassificationTarget):
        return ["Output i is the probability of labels[i]. The answer is the likeliest label."]
    if target.mean == 0 and target.scale == 1:
        return ["The prediction is the output."]
    return ["The prediction is the output * scale + mean."]


def describe_feature_steps(
    features: TableFeatures | ArrayFeatures, missing_markers: Sequence[str] | None, version: int
) -> list[str]:
    """Returns the steps from a raw row to the model's input. `missing_markers` is the value of --missing."""
    missing_value = "0" if features.imputes_missing else "NaN"
    if isinstance(features, ArrayFeatures):
        formula = "(value - mean) / scale"
        if features.mean == 0 and features.scale == 1:
            formula = "the raw values"
        return [f"The model takes float32 rows of `shape`, as {formula}, or {missing_value} if missing."]

    steps = ["The model takes a float32 matrix, with a row for each row of the table."]
    if features.numbers:
        formula = "(value - mean) / scale in float64, from each one's [mean, scale]"
        if all(mean == 0 and scale == 1 for mean, scale in features.numbers.values()):
            formula = "raw values"
        if missing_markers:
            missing_value += ", as is a number that is listed under `missing`"
        steps.append(
            f"First come the `numbers`, in order, as {formula}. A missing one is {missing_value}. Numbers "
            "are in the `unit` that `formats` gives, if any. Where it says `percent`, 50% is 50."
        )
    if features.categories:
        if get_run_features(version).normalizes_width:
            steps.append(_WIDTH_STEP)
        steps.extend(_CATEGORY_STEPS)
    if features.dates:
        steps.append(_DATE_STEP)
    return steps


def get_alias_codes(
    features: TableFeatures, missing_markers: Sequence[str] | None
) -> dict[str, dict[str, int]]:
    """Returns, for each categorical column, the code of each alias of a category."""
    reader = CategoryReader(missing_markers)
    codes_by_column = {}
    for name, vocabulary in features.categories.items():
        aliases = reader.get_aliases(vocabulary)
        codes = find_codes(vocabulary, list(aliases.values())).tolist()
        pairs = sorted(zip(aliases, codes, strict=True))
        codes_by_column[name] = {alias: code for alias, code in pairs if code >= 0}
    return codes_by_column
