"""True and false mean the same in new rows, however each file spells them."""

import itertools

import numpy as np
import pytest

SPELLINGS = [("True", "False"), ("1", "0"), ("1.0", "0.0"), ("TRUE", "FALSE")]
OTHER_SPELLINGS = [(("yes", "no"), ("1", "0")), (("T", "F"), ("true", "false"))]


@pytest.mark.parametrize(("training", "new"), [*itertools.permutations(SPELLINGS, 2), *OTHER_SPELLINGS])
def test_new_rows_may_use_another_spelling(
    write_table, prepare_training_file, transform_new_rows, training, new
):
    data = prepare_training_file(write_table({"a": training * 15, "y": range(30)}))
    inputs = transform_new_rows(data, write_table({"a": new}, "new.csv"))
    np.testing.assert_array_equal(inputs, data.inputs[:2])


def test_mixed_spellings_in_training_are_two_classes(prepare_column):
    data = prepare_column(["True", "False", "True", "False", "1", "0"] * 9, "--target=a")
    assert data.preprocessor.target.labels == ["False", "True"]
    assert data.targets[:6].tolist() == [1, 0] * 3


def test_digits_are_unseen_in_a_column_that_is_not_boolean(
    write_table, prepare_training_file, transform_new_rows
):
    data = prepare_training_file(write_table({"a": ["yes", "no", "maybe"] * 10, "y": range(30)}))
    assert transform_new_rows(data, write_table({"a": ["1"]}, "new.csv")).tolist() == [[-1]]
