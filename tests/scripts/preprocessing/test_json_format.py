"""The keys and values of preparation.json stay those of the stored run directories."""

import json
from pathlib import Path

import numpy as np
import pytest

from fusetape.scripts.preprocessing.pipeline import Preprocessor
from fusetape.scripts.preprocessing.versions import VERSION

STORED_DIRECTORY = Path(__file__).parents[2] / "stored"

# Sections and values that no stored run has.
ARRAY_FEATURES = {
    "kind": "array",
    "shape": [2],
    "mean": [1.0, 2.0],
    "scale": [3.0, 4.0],
    "peak": 5.0,
    "signed": True,
    "fills_gaps": False,
}
TABLE_FEATURES = {
    "kind": "table",
    "numbers": {"size": [1.0, 2.0]},
    "categories": {"colour": ["red"]},
    "ids": ["id"],
    "dates": {"day": ["dmy", "utc"]},
    "fills_gaps": False,
}
REGRESSION_TARGET = {"kind": "quantity", "name": "price", "mean": 6.0, "scale": 7.0}
NUMBER_FORMAT = {
    "decimal": ",",
    "percent": True,
    "typed": True,
    "sizes": [1.0, 9.0],
    "grouped": True,
    "semicolons": True,
    "unit": "kg",
    "currency": "$",
}


def read_stored_text(version):
    return (STORED_DIRECTORY / f"v{version}/run/preparation.json").read_text("utf-8")


def round_trip_content(content):
    return json.loads(Preprocessor.from_json(json.dumps(content)).to_json())


def assert_contains(actual, expected):
    """Asserts that `actual` has each entry of `expected`, recursively, except for the prose in "steps"."""
    if not isinstance(expected, dict):
        assert actual == expected
        return
    for key in expected.keys() - {"steps"}:
        assert_contains(actual[key], expected[key])


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_stored_keys_and_values_survive_a_round_trip(version):
    stored = json.loads(read_stored_text(version))
    written = round_trip_content(stored)
    # The migration of version 1 replaces these two entries.
    stored["features"].pop("had_decimal_commas", None)
    stored["version"] = max(version, 2)
    assert_contains(written, stored)


def test_training_writes_the_stored_file_of_the_current_version(prepare_training_file):
    data = prepare_training_file(STORED_DIRECTORY / f"v{VERSION}/table.csv", "--target=kind")
    assert json.loads(data.preprocessor.to_json()) == json.loads(read_stored_text(VERSION))


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_stored_file_yields_the_inputs_of_its_training(prepare_training_file, transform_new_rows, version):
    path = STORED_DIRECTORY / f"v{version}/table.csv"
    data = prepare_training_file(path, "--target=kind", version=version)
    stored_data = data._replace(preprocessor=Preprocessor.from_json(read_stored_text(version)))
    np.testing.assert_array_equal(transform_new_rows(stored_data, path), data.inputs)


@pytest.mark.parametrize("features", [ARRAY_FEATURES, TABLE_FEATURES], ids=["array", "table"])
def test_every_other_key_survives_a_round_trip(features):
    content = {
        "version": VERSION,
        "features": features,
        "target": REGRESSION_TARGET,
        "formats": {"size": NUMBER_FORMAT},
        "missing": ["-999"],
        "columns": ["size", "price"],
        "has_header": False,
        "separator": ";",
        "encoding": "cp1250",
    }
    assert_contains(round_trip_content(content), content)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": VERSION + 1}, "Upgrade fusetape"),
        ({"target": {"kind": "other"}}, "is damaged.*unknown kind"),
        ({"features": {"kind": "table"}}, "is damaged.*numbers"),
    ],
)
def test_unreadable_content_is_rejected(changes, message):
    content = json.loads(read_stored_text(VERSION)) | changes
    with pytest.raises(ValueError, match=message):
        round_trip_content(content)
