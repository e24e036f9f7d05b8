"""`Trainer`, `loops.keras.fit`, checkpoints, data sources and failures, on the strategy of the process."""

import contextlib
import logging
import runpy
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from fusetape import layers, loops
from fusetape.layers.introspection import tracking
from fusetape.loops.data.array_feed import ArrayFeed
from fusetape.loops.keras import fit

X = np.sin(np.arange(546, dtype="float32")).reshape(91, 6)  # with 9 in a batch, the last has one example
Y = X[:, :3].argmax(1).astype("int32")
RANDOM_STEPS = runpy.run_path(str(Path(__file__).parents[2] / "loops/rewrites/test_pipeline.py"))


def create_loop(compute_loss=None, **options):
    """Returns a loop whose weight is a bare variable, and whose step has dropout."""
    weight = tf.Variable(X[:6, :3])

    def train_step(x, y):
        with tf.GradientTape() as tape:
            logits = tf.nn.dropout(x, 0.2) @ weight
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))
            if compute_loss is not None:
                loss = compute_loss(loss, x)
        weight.assign_sub(0.1 * tape.gradient(loss, weight))
        return loss

    return loops.Loop(train_step, [weight], seed=0, **options)


def assert_same_weight(loop, reference):
    (weight,) = loop.state
    for copy in getattr(weight, "values", [weight]):
        np.testing.assert_allclose(copy, reference.state[0], atol=1e-5)


def run_loops(strategy, create, *arguments, **options):
    """Returns the loop that ran under `strategy`, after comparing it with one that did not."""
    reference = create()
    expected_history = reference.run(*arguments, verbose=0, **options)
    with strategy.scope():
        loop = create()
        history = loop.run(*arguments, verbose=0, **options)
    assert history == {name: pytest.approx(values, rel=1e-5) for name, values in expected_history.items()}
    assert_same_weight(loop, reference)
    return loop


def test_trainer_matches_one_device(strategy, assert_same_weights):
    def create_trainer():
        dense = layers.Dense(8, "tanh", activity_regularizer="l1", kernel_constraint="unit_norm")
        model = layers.Sequential([dense, layers.Dropout(0.2), layers.Dense(3, "softmax")])
        optimizer = keras.optimizers.Adam(0.01, global_clipnorm=0.1, use_ema=True)
        metrics = ["accuracy", keras.metrics.SparseTopKCategoricalAccuracy(2)]
        return loops.Trainer(model, "sparse_categorical_crossentropy", optimizer, metrics, seed=0)

    options = {
        "batch_size": 9,
        "sample_weight": np.linspace(0, 1, 91),
        "validation_data": (X, Y),
        "verbose": 0,
    }
    reference = create_trainer()
    expected_history = reference.fit(X, Y, 2, **options)
    with strategy.scope():
        trainer = create_trainer()
    history = trainer.fit(X, Y, 2, **options)
    assert history == {name: pytest.approx(values, rel=1e-5) for name, values in expected_history.items()}
    assert_same_weights(trainer.model, reference.model)
    np.testing.assert_allclose(trainer.predict(X), reference.predict(X), atol=1e-5)


def test_keras_fit_matches_one_device(strategy, keras_variant, assert_same_weights):
    keras_module = keras_variant.keras

    def create_model():
        keras_module.utils.set_random_seed(0)
        hidden_layers = [keras_module.layers.Dense(4, "tanh"), keras_module.layers.BatchNormalization()]
        model = keras_module.Sequential(
            [keras_module.Input((6,)), *hidden_layers, keras_module.layers.Dense(1)]
        )
        model.compile("adam", "mse", metrics=["mae"])
        return model

    options = {"batch_size": 13, "epochs": 2, "shuffle": False, "validation_data": (X, Y), "verbose": 0}
    reference = create_model()
    expected_history = fit(reference, X, Y, **options).history
    with strategy.scope():
        model = create_model()
    history = fit(model, X, Y, **options).history
    assert history == {name: pytest.approx(values, rel=1e-5) for name, values in expected_history.items()}
    assert_same_weights(model, reference)


def test_metric_is_read_as_on_one_device(strategy):
    with strategy.scope():
        metric = keras.metrics.Sum(name="total")
        loop = loops.Loop(lambda y: metric.update_state(y) and None, metrics=[metric])
    history = loop.run(Y, epochs=2, batch_size=13, verbose=0)
    assert history["total"] == [Y.sum()] * 2
    assert metric.result() == Y.sum()


def test_step_without_xla_matches_one_device(strategy):
    run_loops(strategy, lambda: create_loop(jit_compile=False), (X, Y), batch_size=8)


def test_dataset_matches_one_device(strategy):
    run_loops(strategy, create_loop, tf.data.Dataset.from_tensor_slices((X, Y)).batch(40))


def test_worker_reads_only_its_rows_of_a_mapped_file(strategy, tmp_path, monkeypatch):
    np.save(tmp_path / "x.npy", X)
    row_counts = []
    read_examples = ArrayFeed._read_examples
    monkeypatch.setattr(
        ArrayFeed, "_read_examples", lambda *args: row_counts.append(len(args[-1])) or read_examples(*args)
    )
    run_loops(strategy, create_loop, (np.load(tmp_path / "x.npy", "r")[:88], Y[:88]), batch_size=8)
    worker_count = strategy.num_replicas_in_sync // len(strategy.extended.worker_devices)
    assert row_counts[-1] == 88 // worker_count


def test_step_with_a_python_call_runs_whole(strategy, tmp_path, caplog):
    np.save(tmp_path / "x.npy", X)
    row_counts = []

    def record_batch(loss, x):
        tf.py_function(lambda x: row_counts.append(len(x)), [tf.stop_gradient(x)], [])
        return loss

    with caplog.at_level(logging.WARNING):
        data = np.load(tmp_path / "x.npy", "r")[:24], Y[:24]
        run_loops(strategy, lambda: create_loop(record_batch), data, batch_size=8)
    assert row_counts == [8] * 6
    assert "whole batches with one device, because these ops have a state" in caplog.text


class CopyRecorder(keras.callbacks.Callback):
    """Records the copies of a kernel that a callback sees, as `Model.predict` would use them."""

    def __init__(self, model):
        super().__init__()
        self._copies = tracking.get_tf_variable(model.weights[0]).values
        self.records = []

    def record_copies(self, *_, **__):
        self.records.append([copy.numpy() for copy in self._copies])

    on_epoch_begin = on_epoch_end = on_train_end = record_copies

    def assert_equal_copies(self):
        assert self.records
        for first, *others in self.records:
            np.testing.assert_array_equal(others, [first] * len(others))


def create_linear_model():
    return keras.Sequential([keras.Input((6,)), keras.layers.Dense(1)])


@pytest.mark.parametrize(
    ("run_eagerly", "use_ema"), [(True, False), (False, True)], ids=["unsharded", "moving_averages"]
)
def test_callbacks_of_keras_fit_see_equal_copies(strategy, run_eagerly, use_ema):
    with strategy.scope():
        model = create_linear_model()
        model.compile(keras.optimizers.SGD(use_ema=use_ema, ema_momentum=0.5), "mse", run_eagerly=run_eagerly)
    recorder = CopyRecorder(model)
    fit(model, X[:12], Y[:12], batch_size=6, callbacks=[recorder], verbose=0)
    recorder.assert_equal_copies()


@pytest.mark.parametrize("case", ["moving_averages", "best_weights"])
def test_callbacks_of_trainer_see_equal_copies(strategy, case):
    with strategy.scope():
        model = create_linear_model()
        optimizer = keras.optimizers.SGD(use_ema=case == "moving_averages", ema_momentum=0.5)
        trainer = loops.Trainer(model, "mse", optimizer, seed=0)
    recorder = CopyRecorder(model)
    options = {"callbacks": [recorder], "validate_ema": True}
    if case == "best_weights":
        options = {"callbacks": [loops.EarlyStopping("loss", mode="max"), recorder]}
    trainer.fit(X[:12], X[:12, :1], 2, batch_size=6, verbose=0, **options)
    recorder.assert_equal_copies()


def test_callbacks_see_equal_copies_after_resuming(strategy, shared_directory):
    for epoch_count in (1, 2):
        with strategy.scope():
            model = create_linear_model()
            model.compile("sgd", "mse")
        recorder = CopyRecorder(model)
        options = {"callbacks": [recorder], "checkpoint_dir": shared_directory, "verbose": 0}
        fit(model, X[:12], Y[:12], batch_size=6, epochs=epoch_count, **options)
    recorder.assert_equal_copies()


def test_update_of_a_distributed_weight_without_its_strategy_is_rejected(strategy):
    if len(strategy.extended.worker_devices) == 1:
        pytest.skip("each worker would update its only copy")
    with strategy.scope():
        weight = tf.Variable(1.0)
    read_weight = tf.function(lambda x: x * weight)
    assert loops.Loop(lambda x: read_weight(x)).run(np.ones(4, "float32"), verbose=0) == {"loss": [1]}
    with pytest.raises(ValueError, match="updates the distributed variable"):
        loops.Loop(lambda x: tf.identity(weight.assign_add(tf.reduce_sum(x)))).run(X[:4], verbose=0)


def test_generator_draws_the_samples_of_one_device(strategy):
    def create_noisy_loop():
        generator = tf.random.Generator.from_seed(1)
        return create_loop(lambda loss, x: loss * tf.reduce_mean(x * generator.normal(x.shape)))

    run_loops(strategy, create_noisy_loop, (X[:16], Y[:16]), batch_size=8)


def test_summaries_are_written_once_by_the_worker_that_has_a_writer(strategy, worker_index, tmp_path):
    def write_summary(loss, _):
        tf.summary.scalar("step_loss", loss)
        return loss

    callbacks = [] if worker_index else [loops.TensorBoard(tmp_path, update_freq=2)]
    with strategy.scope():
        loop = create_loop(write_summary)
    loop.run((X, Y), batch_size=13, callbacks=callbacks, verbose=0)
    events = [event for path in tmp_path.rglob("events*") for event in tf.data.TFRecordDataset(path)]
    events = [tf.compat.v1.Event.FromString(event.numpy()) for event in events]
    steps = [event.step for event in events for value in event.summary.value if value.tag == "step_loss"]
    assert steps == ([] if worker_index else [0, 2, 4, 6])


def test_profile_shows_the_ops_that_gather(strategy):
    with strategy.scope():
        loop = create_loop(lambda loss, x: loss * tf.reduce_max(x))
    report = loops.profile_step(loop, (X, Y), batch_size=13)
    assert (report.exchange_count, report.gathering_ops) == (2, {"Max": 1})
    assert "Ops on all-gathered inputs: Max (1)" in repr(report)
    np.testing.assert_array_equal(loop.state[0], X[:6, :3])


@pytest.mark.parametrize("failure", ["label", "label_without_xla", "divergence"])
def test_failure_on_the_last_shard_stops_all_replicas_as_one_device(strategy, failure):
    x, y = X[:40].copy(), Y[:40].copy()
    if failure == "divergence":
        x[31] = np.inf
    else:
        y[31] = 7
    errors = []
    all_loops = []
    for scope in (contextlib.nullcontext(), strategy.scope()):
        with scope:
            loop = create_loop(check_finite=False, jit_compile=failure != "label_without_xla" and "auto")
        with pytest.raises((loops.CheckError, loops.DivergenceError), match="at step 4 ") as error:
            loop.run((x, y), batch_size=8, shuffle=False, verbose=0)
        errors.append((error.type, str(error.value).partition(" (in ")[0]))
        loop.run((X[:8], Y[:8]), batch_size=8, verbose=0)  # the collectives still work
        all_loops.append(loop)
    assert errors[0] == errors[1]
    assert_same_weight(*all_loops[::-1])


@pytest.mark.parametrize("seed", range(14))
def test_random_step_matches_eager_weights_and_errors(strategy, seed):
    RANDOM_STEPS["check_random_step"](seed, strategy.scope())


def test_checkpoint_resumes_on_other_numbers_of_replicas(strategies, shared_directory):
    reference = create_loop()
    reference.run((X, Y), len(strategies) + 2, 13, verbose=0)
    options = {"batch_size": 13, "checkpoint_dir": shared_directory, "verbose": 0}
    for epoch_count, strategy in enumerate(strategies, 1):
        with strategy.scope():
            loop = create_loop()
        loop.run((X, Y), epoch_count, **options)
    if loop.compiler.cluster.workers.is_chief:
        loop = create_loop()
        loop.run((X, Y), len(strategies) + 2, **options)
        assert_same_weight(loop, reference)
