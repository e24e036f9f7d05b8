"""Full-width text means the same as its usual form, except in runs that were trained before it did."""

import json

import numpy as np
import pytest

from fusetape.scripts import options
from fusetape.scripts.preprocessing.pipeline import Preprocessor

FULL_WIDTH = {code: code + 0xFEE0 for code in range(0x21, 0x7F)} | {0x20: 0x3000}
ROWS = [
    ["ID", "amount", "share", "weight", "day", "grade", "y"],
    *(
        [
            f"{i * 3 + 7}",
            f"-{i + 1},000.5",
            f"{i * 2}%",
            f"{i * 3} kg",
            f"2020/1/{i % 28 + 1}",
            grade,
            f"{i}.5",
        ]
        for i, grade in enumerate(["A+", "low (1)", "N/A"] * 12)
    ),
]
FULL_WIDTH_ROWS = [[cell.translate(FULL_WIDTH) for cell in row] for row in ROWS]


@pytest.mark.parametrize("name", ["table.csv", "table.xlsx"])
def test_either_width_yields_the_same_inputs(write_table, prepare_training_file, transform_new_rows, name):
    paths = [write_table(ROWS, "plain.csv"), write_table(FULL_WIDTH_ROWS, name)]
    expected = prepare_training_file(paths[0])
    assert expected.inputs.shape == (36, 6)
    for training_path in paths:
        data = prepare_training_file(training_path)
        np.testing.assert_array_equal(data.inputs, expected.inputs)
        np.testing.assert_array_equal(data.targets, expected.targets)
        for new_path in paths:
            np.testing.assert_array_equal(transform_new_rows(data, new_path), expected.inputs)


def test_labels_and_ids_keep_their_spelling(write_table, prepare_training_file):
    labels = ["（株）Ａ", "（株）Ａ", "(株)A", "ｶﾞｽ", "ガス", "ガス"] * 6
    ids = [f"Ｋ{i}" for i in range(36)]
    path = write_table({"id": ids, "x": [1, 5, 2] * 12, "y": labels})
    preprocessor = prepare_training_file(path).preprocessor
    assert preprocessor.target.labels == ["（株）Ａ", "ガス"]
    flags = options.define_flags("predict")
    flags(["predict", f"--data={path}"])
    (id_column,) = preprocessor.get_id_columns(preprocessor.read_data(flags)[0])
    assert id_column.written_cells.to_pylist() == ids


def test_superscript_is_not_a_digit(prepare_column):
    with pytest.raises(ValueError, match="'１０²' is not a number"):
        prepare_column([*range(100, 130), "１０²"])


def test_missing_flag_matches_in_either_width(prepare_column):
    data = prepare_column([*range(100, 130), "ＴＢＤ", "TBD"], "--missing=ＴＢＤ")
    assert np.isnan(data.inputs[:, 0]).sum() == 2


def test_version_2_run_does_not_normalize_width(write_table, prepare_training_file, transform_new_rows):
    columns = {
        "Ａ": [f"{i * 2} m²" for i in range(40)],
        "A": [f"{i * i} µg" for i in range(40)],
        "ｋｉｎｄ": ["ａｂ", "ab", "m²", "m2", "１"] * 8,
        "y": [i + 0.5 for i in range(40)],
    }
    path = write_table(columns)
    data = prepare_training_file(path, version=2)
    stored = json.loads(data.preprocessor.to_json())
    assert stored["version"] == 2
    assert stored["features"]["categories"] == {"ｋｉｎｄ": ["ab", "m2", "m²", "１", "ａｂ"]}
    assert Preprocessor.from_json(json.dumps(stored)).version == 2
    inputs = transform_new_rows(data, path)
    assert inputs[:5].tolist() == [[0, 0, 4], [1, 2, 0], [4, 4, 2], [9, 6, 1], [16, 8, 3]]
