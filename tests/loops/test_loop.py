import gc

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from fusetape import layers, loops
from fusetape.loops.data import array_buffers, chunks
from fusetape.loops.engine import run

LOOP_OPTIONS = {"xla": {}, "graph": {"jit_compile": False}, "eager": {"run_eagerly": True}}


def create_loop(seed=0, **options):
    model = layers.Sequential([layers.Dense(8, "tanh"), layers.Dropout(0.2), layers.Dense(1)])
    optimizer = keras.optimizers.Adam(0.01)

    def train_step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x, training=True)[:, 0] - tf.cast(y, tf.float32)))
        weights = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return {"loss": loss}

    return loops.Loop(train_step, state=[model, optimizer], seed=seed, **options)


@settings(max_examples=6)
@given(st.integers(1, 64), st.integers(1, 9), st.integers(1, 5))
def test_every_example_is_used_once_per_epoch(example_count, batch_size, epochs):
    visit_counts = tf.Variable(tf.zeros(64))

    def train_step(row):
        visit_counts.assign_add(tf.reduce_sum(tf.one_hot(row, 64), 0))
        return {"row": tf.reduce_mean(tf.cast(row, tf.float32))}

    history = loops.Loop(train_step, [visit_counts]).run(
        np.arange(example_count), epochs, batch_size, verbose=0
    )
    assert visit_counts.numpy().tolist() == [epochs] * example_count + [0] * (64 - example_count)
    np.testing.assert_allclose(history["row"], [(example_count - 1) / 2] * epochs, rtol=1e-6)


def test_xla_graph_and_eager_runs_agree(classification_data):
    histories = [
        create_loop(**options).run(classification_data, 3, 50)["loss"] for options in LOOP_OPTIONS.values()
    ]
    np.testing.assert_allclose(histories[1:], histories[:1] * 2, rtol=1e-5)
    assert histories[0][2] < histories[0][0]


@pytest.mark.slow
def test_a_dropped_loop_frees_every_graph(classification_data):
    def run_training():
        mixture = layers.MixtureOfExperts([layers.Dense(6, "mish") for _ in range(2)])
        mixture(classification_data[0])

        def train_step(x, _):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.cond(x[0, 0] > 0, lambda: mixture(x), lambda: x))
            return tape.gradient(loss, mixture.router_bias)

        loops.Loop(train_step, [mixture]).run(classification_data, batch_size=50, verbose=0)

    def count_graphs():
        for _ in range(3):  # each pass frees what a finalizer of the previous one released
            gc.collect()
        return sum(issubclass(type(value), tf.Graph) for value in gc.get_objects())

    run_training()  # for the traces that are made once in a process
    initial_count = count_graphs()
    run_training()
    assert count_graphs() <= initial_count


def test_slots_that_an_optimizer_assigns_as_it_builds_are_kept():
    def run_training(**options):
        weight = tf.Variable([3.0, -2.0])
        optimizer = keras.optimizers.ScheduleFreeAdamW(0.1)

        def train_step(gradients):
            optimizer.apply([gradients[0]], [weight])

        loops.Loop(train_step, [weight, optimizer], **options).run(np.ones((4, 2)), batch_size=1, verbose=0)
        return weight.numpy()

    np.testing.assert_allclose(run_training(), run_training(run_eagerly=True), rtol=1e-5)


@pytest.mark.slow
def test_the_seed_fixes_the_result_however_the_steps_are_split(classification_data, monkeypatch):
    def train_weights(seed, *epochs):
        loop = create_loop(seed)
        for count in epochs:
            loop.run(classification_data, count, 16)
        return loop.state[0].get_weights()[0]

    expected = train_weights(1, 40)
    assert not np.allclose(train_weights(2, 40), expected)
    monkeypatch.setattr(run, "_SECONDS_PER_CALL", 0)
    assert np.array_equal(train_weights(1, 15, 25), expected)


def test_dicts_seeds_metrics_and_python_control_flow():
    seeds = tf.Variable(tf.zeros((4, 2), tf.int64))
    count = tf.Variable(0)
    mean = keras.metrics.Mean("mean")

    def train_step(a, b, seed):
        seeds[count].assign(seed)
        if tf.reduce_sum(a) > 0:
            count.assign_add(1)
        mean.update_state(b * tf.cast(count, tf.float32))

    history = loops.Loop(train_step, metrics=[mean]).run({"a": [1, 2, 3, 4], "b": np.ones(4)}, 2, 2)
    assert history == {"mean": [1.5, 3.5]} and len(np.unique(seeds, axis=0)) == 4


@pytest.mark.fast_cases("1-*")
@pytest.mark.parametrize("jit_compile", [True, False])
@pytest.mark.parametrize("offset", [0, 1, 5])
def test_large_arrays_are_read_in_place_at_any_alignment(offset, jit_compile):
    buffer = array_buffers.allocate_aligned((2**20 + 2048,), np.dtype("float32"))
    x = buffer[offset : offset + 1025 * 1024].reshape(1025, 1024)
    x[:] = np.arange(1025)[:, None] + np.arange(1024) / 1024
    x.flags.writeable = False

    def train_step(x, row):
        return {"error": tf.reduce_max(tf.abs(x - row[:, None] - tf.range(1024.0) / 1024))}

    assert loops.Loop(train_step, jit_compile=jit_compile).run((x, np.arange(1025.0)), batch_size=205) == {
        "error": [0]
    }
    (flat_array,) = array_buffers.ArrayBundle(x).get_flat_arrays(allow_offset=True)
    assert np.shares_memory(np.asarray(memoryview(flat_array.tensor)), x)


@pytest.mark.parametrize(("jit_compile", "fallback_ops"), [("auto", ["Conv2D"]), (True, [])])
def test_a_float64_convolution_is_compiled_only_on_request(classification_data, jit_compile, fallback_ops):
    loop = loops.Loop(
        lambda x: tf.nn.conv1d(tf.cast(x[..., None], tf.float64), np.ones((33, 1, 1)), 1, "SAME"),
        jit_compile=jit_compile,
    )
    assert loop.run(classification_data[0], verbose=0)["loss"] == [
        pytest.approx(6 * classification_data[0].mean(), rel=1e-4)
    ]
    assert loop.fallback_ops == fallback_ops


def test_models_that_differ_in_a_constant_share_nothing():
    assert [loops.Loop(lambda x, k=k: x * k).run([1.0])["loss"] for k in (2.0, 3.0)] == [[2], [3]]


@pytest.mark.fast_cases("*-xla", "the loss-graph")
@pytest.mark.parametrize("options", LOOP_OPTIONS.values(), ids=LOOP_OPTIONS)
@pytest.mark.parametrize("value_name", ["the loss", "a weight"])
def test_divergence_names_the_step_and_keeps_the_last_good_weights(value_name, options):
    weight = tf.Variable(0.0)

    def train_step(x):
        offset = tf.where(weight.assign_add(1) == 38, np.nan, 0.0)
        if value_name == "a weight":
            weight.assign_add(offset)
            return 0.0
        return offset

    with pytest.raises(loops.DivergenceError, match=rf"step 38 \(step 3 of epoch 8\): {value_name}"):
        loops.Loop(train_step, [weight], **options).run(np.zeros(9), 100, 2)
    assert weight == 37


@pytest.mark.slow
def test_streams_train_like_in_memory_arrays(classification_data, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "BYTES_PER_CHUNK", 700)
    np.save(tmp_path / "x.npy", classification_data[0])
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r"), classification_data[1]
    assert create_loop().run(mapped, 3, 7) == create_loop().run(classification_data, 3, 7)
    dataset = tf.data.Dataset.from_tensor_slices(classification_data).batch(7)
    assert create_loop().run(dataset, 3) == create_loop().run(classification_data, 3, 7, shuffle=False)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda: (np.ones(3), np.ones(4)), r"data\[0\] has 3, data\[1\] has 4"),
        (lambda: np.ones((0, 2)), "no rows"),
        (lambda: {"x": [[1.0], [np.nan]]}, r"data\['x'\] holds NaN in row 1"),
        (lambda: tf.data.Dataset.range(4), "batch"),
        (lambda: tf.data.Dataset.range(4).batch(2).repeat(), "dataset is infinite"),
    ],
)
def test_invalid_data_is_rejected(data, message):
    with pytest.raises(ValueError, match=message):
        loops.Loop(lambda *batch: None).run(data())


def test_callback_stops_the_run_and_only_the_last_epoch_is_printed(capsys):
    loop = loops.Loop(lambda x: x / 3)
    history = loop.run([1.0], 9, callbacks=[lambda report: report.epoch == 3 and report.stop()])
    assert len(history["loss"]) == 3
    assert capsys.readouterr().err == f"Epoch 3/9: loss {history['loss'][-1]:.4g}\n"


def test_the_result_is_independent_of_the_steps_per_call(monkeypatch):
    def run_training(*epoch_counts):
        total = tf.Variable(0.0)
        loop = loops.Loop(lambda x: total.assign(total / 2 + x[0] * tf.random.uniform([])), [total], seed=0)
        for epoch_count in epoch_counts:
            loop.run(np.arange(10.0), epoch_count, 3, verbose=0)
        return total.numpy()

    expected = run_training(8)
    monkeypatch.setattr(run, "_SECONDS_PER_CALL", 0)
    assert run_training(3, 5) == expected
