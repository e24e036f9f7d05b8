"""Compares steps that contain ops outside the allowlist with eager execution."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

from fusetape import layers, loops
from fusetape.kernels.graph import allowlist
from fusetape.loops.engine import run
from fusetape.loops.keras import fit

X = np.random.default_rng(0).normal(size=(14, 4)).astype("float32")
IDS = np.arange(14, dtype="int32") % 4


def write_dynamic_array(h, ids):
    array = tf.TensorArray(tf.float32, 0, dynamic_size=True)
    for index in range(2):
        array = array.write(index, h[index])
    return array.stack()


def run_unbounded_loop(h, ids):
    return tf.while_loop(lambda i, _: i <= ids[0], lambda i, h: (i + 1, tf.sin(h) * h), (0, h))[1]


def scan_and_invert(h, ids):
    """The inverse would put the loop and its gradient, which share TensorLists, in different regions."""
    h = tf.scan(lambda state, row: tf.tanh(state * row) + row, h)
    return tf.linalg.inv(tf.matmul(h, h, transpose_a=True) + tf.eye(4))


# A function of the activations and the ids, and an op type that `fallback_ops` must contain.
CASES = {
    "boolean_mask": (lambda h, ids: tf.cumsum(tf.exp(h[ids > 0]), reverse=True), "Where"),
    "concatenated_masks": (lambda h, ids: tf.concat([h[ids > 0], -h[ids < 2]], 0) ** 3, "Where"),
    "fused_activation_on_mask": (lambda h, ids: layers.Activation("mish")(h[ids > 0]), "Where"),
    "computed_slice_range": (lambda h, ids: h[:, ids[1] : ids[1] + 3], "StridedSlice"),
    "resize": (lambda h, ids: tf.image.resize(h[..., None], (9, 12)), "ResizeBilinear"),
    "dynamic_tensor_array": (write_dynamic_array, "TensorListSetItem"),
    "unbounded_loop": (run_unbounded_loop, "EmptyTensorList"),
    "lists_across_regions": (scan_and_invert, "MatrixInverse"),
    "op_in_loop": (lambda h, ids: tf.map_fn(lambda row: tf.math.bessel_i0(row) * row, h), "BesselI0"),
    "op_in_branch": (lambda h, ids: tf.cond(h[0, 0] > 0, lambda: h[ids > 0], lambda: h * h), "Where"),
    "mask_in_else_branch": (
        lambda h, ids: tf.cond(ids[0] == 9, lambda: 0.0, lambda: tf.reduce_mean(h[ids > 0] ** 2)),
        "Where",
    ),
    "loop_in_branch": (lambda h, ids: tf.cond(h[0, 0] > 0, lambda: tf.map_fn(tf.sin, h), lambda: h), None),
    "complex_numbers": (lambda h, ids: tf.abs(tf.signal.rfft(h)), "RFFT"),
    "py_function": (
        lambda h, ids: tf.reshape(tf.py_function(tf.sin, [h], tf.float32), h.shape),
        "EagerPyFunc",
    ),
    "strings": (lambda h, ids: h * tf.strings.to_number(tf.strings.as_string(ids))[:, None], "AsString"),
}


def create_step(function):
    """Returns a training step that applies `function`, with its kernel and its optimizer."""
    kernel = tf.Variable(X[:4] / 2)
    optimizer = keras.optimizers.SGD(0.01, momentum=0.5)

    def run_step(x, ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(function(tf.tanh(x @ kernel), ids))
        optimizer.apply([tape.gradient(loss, kernel)], [kernel])
        return loss

    return run_step, kernel, optimizer


@pytest.mark.fast_cases("op_in_branch", "op_in_loop")
@pytest.mark.parametrize("name", CASES)
def test_step_with_fallback_ops_matches_eager_and_stays_compiled(name, caplog):
    function, op_type = CASES[name]
    eager_step, expected_kernel, _ = create_step(function)
    losses = [eager_step(tf.constant(X[i : i + 7]), tf.constant(IDS[i : i + 7])) for i in (0, 7)]
    step, kernel, optimizer = create_step(function)
    loop = loops.Loop(step, [kernel, optimizer])
    history = loop.run((X, IDS), batch_size=7, shuffle=False, verbose=0)
    np.testing.assert_allclose(history["loss"], [np.mean(losses)], rtol=1e-5)
    np.testing.assert_allclose(kernel, expected_kernel, atol=1e-5)
    assert loop.jit_compiled and loop.fallback_ops
    if op_type:
        assert op_type in loop.fallback_ops
        assert op_type in caplog.text


@pytest.mark.fast_cases("arrays")
@pytest.mark.parametrize("data_type", ["arrays", "dataset"])
def test_lookup_table_accepts_string_field(data_type):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "é"], [2.0, 3.0]), 5.0)
    loop = loops.Loop(lambda word, x: x * table.lookup(word))
    words = np.array(["a", "é", "z", "a", "é"])
    x = np.arange(5, dtype="float32")
    if data_type == "arrays":
        history = loop.run((words, x), batch_size=2, verbose=0)
    else:
        history = loop.run(tf.data.Dataset.from_tensor_slices((words, x)).batch(2), verbose=0)
    assert history == {"loss": [pytest.approx(np.mean(x * [2, 3, 5, 2, 3]))]}
    assert loop.run_step("é", 2.0) == 6
    assert loop.fallback_ops == ["LookupTableFindV2"]


def test_unused_string_field_needs_no_fallback():
    loop = loops.Loop(lambda name, x: 2 * x)
    assert loop.run({"name": ["a", "b"], "x": [1.0, 2.0]}, verbose=0) == {"loss": [3]}
    assert loop.run_step("c", 4.0) == 8
    assert loop.jit_compiled and loop.fallback_ops == []


@pytest.mark.slow
def test_keras_fit_on_strings_matches_model_fit(keras_variant):
    keras_module = keras_variant.keras
    words = tf.constant([["a"], ["b"], ["c"], ["a"]])
    targets = np.arange(4.0)

    def train_model(fit_function):
        lookup = keras_module.layers.StringLookup(vocabulary=["a", "b"])
        embedding = keras_module.layers.Embedding(3, 1, embeddings_initializer="ones")
        model = keras_module.Sequential([keras_module.Input((1,), dtype="string"), lookup, embedding])
        model.compile("sgd", lambda y, output: tf.square(tf.reshape(y, [-1]) - output[:, 0, 0]))
        history = fit_function(model, words, targets, batch_size=2, epochs=2, shuffle=False, verbose=0)
        return model, history.history["loss"]

    model, losses = train_model(fit)
    _, expected_losses = train_model(keras_module.Model.fit)
    assert losses == pytest.approx(expected_losses)
    assert model._fusetape_loops.train.fallback_ops == ["LookupTableFindV2"]


@pytest.mark.slow
def test_fallback_op_does_not_change_random_samples():
    def compute_losses(log_value):
        def run_step():
            first_sample = tf.random.normal([])
            log_value(first_sample)
            return first_sample + 2 * tf.random.uniform([])

        return loops.Loop(run_step, seed=0).run(steps=3, report_every=1, verbose=0)["loss"]

    losses = compute_losses(lambda x: tf.py_function(lambda _: None, [x], []))
    assert losses == pytest.approx(compute_losses(lambda x: None))


@pytest.mark.parametrize("jit_compile", ["auto", False])
def test_py_function_reads_and_writes_variables_in_program_order(jit_compile):
    total = tf.Variable(0.0)
    observed_totals = []

    def double_total():
        observed_totals.append(float(total))
        total.assign(2 * total)

    def run_step():
        total.assign_add(1)
        tf.py_function(double_total, [], [])
        return total.assign_add(1)

    loop = loops.Loop(run_step, [total], jit_compile=jit_compile)
    assert loop.run(steps=3, report_every=1, verbose=0) == {"loss": [3, 9, 21]}
    assert observed_totals == [1, 4, 10]


def test_branch_reads_variable_after_py_function_assigns_it():
    variable = tf.Variable(0.0)

    def assign_variable():
        variable.assign(5.0)

    def assign_and_read():
        tf.py_function(assign_variable, [], [])
        return variable + 1

    loop = loops.Loop(lambda x: tf.cond(x > 0, assign_and_read, lambda: x), [variable])
    assert loop.run_step(1.0) == 6


def test_check_failure_is_raised_even_if_replay_passes(monkeypatch):
    monkeypatch.setattr(run, "_SECONDS_PER_CALL", 1e9)  # the second call then runs all remaining steps
    call_counter = itertools.count()

    def get_reward():
        if next(call_counter) == 5:
            return np.float32(np.nan)
        return np.float32(1)

    def run_step():
        return tf.debugging.check_numerics(tf.numpy_function(get_reward, [], tf.float32), "reward")

    with pytest.raises(ValueError, match="one of steps 2 to 20: .*reward"):
        loops.Loop(run_step).run(steps=20, verbose=0)


def test_run_step_can_change_variable_shape():
    history = tf.Variable([], shape=[None])
    loop = loops.Loop(lambda x: tf.reduce_sum(history.assign(tf.concat([history, x], 0))), [history])
    assert loop.run_step([1.0]) == 1
    assert loop.run_step([2.0, 3.0]) == 6
    assert history.numpy().tolist() == [1, 2, 3]


@pytest.mark.fast_cases("False")
@pytest.mark.parametrize("returns_effect_output", [False, True])
def test_failed_check_prevents_later_side_effects(returns_effect_output):
    total = tf.Variable(0.0)
    observed_values = set()

    def record_value(x):
        observed_values.add(x.item())
        return x

    def run_step(x):
        total.assign_add(x[0])
        tf.debugging.assert_less(x, 3.0)
        y = tf.numpy_function(record_value, [x], tf.float32)
        return y if returns_effect_output else x

    with pytest.raises(ValueError, match="at step 3 .*x < y.* 3 "):
        loops.Loop(run_step, [total]).run(np.arange(1.0, 6), batch_size=1, shuffle=False, verbose=0)
    assert total == 3
    assert observed_values == {1, 2}


def test_error_in_fallback_op_rolls_back_step_and_keeps_xla_enabled():
    total = tf.Variable(0.0)
    loop = loops.Loop(lambda x: total.assign_add(1) + tf.linalg.inv(tf.reshape(x, [1, 1]))[0, 0], [total])
    with pytest.raises(tf.errors.InvalidArgumentError, match="at step 1: .*not invertible"):
        loop.run_step(0.0)
    with pytest.raises(tf.errors.InvalidArgumentError, match="at step 3 .*not invertible"):
        loop.run([1.0, 2.0, 0.0, 4.0], batch_size=1, shuffle=False, verbose=0)
    assert total == 2
    assert loop.jit_compiled


def test_metric_result_may_contain_fallback_ops():
    class PositiveTotal(keras.metrics.Sum):
        def result(self):
            values = self.total * tf.constant([1.0, -1.0, 2.0])
            return tf.cumsum(values[values > 0], reverse=True)[0]

    metric = PositiveTotal(name="total")

    def run_step(x):
        metric.update_state(x)
        return x

    loop = loops.Loop(run_step, metrics=[metric])
    assert loop.run(np.arange(4.0), 2, batch_size=2, verbose=0)["total"] == [18, 18]


def test_computed_index_and_constant_unlisted_op_need_no_fallback():
    table = tf.constant(np.arange(200.0).reshape(50, 4), tf.float32)
    loop = loops.Loop(lambda i: tf.reduce_sum(tf.reshape(table, [-1, 2])[i] * tf.linalg.inv([[0.5]])))
    assert [loop.run_step(i) for i in (0, 7, -1)] == [2, 58, 794]
    assert loop.fallback_ops == []


@pytest.mark.fast_cases("run_step-True")
@pytest.mark.parametrize("is_partitioned", [False, True])
@pytest.mark.parametrize(
    "compute_loss",
    [lambda loop: loop.run_step([2.0]), lambda loop: loop.run([2.0])["loss"][0]],
    ids=["run_step", "run"],
)
def test_auto_mode_disables_xla_if_region_fails_to_compile(is_partitioned, compute_loss, monkeypatch, caplog):
    monkeypatch.setitem(allowlist.ALLOWLIST, "BesselI0", allowlist.ALLOWLIST["Sin"])
    total = tf.Variable(0.0)

    def run_step(x):
        reciprocal = tf.linalg.inv(x[None])[0] if is_partitioned else 1 / x
        y = total.assign_add(1) * reciprocal
        return tf.math.bessel_i0(tf.sin(y) + tf.cos(y) * y)

    loop = loops.Loop(run_step, [total])
    np.testing.assert_allclose(compute_loss(loop), np.i0(np.sin(0.5) + np.cos(0.5) / 2), rtol=1e-5)
    assert total == 1
    assert not loop.jit_compiled and "BesselI0" in loop.jit_reason
    assert caplog.text.count("XLA is off") == 1
    with pytest.raises(tf.errors.InvalidArgumentError, match="BesselI0"):
        compute_loss(loops.Loop(run_step, [total], jit_compile=True))
