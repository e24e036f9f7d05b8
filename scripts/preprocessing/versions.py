"""The format version of a run. A run keeps the behaviour of the version that it began under."""

import dataclasses
import functools

from fusetape.scripts.readers.character_width import normalize_width

VERSION = 4


@dataclasses.dataclass(frozen=True)
class RunFeatures:
    """The behaviour that depends on a run's format version. The defaults are those of `VERSION`."""

    detects_dates: bool = True  # otherwise a column of dates is dropped
    detects_units: bool = True
    encodes_in_model: bool = True  # otherwise numbers are standardized and imputed before the model
    has_table_defaults: bool = True  # otherwise a table trains with the default flags of arrays
    keeps_codes: bool = True  # otherwise 007 is a number, Aa equals aa, and NA is missing
    keeps_genotypes: bool = True  # otherwise AABB equals Aabb
    merges_booleans: bool = True  # True and 1 are one category
    normalizes_width: bool = True  # full-width text equals its usual form
    reads_short_years: bool = True  # Jan-90 is a date
    regularizes_tables: bool = True  # otherwise --l1 and --weight_decay default to 0 for a table
    rejects_case_variants: bool = True  # a column of only Yes and yes is an error, not a constant
    rejects_serial_dates: bool = True
    resolves_ties: bool = True  # otherwise a mostly constant column gets few bins and no indicators


@functools.cache
def get_run_features(version: int) -> RunFeatures:
    """Returns the behaviour of a run that began under format `version`."""
    if version >= VERSION:
        return RunFeatures()
    # This imports TensorFlow, which a current run defers until its data has been checked.
    from fusetape.layers.saving import migrations

    return RunFeatures(**dict.fromkeys(migrations.list_missing_run_features(version), False))


def normalize_for_version(text: str, version: int) -> str:
    """Returns a name or a flag's value in the character width that cells have under `version`."""
    return normalize_width(text) if get_run_features(version).normalizes_width else text
