"""Members of a Population train as they would separately, also with callbacks, failures and checkpoints."""

import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

from fusetape import layers, loops
from fusetape.loops.population import grouping
from fusetape.loops.population.cross_validation import split_stratified_folds
from fusetape.loops.population.group_runner import GroupRunner
from fusetape.loops.population.members import Member

LOSS = "sparse_categorical_crossentropy"


def build_classifier(seed, learning_rate=0.01, dropout=0.0):
    model = layers.Sequential([layers.Dense(5, "tanh"), layers.Dropout(dropout), layers.Dense(3)])
    return loops.Trainer(model, LOSS, keras.optimizers.SGD(learning_rate), seed=seed)


@pytest.fixture
def groups(monkeypatch):
    """The member indices of each vectorized group that has started. The test fails if there is none."""
    member_indices = []
    original_fit = GroupRunner.fit

    def record_and_fit(self):
        member_indices.append([member.index for member in self._members])
        original_fit(self)

    monkeypatch.setattr(GroupRunner, "fit", record_and_fit)
    yield member_indices
    assert member_indices, "the members trained sequentially"


def get_state(trainer):
    return trainer.model.get_weights() + trainer.optimizer.variables


def assert_trainers_close(actual, expected, atol=1e-5):
    for actual_value, expected_value in zip(get_state(actual), get_state(expected), strict=True):
        np.testing.assert_allclose(actual_value, expected_value, atol=atol, equal_nan=False)
    assert list(actual.history) == list(expected.history)
    np.testing.assert_allclose(list(actual.history.values()), list(expected.history.values()), atol=atol)


def halve_hyperparameters(report):
    model, optimizer = report.state
    optimizer.learning_rate.assign(optimizer.learning_rate / 2)
    model.layers[1].rate /= 2


# Parity with separate training


def test_resumed_group_with_mutating_callback_matches_separate_training(groups, rng, tmp_path):
    def build_trainer(index):
        model = layers.Sequential([layers.Dense(1), layers.Dropout(0.2 + index / 10)])
        return loops.Trainer(model, "mse", keras.optimizers.SGD(0.1 / (index + 1)), seed=index)

    x = rng.normal(size=(8, 2)).astype("float32")
    options = {"batch_size": 4, "shuffle": False, "callbacks": [halve_hyperparameters], "verbose": 0}
    population = loops.Population(map(build_trainer, range(2)))
    population.fit(x, x[:, 0], 1, checkpoint_dir=tmp_path, **options)
    population.fit(x, x[:, 0], 2, checkpoint_dir=tmp_path, **options)
    expected = build_trainer(1)
    expected.fit(x, x[:, 0], 2, **options)
    assert_trainers_close(population.trainers[1], expected)

    expected_mean = np.mean([trainer.model(x) for trainer in population.trainers], axis=0)
    np.testing.assert_allclose(population.mean()(x), expected_mean, atol=1e-6)
    tables = []
    population.summary(print_fn=tables.append)
    assert tables[0].split()[:5] == ["member", "learning_rate", "dropout", "epoch", "loss"]
    population.plot(tmp_path / "curves.png")
    assert (tmp_path / "curves.png").exists()


class CustomLayer(layers.Layer):
    """Uses a strided slice, a concatenation and a cumulative sum."""

    def build(self, shape):
        self.phase = self.add_weight("phase", shape[-1:], "random_normal")

    def call(self, x):
        return tf.concat([tf.sin(x[:, ::-1] + self.phase), tf.cumsum(x, 1)[:, :2] / 4], 1)


@pytest.mark.slow
def test_members_that_differ_in_every_hyperparameter_match_separate_training(
    classification_data, groups, rng
):
    def build_trainer(index):
        schedule = keras.optimizers.schedules.CosineDecay(
            0.001, 20 + index, 0.1, warmup_target=0.01 * (index + 1), warmup_steps=index + 1
        )
        learning_rate = schedule if index < 6 else 0.002 * index
        optimizer = keras.optimizers.AdamW(learning_rate, weight_decay=0.1 * index)
        regularizer = keras.regularizers.L1L2(0.001, 0.01 * (index + 1))
        dense = layers.Dense(5, "mish", kernel_regularizer=regularizer)
        model = layers.Sequential([dense, layers.Dropout(index / 10), CustomLayer(), layers.Dense(3)])
        metrics = ["accuracy", keras.metrics.SparseTopKCategoricalAccuracy(2)]
        return loops.Trainer(model, LOSS, optimizer, metrics, seed=index)

    x, y = classification_data
    sample_weight = rng.random(100)
    validation_rows = [rng.choice(100, 20, replace=False) for _ in range(8)]
    options = {"epochs": 6, "batch_size": 16, "shuffle": False, "verbose": 0}
    population = loops.Population(map(build_trainer, range(8)))
    population.fit(x, y, sample_weight=sample_weight, validation_rows=validation_rows, **options)
    assert groups == [[0, 1, 2, 3, 4, 5], [6, 7]]
    for index, validation_indices in enumerate(validation_rows):
        training_indices = np.delete(np.arange(100), validation_indices)
        expected = build_trainer(index)
        expected.fit(
            x[training_indices],
            y[training_indices],
            sample_weight=sample_weight[training_indices],
            validation_data=(x[validation_indices], y[validation_indices], sample_weight[validation_indices]),
            **options,
        )
        assert_trainers_close(population.trainers[index], expected)


@pytest.mark.slow
def test_keras_embedding_and_batch_normalization_with_partial_batch(keras_variant, groups, rng):
    def build_trainer(index):
        keras_layers = keras_variant.keras.layers
        model_layers = [
            keras_layers.Embedding(9, 3),
            keras_layers.Flatten(),
            keras_layers.BatchNormalization(),
            keras_layers.Dense(1, kernel_regularizer="l1"),
        ]
        optimizer = keras_variant.keras.optimizers.SGD(0.1 / (index + 1), momentum=0.5)
        return loops.Trainer(layers.Sequential(model_layers), "mse", optimizer, seed=index)

    x = rng.integers(9, size=(21, 2))
    y = rng.normal(size=21)
    population = loops.Population([build_trainer(1), build_trainer(0)])
    expected = build_trainer(1)
    for trainable in population, expected:
        trainable.fit(x, y, epochs=3, batch_size=8, verbose=0)  # shuffled by the first member's seed
    assert groups == [[0, 1]]
    assert_trainers_close(population.trainers[0], expected)


@pytest.mark.slow
def test_member_can_be_pickled_and_mean_can_be_saved(classification_data, groups, tmp_path):
    x, y = classification_data
    expected = build_classifier(0, dropout=0.2)
    population = loops.Population([build_classifier(0, dropout=0.2), build_classifier(1, dropout=0.3)])
    for trainable in population, expected:
        trainable.fit(x, y, epochs=2, batch_size=25, verbose=0)
    member = pickle.loads(pickle.dumps(population.trainers[0]))
    for trainer in member, expected:
        trainer.fit(x, y, epochs=2, batch_size=25, verbose=0)
    assert_trainers_close(member, expected)
    layers.save(population.mean(), tmp_path / "mean.fusetape")
    expected_mean = np.mean([trainer.model(x) for trainer in population.trainers], axis=0)
    np.testing.assert_allclose(layers.load(tmp_path / "mean.fusetape")(x), expected_mean, atol=1e-6)


@pytest.mark.slow
def test_mixture_of_experts_with_lazily_built_metric_keeps_member_metric_names(groups, classification_data):
    def build_trainer(seed):
        model = layers.MixtureOfExperts([layers.Dense(3) for _ in range(3)])
        return loops.Trainer(model, "mse", "sgd", [keras.metrics.R2Score(name=f"r{seed}")], seed)

    x, _ = classification_data
    population = loops.Population(map(build_trainer, range(2)))
    expected = build_trainer(1)
    for trainable in population, expected:
        trainable.fit(x, x[:, :3], epochs=2, batch_size=50, shuffle=False, verbose=0)
    assert_trainers_close(population.trainers[1], expected)


# Failures and early stopping


@pytest.mark.slow
def test_divergence_and_early_stopping_affect_only_their_member(rng, groups, caplog, capsys, tmp_path):
    def build_trainer(learning_rate):
        return loops.Trainer(layers.Dense(1), "mse", keras.optimizers.SGD(learning_rate), seed=0)

    x = rng.normal(size=(40, 2))
    options = {"epochs": 12, "batch_size": 10, "validation_data": (x, x[:, 0] / 2), "verbose": 0}
    population = loops.Population(map(build_trainer, [1e4, 0.03, 1e-3]))
    population.fit(x, x[:, 0], **options, callbacks=[loops.EarlyStopping(patience=3)])
    assert list(population.failures) == [0]
    assert "Member 0 has stopped. Training diverged" in caplog.text
    assert np.isfinite(population.trainers[0].model.kernel).all()
    assert len(population.mean().members) == 2
    for member, learning_rate in zip(population.trainers[1:], [0.03, 1e-3], strict=True):
        expected = build_trainer(learning_rate)
        expected.fit(x, x[:, 0], **options, callbacks=[loops.EarlyStopping(patience=3)])
        assert_trainers_close(member, expected)
    stopped_losses = population.histories[1]["val_loss"]
    assert len(stopped_losses) < len(population.histories[2]["val_loss"]) == 12

    best, _, worst = population.ranking()
    assert best["member"] == 1
    assert best["val_loss"] == min(stopped_losses)
    assert best["epoch"] == np.argmin(stopped_losses) + 1
    assert best["learning_rate"] == pytest.approx(0.03)
    assert "diverged" in worst["failure"]
    population.summary()
    assert capsys.readouterr().out.split()[:2] == ["member", "learning_rate"]
    population.plot(tmp_path / "curves.png")
    assert (tmp_path / "curves.png").stat().st_size > 10_000


def test_failed_check_stops_only_its_member(groups, caplog):
    population = loops.Population(loops.Trainer(layers.Embedding(3, 1), "mse", "sgd") for _ in range(2))
    x = np.array([0, 1, 2, 7])
    y = np.ones((4, 1))
    histories = population.fit(x, y, epochs=2, rows=[[0, 1], [2, 3]], verbose=0)
    assert [len(history.get("loss", ())) for history in histories] == [2, 0]
    assert "The id 7 is out of range" in population.failures[1]
    assert "Member 1 has stopped. A check failed in epoch 1" in caplog.text
    with pytest.raises(ValueError, match="Every member failed.*The id 7"):
        population.fit(x, y, rows=[[0, 3], [2, 3]], verbose=0)


@pytest.mark.slow
def test_gradient_of_invalid_id_does_not_update_next_member(groups):
    def build_trainer():
        return loops.Trainer(layers.Sequential([keras.layers.Embedding(3, 1)]), "mse", "adam", seed=0)

    x = np.array([5, 0, 0, 1])
    y = np.ones((4, 1))
    population = loops.Population([build_trainer(), build_trainer()])
    population.fit(x, y, epochs=2, shuffle=False, rows=[[0, 1], [2, 3]], verbose=0)
    expected = build_trainer()
    expected.fit(x[2:], y[2:], epochs=2, shuffle=False, verbose=0)
    assert list(population.failures) == [0]
    assert_trainers_close(population.trainers[1], expected)


# Checkpoints


def fit_with_checkpoints(trainers, data, epochs, checkpoint_dir, callbacks=()):
    population = loops.Population(trainers)
    population.fit(*data, epochs, 25, callbacks=callbacks, checkpoint_dir=checkpoint_dir, verbose=0)
    return population.trainers


@pytest.mark.slow
def test_resumed_run_equals_uninterrupted_run(classification_data, groups, tmp_path):
    def fit_trainers(directory_name, epochs, learning_rate=0.1):
        trainers = [build_classifier(0, 3.0, 0.1), build_classifier(1, learning_rate, 0.2)]
        callbacks = [loops.EarlyStopping("loss", patience=1)]
        return fit_with_checkpoints(
            trainers, classification_data, epochs, tmp_path / directory_name, callbacks
        )

    fit_trainers("resumed", 4)
    resumed = fit_trainers("resumed", 8)
    uninterrupted = fit_trainers("uninterrupted", 8)
    for actual, expected in zip(resumed, uninterrupted, strict=True):
        assert_trainers_close(actual, expected, atol=0)
    assert len(uninterrupted[0].history["loss"]) < len(uninterrupted[1].history["loss"]) == 8
    with pytest.raises(ValueError, match=r"member 1's optimizer.*learning_rate: 0.1 in the checkpoint, 0.2"):
        fit_trainers("resumed", 9, learning_rate=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("reuses_trainers", [False, True], ids=["new_trainers", "same_trainers"])
def test_resume_restores_hyperparameters_set_by_callback(
    classification_data, groups, tmp_path, reuses_trainers
):
    def set_hyperparameters(report):
        model, optimizer = report.state
        if report.epoch == 1:
            model.layers[1].rate = 0.6
            optimizer.learning_rate = 0.05

    def fit_trainers(directory_name, epochs, trainers=None):
        trainers = trainers or [build_classifier(0, 0.5, 0.1), build_classifier(1, 0.5, 0.2)]
        directory = tmp_path / directory_name
        return fit_with_checkpoints(trainers, classification_data, epochs, directory, [set_hyperparameters])

    interrupted = fit_trainers("resumed", 2)
    resumed = fit_trainers("resumed", 4, interrupted if reuses_trainers else None)
    uninterrupted = fit_trainers("uninterrupted", 4)
    for actual, expected in zip(resumed, uninterrupted, strict=True):
        assert_trainers_close(actual, expected, atol=0)


@pytest.mark.slow
def test_resume_rejects_only_settings_that_the_step_reads(classification_data, groups, tmp_path):
    def compute_losses(epochs, dropout=0.2):
        trainers = [build_classifier(0, 0.5, 0.1), build_classifier(1, 0.5, dropout)]
        for trainer in trainers:
            trainer.model.config = {"epochs": epochs}
        fit_with_checkpoints(trainers, classification_data, epochs, tmp_path)
        return trainers[1].history["loss"]

    assert compute_losses(2) == compute_losses(3)[:2]
    with pytest.raises(ValueError, match=r"member 1's model.*rate: 0.2 in the checkpoint, 0.3 in this run"):
        compute_losses(3, dropout=0.3)


@pytest.mark.slow
def test_callback_never_resumes_with_state_of_another_member(classification_data, groups, tmp_path):
    def fit_trainers(epochs, monitored_index):
        def create_callbacks(index):
            if index != monitored_index:
                return []
            return [loops.EarlyStopping("loss", patience=2, min_delta=100.0)]

        trainers = [build_classifier(0), build_classifier(1)]
        return fit_with_checkpoints(trainers, classification_data, epochs, tmp_path, create_callbacks)

    fit_trainers(2, monitored_index=0)
    with pytest.raises(ValueError, match="member 0's EarlyStopping 0"):
        fit_trainers(6, monitored_index=1)


# Callbacks that mutate a member


@pytest.mark.slow
def test_callback_may_change_hyperparameters_but_not_activation(classification_data, groups):
    def replace_activation(report):
        report.state[0].layers[0].activation = tf.sin

    population = loops.Population([build_classifier(0, 0.5, 0.2), build_classifier(1, 0.5, 0.3)])
    expected = build_classifier(0, 0.5, 0.2)
    for trainable in population, expected:
        trainable.fit(*classification_data, 3, 25, callbacks=[halve_hyperparameters], verbose=0)
    assert_trainers_close(population.trainers[0], expected)
    with pytest.raises(ValueError, match="callback has modified member 0"):
        population.fit(*classification_data, 2, 25, callbacks=[replace_activation])


def test_callback_cannot_enable_dropout_that_was_traced_as_disabled(classification_data):
    def enable_dropout(report):
        report.state[0].layers[1].rate = 0.5

    population = loops.Population(map(build_classifier, range(2)))
    with pytest.raises(ValueError, match="callback has modified member 0"):
        population.fit(*classification_data, 2, 25, callbacks=[enable_dropout])


# Grouping


class PythonRateLayer(layers.Layer):
    """Computes with its dropout rate in Python, which makes the rate a constant in the trace."""

    def __init__(self, rate):
        super().__init__()
        self.dropout = layers.Dropout(rate)
        self.dense = layers.Dense(3)

    def call(self, x):
        return self.dense(self.dropout(x)) * np.sqrt(1 - self.dropout.rate)


class TfFunctionLayer(PythonRateLayer):
    @tf.function(autograph=False)
    def call(self, x, training=False):
        return self.dense(self.dropout(x, training=training))


class WhileLoopLayer(PythonRateLayer):
    def call(self, x):
        return tf.while_loop(lambda _: True, lambda y: [tf.sin(y)], [self.dense(x)], maximum_iterations=2)[0]


def build_functional_model(scale):
    """Returns a model that holds `scale` in its graph, and in no attribute."""
    inputs = keras.Input((6,))
    return keras.Model(inputs, keras.layers.Dense(3)(inputs * scale))


@pytest.mark.fast_cases("WhileLoopLayer")
@pytest.mark.parametrize(
    "build_layer", [PythonRateLayer, TfFunctionLayer, WhileLoopLayer, build_functional_model]
)
def test_members_that_cannot_share_a_step_train_separately(build_layer, classification_data, caplog):
    def build_trainer(rate):
        return loops.Trainer(layers.Sequential([build_layer(rate)]), "mse", "sgd", seed=0)

    x, _ = classification_data
    population = loops.Population([build_trainer(0.1), build_trainer(0.5)])
    expected = build_trainer(0.5)
    population.trainers[1].build(x)
    expected.build(x)
    expected.model.set_weights(population.trainers[1].model.get_weights())
    for trainable in population, expected:
        trainable.fit(x, x[:, :3], batch_size=25, verbose=0)
    assert "2 members train sequentially" in caplog.text or "train in 2 groups" in caplog.text
    assert_trainers_close(population.trainers[1], expected)


def test_parameter_limit_splits_members_into_equal_groups(classification_data, monkeypatch):
    monkeypatch.setattr(grouping, "_MAX_GROUP_PARAMETERS", 53 * 3)  # three classifiers
    trainer = build_classifier(0)
    trainer.build(classification_data[0])
    member = Member(0, trainer)
    assert grouping._choose_group_size([member] * 3) == 3
    assert grouping._choose_group_size([member] * 4) == 2


@pytest.mark.slow
def test_members_over_parameter_limit_train_in_equal_groups(classification_data, groups, monkeypatch):
    monkeypatch.setattr(grouping, "_MAX_GROUP_PARAMETERS", 53 * 3)  # three classifiers
    loops.Population(map(build_classifier, range(4))).fit(*classification_data, batch_size=25, verbose=0)
    assert groups == [[0, 1], [2, 3]]


class ConstrainedLayer(layers.Layer):
    def __init__(self, constraint=None):
        super().__init__()
        self.kernel = self.add_weight("kernel", (6, 1), constraint=constraint)

    def call(self, x):
        return x @ self.kernel


@pytest.mark.parametrize(
    ("create_arguments", "message"),
    [
        (lambda i: (layers.Dense(1, ["relu", "tanh"][i]), "mse"), "model.activation"),
        (
            lambda i: (layers.Sequential([layers.Dense(2 + i), layers.Dense(1)]), "mse"),
            r"model.layers\[0\].units is 3",
        ),
        (lambda i: (layers.Dense(1), ["mse", "mae"][i]), "loss is mean_absolute_error"),
        (
            lambda i: (layers.Dense(1), "mse", keras.optimizers.Adam(beta_1=0.5 + i / 4)),
            "optimizer.beta_1 is 0.75",
        ),
        (
            lambda i: (layers.Sequential([layers.Dense(1), lambda x: x * i]), "mse"),
            r"model.layers\[1\].i is 1",
        ),
        (lambda i: (ConstrainedLayer([None, "non_neg"][i]), "mse"), "constraints"),
    ],
    ids=["activation", "units", "loss", "optimizer", "closure", "constraint"],
)
def test_fit_rejects_different_architecture_and_names_setting(create_arguments, message, classification_data):
    population = loops.Population(loops.Trainer(*create_arguments(index)) for index in range(2))
    with pytest.raises(ValueError, match=f"Member 1 differs from member 0: its {message}"):
        population.fit(*classification_data)


def test_fit_rejects_shared_model(classification_data):
    model = layers.Dense(1)
    with pytest.raises(ValueError, match="Members 0 and 1 share dense/kernel"):
        loops.Population(loops.Trainer(model, "mse") for _ in range(2)).fit(*classification_data)


# Cross-validation


def test_stratified_folds_partition_examples_and_balance_classes(rng):
    y = rng.integers(2, size=31)
    folds = split_stratified_folds(y, 3, rng)
    assert [len(fold) for fold in folds] == [11, 10, 10]
    assert sorted(np.concatenate(folds)) == list(range(31))
    assert np.ptp([y[fold].sum() for fold in folds]) <= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 101}, "folds=101, with 100 examples"),
        ({"folds": [range(50), range(49, 100)]}, "each index from 0 to 99 exactly once"),
        ({"validation_split": 1.5}, "validation_split=1.5"),
    ],
)
def test_cross_validate_rejects_invalid_split(options, message, classification_data):
    with pytest.raises(ValueError, match=message):
        loops.cross_validate(lambda: build_classifier(0), *classification_data, **options)


@pytest.mark.slow
def test_out_of_fold_accuracy_on_random_labels_is_chance(groups, rng):
    def build_trainer():
        model = layers.Dense(2, "softmax")
        return loops.Trainer(model, LOSS, keras.optimizers.Adam(0.1), ["accuracy"], seed=0)

    x = rng.normal(size=(301, 300))
    y = rng.integers(2, size=301)
    scores, predictions, folds, population = loops.cross_validate(
        build_trainer, x, y, 3, epochs=20, batch_size=50, verbose=0
    )
    assert groups == [[0, 1, 2]]
    assert all(history["accuracy"][-1] > 0.99 for history in population.histories)
    is_correct = predictions.argmax(1) == y
    assert is_correct.mean() == pytest.approx(0.5, abs=0.08)
    expected_accuracies = [is_correct[fold].mean() for fold in folds]
    np.testing.assert_allclose([score["accuracy"] for score in scores], expected_accuracies)
    assert np.ptp([y[fold].sum() for fold in folds]) <= 1
