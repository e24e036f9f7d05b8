"""A flag that a message suggests works when it is pasted into a shell."""

import shlex

import pytest

from fusetape.scripts import flag_files
from fusetape.scripts.preprocessing import column_kinds

COLUMN_NAMES = [
    "size",
    "floor area",
    "owner's",
    '"net" 5" disk',
    "$HOME",
    "a;b",
    "width, cm",
    "(m²)*",
    "`ls`",
]


def parse_suggested_flags(message):
    return [word for word in shlex.split(message[message.index(" --") :]) if word.startswith("--")]


@pytest.mark.parametrize("name", COLUMN_NAMES)
def test_flags_suggested_for_invalid_cell_resolve_the_error(prepare_column, name):
    cells = [*range(100, 139), "1O5"]
    with pytest.raises(ValueError, match="is not a number") as error:
        prepare_column(cells, name=name)
    categorical_flag, ignore_flag = parse_suggested_flags(str(error.value))
    assert list(prepare_column(cells, categorical_flag, name=name).preprocessor.features.categories) == [name]
    assert prepare_column(cells, ignore_flag, name=name).preprocessor.features.names == ["x"]


def test_flag_suggested_for_too_many_categories_is_quoted(prepare_column, monkeypatch):
    monkeypatch.setattr(column_kinds, "MAX_CATEGORIES", 2)
    with pytest.raises(ValueError, match="the limit is 2") as error:
        prepare_column(["red", "green", "blue"] * 9, name="$a; b")
    assert "--ignore='$a; b' " in str(error.value)


def test_flags_that_differ_from_stored_run_are_quoted():
    differences = flag_files.find_differences(["--target=unit price"], ["--target=$"])
    assert differences == {"target": "--target='unit price', not --target='$'"}
