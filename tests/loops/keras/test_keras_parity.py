"""Compares `loops.keras.fit` with `Model.fit` across models, data formats and arguments."""

import functools
import itertools
import random
import signal
from typing import Any, NamedTuple

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from fusetape.loops.engine.run import Run
from fusetape.loops.keras import fit

pytestmark = pytest.mark.filterwarnings("ignore")

X = np.random.default_rng(0).normal(size=(40, 4))
LABELS = X[:, :3].argmax(1)
TARGETS = 3 * X[:, 0]
SPARSE_LOSS = "sparse_categorical_crossentropy"

fit_without_xla = functools.partial(fit, jit_compile=False)


class Problem(NamedTuple):
    """A compiled model and its training data."""

    model: Any
    x: Any
    y: Any


def compile_problem(model, loss, x, y):
    model.compile("sgd", loss)
    return Problem(model, x, y)


def build_sequential(keras_module, *layers, shape=(4,), **input_options):
    return keras_module.Sequential([keras_module.Input(shape, **input_options), *layers])


def build_classifier(keras_module):
    layers = keras_module.layers
    model = build_sequential(keras_module, layers.Dense(5, "tanh"), layers.Dense(3, "softmax"))
    return compile_problem(model, SPARSE_LOSS, X, LABELS)


def build_custom_loss_model(keras_module):
    class SquaredError(keras_module.losses.Loss):
        def call(self, y, output):
            return tf.reduce_mean(tf.square(tf.cast(y, output.dtype) - output), -1)

    model = build_sequential(keras_module, keras_module.layers.Dense(1))
    return compile_problem(model, SquaredError(), X, TARGETS)


def build_stateful_model(keras_module):
    layers = [keras_module.layers.SimpleRNN(3, stateful=True), keras_module.layers.Dense(3, "softmax")]
    model = build_sequential(keras_module, *layers, shape=(4, 1), batch_size=10)
    return compile_problem(model, SPARSE_LOSS, X[..., None], LABELS)


def build_masked_model(keras_module):
    layers = [keras_module.layers.Embedding(5, 3, mask_zero=True), keras_module.layers.Dense(3, "softmax")]
    model = build_sequential(keras_module, *layers, dtype="int32")
    tokens = np.abs(2 * X).astype("int32") % 5
    return compile_problem(model, SPARSE_LOSS, tokens, tokens % 3)


def build_two_output_model(keras_module):
    inputs = keras_module.Input((4,))
    probabilities = keras_module.layers.Dense(3, "softmax", name="category")(inputs)
    size = keras_module.layers.Dense(1, name="size")(inputs)
    model = keras_module.Model(inputs, [probabilities, size])
    return compile_problem(model, [SPARSE_LOSS, "mse"], X, [LABELS, TARGETS])


def build_model_without_targets(keras_module):
    class SquaredPenalty(keras_module.layers.Layer):
        def call(self, x):
            self.add_loss(tf.reduce_mean(tf.square(x)))
            return x

    inputs = [keras_module.Input((4,)), keras_module.Input((4,))]
    difference = keras_module.layers.Dense(1)(inputs[0] - inputs[1])
    model = keras_module.Model(inputs, SquaredPenalty()(difference))
    return compile_problem(model, None, [X, X[::-1]], None)


def build_custom_step_model(keras_module):
    class TargetSpecReporter(keras_module.Sequential):
        """Logs the rank and the item size of the targets that its step receives."""

        def train_step(self, data):
            y = data[1]
            return super().train_step(data) | {"target_spec": tf.constant(y.shape.rank + y.dtype.size / 10)}

    model = TargetSpecReporter([keras_module.Input((4,)), keras_module.layers.Dense(1)])
    return compile_problem(model, "mae", X, TARGETS)


def build_model_mutated_after_compile(keras_module):
    problem = build_classifier(keras_module)
    problem.model.layers[0].trainable = False
    problem.model.layers[0].activation = None
    return problem


def convert_arrays(convert_array, x, y):
    return tf.nest.map_structure(lambda array: None if array is None else convert_array(array), (x, y))


def convert_to_float16(array):
    return array.astype("float16") if array.dtype == float else array


def convert_to_pandas(array):
    """The index is reversed, so that selecting by label would differ from selecting by position."""
    pandas_class = {1: pd.Series, 2: pd.DataFrame}.get(array.ndim)
    if pandas_class is None:
        return array
    return pandas_class(array, index=np.arange(len(array))[::-1])


def convert_to_dataset(x, y):
    arrays = (x,) if y is None else (x, y)
    return tf.data.Dataset.from_tensor_slices(keras.tree.lists_to_tuples(arrays)).batch(10), None


MODELS = {
    "classifier": build_classifier,
    "custom_loss": build_custom_loss_model,
    "stateful": build_stateful_model,
    "masked": build_masked_model,
    "two_outputs": build_two_output_model,
    "no_targets": build_model_without_targets,
    "custom_step": build_custom_step_model,
    "mutated": build_model_mutated_after_compile,
}
DATA_FORMATS = {
    "arrays": functools.partial(convert_arrays, np.asarray),
    "float16": functools.partial(convert_arrays, convert_to_float16),
    "tensors": functools.partial(convert_arrays, tf.constant),
    "pandas": functools.partial(convert_arrays, convert_to_pandas),
    "dataset": convert_to_dataset,
}
ARGUMENTS = {
    "initial_epoch": lambda x, y: {"initial_epoch": 1},
    "validation_split": lambda x, y: {"validation_split": 0.25, "validation_freq": 2},
    "validation_data": lambda x, y: {"validation_data": x if isinstance(x, tf.data.Dataset) else (x, y)},
    "class_weight": lambda x, y: {"class_weight": {0: 3.0, 1: 0.5, 2: 1.0}},
    "string_class_keys": lambda x, y: {"class_weight": {"1": 9.0}},
    "sample_weight": lambda x, y: {"sample_weight": pd.Series(np.linspace(0, 2, 40))},
    "both_weights": lambda x, y: {"sample_weight": np.linspace(0, 2, 40), "class_weight": {0: 2, 1: 1, 2: 1}},
}

# The cases that `Model.fit` rejects, and the exception that it and `fit` raise. Every other case must train.
EXPECTED_ERRORS = {
    "keras": {
        "classifier-dataset-validation_split": ValueError,
        "classifier-float16-both_weights": ValueError,
        "custom_loss-arrays-both_weights": ValueError,
        "custom_loss-dataset-sample_weight": ValueError,
        "custom_step-arrays-both_weights": ValueError,
        "masked-arrays-class_weight": ValueError,
        "masked-dataset-both_weights": ValueError,
        "masked-float16-string_class_keys": ValueError,
        "mutated-tensors-both_weights": ValueError,
        "no_targets-pandas-both_weights": ValueError,
        "no_targets-tensors-class_weight": IndexError,
        "no_targets-tensors-string_class_keys": IndexError,
        "stateful-tensors-both_weights": ValueError,
        "two_outputs-dataset-string_class_keys": ValueError,
        "two_outputs-float16-both_weights": ValueError,
        "two_outputs-pandas-class_weight": ValueError,
    },
    "tf_keras": {
        "classifier-dataset-string_class_keys": ValueError,
        "classifier-dataset-validation_split": ValueError,
        "custom_loss-arrays-both_weights": tf.errors.InvalidArgumentError,
        "custom_loss-arrays-string_class_keys": ValueError,
        "custom_loss-dataset-sample_weight": ValueError,
        "custom_loss-tensors-class_weight": tf.errors.InvalidArgumentError,
        "custom_step-arrays-both_weights": tf.errors.InvalidArgumentError,
        "custom_step-dataset-string_class_keys": ValueError,
        "custom_step-float16-class_weight": tf.errors.InvalidArgumentError,
        "masked-arrays-class_weight": tf.errors.InvalidArgumentError,
        "masked-dataset-both_weights": ValueError,
        "masked-float16-string_class_keys": ValueError,
        "mutated-pandas-string_class_keys": ValueError,
        "no_targets-pandas-both_weights": AttributeError,
        "no_targets-tensors-class_weight": AttributeError,
        "no_targets-tensors-string_class_keys": ValueError,
        "stateful-tensors-string_class_keys": ValueError,
        "two_outputs-dataset-string_class_keys": ValueError,
        "two_outputs-float16-both_weights": ValueError,
        "two_outputs-pandas-class_weight": ValueError,
    },
}


def generate_pairwise_cases(*axes):
    """Returns a subset of the product of `axes` that contains every pair of values from two axes."""
    candidates = list(itertools.product(*axes))
    random.Random(0).shuffle(candidates)
    uncovered_pairs = set()
    for case in candidates:
        uncovered_pairs.update(itertools.combinations(case, 2))

    def count_new_pairs(case):
        return len(uncovered_pairs.intersection(itertools.combinations(case, 2)))

    cases = []
    while uncovered_pairs:
        case = max(candidates, key=count_new_pairs)
        cases.append(case)
        uncovered_pairs.difference_update(itertools.combinations(case, 2))
    return cases


PAIRWISE_CASES = ["-".join(case) for case in generate_pairwise_cases(MODELS, DATA_FORMATS, ARGUMENTS)]


def train_model(keras_module, fit_function, build_problem=build_classifier, convert_data=None, **options):
    """Builds a seeded model, trains it with `fit_function`, and returns it."""
    keras_module.utils.set_random_seed(0)
    model, x, y = build_problem(keras_module)
    if convert_data is not None:
        x, y = convert_data(x, y)
    fit_function(model, x, y, **{"epochs": 2, "shuffle": False, "verbose": 0} | options)
    return model


def prepare_case(keras_module, case):
    """Returns a function that trains the model of `case` with the fit function that it receives."""
    model_name, data_format, arguments = case.split("-")
    _, x, y = MODELS[model_name](keras_module)
    options = ARGUMENTS[arguments](*DATA_FORMATS[data_format](x, y))
    if data_format != "dataset":
        options["batch_size"] = 10
    return functools.partial(
        train_model,
        keras_module,
        build_problem=MODELS[model_name],
        convert_data=DATA_FORMATS[data_format],
        **options,
    )


def assert_same_training(actual_model, expected_model):
    actual_history = actual_model.history.history
    expected_history = expected_model.history.history
    assert actual_history.keys() == expected_history.keys()
    for name, expected in expected_history.items():
        assert len(actual_history[name]) == len(expected)
        np.testing.assert_allclose(actual_history[name], expected, atol=1e-5, err_msg=name)
    for actual, expected in zip(actual_model.get_weights(), expected_model.get_weights(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_every_expected_error_belongs_to_a_case():
    for errors in EXPECTED_ERRORS.values():
        assert errors.keys() <= set(PAIRWISE_CASES)


@pytest.mark.fast_cases(
    "keras-custom_step-arrays-initial_epoch",
    "keras-mutated-dataset-initial_epoch",
    "*-classifier-dataset-validation_split",
    "keras-custom_loss-dataset-sample_weight",
)
@pytest.mark.parametrize("case", PAIRWISE_CASES)
def test_fit_matches_model_fit(keras_variant, case):
    train_case = prepare_case(keras_variant.keras, case)
    expected_error = EXPECTED_ERRORS[keras_variant.name].get(case)
    if expected_error is None:
        assert_same_training(train_case(fit_without_xla), train_case(keras_variant.keras.Model.fit))
        return
    with pytest.raises(expected_error):
        train_case(keras_variant.keras.Model.fit)
    with pytest.raises(expected_error):
        train_case(fit_without_xla)


@pytest.mark.fast_cases("tf_keras-classifier-float16-class_weight")
@pytest.mark.parametrize("case", ["two_outputs-pandas-validation_split", "classifier-float16-class_weight"])
def test_fit_under_xla_matches_model_fit(keras_variant, case):
    train_case = prepare_case(keras_variant.keras, case)
    model = train_case(functools.partial(fit, jit_compile=True))
    assert model._fusetape_loops.train.jit_compiled
    assert_same_training(model, train_case(keras_variant.keras.Model.fit))


@pytest.mark.fast_cases("keras-on_train_batch_end")
@pytest.mark.parametrize("hook_name", ["on_epoch_begin", "on_epoch_end", "on_train_batch_end"])
def test_callback_can_freeze_a_layer(keras_variant, hook_name):
    keras_module = keras_variant.keras

    def freeze_first_layer(self, index, logs=None):
        if index == 1:
            self.model.layers[0].trainable = False
            self.model.make_train_function(force=True)

    callback_class = type("FreezeLayer", (keras_module.callbacks.Callback,), {hook_name: freeze_first_layer})

    def train_with_callback(fit_function):
        return train_model(keras_module, fit_function, epochs=3, batch_size=10, callbacks=[callback_class()])

    assert_same_training(train_with_callback(fit_without_xla), train_with_callback(keras_module.Model.fit))


@pytest.mark.parametrize("set_limit", [keras.config.set_max_epochs, keras.config.set_max_steps_per_epoch])
def test_limits_in_keras_config_apply(set_limit):
    set_limit(1)
    try:
        actual_model = train_model(keras, fit, batch_size=20)
        expected_model = train_model(keras, keras.Model.fit, batch_size=20)
    finally:
        set_limit(None)
    assert_same_training(actual_model, expected_model)


@pytest.mark.fast_cases("keras")
def test_overridden_evaluate_is_called(keras_variant):
    class ConstantScoreModel(keras_variant.keras.Sequential):
        def evaluate(self, *args, **kwargs):
            return {"score": 7}

    def build_problem(keras_module):
        return compile_problem(ConstantScoreModel([keras_module.layers.Dense(1)]), "mse", X, TARGETS)

    model = train_model(keras_variant.keras, fit, build_problem, validation_split=0.5)
    assert model.history.history["val_score"] == [7, 7]


@pytest.mark.fast_cases("keras-13")
@pytest.mark.parametrize(
    ("keras_variant", "interrupt_step"), [("keras", 13), ("tf_keras", 16)], indirect=["keras_variant"]
)
def test_resume_restores_callback_state(keras_variant, interrupt_step, tmp_path, monkeypatch):
    """An epoch has 4 steps, so one run is interrupted within an epoch and the other between two."""
    keras_module = keras_variant.keras
    keras_callbacks = keras_module.callbacks
    run_next_call = Run.run_next_call

    class EpochCounter(keras_callbacks.Callback):
        def on_train_begin(self, logs):
            self.epochs = []

        def on_epoch_end(self, epoch, logs):
            self.epochs.append(epoch)
            logs["epoch_count"] = len(self.epochs)

    def train_with_checkpoints(run_name, interrupt_step=None):
        def run_single_step(self, *args, **kwargs):
            epoch_logs = run_next_call(self, max_epochs=1, single_step=True)
            if self.state.total_steps == interrupt_step:
                signal.raise_signal(signal.SIGINT)
            return epoch_logs

        monkeypatch.setattr(Run, "run_next_call", run_single_step)
        path = str(tmp_path / run_name)
        csv_logger = keras_callbacks.CSVLogger(f"{path}.csv")
        callbacks = [
            EpochCounter(),
            keras_callbacks.LearningRateScheduler(lambda epoch, rate: 1.5 * float(rate)),
            keras_callbacks.ReduceLROnPlateau(patience=2, min_delta=0.01),
            keras_callbacks.EarlyStopping(patience=6, restore_best_weights=True),
            keras_callbacks.ModelCheckpoint(f"{path}.keras", save_best_only=True),
            csv_logger,
        ]
        try:
            model = train_model(
                keras_module,
                fit,
                epochs=12,
                batch_size=10,
                callbacks=callbacks,
                validation_data=(X, (LABELS + 1) % 3),
                checkpoint_dir=path,
            )
        except KeyboardInterrupt:
            csv_logger.on_train_end()  # closes its file
            raise
        return {
            "history": model.history.history,
            "weights": model.get_weights(),
            "best_weights": keras_module.models.load_model(f"{path}.keras").get_weights(),
            "csv_rows": np.loadtxt(f"{path}.csv", "float32", delimiter=",", skiprows=1),
        }

    with pytest.raises(KeyboardInterrupt):
        train_with_checkpoints("interrupted", interrupt_step)
    actual = train_with_checkpoints("interrupted")
    expected = train_with_checkpoints("uninterrupted")
    np.testing.assert_equal(actual, expected)
    assert 4 < len(expected["history"]["loss"]) < 12
