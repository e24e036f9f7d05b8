"""The options and callbacks that `Trainer.fit` shares with `Model.fit` have the effects of stock Keras."""

import csv

import keras
import numpy as np
import pytest
import tensorflow as tf

from fusetape import layers, loops

X = np.sin(np.arange(138.0)).reshape(23, 6).astype("float32")
Y = X[:, :3].argmax(1)
LOSS = "sparse_categorical_crossentropy"
KERNEL = np.cos(np.arange(18.0)).reshape(6, 3).astype("float32")
WEIGHTS = [KERNEL, np.zeros(3, "float32")]


def build_trainer(optimizer, **options):
    model = layers.Dense(3, "softmax", input_shape=(6,))
    model.set_weights(WEIGHTS)
    return loops.Trainer(model, LOSS, optimizer, ["accuracy"], **{"jit_compile": False, **options})


def fit_keras_model(keras_module, optimizer, *data, **options):
    model = keras_module.Sequential([keras_module.Input([6]), keras_module.layers.Dense(3, "softmax")])
    model.set_weights(WEIGHTS)
    model.compile(optimizer, LOSS, metrics=["accuracy"], jit_compile=False)
    return model.fit(*data, shuffle=False, verbose=0, **options).history, model.get_weights()


def fit_trainer(optimizer, *data, **options):
    trainer = build_trainer(optimizer)
    return trainer.fit(*data, shuffle=False, verbose=0, **options), trainer.model.get_weights()


def assert_results_close(actual, expected):
    assert actual[0].keys() == expected[0].keys()
    for name, values in expected[0].items():
        np.testing.assert_allclose(actual[0][name], values, rtol=1e-4, err_msg=name)
    for actual_weight, expected_weight in zip(actual[1], expected[1], strict=True):
        np.testing.assert_allclose(actual_weight, expected_weight, atol=1e-5)


@pytest.mark.fast_cases("arrays")
@pytest.mark.parametrize("source", ["arrays", "dataset"])
def test_validation_split_and_class_weight_match_keras(source):
    options = {"epochs": 2, "class_weight": {0: 3.0, 2: 0.5}}
    data = [tf.data.Dataset.from_tensor_slices((X, Y)).batch(23)]
    if source == "arrays":
        data = [X, Y]
        options["validation_split"] = 0.25
    expected = fit_keras_model(keras, keras.optimizers.SGD(0.5), *data, **options)
    assert_results_close(fit_trainer(keras.optimizers.SGD(0.5), *data, **options), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validation_split": 1}, r"must be in \[0, 1\)"),
        ({"validation_split": 0.5, "validation_data": (X, Y)}, "not both"),
        ({"class_weight": {0: -1}}, "non-negative"),
        ({"class_weight": {0: 2}, "sample_weight": np.ones(23)}, "at the same time"),
        ({"validate_ema": True}, "use_ema=True"),
        ({"callbacks": [keras.callbacks.BackupAndRestore("unused")]}, "checkpoint_dir"),
        (
            {"callbacks": [keras.callbacks.ModelCheckpoint("a.weights.h5", save_weights_only=True)]},
            "cannot save a Dense",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_conflicting_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        fit_trainer("sgd", X, Y, **options)


def create_stock_callbacks(keras_module):
    callbacks = keras_module.callbacks
    return [
        callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
        callbacks.ReduceLROnPlateau("val_loss", factor=0.5, patience=2, min_delta=9),
        callbacks.EarlyStopping("val_accuracy", min_delta=9, patience=4, restore_best_weights=True),
    ]


@pytest.mark.fast_cases("keras")
def test_stock_callbacks_match_keras(keras_variant):
    keras_module = keras_variant.keras

    def get_options():
        return {"epochs": 9, "validation_data": (X, Y), "callbacks": create_stock_callbacks(keras_module)}

    expected = fit_keras_model(keras_module, keras_module.optimizers.SGD(0.5), X, Y, **get_options())
    assert len(expected[0]["loss"]) == 5
    assert_results_close(fit_trainer(keras_module.optimizers.SGD(0.5), X, Y, **get_options()), expected)


@pytest.mark.slow
def test_stock_callbacks_resume_beside_report_callbacks(keras_variant, tmp_path):
    keras_module = keras_variant.keras
    reported_epochs = []

    def fit_epochs(epochs, directory):
        callbacks = [lambda report: reported_epochs.append(report.epoch)]
        callbacks += create_stock_callbacks(keras_module)
        options = {"validation_data": (X, Y), "callbacks": callbacks, "checkpoint_dir": directory}
        return fit_trainer(keras_module.optimizers.SGD(0.5), X, Y, epochs, **options)

    fit_epochs(2, tmp_path)
    resumed = fit_epochs(9, tmp_path)
    assert reported_epochs == [1, 2, 3, 4, 5]
    assert_results_close(resumed, fit_epochs(9, None))


@pytest.mark.slow
def test_stock_callbacks_write_files(keras_variant, tmp_path):
    callbacks = keras_variant.keras.callbacks
    file_callbacks = [
        callbacks.CSVLogger(str(tmp_path / "log.csv")),
        callbacks.ModelCheckpoint(str(tmp_path / "best.keras"), save_best_only=True),
        callbacks.TensorBoard(str(tmp_path), histogram_freq=1),
    ]
    optimizer = keras_variant.keras.optimizers.SGD(0.1)
    history, weights = fit_trainer(optimizer, X, Y, 2, validation_data=(X, Y), callbacks=file_callbacks)
    with (tmp_path / "log.csv").open() as file:
        assert [float(row["val_loss"]) for row in csv.DictReader(file)] == history["val_loss"]
    np.testing.assert_equal(layers.load(tmp_path / "best.keras").get_weights(), weights)
    events = [
        event
        for path in tmp_path.glob("train/events*")
        for event in tf.compat.v1.train.summary_iterator(str(path))
    ]
    tags = {value.tag for event in events for value in event.summary.value}
    assert "epoch_loss" in tags
    assert any(tag.endswith(("kernel/histogram", "kernel_0/histogram")) for tag in tags), tags


@pytest.mark.slow
def test_custom_callback_sees_events_and_model_of_keras(keras_variant):
    keras_module = keras_variant.keras

    class Recorder(keras_module.callbacks.Callback):
        def __init__(self):
            super().__init__()
            self.values = []

        def on_train_batch_end(self, batch, logs=None):
            self.values += [batch, logs["loss"]]
            self.model.stop_training = len(self.values) > 12

        def on_test_end(self, logs=None):
            self.values.append(logs["loss"])

        def on_epoch_end(self, epoch, logs=None):
            self.values += [epoch, self.model.predict(X, verbose=0)[0, 0]]
            self.values += [self.model(X)[0, 0].numpy()]

    def get_options(recorder):
        return {"epochs": 3, "batch_size": 8, "validation_split": 0.3, "callbacks": [recorder]}

    expected = Recorder()
    actual = Recorder()
    fit_keras_model(keras_module, keras_module.optimizers.SGD(0.5), X, Y, **get_options(expected))
    fit_trainer(keras_module.optimizers.SGD(0.5), X, Y, **get_options(actual))
    np.testing.assert_allclose(actual.values, expected.values, rtol=1e-4)


@pytest.mark.slow
def test_validation_on_moving_averages_matches_keras(keras_variant):
    def create_optimizer(keras_module):
        return keras_module.optimizers.SGD(0.5, use_ema=True, ema_momentum=0.5)

    def get_options():
        return {"epochs": 3, "batch_size": 8, "validation_data": (X, Y)}

    optimizer = create_optimizer(keras_variant.keras)
    history, weights = fit_trainer(optimizer, X, Y, validate_ema=True, **get_options())
    raw_history, expected_weights = fit_trainer(create_optimizer(keras_variant.keras), X, Y, **get_options())
    np.testing.assert_equal((history["loss"], weights), (raw_history["loss"], expected_weights))
    final_loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)(Y, X @ weights[0] + weights[1])
    assert history["val_loss"][-1] == pytest.approx(float(final_loss), rel=1e-5)
    assert raw_history["val_loss"][-1] != pytest.approx(float(final_loss), rel=1e-3)
    if keras_variant.keras is keras:
        options = {"callbacks": [keras.callbacks.SwapEMAWeights()], **get_options()}
        expected = fit_keras_model(keras, create_optimizer(keras), X, Y, **options)
        assert_results_close((history, weights), expected)
        assert_results_close(fit_trainer(create_optimizer(keras), X, Y, **options), expected)


def test_jit_reason_is_that_of_training_loop():
    trainer = build_trainer("sgd")
    assert (
        trainer.jit_reason == trainer.loop.jit_reason != build_trainer("sgd", jit_compile="auto").jit_reason
    )
