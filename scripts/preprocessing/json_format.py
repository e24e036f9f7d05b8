"""The keys of preparation.json, and the conversion of each of its sections to and from JSON values.

Run directories and the callers of exported models depend on these strings, so they must never change.
"""

from typing import Any

from fusetape.scripts.preprocessing.array_features import ArrayFeatures
from fusetape.scripts.preprocessing.date_cells import DateFormat
from fusetape.scripts.preprocessing.number_cells import NumberFormat
from fusetape.scripts.preprocessing.steps import (
    describe_feature_steps,
    describe_target_steps,
    get_alias_codes,
)
from fusetape.scripts.preprocessing.table_features import TableFeatures
from fusetape.scripts.preprocessing.targets import ClassificationTarget, RegressionTarget

# The top level.
VERSION_KEY = "version"
FEATURES_KEY = "features"
TARGET_KEY = "target"
NUMBER_FORMATS_KEY = "formats"
MISSING_MARKERS_KEY = "missing"
COLUMN_NAMES_KEY = "columns"
HAS_HEADER_KEY = "has_header"
SEPARATOR_KEY = "separator"
ENCODING_KEY = "encoding"

# The type of the features and of the target.
_KIND_KEY = "kind"
_TABLE_KIND = "table"
_ARRAY_KIND = "array"
_CLASSIFICATION_KIND = "classes"
_REGRESSION_KIND = "quantity"

# Written for the callers of an exported model, and never read back.
_STEPS_KEY = "steps"
_ALIASES_KEY = "spellings"

# The features and the target.
_NUMBERS_KEY = "numbers"
_CATEGORIES_KEY = "categories"
_IDS_KEY = "ids"
_DATES_KEY = "dates"
_IMPUTES_MISSING_KEY = "fills_gaps"
_SHAPE_KEY = "shape"
_MEAN_KEY = "mean"
_SCALE_KEY = "scale"
_PEAK_KEY = "peak"
_IS_SIGNED_KEY = "signed"
_NAME_KEY = "name"
_CLASS_KEYS_KEY = "keys"
_LABELS_KEY = "labels"

# A number format.
_DECIMAL_MARK_KEY = "decimal"
_HAS_PERCENT_KEY = "percent"
_IS_TYPED_KEY = "typed"
_MAGNITUDE_RANGE_KEY = "sizes"
_IS_GROUPED_KEY = "grouped"
_USES_SEMICOLONS_KEY = "semicolons"
_UNIT_KEY = "unit"
_CURRENCY_KEY = "currency"

Section = dict[str, Any]


def encode_features(
    features: TableFeatures | ArrayFeatures, missing_markers: list[str] | None, version: int
) -> Section:
    """Returns the section of `features`, with the steps for a run of that `version` and --missing."""
    steps = describe_feature_steps(features, missing_markers, version)
    if isinstance(features, ArrayFeatures):
        return {
            _KIND_KEY: _ARRAY_KIND,
            _STEPS_KEY: steps,
            _SHAPE_KEY: features.shape,
            _MEAN_KEY: features.mean,
            _SCALE_KEY: features.scale,
            _PEAK_KEY: features.peak,
            _IS_SIGNED_KEY: features.is_signed,
            _IMPUTES_MISSING_KEY: features.imputes_missing,
        }
    return {
        _KIND_KEY: _TABLE_KIND,
        _STEPS_KEY: steps,
        _ALIASES_KEY: get_alias_codes(features, missing_markers),
        _NUMBERS_KEY: features.numbers,
        _CATEGORIES_KEY: features.categories,
        _IDS_KEY: features.ids,
        _DATES_KEY: {name: [value.order, value.zone] for name, value in features.dates.items()},
        _IMPUTES_MISSING_KEY: features.imputes_missing,
    }


def decode_features(section: Section) -> TableFeatures | ArrayFeatures:
    """Returns the features that `encode_features` wrote."""
    kind = section[_KIND_KEY]
    imputes_missing = section.get(_IMPUTES_MISSING_KEY, True)
    if kind == _ARRAY_KIND:
        return ArrayFeatures(
            section[_SHAPE_KEY],
            section[_MEAN_KEY],
            section[_SCALE_KEY],
            section.get(_PEAK_KEY),
            section.get(_IS_SIGNED_KEY),
            imputes_missing,
        )
    if kind == _TABLE_KIND:
        dates = {name: DateFormat(order, zone) for name, (order, zone) in section.get(_DATES_KEY, {}).items()}
        ids = section.get(_IDS_KEY, [])
        return TableFeatures(section[_NUMBERS_KEY], section[_CATEGORIES_KEY], ids, dates, imputes_missing)
    raise ValueError(f"unknown kind of features: {kind}")


def encode_target(target: ClassificationTarget | RegressionTarget) -> Section:
    """Returns the section of `target`."""
    if isinstance(target, ClassificationTarget):
        return {
            _KIND_KEY: _CLASSIFICATION_KIND,
            _STEPS_KEY: describe_target_steps(target),
            _NAME_KEY: target.name,
            _CLASS_KEYS_KEY: target.keys,
            _LABELS_KEY: target.labels,
        }
    return {
        _KIND_KEY: _REGRESSION_KIND,
        _STEPS_KEY: describe_target_steps(target),
        _NAME_KEY: target.name,
        _MEAN_KEY: target.mean,
        _SCALE_KEY: target.scale,
    }


def decode_target(section: Section) -> ClassificationTarget | RegressionTarget:
    """Returns the target that `encode_target` wrote."""
    kind = section[_KIND_KEY]
    if kind == _CLASSIFICATION_KIND:
        return ClassificationTarget(section[_NAME_KEY], section[_CLASS_KEYS_KEY], section[_LABELS_KEY])
    if kind == _REGRESSION_KIND:
        return RegressionTarget(section[_NAME_KEY], section[_MEAN_KEY], section[_SCALE_KEY])
    raise ValueError(f"unknown kind of target: {kind}")


def encode_number_format(number_format: NumberFormat) -> Section:
    """Returns the section of one numeric column's format."""
    return {
        _DECIMAL_MARK_KEY: number_format.decimal_mark,
        _HAS_PERCENT_KEY: number_format.has_percent,
        _IS_TYPED_KEY: number_format.is_typed,
        _MAGNITUDE_RANGE_KEY: number_format.magnitude_range,
        _IS_GROUPED_KEY: number_format.is_grouped,
        _USES_SEMICOLONS_KEY: number_format.uses_semicolons,
        _UNIT_KEY: number_format.unit,
        _CURRENCY_KEY: number_format.currency,
    }


def decode_number_format(section: Section) -> NumberFormat:
    """Returns the format that `encode_number_format` wrote."""
    return NumberFormat(
        decimal_mark=section[_DECIMAL_MARK_KEY],
        has_percent=section.get(_HAS_PERCENT_KEY),
        is_typed=section.get(_IS_TYPED_KEY, False),
        magnitude_range=section.get(_MAGNITUDE_RANGE_KEY),
        is_grouped=section.get(_IS_GROUPED_KEY, False),
        uses_semicolons=section.get(_USES_SEMICOLONS_KEY, False),
        unit=section.get(_UNIT_KEY),
        currency=section.get(_CURRENCY_KEY),
    )
