"""No member depends on another's settings or failure, and a rejected `fit` trains none of them."""

import filelock
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from fusetape import layers, loops

X = np.random.default_rng(0).normal(size=(8, 2)).astype("float32")
Y = X @ np.array([[2.0], [1.0]], "float32")
FIT_OPTIONS = {"shuffle": False, "verbose": 0}


def build_trainer(model=None, optimizer=None, **options):
    model = layers.Dense(1) if model is None else model
    return loops.Trainer(model, "mse", optimizer or keras.optimizers.SGD(0.1), seed=0, **options)


def flatten_weights(trainer):
    return np.concatenate([np.ravel(weight) for weight in trainer.model.get_weights()])


def build_with_private_schedule_setting(index):
    schedule = keras.optimizers.schedules.CosineDecayRestarts(0.1, 2, t_mul=1.5 + index)
    return build_trainer(optimizer=keras.optimizers.SGD(schedule))


def build_with_optimizer_map(index):
    overrides = {[".*kernel", ".*bias"][index]: keras.optimizers.SGD(0.001)}
    mapping = keras.optimizers.OptimizerMap(keras.optimizers.SGD(0.1), overrides)
    return build_trainer(optimizer=keras.optimizers.MultiOptimizer(mapping))


def build_with_same_named_activation(index):
    function = [keras, tf_keras][index].activations.hard_sigmoid
    return build_trainer(layers.Sequential([layers.Dense(1), function]))


def build_with_hidden_gradient_setting(index):
    factor = np.full(
        1, 1.0 + index
    ).item  # a built-in method, whose array is not reachable through attributes
    scale_gradient = tf.custom_gradient(lambda x: (x, lambda upstream: upstream * factor()))
    return build_trainer(layers.Sequential([layers.Dense(1), lambda x: scale_gradient(x)]))


@pytest.mark.fast_cases("*_activation")
@pytest.mark.parametrize(
    "build_member",
    [
        build_with_private_schedule_setting,
        build_with_optimizer_map,
        build_with_same_named_activation,
        build_with_hidden_gradient_setting,
    ],
)
def test_member_keeps_setting_without_public_attribute(build_member):
    population = loops.Population(map(build_member, range(2)))
    population.fit(X, Y, epochs=6, **FIT_OPTIONS)
    expected = build_member(1)
    expected.fit(X, Y, epochs=6, **FIT_OPTIONS)
    np.testing.assert_allclose(flatten_weights(population.trainers[1]), flatten_weights(expected), atol=1e-5)


def test_fit_rejects_shared_inner_optimizer():
    mapping = keras.optimizers.OptimizerMap(keras.optimizers.SGD())
    trainers = [build_trainer(optimizer=keras.optimizers.MultiOptimizer(mapping)) for _ in range(2)]
    with pytest.raises(ValueError, match="share an optimizer"):
        loops.Population(trainers).fit(X, Y, **FIT_OPTIONS)


def test_failed_member_has_no_score_prediction_or_rank():
    rates = iter([1e6, 0.1])

    def build_fold_trainer():
        return build_trainer(optimizer=keras.optimizers.SGD(next(rates)), metrics=["mae"])

    result = loops.cross_validate(build_fold_trainer, X, Y, [range(4), range(4, 8)], epochs=9, **FIT_OPTIONS)
    population = result.population
    assert list(population.failures) == [0]
    assert population.histories[0]["loss"]
    np.testing.assert_equal(result.scores[0], {"loss": np.nan, "mae": np.nan})
    assert np.isnan(result.predictions[:4]).all()
    assert result.scores[1]["loss"] == pytest.approx(np.mean((result.predictions[4:] - Y[4:]) ** 2))
    best, failed = population.ranking()
    assert np.isfinite(best["loss"])
    assert np.isnan([failed["loss"], failed["mae"]]).all()


@pytest.mark.slow
@pytest.mark.parametrize("member_count", [2, 4], ids=["sequential", "grouped"])
def test_checkpoint_of_later_group_is_rejected_before_training(member_count, tmp_path):
    half = member_count // 2
    rows = [range(8)] * half + [range(6)] * half

    def build_population(last_rate):
        rates = [0.1] * (member_count - 1) + [last_rate]
        return loops.Population(build_trainer(optimizer=keras.optimizers.SGD(rate)) for rate in rates)

    def fit_population(population, epochs):
        return population.fit(X, Y, epochs, rows=rows, checkpoint_dir=tmp_path, **FIT_OPTIONS)

    original = build_population(0.1)
    histories = fit_population(original, 1)
    files = sorted(tmp_path.rglob("*.fusetape"))
    changed = build_population(0.2)
    with pytest.raises(ValueError, match="different run"):
        fit_population(changed, 2)
    assert changed.trainers[0].optimizer.iterations == 0
    lock = filelock.FileLock(tmp_path / f"member_{half}" / ".lock")
    with lock, pytest.raises(ValueError, match="Another process"):
        fit_population(original, 2)
    assert sorted(tmp_path.rglob("*.fusetape")) == files
    assert original.histories == histories


@pytest.mark.parametrize(
    ("cause", "message"),
    [
        ("monitor", "monitors 'val_loss'"),
        ("check_finite", "(?i:nan)"),
        ("run_eagerly", "run_eagerly"),
        ("gradient", "No gradient"),
    ],
)
def test_error_of_later_member_is_raised_before_training(cause, message, tmp_path):
    x = X.copy()
    first = build_trainer(check_finite=False)
    second = build_trainer(run_eagerly=cause == "run_eagerly")
    options = {"rows": [range(4), range(2, 8)]}
    if cause == "monitor":
        options["callbacks"] = lambda index: [loops.EarlyStopping(["loss", "val_loss"][index])]
    elif cause == "check_finite":
        x[7] = np.nan
    elif cause == "run_eagerly":
        options["checkpoint_dir"] = tmp_path
    else:
        first = build_trainer(layers.Sequential([layers.Dense(1), build_output_layer(tf.identity)]))
        second = build_trainer(layers.Sequential([layers.Dense(1), build_output_layer(tf.stop_gradient)]))
    with pytest.raises(ValueError, match=message):
        loops.Population([first, second]).fit(x, Y, **options, **FIT_OPTIONS)
    assert first.optimizer.iterations == 0


def build_output_layer(function):
    """Returns a function whose settings do not show which `function` it applies."""
    get_function = {"function": function}.get
    return lambda x: get_function("function")(x)
