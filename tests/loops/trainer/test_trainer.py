import pickle
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from fusetape import layers, loops
from fusetape.loops.trainer import cross_entropy_losses

SPARSE_LOSS = "sparse_categorical_crossentropy"


def create_layers(layers_module, units, activation):
    options = {"kernel_regularizer": "l2", "activity_regularizer": "l1", "kernel_constraint": "unit_norm"}
    return [
        layers_module.Dense(16, "mish"),
        layers_module.Dense(8, "gelu", **options),
        layers_module.Dense(units, activation),
    ]


def build_model_pair(x, units=3, activation="softmax"):
    """Returns a fusetape model and a Keras model with equal weights."""
    model = layers.Sequential(create_layers(layers, units, activation))
    keras_model = keras.Sequential(create_layers(keras.layers, units, activation))
    model(x)
    keras_model(x)
    model.set_weights(keras_model.get_weights())
    return model, keras_model


def assert_weights_close(model, expected_model):
    for actual, expected in zip(model.get_weights(), expected_model.get_weights(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "units", "activation", "create_targets", "optimizer", "metrics"),
    [
        (SPARSE_LOSS, 3, "softmax", lambda y: y, "adam", ["accuracy", "sparse_top_k_categorical_accuracy"]),
        ("categorical_crossentropy", 3, "softmax", lambda y: np.eye(3)[y], "rmsprop", ["accuracy"]),
        ("binary_crossentropy", 1, "sigmoid", lambda y: y > 0, "adamw", ["accuracy", "auc"]),
        ("mse", 1, None, lambda y: y * 0.5, "sgd", ["mae"]),
    ],
    ids=["sparse", "one_hot", "binary", "rank_1_targets"],
)
def test_thirty_steps_match_keras(loss, units, activation, create_targets, optimizer, metrics, rng):
    x = rng.normal(size=(95, 130)).astype("float32")  # wide enough for the transposed-kernel rewrite
    y = create_targets(x[:, :3].argmax(1))
    fit_options = {
        "epochs": 3,
        "batch_size": 10,
        "shuffle": False,
        "sample_weight": rng.uniform(size=95).astype("float32"),
        "validation_data": (x[:20], y[:20]),
        "verbose": 0,
    }
    weighted_metrics = ["accuracy"] if units > 1 else []
    model, keras_model = build_model_pair(x, units, activation)
    keras_model.compile(optimizer, loss, metrics=metrics, weighted_metrics=weighted_metrics)
    expected = keras_model.fit(x, y, **fit_options).history

    trainer = loops.Trainer(model, loss, optimizer, metrics, weighted_metrics=weighted_metrics)
    history = trainer.fit(x, y, **fit_options)
    assert_weights_close(model, keras_model)
    assert trainer.jit_compiled
    assert history.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(history[name], expected[name], atol=1e-5, err_msg=name)
    np.testing.assert_allclose(trainer.predict(x), keras_model(x), atol=1e-5)


def test_eager_steps_match_keras_with_regularizers_constraints_and_optimizer_options(classification_data):
    def create_optimizer():
        schedule = keras.optimizers.schedules.CosineDecay(0.5, 3)
        return keras.optimizers.SGD(
            schedule, global_clipnorm=0.1, weight_decay=0.1, gradient_accumulation_steps=2
        )

    x, y = classification_data
    model, keras_model = build_model_pair(x)
    keras_model.compile(create_optimizer(), SPARSE_LOSS, run_eagerly=True)
    for start in range(0, 100, 25):
        keras_model.train_step((tf.constant(x[start : start + 25]), tf.constant(y[start : start + 25])))
    trainer = loops.Trainer(model, SPARSE_LOSS, create_optimizer(), run_eagerly=True)
    trainer.fit(x, y, batch_size=25, shuffle=False, verbose=0)
    assert_weights_close(model, keras_model)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"global_clipnorm": 0.1, "weight_decay": 0.1}, {"gradient_accumulation_steps": 3}, {"use_ema": True}],
    ids=["clipping_and_decay", "accumulation", "moving_average"],
)
def test_optimizer_options_and_schedules_match_keras(options, classification_data):
    def create_optimizer():
        return keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.01, 30), **options)

    x, y = classification_data
    model, keras_model = build_model_pair(x)
    keras_model.compile(create_optimizer(), SPARSE_LOSS)
    for fit in (keras_model.fit, loops.Trainer(model, SPARSE_LOSS, create_optimizer()).fit):
        fit(x, y, epochs=3, batch_size=10, shuffle=False, verbose=0)
    assert_weights_close(model, keras_model)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["muon", "adafactor"])
def test_optimizers_that_read_weight_names_match_keras(optimizer, classification_data):
    x, y = classification_data
    model, keras_model = build_model_pair(x)
    keras_model.compile(optimizer, SPARSE_LOSS)
    for fit in (keras_model.fit, loops.Trainer(model, SPARSE_LOSS, optimizer).fit):
        fit(x, y, batch_size=25, shuffle=False, verbose=0)
    assert_weights_close(model, keras_model)


@pytest.mark.fast_cases("eager")
@pytest.mark.parametrize("run_eagerly", [True, False], ids=["eager", "xla"])
def test_muon_trains_a_plain_variable(run_eagerly, classification_data):
    class Linear(tf.Module):
        def __init__(self):
            self.kernel = tf.Variable(tf.zeros((6, 3)))

        def __call__(self, x):
            return x @ self.kernel

    x, _ = classification_data
    trainer = loops.Trainer(Linear(), "mse", "muon", run_eagerly=run_eagerly)
    first_loss, second_loss = trainer.fit(x, x[:, :3], epochs=2)["loss"]
    assert second_loss < first_loss


@pytest.mark.fast_cases("*-eager")
@pytest.mark.parametrize("run_eagerly", [True, False], ids=["eager", "xla"])
@pytest.mark.parametrize(
    ("loss", "y", "activation", "expected"),
    [
        (SPARSE_LOSS, [1], "softmax", 100),
        (SPARSE_LOSS, [1], None, 100),
        ("categorical_crossentropy", [[0, 1]], "softmax", 100),
        ("binary_crossentropy", [[0, 1]], "sigmoid", 50),
    ],
    ids=["sparse", "sparse_logits", "one_hot", "binary"],
)
def test_cross_entropy_is_computed_from_logits(loss, y, activation, expected, run_eagerly):
    model = layers.Sequential([layers.Dense(2, use_bias=False, input_shape=(1,))])
    if activation is not None:
        model.add(layers.Activation(activation))
    model(np.ones((1, 1), "float32"))
    model.set_weights([[[50, -50]]])
    logs = loops.Trainer(model, loss, run_eagerly=run_eagerly).evaluate([[1.0]], y)
    assert logs["loss"] == pytest.approx(expected)


def force_chunking(monkeypatch):
    """Chunks logits of any size, and returns a mock that records the calls of the chunked kernel."""
    chunked_kernel = mock.Mock(wraps=cross_entropy_losses.chunked_cross_entropy)
    monkeypatch.setattr(cross_entropy_losses, "_CHUNKING_THRESHOLD", 0)
    monkeypatch.setattr(cross_entropy_losses, "chunked_cross_entropy", chunked_kernel)
    monkeypatch.delattr(cross_entropy_losses, "cross_entropy")
    return chunked_kernel


@pytest.mark.fast_cases("ignore_class")
@pytest.mark.parametrize(
    ("keras_module", "options"),
    [(keras, {}), (keras, {"ignore_class": -1}), (tf_keras, {"ignore_class": -1})],
    ids=["default", "ignore_class", "tf_keras"],
)
def test_sparse_loss_object_is_chunked(keras_module, options, rng, monkeypatch):
    x = rng.normal(size=(4, 3)).astype("float32")
    y = np.array([7, 4199, options.get("ignore_class", 0), 1])
    model = layers.Dense(4200, kernel_initializer="random_normal")
    loss = keras_module.losses.SparseCategoricalCrossentropy(from_logits=True, **options)
    chunked_kernel = force_chunking(monkeypatch)
    logs = loops.Trainer(model, loss).evaluate(x, y)
    assert chunked_kernel.called
    assert logs["loss"] == pytest.approx(float(loss(y, model(x))), rel=1e-5)


@pytest.mark.slow
def test_chunked_cross_entropy_trains_like_the_unchunked_one(rng, monkeypatch):
    x = rng.normal(size=(16, 4))
    y = rng.integers(4200, size=16)

    def train_model():
        model = layers.Sequential([layers.Dense(5), layers.Dense(4200, "softmax")])
        trainer = loops.Trainer(model, SPARSE_LOSS, keras.optimizers.SGD(2.0), ["accuracy"], seed=0)
        return model, trainer.fit(x, y, epochs=9)

    expected_model, expected_history = train_model()
    chunked_kernel = force_chunking(monkeypatch)
    model, history = train_model()
    assert chunked_kernel.called
    assert_weights_close(model, expected_model)
    assert history["accuracy"] == expected_history["accuracy"]
    assert history["accuracy"][-1] > 0


class PlainModule(tf.Module):
    def __init__(self):
        self.kernel = tf.Variable(tf.zeros((6, 3)), name="kernel")
        self.dense = keras.layers.Dense(6)

    def __call__(self, x, training=False):
        return tf.nn.softmax(self.dense(x["features"]) @ self.kernel)


@pytest.mark.slow
@pytest.mark.parametrize("keras_module", [keras, tf_keras], ids=["keras", "tf_keras"])
def test_module_with_keras_layers_trains_reproducibly(keras_module, classification_data):
    features, y = classification_data
    x = {"features": features.astype("float64")}
    results = []
    for _ in range(2):
        optimizer = keras_module.optimizers.Adam(0.05)
        trainer = loops.Trainer(PlainModule(), SPARSE_LOSS, optimizer, ["accuracy"], seed=3)
        trainer.fit(x, y, epochs=20)
        results.append(trainer.evaluate(x, y))
    assert results[0] == results[1]
    assert results[0]["accuracy"] > 0.9
    assert np.any(trainer.model.dense.bias)


def test_weight_without_a_gradient_is_rejected(classification_data):
    x, y = classification_data
    model = PlainModule()
    model.unused = tf.Variable(1.0, name="unused")
    with pytest.raises(ValueError, match="No gradient reaches unused"):
        loops.Trainer(model, SPARSE_LOSS).fit({"features": x}, y)


def test_untracked_variable_is_rejected(classification_data):
    scale = tf.Variable(1.0, name="scale")
    model = layers.Sequential([lambda x: x * scale, layers.Dense(3)])
    with pytest.raises(ValueError, match="scale is used, but is not tracked by the model"):
        loops.Trainer(model, SPARSE_LOSS).fit(*classification_data)


@pytest.mark.fast_cases("eager")
@pytest.mark.parametrize("run_eagerly", [True, False], ids=["eager", "xla"])
def test_layer_can_be_unfrozen_between_fits(run_eagerly, classification_data):
    model = layers.Sequential([layers.Dense(4, trainable=False), layers.Dense(3)])
    trainer = loops.Trainer(model, SPARSE_LOSS, run_eagerly=run_eagerly)
    trainer.fit(*classification_data, batch_size=50)
    assert not np.any(model.layers[0].bias)
    model.trainable = True
    trainer.fit(*classification_data, batch_size=50)
    assert np.all(model.layers[0].bias)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "output_dtype"),
    [("mixed_float16", "float32"), ("mixed_bfloat16", "float32"), ("float64", "float64")],
)
def test_model_learns_under_each_dtype_policy(policy, output_dtype, classification_data):
    x, y = classification_data
    model = layers.Sequential(
        [layers.Dense(16, "relu", dtype=policy), layers.Dense(3, "softmax", dtype=policy)]
    )
    trainer = loops.Trainer(model, SPARSE_LOSS, keras.optimizers.Adam(0.03), ["accuracy"])
    assert trainer.fit(x, y, epochs=20, batch_size=25)["accuracy"][-1] > 0.95
    assert isinstance(trainer.optimizer, keras.optimizers.LossScaleOptimizer) == (policy == "mixed_float16")
    assert trainer.predict(x).dtype == output_dtype


def test_loss_scaling_prevents_float16_gradient_underflow():
    model = layers.Dense(1, use_bias=False, kernel_initializer="zeros", dtype="mixed_float16")
    trainer = loops.Trainer(model, "mae", keras.optimizers.SGD(1.0), loss_weights=1e-8, run_eagerly=True)
    trainer.fit([[1.0]], [1.0], verbose=0)
    assert isinstance(trainer.optimizer, keras.optimizers.LossScaleOptimizer)
    np.testing.assert_allclose(model.kernel, [[1e-8]], rtol=1e-2)


def test_custom_loss_receives_targets_that_do_not_broadcast():
    model = layers.Dense(1, kernel_initializer="ones")
    x = np.arange(4.0)[:, None]
    trainer = loops.Trainer(model, lambda y, output: tf.abs(y - output))
    assert trainer.evaluate(x, x[:, 0]) == {"loss": 0}


def replace_row(array, index, value):
    array = array.copy()
    array[index] = value
    return array


INVALID_FIT_ARGUMENTS = {
    "length_mismatch": (lambda x, y: {"y": y[1:]}, "x has 100, y has 99"),
    "empty": (lambda x, y: {"x": x[:0], "y": y[:0]}, "no rows"),
    "label_out_of_range": (lambda x, y: {"y": replace_row(y, 91, 3)}, "label 3 in row 91.*0 to 2"),
    "fractional_label": (lambda x, y: {"y": y + 0.5}, "out of range"),
    "one_hot_labels": (lambda x, y: {"y": np.eye(3)[y]}, "use categorical_crossentropy"),
    "nan": (lambda x, y: {"x": replace_row(x, 7, np.nan)}, "x holds NaN in row 7"),
    "feature_count": (lambda x, y: {"x": x[:, :5]}, "takes 6 inputs"),
    "validation_label": (lambda x, y: {"validation_data": (x, y - 1)}, "validation_data.*label -1"),
    "negative_weight": (lambda x, y: {"sample_weight": -np.ones(100)}, "negative"),
    "batch_size": (lambda x, y: {"batch_size": 0}, "batch_size must be at least 1"),
}


@pytest.mark.parametrize("case", INVALID_FIT_ARGUMENTS)
def test_invalid_data_is_rejected_before_any_weight_changes(case, classification_data):
    create_overrides, message = INVALID_FIT_ARGUMENTS[case]
    x, y = classification_data
    arguments = {"x": x, "y": y} | create_overrides(x, y)
    model = layers.Dense(3, "softmax", input_shape=(6,))
    previous_weights = model.get_weights()
    with pytest.raises(ValueError, match=message):
        loops.Trainer(model, SPARSE_LOSS).fit(**arguments)
    np.testing.assert_equal(model.get_weights(), previous_weights)


@pytest.mark.parametrize(
    ("overrides", "valid_name"),
    [
        ({"loss": "mce"}, "mean_squared_error"),
        ({"optimizer": "adan"}, "adam"),
        ({"metrics": ["ac"]}, "accuracy"),
    ],
    ids=["loss", "optimizer", "metric"],
)
def test_unknown_name_error_lists_the_valid_names(overrides, valid_name):
    arguments = {"loss": "mse"} | overrides
    with pytest.raises(ValueError, match=f"Unknown.*valid names.* {valid_name},"):
        loops.Trainer(layers.Dense(1), **arguments)


def read_logged_scalars(log_directory, tag):
    (event_file,) = log_directory.iterdir()
    scalars = []
    for record in tf.data.TFRecordDataset([str(event_file)]).as_numpy_iterator():
        summary = tf.compat.v1.Event.FromString(record).summary
        scalars += [tf.make_ndarray(value.tensor) for value in summary.value if value.tag == tag]
    return scalars


def test_fit_on_datasets_with_early_stopping_tensorboard_and_plot(classification_data, tmp_path):
    x, y = classification_data
    train_dataset = tf.data.Dataset.from_tensor_slices((x, y)).batch(50)
    mislabeled_dataset = tf.data.Dataset.from_tensor_slices((x, (y + 1) % 3)).batch(50)
    trainer = loops.Trainer(layers.Dense(3), SPARSE_LOSS, keras.optimizers.Adam(0.1), ["accuracy"], seed=0)
    callbacks = [loops.EarlyStopping(patience=3), loops.TensorBoard(tmp_path)]
    history = trainer.fit(train_dataset, epochs=50, validation_data=mislabeled_dataset, callbacks=callbacks)
    assert len(history["loss"]) == np.argmin(history["val_loss"]) + 4
    assert trainer.evaluate(mislabeled_dataset)["loss"] == min(history["val_loss"])
    np.testing.assert_allclose(trainer.predict(train_dataset), trainer.predict(x), atol=1e-6)

    logged_losses = read_logged_scalars(tmp_path / "validation", "epoch_loss")
    np.testing.assert_allclose(logged_losses, history["val_loss"], rtol=1e-6)
    loops.plot_history(history, tmp_path / "curves.png")
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.fast_cases("*eager*")
@pytest.mark.parametrize("run_eagerly", [True, False], ids=["eager", "xla"])
def test_keras_layers_in_a_custom_layer_receive_the_training_flag(
    keras_variant, run_eagerly, classification_data
):
    class Block(layers.Layer):
        def __init__(self):
            super().__init__()
            self.training_norm = keras_variant.keras.layers.BatchNormalization()
            self.inference_norm = keras_variant.keras.layers.BatchNormalization()

        def call(self, x):
            return self.inference_norm(self.training_norm(x), training=False)

    block = Block()
    trainer = loops.Trainer(layers.Sequential([block, layers.Dense(3)]), SPARSE_LOSS, run_eagerly=run_eagerly)
    trainer.fit(*classification_data, batch_size=50)
    assert np.all(block.training_norm.moving_mean.numpy())
    assert not np.any(block.inference_norm.moving_mean.numpy())


@pytest.mark.fast_cases("eager")
@pytest.mark.parametrize(
    "options", [{}, {"jit_compile": False}, {"run_eagerly": True}], ids=["xla", "graph", "eager"]
)
def test_keras_dense_output_is_treated_as_logits(options, classification_data):
    x, y = classification_data
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(3)])
    expected = np.mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x)))
    logs = loops.Trainer(model, SPARSE_LOSS, **options).evaluate(x, y)
    assert logs["loss"] == pytest.approx(expected)


@pytest.mark.fast_cases("eager")
@pytest.mark.parametrize("run_eagerly", [True, False], ids=["eager", "xla"])
def test_fit_accepts_lists_and_a_metric_object_named_accuracy(run_eagerly):
    model = layers.Dense(1, "sigmoid", kernel_initializer="ones")
    metric = keras.metrics.BinaryAccuracy("accuracy")
    trainer = loops.Trainer(model, "binary_crossentropy", metrics=[metric], run_eagerly=run_eagerly)
    history = trainer.fit([[0, -1], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0])
    assert history["accuracy"] == [0.75]


def test_named_targets_are_never_matched_by_position(classification_data):
    x, y = classification_data
    inputs = keras.Input((6,))
    model = keras.Model(inputs, [keras.layers.Dense(1, name=name)(inputs) for name in "ab"])
    trainer = loops.Trainer(model, "mse", run_eagerly=True)
    assert trainer.evaluate(x, {"b": y, "a": -y}) == trainer.evaluate(x, [-y, y])
    with pytest.raises(ValueError, match="both must be"):
        trainer.fit(x, {"b": y, "c": -y})


class TrainingStepCounter(tf.Module):
    def __init__(self):
        self.dense = layers.Dense(3)
        self.step_count = tf.Variable(0.0, trainable=False)

    def __call__(self, x, training=False):
        self.step_count.assign_add(float(training))
        return self.dense(x)


class SonnetStyleStepCounter(TrainingStepCounter):
    def __call__(self, x, is_training):
        return super().__call__(x, is_training)


@pytest.mark.fast_cases("*-eager")
@pytest.mark.parametrize("run_eagerly", [True, False], ids=["eager", "xla"])
@pytest.mark.parametrize(
    "model_class", [TrainingStepCounter, SonnetStyleStepCounter], ids=["training", "is_training"]
)
def test_module_receives_the_training_flag_under_either_name(model_class, run_eagerly, classification_data):
    model = model_class()
    trainer = loops.Trainer(model, SPARSE_LOSS, run_eagerly=run_eagerly)
    trainer.fit(*classification_data, batch_size=50, validation_data=classification_data, verbose=0)
    assert model.step_count == 2


def test_zero_epochs_do_not_assign_moving_averages(classification_data):
    model = layers.Dense(3, kernel_initializer="ones")
    loops.Trainer(model, SPARSE_LOSS, keras.optimizers.Adam(use_ema=True)).fit(*classification_data, epochs=0)
    np.testing.assert_array_equal(model.kernel, 1)


def test_pickle_round_trips_before_and_after_building_with_moving_statistics(classification_data):
    x, _ = classification_data
    model = layers.Sequential([keras.layers.BatchNormalization(), layers.Dense(1)], input_shape=(6,))
    trainer = pickle.loads(pickle.dumps(loops.Trainer(model, "mse", "adamw")))
    trainer.build(x)
    restored = pickle.loads(pickle.dumps(trainer))
    # The iteration count, the learning rate, and two slots for each of the four trainable weights.
    assert len(restored.optimizer.variables) == 2 + 2 * 4


def test_overridden_step_receives_a_seed_and_may_branch_on_tensors():
    class CustomTrainer(loops.Trainer):
        def train_step(self, x, y, weights=None, seed=None):
            if tf.reduce_max(x) > 1:
                x = x / 2
            return super().train_step(x, y, weights) | {"x": x, "seed_size": tf.size(seed)}

    trainer = CustomTrainer(layers.Dense(1), "mse", "sgd", jit_compile=False)
    history = trainer.fit([[4.0]], [1.0], verbose=0)
    assert (history["x"], history["seed_size"]) == ([2], [2])
