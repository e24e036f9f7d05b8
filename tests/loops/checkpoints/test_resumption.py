"""A run resumes after a change to its logging, and with `allow_changes` after a change to its training."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from fusetape import layers, loops
from fusetape.loops.checkpoints.manager import CheckpointManager
from fusetape.loops.data import chunks
from fusetape.loops.keras import fit

STORED_DIRECTORY = Path(__file__).parents[2] / "stored"
X = np.sin(np.arange(600.0)).reshape(100, 6)
Y = X[:, :3].argmax(1)
LOSS = "sparse_categorical_crossentropy"


def build_trainer(optimizer="adam", metrics=("accuracy",), dropout=0.2, **options):
    model = layers.Sequential([layers.Dense(4, "tanh"), layers.Dropout(dropout), layers.Dense(3, "softmax")])
    return loops.Trainer(
        model, LOSS, optimizer, list(metrics), **{"seed": 0, "jit_compile": False, **options}
    )


def fit_trainer(trainer, directory, epochs, x=X, **options):
    history = trainer.fit(x, Y, epochs, 10, checkpoint_dir=directory, verbose=0, **options)
    return history, trainer.model.get_weights()


def interrupt_after_calls(patch, call_count, rows_per_call):
    """Makes the run save a checkpoint after each call, and raise at the end of call `call_count + 1`."""
    remaining_calls = iter(range(call_count))

    def is_due(manager):
        if next(remaining_calls, None) is None:
            raise KeyboardInterrupt
        return True

    patch.setattr(chunks, "_ROWS_PER_CHUNK", rows_per_call)
    patch.setattr(CheckpointManager, "is_due", is_due)


def run_sum(directory, steps, extra=None, factor=1.0, data=(1.0, 2.0, 3.0), **options):
    """Adds up `data`, and returns the history and the total. `extra` selects further logging."""
    total = tf.Variable(0.0)
    metric = keras.metrics.Sum(name="metric")

    def run_plain_step(x):
        return {"loss": total.assign_add(factor * x[0])}

    def run_logging_step(x):
        logs = {}
        if extra == "value":
            logs["previous"] = total * 1
        elif extra == "metric":
            metric.update_state(x)
        elif extra == "summary":
            tf.summary.scalar("total", total)
        return logs | {"loss": total.assign_add(factor * x[0])}

    step = run_logging_step if extra else run_plain_step
    loop = loops.Loop(step, [total], metrics=[metric] * (extra == "metric"), jit_compile=False)
    options = {"report_every": 2, "verbose": 0, **options}
    history = loop.run(np.array(data), None, 1, False, checkpoint_dir=directory, steps=steps, **options)
    return history, float(total)


@pytest.mark.parametrize(
    ("extra", "expected"), [("value", {"previous": [8]}), ("metric", {"metric": [5]}), ("summary", {})]
)
def test_run_resumes_with_further_logging(extra, expected, tmp_path):
    run_sum(tmp_path, 4)
    result = run_sum(tmp_path, 6, extra, callbacks=[loops.TensorBoard(tmp_path / "logs")])
    assert result == ({"loss": [2, 6.5, 10.5], **expected}, 12)
    reports = []
    assert run_sum(tmp_path, 7, callbacks=[reports.append])[1] == 13
    assert reports == [{"loss": 13}]


def test_further_value_within_epoch_is_averaged_over_remaining_steps(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after_calls(patch, 1, 1)
        run_sum(tmp_path, 3, report_every=3)
    assert run_sum(tmp_path, 3, "value", report_every=3) == ({"previous": [2], "loss": [4.5]}, 6)


def test_run_resumes_with_another_report_interval(tmp_path):
    run_sum(tmp_path, 4)
    assert run_sum(tmp_path, 9, report_every=3) == ({"loss": [2, 6.5, 10.5, 46 / 3]}, 18)


def test_changed_step_needs_allow_changes(tmp_path, caplog):
    run_sum(tmp_path, 3)
    with pytest.raises(ValueError, match=r"different run.*`allow_changes=True`"):
        run_sum(tmp_path, 4, "value", factor=10.0)
    assert run_sum(tmp_path, 4, factor=10.0, allow_changes=True)[1] == 16
    assert "step.factor: 1.0 in the checkpoint, 10.0 in this run" in caplog.text
    assert run_sum(tmp_path, 5, factor=10.0)[1] == 36
    with pytest.raises(ValueError, match="different run"):
        run_sum(tmp_path, 6)


def test_metric_that_training_reads_is_not_logging(tmp_path):
    def run_steps(steps, factor):
        total = tf.Variable(0.0)
        metric = keras.metrics.Sum()

        def run_step():
            metric.update_state(factor)
            total.assign_add(metric.result())

        loop = loops.Loop(run_step, [total], metrics=[metric], jit_compile=False)
        loop.run(steps=steps, checkpoint_dir=tmp_path, verbose=0)

    run_steps(1, 1.0)
    with pytest.raises(ValueError, match="different run"):
        run_steps(2, 2.0)


def test_new_data_is_read_from_its_start(tmp_path):
    run_sum(tmp_path, 4)
    assert run_sum(tmp_path, 5, data=(100.0, 200.0, 400.0), allow_changes=True)[1] == 107
    assert run_sum(tmp_path, 6, data=(100.0, 200.0, 400.0))[1] == 307


@pytest.mark.slow
def test_smaller_data_restarts_interrupted_epoch(tmp_path, monkeypatch):
    def run_epoch(data, **options):
        total = tf.Variable(0.0)
        loop = loops.Loop(lambda x: total.assign_add(x[0]), [total], jit_compile=False)
        return loop.run(np.array(data), 1, 1, False, checkpoint_dir=tmp_path, verbose=0, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after_calls(patch, 3, 1)
        run_epoch([1.0] * 5)
    assert run_epoch([10.0, 20.0], allow_changes=True) == {"loss": [23]}


@pytest.mark.fast_cases("keras-constant")
@pytest.mark.parametrize("kind", ["constant", "schedule"])
def test_new_learning_rate_is_used_with_saved_slots(kind, keras_variant, tmp_path, caplog):
    optimizers = keras_variant.keras.optimizers
    learning_rate = 0.1
    if kind == "schedule":
        learning_rate = optimizers.schedules.ExponentialDecay(0.1, 1, 1.0)

    def change_learning_rate(report):
        report.state[1].learning_rate = 0.1

    expected = fit_trainer(build_trainer(optimizers.Adam(0.01)), None, 2, callbacks=[change_learning_rate])
    fit_trainer(build_trainer(optimizers.Adam(0.01)), tmp_path, 1)
    _, weights = fit_trainer(build_trainer(optimizers.Adam(learning_rate)), tmp_path, 2, allow_changes=True)
    np.testing.assert_equal(weights, expected[1])
    assert "optimizer._learning_rate: 0.01 in the checkpoint" in caplog.text


@pytest.mark.slow
def test_another_optimizer_starts_from_saved_weights(tmp_path, caplog):
    _, expected = fit_trainer(build_trainer(), tmp_path, 1)
    _, weights = fit_trainer(build_trainer(keras.optimizers.SGD(0.0)), tmp_path, 2, allow_changes=True)
    np.testing.assert_equal(weights, expected)
    assert "The saved values are dropped" in caplog.text


@pytest.mark.slow
def test_allow_changes_rejects_other_weights_and_seed(tmp_path):
    fit_trainer(build_trainer(), tmp_path, 1)
    with pytest.raises(
        ValueError, match=r"seed: 0 in the checkpoint, 1 in this run. `allow_changes` does not"
    ):
        fit_trainer(build_trainer(seed=1), tmp_path, 2, allow_changes=True)
    with pytest.raises(ValueError, match=r"weights: state\[0\].layers\[0\].kernel float32\[6, 4\] in the"):
        fit_trainer(build_trainer(), tmp_path, 2, X[:, :5], allow_changes=True)


@pytest.mark.slow
def test_new_validation_data_resets_early_stopping(tmp_path):
    callback = loops.EarlyStopping(patience=1, min_delta=9)
    history, _ = fit_trainer(build_trainer(), tmp_path, 9, validation_data=(X, Y), callbacks=[callback])
    assert (len(history["loss"]), callback.best_epoch) == (2, 1)
    options = {"validation_data": (-X, Y), "callbacks": [callback], "allow_changes": True}
    history, _ = fit_trainer(build_trainer(), tmp_path, 9, **options)
    assert (len(history["loss"]), callback.best_epoch) == (4, 3)


@pytest.mark.slow
def test_trainer_resumes_with_further_metric(tmp_path):
    metrics = ["accuracy", "sparse_top_k_categorical_accuracy"]
    fit_trainer(build_trainer(), tmp_path, 1)
    history, weights = fit_trainer(build_trainer(metrics=metrics), tmp_path, 2)
    expected_history, expected_weights = fit_trainer(build_trainer(metrics=metrics), None, 2)
    np.testing.assert_equal(weights, expected_weights)
    assert history[metrics[1]] == expected_history[metrics[1]][1:]


@pytest.mark.slow
def test_keras_fit_resumes_with_further_metric_and_new_learning_rate(keras_variant, tmp_path):
    keras_module = keras_variant.keras

    def fit_model(epochs, learning_rate, metrics=(), **options):
        stack = [
            keras_module.Input([6]),
            keras_module.layers.Dropout(0.1),
            keras_module.layers.Dense(3, "softmax"),
        ]
        model = keras_module.Sequential(stack)
        model.compile(keras_module.optimizers.Adam(learning_rate), LOSS, metrics=list(metrics))
        fit(model, X, Y, 50, epochs, 0, checkpoint_dir=tmp_path, jit_compile=False, **options)
        assert int(model.optimizer.iterations.numpy()) == 2 * epochs
        return model.get_weights()

    fit_model(1, 0.01)
    expected = fit_model(2, 0.01, ["accuracy"])
    np.testing.assert_equal(fit_model(3, 0.0, allow_changes=True), expected)


@pytest.mark.slow
def test_population_uses_new_hyperparameters(tmp_path):
    def fit_population(epochs, learning_rates, dropout, directory=tmp_path, **options):
        trainers = [
            build_trainer(keras.optimizers.SGD(rate), dropout=dropout, seed=seed, jit_compile="auto")
            for seed, rate in enumerate(learning_rates)
        ]
        loops.Population(trainers).fit(X, Y, epochs, 50, checkpoint_dir=directory, verbose=0, **options)
        return [trainer.model.get_weights() for trainer in trainers]

    def change_hyperparameters(report):
        model, optimizer = report.state
        optimizer.learning_rate = 0.5
        model.layers[1].rate = 0.6

    fit_population(1, [0.1, 0.2], 0.2)
    with pytest.raises(ValueError, match="allow_changes=True"):
        fit_population(2, [0.5, 0.5], 0.6)
    expected = fit_population(2, [0.1, 0.2], 0.2, None, callbacks=[change_hyperparameters])
    np.testing.assert_equal(fit_population(2, [0.5, 0.5], 0.6, allow_changes=True), expected)


@pytest.mark.slow
def test_lbfgs_minimizes_new_loss(tmp_path):
    def minimize(target, **options):
        x = tf.Variable(0.0)
        loops.lbfgs(
            lambda: (x - target) ** 2, x, checkpoint_dir=tmp_path, verbose=0, jit_compile=False, **options
        )
        return float(x)

    assert minimize(3.0) == pytest.approx(3)
    with pytest.raises(ValueError, match="allow_changes=True"):
        minimize(5.0)
    assert minimize(5.0, allow_changes=True) == pytest.approx(5)


@pytest.mark.slow
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_stored_checkpoint_resumes_with_further_metric_or_new_learning_rate(version, tmp_path, caplog):
    def resume_copy(name, trainer, **options):
        shutil.copytree(STORED_DIRECTORY / version / "checkpoints", tmp_path / name)
        return fit_trainer(trainer, tmp_path / name, 3, **options)

    metrics = ["accuracy", "sparse_top_k_categorical_accuracy"]
    history, weights = resume_copy("metric", build_trainer(metrics=metrics))
    np.testing.assert_equal(weights, resume_copy("unchanged", build_trainer())[1])
    assert len(history[metrics[1]]) == 1

    trainer = build_trainer(keras.optimizers.Adam(0.0))
    _, weights = resume_copy("rate", trainer, allow_changes=True)
    assert "_learning_rate: 0.001 in the checkpoint, 0 in this run" in caplog.text
    loops.restore_weights(trainer.model, STORED_DIRECTORY / version / "checkpoints")
    np.testing.assert_equal(weights, trainer.model.get_weights())


def run_loop(step, state, directory, epochs, metrics=(), **options):
    loop = loops.Loop(step, state, metrics=metrics, jit_compile=False)
    return loop.run([1.0], epochs, checkpoint_dir=directory, verbose=0, **options)


@pytest.mark.slow
def test_reordered_state_dict_resumes_by_key(tmp_path):
    def run_epochs(names, epochs):
        state = {name: tf.Variable(0.0) for name in names}
        optimizers = {f"{name} optimizer": keras.optimizers.SGD(1.0, momentum=0.5) for name in names}

        def run_step(x):
            for name, gradient in ("a", -1.0), ("b", -10.0):
                optimizers[f"{name} optimizer"].apply([tf.constant(gradient)], [state[name]])

        run_loop(run_step, state | optimizers, tmp_path, epochs, allow_changes=True)
        return {name: float(variable) for name, variable in state.items()}

    run_epochs("ab", 1)
    assert run_epochs("ba", 2) == {"a": 2.5, "b": 25}


@pytest.mark.parametrize(("saved_names", "names"), [("bc", "abc"), ("bc", "cb")])
def test_best_weights_are_not_assigned_to_other_variables(saved_names, names, tmp_path):
    def run_epochs(names, epochs):
        state = {name: tf.Variable(float(ord(name))) for name in names}
        options = {"callbacks": [loops.EarlyStopping(patience=9)], "validate": lambda: {"loss": 1.0}}
        run_loop(lambda x: None, state, tmp_path, epochs, allow_changes=True, **options)
        return {name: float(variable) for name, variable in state.items()}

    run_epochs(saved_names, 1)
    assert run_epochs(names, 2) == {name: ord(name) for name in names}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["value", "metric"])
def test_monitored_value_is_not_logging(kind, tmp_path):
    def run_epochs(threshold, epochs, **options):
        metrics = [keras.metrics.FalseNegatives(threshold, name="error")] * (kind == "metric")

        def run_step(x):
            for metric in metrics:
                metric.update_state(x, x / 2)
            return {} if metrics else {"error": x * threshold}

        callback = loops.EarlyStopping("error", patience=9, mode="min")
        run_loop(run_step, [], tmp_path, epochs, metrics, callbacks=[callback], **options)
        return callback.best_epoch

    run_epochs(0.25, 1)
    assert run_epochs(0.25, 2) == 1
    with pytest.raises(ValueError, match="different run"):
        run_epochs(0.75, 3)
    assert run_epochs(0.75, 3, allow_changes=True) == 3


def test_read_that_moves_past_an_assignment_is_a_change(tmp_path):
    def run_epochs(reads_first, epochs):
        source = tf.Variable(0.0)
        target = tf.Variable(0.0)

        def run_step(x):
            if reads_first:
                target.assign(source, read_value=False)
            source.assign_add(x[0], read_value=False)
            if not reads_first:
                target.assign(source, read_value=False)

        run_loop(run_step, [source, target], tmp_path, epochs)

    run_epochs(True, 1)
    with pytest.raises(ValueError, match="different run"):
        run_epochs(False, 2)


@pytest.mark.slow
@pytest.mark.parametrize("create_text", [str, tf.constant])
def test_string_that_training_reads_is_compared(create_text, tmp_path):
    def run_epochs(word, epochs):
        total = tf.Variable(0)
        text = create_text(word)
        run_loop(lambda x: {"total": total.assign_add(tf.strings.length(text))}, [total], tmp_path, epochs)

    run_epochs("a", 1)
    run_epochs("a", 2)
    with pytest.raises(ValueError, match="different run"):
        run_epochs("abc", 3)


@pytest.mark.slow
def test_variable_that_a_metric_only_reads_is_restored(tmp_path):
    class Gauge(keras.metrics.Metric):
        def __init__(self, get_value):
            super().__init__()
            self.get_value = get_value

        def result(self):
            return self.get_value()

    def run_epochs(epochs, metric_count):
        total = tf.Variable(0.0)
        metrics = [Gauge(lambda: total * 1), keras.metrics.Mean()][:metric_count]
        run_loop(lambda x: {"loss": total.assign_add(x[0])}, [], tmp_path, epochs, metrics)
        return float(total)

    run_epochs(2, 1)
    assert run_epochs(3, 2) == 3
