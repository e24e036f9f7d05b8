"""How --model is imported, and how the parameters of its function become flags."""

import sys
from collections.abc import Sequence
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fusetape.scripts import flag_files, options
from fusetape.scripts.main import run_command
from fusetape.scripts.model_builder import ModelBuilder, import_builder
from fusetape.scripts.training.hyperparameters import generate_trials

pytestmark = pytest.mark.usefixtures("import_directory")


def return_arguments(
    class_count,
    input_shape,
    depth: int,
    rate: float = 0,
    dropout=0,
    hidden=[8, 4],  # noqa: B006
    kernel: Sequence[int] = (),
    label="a",
    normalize=True,
    limit: int | None = None,
    untyped=None,
    activation=abs,
):
    return locals()


BUILDER = ModelBuilder("models.py:build", return_arguments)


def parse_flags(*arguments):
    flags = options.define_flags("train", BUILDER)
    flags(["train", "--model=models.py:build", "--depth=2", *arguments])
    return flags


def list_received_arguments(*arguments):
    trials = generate_trials(parse_flags(*arguments))
    return [BUILDER.build_model(3, (5,), dict(trial.model_arguments)) for trial in trials]


def test_builder_receives_sizes_and_its_own_defaults():
    assert list_received_arguments() == [return_arguments(3, (5,), 2)]


@pytest.mark.parametrize(
    ("argument", "name", "expected_values"),
    [
        ("--depth=1,3", "depth", [1, 3]),
        ("--rate=1", "rate", [1.0]),
        ("--dropout=0.5,1", "dropout", [0.5, 1]),
        ("--hidden=3/5,6/", "hidden", [[3], [5, 6], []]),
        ("--kernel=3,3", "kernel", [(3, 3)]),
        ('--label=1,"b,c"', "label", ["1", "b,c"]),
        ("--nonormalize", "normalize", [False]),
        ("--normalize=true,false", "normalize", [True, False]),
        ("--limit=None,4", "limit", [None, 4]),
        ("--untyped=2,1e-3,false,text", "untyped", [2, 1e-3, False, "text"]),
    ],
)
def test_flag_values_have_the_type_of_the_parameter(argument, name, expected_values):
    values = [arguments[name] for arguments in list_received_arguments(argument)]
    assert repr(values) == repr(expected_values)


@given(
    hidden=st.lists(st.lists(st.integers(0, 99), max_size=2), min_size=1, max_size=2),
    label=st.text('ab ,"=', max_size=4),
    normalize=st.booleans(),
    rate=st.floats(0, 1),
)
def test_flag_file_reproduces_builder_arguments(hidden, label, normalize, rate):
    hidden_text = "/".join(",".join(map(str, widths)) for widths in hidden)
    quoted_label = '"' + label.replace('"', '""') + '"'
    flags = parse_flags(
        f"--hidden={hidden_text}", f"--label={quoted_label}", f"--normalize={normalize}", f"--rate={rate}"
    )
    assert flags.label == [label]
    lines = flag_files.serialize_flags(flags, "0").splitlines()
    reparsed_flags = parse_flags(*(line for line in lines if not line.startswith("#")))
    assert generate_trials(reparsed_flags) == generate_trials(flags)


def test_random_search_does_not_sample_builder_arguments():
    trials = generate_trials(parse_flags("--trials=5"))
    assert len({trial.learning_rate for trial in trials}) > 1
    assert len({trial.model_arguments for trial in trials}) == 1


def test_file_imports_its_neighbour_and_shadows_no_module():
    Path("project").mkdir()
    Path("project/sizes_of_model.py").write_text("SIZE = 7")
    Path("project/json.py").write_text("from sizes_of_model import SIZE\ndef build(size): return size * SIZE")
    json_module = sys.modules["json"]
    assert import_builder("project/json.py:build").build_model(2, (), {}) == 14
    assert sys.modules["json"] is json_module


def test_module_is_imported_from_working_directory():
    Path("my_package").mkdir()
    Path("my_package/networks.py").write_text("def build(input_shape, output_size): return input_shape")
    assert import_builder("my_package.networks:build").build_model(2, (4,), {}) == (4,)


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("--model=m.py", "Write --model as file.py:function"),
        ("--model=absent.py:build", "absent.py does not exist"),
        ("--model=absent.module:build", "The module absent does not exist"),
        ("--model=m.py:absent", "defines no function 'absent'"),
        ("--model=m.py:no_parameters", "must accept the output size"),
        ("--model=m.py:conflict", "'epochs' of --model=m.py:conflict has the name of a flag"),
        ("--model=m.py:build", "--depth must have a value"),
        ("--model=m.py:build --depth=x", "--depth=x"),
        ("--model=m.py:build --depth=1 --hidden=8", "Unknown command line flag 'hidden'"),
        ("--model=m.py:build --depth=1", "must return a callable tf.Module"),
    ],
)
def test_error_is_reported_in_one_line(command_line, message, capsys):
    Path("m.py").write_text(
        "def build(size, depth: int): pass\ndef no_parameters(): pass\ndef conflict(size, epochs=1): pass"
    )
    assert run_command(["train", *command_line.split()]) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("run").exists()


def test_error_in_users_code_keeps_its_traceback():
    Path("m.py").write_text("def build(size): int('text')")
    with pytest.raises(ValueError, match="invalid literal"):
        run_command(["train", "--model=m.py:build"])


def test_help_lists_builder_flags_instead_of_network_flags(capsys):
    Path("m.py").write_text("def build(size, widths=(3, 4), dropout=0.7): pass")
    assert run_command(["train", "--model=m.py:build", "--help"]) == 0
    output = capsys.readouterr().out
    assert "\n  --widths=3,4 " in output
    assert "\n  --dropout=0.7 " in output
    assert "\n  --hidden" not in output
