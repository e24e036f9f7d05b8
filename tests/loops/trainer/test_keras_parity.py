"""Compares Trainer with Keras for every built-in loss and metric, with options, masks and sample weights."""

import functools
import inspect
from typing import Any, NamedTuple

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from fusetape import layers, loops
from fusetape.loops.trainer import cross_entropy_losses

# Keras warns about combinations that the grid includes on purpose.
pytestmark = pytest.mark.filterwarnings("ignore")

SPARSE_LOSS = "sparse_categorical_crossentropy"
EXAMPLE_COUNT = 10
BATCH_SIZE = 6
SEQUENCE_LENGTH = 4
CLASS_COUNT = 3
# Each class is tested with its defaults, and with each of these values that it accepts.
OPTIONAL_ARGUMENTS = {
    "alpha": [0.4],
    "apply_class_balancing": [True],
    "average": ["macro"],
    "axis": [1],
    "beta": [2.0],
    "class_id": [1],
    "curve": ["PR"],
    "delta": [0.3],
    "from_logits": [True],
    "gamma": [1.5],
    "ignore_class": [1],
    "k": [2],
    "label_smoothing": [0.3],
    "q": [0.8],
    "reduction": ["sum", "mean_with_sample_weight", "none"],
    "threshold": [0.3],
    "top_k": [1],
}
REQUIRED_ARGUMENTS = {
    "num_classes": CLASS_COUNT,
    "precision": 0.5,
    "recall": 0.5,
    "sensitivity": 0.5,
    "specificity": 0.5,
    "target_class_ids": [0, 1],
}
# Base classes, and classes that do not take (targets, outputs).
EXCLUDED_CLASSES = {"Loss", "Metric", "Mean", "Sum", "MeanMetricWrapper", "MeanTensor", "Reduction"}
# Whether the inputs are padded sequences, and whether there are sample weights.
DATA_VARIANTS = {
    "plain": (False, False),
    "weighted": (False, True),
    "masked": (True, False),
    "masked_weighted": (True, True),
}
SHAPE_ERRORS = (ValueError, tf.errors.InvalidArgumentError)
# The cases that Keras cannot compute, and for which Trainer must raise as well. See also `is_unsupported`.
UNSUPPORTED_VARIANTS = {
    "BinaryIoU": {"weighted", "masked_weighted"},
    "CTC": {"weighted", "masked", "masked_weighted"},
    "Circle": {"masked", "masked_weighted"},
    "F1Score": {"masked", "masked_weighted"},
    "FBetaScore": {"masked", "masked_weighted"},
    "IoU": {"weighted", "masked_weighted"},
    "MeanIoU": {"weighted", "masked_weighted"},
    "R2Score": {"masked", "masked_weighted"},
}


class Case(NamedTuple):
    model: Any
    x: np.ndarray
    y: np.ndarray
    sample_weight: np.ndarray | None


class ClassWeightedLoss(keras.losses.SparseCategoricalCrossentropy):
    def __call__(self, y, output, sample_weight=None):
        return super().__call__(y, output, 1.0 + 9.0 * tf.cast(y == 0, tf.float32))


def list_builtin_classes(module, base_class):
    classes = inspect.getmembers(module, inspect.isclass)
    return [name for name, cls in classes if issubclass(cls, base_class) and name not in EXCLUDED_CLASSES]


def iter_arguments(cls):
    """Yields the name of the option under test, or None for the defaults, and the constructor arguments."""
    parameters = inspect.signature(cls).parameters
    required_arguments = {}
    for name, parameter in parameters.items():
        if name in REQUIRED_ARGUMENTS and parameter.default is parameter.empty:
            required_arguments[name] = REQUIRED_ARGUMENTS[name]
    yield None, required_arguments
    for name in parameters:
        for value in OPTIONAL_ARGUMENTS.get(name, ()):
            yield name, required_arguments | {name: value}


def list_variants(option):
    if option is None:
        return list(DATA_VARIANTS)
    return ["plain", "masked_weighted"]


def is_unsupported(class_name, option, variant):
    # In a sequence, axis=1 reduces the time axis, which the mask and the weights then do not match.
    if option == "axis" and variant == "masked_weighted":
        return True
    return variant in UNSUPPORTED_VARIANTS.get(class_name, ())


def create_targets(class_name, shape, rng):
    if class_name == "CTC":
        return np.tile([1, 2], (EXAMPLE_COUNT, 1))
    labels = rng.integers(CLASS_COUNT, size=shape)
    if class_name.startswith("Sparse") or class_name in ("CategoricalGeneralizedCrossEntropy", "Circle"):
        return labels
    return np.eye(CLASS_COUNT, dtype="float32")[labels]


def create_case(class_name, arguments, variant, rng):
    """Returns a model and data that suit the loss or metric class."""
    has_mask, has_weights = DATA_VARIANTS[variant]
    shape = (EXAMPLE_COUNT,)
    if has_mask or class_name == "CTC":
        shape = (EXAMPLE_COUNT, SEQUENCE_LENGTH)
    x = rng.integers(1, 9, shape)
    if has_mask:
        lengths = rng.integers(1, SEQUENCE_LENGTH + 1, (EXAMPLE_COUNT, 1))
        x = np.where(np.arange(SEQUENCE_LENGTH) < lengths, x, 0)
    if arguments.get("from_logits"):
        activation = None
    elif class_name.startswith("Binary"):
        activation = "sigmoid"
    else:
        activation = "softmax"
    embedding = keras.layers.Embedding(9, 4, keras.initializers.RandomNormal(0, 2), mask_zero=has_mask)
    model = keras.Sequential([embedding, keras.layers.Dense(CLASS_COUNT, activation)])
    sample_weight = None
    if has_weights:
        sample_weight = rng.uniform(size=shape).astype("float32")
    return Case(model, x, create_targets(class_name, shape, rng), sample_weight)


def evaluate_with_keras(case, compile_arguments):
    """Calls `test_step` on both batches, which is much faster than `Model.evaluate`."""
    case.model.compile(**compile_arguments, run_eagerly=True)
    arrays = [array for array in (case.x, case.y, case.sample_weight) if array is not None]
    case.model.test_step(tuple(tf.constant(array[:BATCH_SIZE]) for array in arrays))
    return case.model.test_step(tuple(tf.constant(array[BATCH_SIZE:]) for array in arrays))


def evaluate_with_trainer(case, trainer_arguments, batch_size=BATCH_SIZE):
    trainer = loops.Trainer(case.model, **trainer_arguments, run_eagerly=True)
    return trainer.evaluate(case.x, case.y, batch_size, case.sample_weight)


def assert_logs_close(actual, expected, description=""):
    assert actual.keys() == expected.keys(), description
    for name in expected:
        message = f"{name}: {description}"
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-4, atol=1e-6, err_msg=message)


def assert_grid_matches_keras(class_name, grid, create_compile_arguments, rng):
    """Compares every case of `grid` with Keras. Both must raise for exactly the unsupported cases."""
    for option, arguments in grid:
        for variant in list_variants(option):
            case = create_case(class_name, arguments, variant, rng)
            if is_unsupported(class_name, option, variant):
                for evaluate_case in (evaluate_with_keras, evaluate_with_trainer):
                    with pytest.raises(SHAPE_ERRORS):
                        evaluate_case(case, create_compile_arguments(arguments))
                continue
            expected = evaluate_with_keras(case, create_compile_arguments(arguments))
            actual = evaluate_with_trainer(case, create_compile_arguments(arguments))
            assert_logs_close(actual, expected, f"{arguments}, {variant}")


def create_loss_arguments(class_name, arguments):
    return {"loss": getattr(keras.losses, class_name)(**arguments)}


def select_first_logit(y, output):
    return output[..., 0]


def create_metric_arguments(class_name, arguments):
    if arguments.get("from_logits"):
        loss = select_first_logit
    elif class_name.startswith("Sparse"):
        loss = SPARSE_LOSS
    else:
        loss = "mse"
    if class_name in ("accuracy", "Sparse accuracy"):
        return {"loss": loss, "metrics": ["accuracy"], "weighted_metrics": ["accuracy"]}
    cls = getattr(keras.metrics, class_name)
    return {
        "loss": loss,
        "metrics": [cls(**arguments, name="plain")],
        "weighted_metrics": [cls(**arguments, name="weighted")],
    }


@pytest.mark.fast_cases("MeanAbsoluteError")
@pytest.mark.parametrize("class_name", list_builtin_classes(keras.losses, keras.Loss))
def test_loss_matches_keras(class_name, rng):
    grid = iter_arguments(getattr(keras.losses, class_name))
    assert_grid_matches_keras(class_name, grid, functools.partial(create_loss_arguments, class_name), rng)


def test_every_loss_with_from_logits_is_a_known_cross_entropy():
    classes = [getattr(keras.losses, name) for name in list_builtin_classes(keras.losses, keras.Loss)]
    names = {cls().fn.__name__ for cls in classes if "from_logits" in inspect.signature(cls).parameters}
    assert names and names <= cross_entropy_losses.CROSS_ENTROPY_LOSSES


@pytest.mark.fast_cases("MeanSquaredError")
@pytest.mark.parametrize("class_name", list_builtin_classes(tf_keras.losses, tf_keras.losses.Loss))
def test_tf_keras_loss_matches_direct_call(class_name, rng):
    cls = getattr(tf_keras.losses, class_name)
    for option, arguments in iter_arguments(cls):
        if option == "axis" or arguments.get("reduction") == "mean_with_sample_weight":
            continue
        case = create_case(class_name, arguments, "masked_weighted", rng)
        expected = np.mean(cls(**arguments)(case.y, case.model(case.x), case.sample_weight))
        actual = evaluate_with_trainer(case, {"loss": cls(**arguments)}, EXAMPLE_COUNT)
        assert_logs_close(actual, {"loss": expected}, arguments)


@pytest.mark.fast_cases("Sparse accuracy")
@pytest.mark.parametrize(
    "class_name", [*list_builtin_classes(keras.metrics, keras.Metric), "accuracy", "Sparse accuracy"]
)
def test_metric_matches_keras(class_name, rng):
    grid = [(None, {})]
    if class_name not in ("accuracy", "Sparse accuracy"):
        grid = iter_arguments(getattr(keras.metrics, class_name))
    assert_grid_matches_keras(class_name, grid, functools.partial(create_metric_arguments, class_name), rng)


@pytest.mark.fast_cases("BinaryCrossentropy-*")
@pytest.mark.parametrize(
    ("loss_name", "metric_name"),
    [
        ("BinaryCrossentropy", "Precision"),
        ("CategoricalFocalCrossentropy", "AUC"),
        ("LogCosh", "RootMeanSquaredError"),
        ("SparseCategoricalCrossentropy", "SparseTopKCategoricalAccuracy"),
    ],
)
def test_compiled_evaluation_matches_keras(loss_name, metric_name, rng):
    def create_arguments():
        return create_metric_arguments(metric_name, {}) | create_loss_arguments(loss_name, {})

    case = create_case(loss_name, {}, "masked_weighted", rng)
    expected = evaluate_with_keras(case, create_arguments())
    trainer = loops.Trainer(case.model, **create_arguments(), jit_compile=True)
    assert_logs_close(trainer.evaluate(case.x, case.y, BATCH_SIZE, case.sample_weight), expected)
    assert trainer.test_loop.jit_compiled


@pytest.mark.fast_cases("sparse")
@pytest.mark.parametrize(
    ("loss_class", "arguments"),
    [
        pytest.param(keras.losses.SparseCategoricalCrossentropy, {}, id="sparse"),
        pytest.param(keras.losses.SparseCategoricalCrossentropy, {"label_smoothing": 0.2}, id="smoothing"),
        pytest.param(
            keras.losses.SparseCategoricalCrossentropy,
            {"ignore_class": 1, "from_logits": True},
            id="ignore_class",
        ),
        pytest.param(keras.losses.BinaryCrossentropy, {"reduction": "mean_with_sample_weight"}, id="binary"),
        pytest.param(keras.losses.Huber, {"reduction": "none"}, id="no_reduction"),
        pytest.param(ClassWeightedLoss, {}, id="subclass"),
    ],
)
def test_compiled_training_matches_keras_with_masks_and_weights(loss_class, arguments, rng):
    class_name = loss_class.__name__
    if loss_class is ClassWeightedLoss:
        class_name = "SparseCategoricalCrossentropy"
    reference_model, x, y, sample_weight = create_case(class_name, arguments, "masked_weighted", rng)
    model = keras.models.clone_model(reference_model)
    reference_model(x)
    model(x)
    model.set_weights(reference_model.get_weights())
    fit_options = {"epochs": 3, "batch_size": 5, "shuffle": False, "verbose": 0}
    fit_options |= {"sample_weight": sample_weight, "validation_data": (x, y)}

    reference_model.compile("sgd", loss_class(**arguments), metrics=["accuracy"], run_eagerly=True)
    expected = reference_model.fit(x, y, **fit_options).history
    trainer = loops.Trainer(model, loss_class(**arguments), "sgd", ["accuracy"])
    assert_logs_close(trainer.fit(x, y, **fit_options), expected)
    np.testing.assert_allclose(model.get_weights()[0], reference_model.get_weights()[0], atol=1e-5)
    assert trainer.jit_compiled


def compute_squared_error(y, output):
    return tf.reduce_mean(tf.square(y - output), -1)


@pytest.mark.fast_cases("*-eager")
@pytest.mark.parametrize("run_eagerly", [True, False], ids=["eager", "xla"])
@pytest.mark.parametrize("loss", ["mse", compute_squared_error], ids=["builtin", "custom"])
def test_per_example_weight_is_not_broadcast_along_the_sequence(loss, run_eagerly, rng):
    model = layers.Dense(2)
    x = rng.normal(size=(3, 3, 2)).astype("float32")
    expected = np.mean(np.square(model(x) - x)[0]) / 3
    trainer = loops.Trainer(model, loss, run_eagerly=run_eagerly)
    logs = trainer.evaluate(x, x, sample_weight=np.array([1, 0, 0], "float32"))
    assert logs["loss"] == pytest.approx(expected)


@pytest.mark.fast_cases("smoothing")
@pytest.mark.parametrize(
    ("loss", "loss_from_logits"),
    [
        pytest.param(
            "categorical_focal_crossentropy",
            keras.losses.CategoricalFocalCrossentropy(from_logits=True),
            id="focal",
        ),
        pytest.param("binary_crossentropy", keras.losses.BinaryCrossentropy(from_logits=True), id="binary"),
        pytest.param(
            keras.losses.CategoricalCrossentropy(label_smoothing=0.2),
            keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.2),
            id="smoothing",
        ),
        pytest.param(ClassWeightedLoss(), ClassWeightedLoss(from_logits=True), id="subclass"),
    ],
)
def test_logits_are_never_clipped_as_probabilities(loss, loss_from_logits, classification_data):
    x, y = classification_data
    if not isinstance(loss, ClassWeightedLoss):
        y = np.eye(3)[y]
    model = layers.Sequential([layers.Dense(3)])
    trainer = loops.Trainer(model, loss, "sgd")
    actual = trainer.evaluate(x, y, 100)["loss"]
    assert actual == pytest.approx(float(loss_from_logits(y, model(x))), rel=1e-5)

    model.add(layers.Flatten())  # the output is no longer known to be logits
    previous_outputs = model(x)
    with pytest.raises(ValueError, match="from_logits=True"):
        trainer.fit(x, y, batch_size=50)
    np.testing.assert_array_equal(model(x), previous_outputs)


def test_tf_keras_metric_ignores_masked_positions(rng):
    case = create_case("SparseCategoricalCrossentropy", {}, "masked_weighted", rng)

    def evaluate_metric(keras_module):
        metric = keras_module.metrics.SparseCategoricalCrossentropy()
        return evaluate_with_trainer(case, {"loss": SPARSE_LOSS, "weighted_metrics": [metric]})

    assert_logs_close(evaluate_metric(tf_keras), evaluate_metric(keras))
