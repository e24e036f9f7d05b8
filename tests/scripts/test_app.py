"""Runs the commands of `run_app` in-process. tests/integration/test_script.py runs a script as a process."""

import json
import re
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from absl import flags
from absl.testing import flagsaver

from fusetape import layers, loops, scripts
from fusetape.scripts import flag_files, weight_files
from fusetape.scripts.app import ScriptApplication
from fusetape.scripts.main import run_command

FLAGS = flags.FLAGS
X = np.linspace(-1, 1, 32)[:, None]
TRAIN_COMMAND = "train --epochs=2 --step_size=0.25 --tag=a --tag=b --noisy"


class Scale(tf.Module):
    """Creates its variable in the first call."""

    def __call__(self, x):
        if not hasattr(self, "factors"):
            self.factors = tf.Variable(tf.zeros([FLAGS.factor_count]))
        return x * tf.reduce_sum(self.factors)


def build_experiment(**options):
    """Each step moves the factor by the fraction --step_size of its distance to 3."""
    model = Scale()
    step_count = tf.Variable(0.0)

    def train_step(x):
        error = 3 - model(1.0)
        model.factors.assign_add(tf.ones_like(model.factors) * FLAGS.step_size * error)
        step_count.assign_add(1.0)
        return {"loss": error**2, "batch_size": tf.cast(tf.size(x), tf.float32)}

    def evaluate():
        return {"factor": model(1.0), "steps": step_count, "tags": FLAGS.tag, "noisy": FLAGS.noisy}

    options = {"data": (X,), "evaluate": evaluate} | options
    return scripts.Experiment(model, train_step, state=step_count, **options)


def run_script(command_line, build=build_experiment, name="train.py", **flag_defaults):
    """Returns the exit status of a script that defines its flags anew."""
    with flagsaver.flagsaver():
        flags.DEFINE_float("step_size", 0.5, "The step size.", short_name="s")
        flags.DEFINE_integer("factor_count", 1, "The size of the variable.")
        flags.DEFINE_multi_string("tag", [], "Labels.")
        flags.DEFINE_bool("noisy", False, "A flag whose name starts like a negation.")
        arguments = command_line.split() if isinstance(command_line, str) else command_line
        return ScriptApplication(build, name, flag_defaults).run(arguments)


def read_metrics():
    return json.loads(Path("run/metrics.json").read_text())


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def finished_run(tmp_path_factory, capsys):
    """A copy of the run of `TRAIN_COMMAND` at the default --run. It is trained once."""
    cached_path = tmp_path_factory.getbasetemp() / "script_run"
    if not cached_path.exists():
        assert run_script(f"{TRAIN_COMMAND} --tensorboard --out={cached_path}") == 0
    shutil.copytree(cached_path, "run")
    capsys.readouterr()


@pytest.mark.usefixtures("finished_run")
def test_train_writes_run_directory():
    assert {path.name for path in Path("run").iterdir()} - {".lock"} == {
        ".trained-with",
        "checkpoints",
        "flags.txt",
        "metrics.json",
        "report.png",
        "tensorboard",
        "weights.fusetape",
    }
    assert read_metrics() == {
        "history": {"loss": [9, 2.25**2], "batch_size": [32, 32]},
        "test": {"factor": 1.3125, "steps": 2, "tags": ["a", "b"], "noisy": True},
    }
    assert any(Path("run/tensorboard/train").iterdir())
    assert "epochs" not in FLAGS


@pytest.mark.usefixtures("finished_run")
def test_stored_flag_file_repeats_finished_run(capsys):
    assert run_script("--flagfile=run/flags.txt --out=run", build=lambda: pytest.fail("built")) == 0
    assert "Test: factor 1.3125" in capsys.readouterr().out


@pytest.mark.usefixtures("finished_run")
def test_evaluate_starts_from_stored_flags(capsys):
    assert run_script("evaluate") == 0
    assert capsys.readouterr().out == "factor 1.3125, steps 2, tags ['a', 'b'], noisy True\n"
    assert run_script("evaluate --tag=c --nonoisy") == 0
    assert capsys.readouterr().out.endswith("tags ['c'], noisy False\n")


@pytest.mark.usefixtures("finished_run")
def test_evaluate_uses_checkpoint_of_unfinished_run(capsys):
    Path("run/weights.fusetape").unlink()
    assert run_script("evaluate") == 0
    assert "after 2 steps.\nfactor 1.3125, steps 2" in capsys.readouterr().out


def build_ordered_experiment(names):
    """The model's attributes are assigned in the order of `names`, and each step adds 1 to `first`."""
    model = layers.Layer()
    for name in names:
        setattr(model, name, tf.Variable(0.0))
    return scripts.Experiment(
        model, lambda x: model.first.assign_add(1.0), (X,), evaluate=lambda: {"first": model.first}
    )


@pytest.mark.slow
def test_evaluate_matches_weights_by_attribute_path(capsys):
    assert run_script("train", lambda: build_ordered_experiment(["first", "second"])) == 0
    for names in (["second", "first"], ["first", "renamed"]):
        capsys.readouterr()
        assert run_script("evaluate", lambda names=names: build_ordered_experiment(names)) == 0
        output = capsys.readouterr()
        assert output.out == "first 1\n"
    assert run_script("evaluate", lambda: build_ordered_experiment(["renamed", "first"])) == 1
    assert "state[0].first has another index" in capsys.readouterr().err


def test_assigned_weights_update_keras_normalization():
    adapted_layer = keras.layers.Normalization()
    adapted_layer.adapt(X + 5)
    layer = keras.layers.Normalization()
    layer.build(X.shape)
    weight_files.write_weights(Path("weights.fusetape"), adapted_layer, {})
    _, arrays = weight_files.read_weights(Path("weights.fusetape"))
    weight_files.assign_weights(layer, arrays, Path("weights.fusetape"))
    np.testing.assert_allclose(layer(X), adapted_layer(X), rtol=1e-6)


@pytest.mark.slow
def test_evaluate_restores_dict_state_by_key_and_variable_outside_state(capsys):
    def build_experiment(names):
        state = {name: tf.Variable(0.0) for name in names}
        offset = tf.Variable(0.0)

        def run_step(x):
            return state["a"].assign(1.0) + state["b"].assign(2.0) + offset.assign(3.0)

        def evaluate():
            return {"a": state["a"], "b": state["b"], "offset": offset}

        return scripts.Experiment(layers.Layer(), run_step, (X,), state, evaluate=evaluate)

    assert run_script("train", lambda: build_experiment("ab")) == 0
    capsys.readouterr()
    assert run_script("evaluate", lambda: build_experiment("ba")) == 0
    assert re.findall(r"\d", capsys.readouterr().out) == ["1", "2", "3"]


@pytest.mark.usefixtures("finished_run")
def test_predict_applies_model_and_keeps_existing_files():
    np.save("inputs.npy", X)
    assert run_script("predict --inputs=inputs.npy") == 0
    np.testing.assert_allclose(np.load("predictions.npy"), 1.3125 * X, rtol=1e-6)
    assert run_script("predict --inputs=inputs.npy") == 1
    assert run_script("predict --inputs=inputs.npy --out=inputs.npy --overwrite") == 1
    np.testing.assert_array_equal(np.load("inputs.npy"), X)


@pytest.mark.usefixtures("finished_run")
def test_export_infers_input_from_data():
    assert run_script("export --out=served") == 0
    np.testing.assert_allclose(tf.saved_model.load("served")(np.float32([[2]])), [[2.625]])


@pytest.mark.usefixtures("finished_run")
def test_allow_changes_continues_finished_run(capsys):
    changed_command = f"{TRAIN_COMMAND} --epochs=3 --step_size=1"
    assert run_script(f"{changed_command} --allow_changes") == 0
    assert "--step_size=0.25, not --step_size=1.0" in capsys.readouterr().out
    assert read_metrics()["history"]["loss"] == [9, 2.25**2, 1.6875**2]
    assert read_metrics()["test"]["factor"] == 3
    assert run_script(changed_command) == 0
    assert "already finished" in capsys.readouterr().out


@pytest.mark.usefixtures("finished_run")
def test_rejected_change_leaves_run_intact(capsys):
    assert run_script(f"{TRAIN_COMMAND} --factor_count=2 --allow_changes") == 1
    assert run_script(TRAIN_COMMAND) == 0
    assert "already finished" in capsys.readouterr().out


@pytest.mark.usefixtures("finished_run")
def test_changed_data_names_the_flag(capsys):
    Path("run/metrics.json").unlink()
    assert run_script(TRAIN_COMMAND, lambda: build_experiment(data=(2 * X,))) == 1
    assert "or --allow_changes to continue" in capsys.readouterr().err


@pytest.mark.usefixtures("finished_run")
@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        (f"{TRAIN_COMMAND} -s 1", "--step_size=0.25, not --step_size=1.0"),
        (f"{TRAIN_COMMAND} --epochs=3", "pass --allow_changes"),
        (TRAIN_COMMAND.replace("--tag=a", "--tag=c"), "--tag=a"),
        (f"{TRAIN_COMMAND} --nonoisy", "--noisy=true, not --noisy=false"),
        (f"{TRAIN_COMMAND} --seed=1 --allow_changes", "--allow_changes does not cover"),
        (["--out=new", "--tag=a\nb"], "--tag has a line break"),
        ("train --epochs=1 --steps=1", "not both"),
        ("train --report_every=1", "requires --steps"),
        ("evaluate --run=absent", "contains no run"),
        ("evaluate --factor_count=2", "is float32[2], but float32[1] in"),
        ("predict", "needs --inputs"),
        ("predict --inputs=run/flags.txt", "is not a .npy file"),
        ("predict --inputs=x.npy --out=y.csv", "only .npy"),
    ],
)
def test_error_is_reported_in_one_line(command_line, message, capsys):
    assert run_script(command_line) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.usefixtures("finished_run")
def test_run_belongs_to_its_script(capsys):
    assert run_script(TRAIN_COMMAND, name="other.py") == 1
    assert "the script train.py" in capsys.readouterr().err
    assert run_command(["export"]) == 1
    assert "belongs to the script train.py" in capsys.readouterr().err
    assert run_command(["train", "--allow_changes"]) == 1


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_script_does_not_continue_stored_run_of_fusetape_train(version, capsys):
    shutil.copytree(Path(__file__).parents[1] / f"stored/v{version}/run", "run")
    assert run_script("--allow_changes") == 1
    assert "contains a run with" in capsys.readouterr().err
    assert run_script("evaluate") == 2


def test_stored_run_of_script_is_evaluated(capsys):
    assert run_script(f"evaluate --run={Path(__file__).parents[1]}/stored/v4/script-run") == 0
    assert capsys.readouterr().out == "factor 1.3125, steps 2, tags ['a', 'b'], noisy True\n"


def test_passed_run_length_replaces_default_of_script():
    received_flags = []

    def record_flags():
        received_flags.append((FLAGS.epochs, FLAGS.steps, FLAGS.report_every))
        raise KeyboardInterrupt

    assert run_script("", record_flags, steps=9, report_every=3) == 130
    assert run_script("--epochs=2", record_flags, steps=9, report_every=3) == 130
    assert run_script("--steps=4", record_flags, epochs=7) == 130
    assert received_flags == [(None, 9, 3), (2, None, None), (None, 4, None)]


def test_conflicting_and_unknown_flags_are_rejected(capsys):
    with pytest.raises(TypeError, match="no standard flag 'step_size'"):
        run_script("", step_size=1)
    with flagsaver.flagsaver():
        flags.DEFINE_string("inputs", None, "A flag of predict.")
        assert run_script("train") == 2
    assert "defines --inputs, which is a standard flag" in capsys.readouterr().err


def test_error_in_script_keeps_its_traceback():
    with pytest.raises(ValueError, match="invalid literal"):
        run_script("train", build=lambda: int("text"))


def test_help_lists_commands_and_flags_but_not_those_of_libraries(capsys):
    assert run_script("--help", epochs=7) == 0
    output = capsys.readouterr().out
    assert all(f"\n  {text}" in output for text in ("export", "--epochs=7", "--step_size=0.5"))
    assert "--verbosity" not in output


def test_batch_size_is_rejected_for_batched_data_unless_script_has_a_default(capsys):
    def build_sampling_experiment():
        return build_experiment(data=loops.Sample(X, FLAGS.batch_size))

    assert run_script("--steps=2 --batch_size=4", build_sampling_experiment) == 1
    assert "batch_size" in capsys.readouterr().err
    assert run_script("--steps=2 --batch_size=4", build_sampling_experiment, batch_size=8) == 0
    assert read_metrics()["history"]["batch_size"] == [4]


@pytest.mark.slow
def test_hooks_see_final_weights_and_stored_text(capsys):
    def build_experiment_with_hooks():
        experiment = build_experiment(
            finish=lambda: experiment.model.factors.assign([7.0]),
            predict=lambda: print(float(experiment.model(1.0)), FLAGS.tag),
            validate=lambda: {"factor": experiment.model(1.0)},
            evaluate=None,
        )
        return experiment

    assert run_script(["--tag=def "], build_experiment_with_hooks) == 0
    assert read_metrics()["history"]["val_factor"] == [1.5]
    assert read_metrics()["test"] == {"factor": 7}
    assert run_script("predict", build_experiment_with_hooks) == 0
    assert capsys.readouterr().out.endswith("7.0 ['def ']\n")
    assert run_script("--overwrite") == 0
    assert read_metrics()["test"]["factor"] == 1.5
    assert "# --tag is not set" in flag_files.read_lines(Path("run/flags.txt"))


@pytest.mark.slow
@pytest.mark.parametrize("distribute", ["none", "mirrored"])
def test_trainer_experiment_equals_fit(distribute, capsys):
    def create_trainer():
        return loops.Trainer(layers.Dense(1), "mse", keras.optimizers.SGD(0.1), seed=0)

    def build_trainer_experiment():
        assert tf.distribute.has_strategy() == (getattr(FLAGS, "distribute", "none") != "none")
        return scripts.Experiment.from_trainer(create_trainer(), X, 3 * X, validation_data=(X, 2 * X))

    arguments = f"--report_every=3 --batch_size=8 --distribute={distribute}"
    assert run_script(f"--steps=7 {arguments}", build_trainer_experiment) == 1
    assert "must be a multiple of --report_every" in capsys.readouterr().err
    assert run_script(f"--steps=6 {arguments}", build_trainer_experiment) == 0
    history = create_trainer().fit(X, 3 * X, 2, 8, validation_data=(X, 2 * X), steps_per_epoch=3, verbose=0)
    assert read_metrics()["history"]["val_loss"] == pytest.approx(history["val_loss"])
    assert run_script("evaluate", build_trainer_experiment) == 0
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(history["val_loss"][-1], rel=1e-4)


@pytest.mark.slow
def test_custom_step_trains_in_scope_of_strategy(capsys):
    def build_linear_experiment():
        is_distributed = tf.distribute.has_strategy()
        model = layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        optimizer = keras.optimizers.SGD(0.5)

        def train_step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(x) - 3 * x) ** 2)
            optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

        def evaluate():
            return {"slope": model.get_weights()[0][0, 0], "distributed": is_distributed}

        return scripts.Experiment(model, train_step, X, optimizer, evaluate=evaluate)

    assert run_script("--distribute=mirrored", build_linear_experiment) == 0
    expected_slope = 3 * np.mean(X**2)
    assert read_metrics()["test"] == {"slope": pytest.approx(expected_slope), "distributed": True}
    assert not Path("run/report.png").exists()
    assert run_script("evaluate", build_linear_experiment) == 0
    assert capsys.readouterr().out.endswith(f"slope {expected_slope:.5g}, distributed False\n")
