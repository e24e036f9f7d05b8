"""Whole steps, rewritten and compiled, against the same steps in eager execution."""

import contextlib
import functools
import logging
import random

import keras
import numpy as np
import pytest
import tensorflow as tf

from fusetape import kernels, layers, loops
from fusetape.loops.rewrites import graph_rewriter, pipeline
from fusetape.loops.rewrites.checks import indices

BATCH_SIZE = 4
STEP_COUNT = 5
WIDTH = 6


def differentiate(function, x, mode):
    """Returns the derivative of `function` at `x` along a vector of ones, in "forward" or "reverse" mode."""
    if mode == "forward":
        with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
            y = function(x)
        return accumulator.jvp(y)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return tf.convert_to_tensor(tape.gradient(y, x))


def apply_with_assertion(h, ids, weights):
    tf.debugging.assert_less(ids, tf.constant(7, ids.dtype))
    return tf.sin(h)


LEAF_FUNCTIONS = [
    lambda h, ids, weights: tf.tanh(h @ weights[0]),
    lambda h, ids, weights: tf.sin(tf.einsum("ab,cb->ac", h, weights[0])),
    lambda h, ids, weights: kernels.dense(h, weights[0], activation="mish"),
    lambda h, ids, weights: h * tf.cos(tf.gather(weights[1], ids)),
    lambda h, ids, weights: h - tf.reduce_mean(tf.sin(h), 0) + tf.reduce_logsumexp(h, 1, keepdims=True) / 4,
    lambda h, ids, weights: tf.concat([tf.sin(h[:, 2:]), tf.cos(h[:, :2])], 1),
    lambda h, ids, weights: h + tf.sin(tf.math.unsorted_segment_sum(h, ids % 5, 5)[:BATCH_SIZE]),
    apply_with_assertion,
]


def generate_function(rng, depth, allow_control_flow=True):
    """Returns a random function of (h, ids, weights) whose result has the shape of `h`."""
    if not depth:
        return rng.choice(LEAF_FUNCTIONS)
    kinds = ["chain", "derivative"]
    if allow_control_flow:
        kinds += ["branch", "loop", "call"]
    kind = rng.choice(kinds)
    allow_control_flow = allow_control_flow and kind != "derivative"
    first = generate_function(rng, depth - 1, allow_control_flow)
    second = generate_function(rng, depth - 1, allow_control_flow)

    def apply_chain(h, ids, weights):
        return second(first(h, ids, weights), ids, weights)

    def apply_derivative(h, ids, weights):
        return tf.tanh(differentiate(lambda x: tf.sin(first(x, ids, weights)), h, "reverse"))

    def apply_branch(h, ids, weights):
        return tf.cond(ids[0] % 2 == 0, lambda: first(h, ids, weights), lambda: second(h, ids, weights))

    def apply_loop(h, ids, weights):
        def run_body(index, y):
            return index + 1, tf.ensure_shape(first(y, ids + index, weights), y.shape)

        return tf.while_loop(lambda index, _: index < 2, run_body, (0, h), maximum_iterations=2)[1]

    return {
        "chain": apply_chain,
        "derivative": apply_derivative,
        "branch": apply_branch,
        "loop": apply_loop,
        "call": tf.function(first, autograph=False),
    }[kind]


def generate_step(seed, initial_weights):
    """Returns an SGD step on a random function, and its weights."""
    function = generate_function(random.Random(seed), depth=2)
    weights = [tf.Variable(array) for array in initial_weights]

    def run_step(x, ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(function(x @ weights[0], ids, weights)))
        gradients = tape.gradient(loss, weights, unconnected_gradients="zero")
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.assign_sub(0.1 * tf.convert_to_tensor(gradient))
        return loss

    return run_step, weights


def run_eagerly(step, x, ids):
    """Runs `step` on each batch, and returns the 1-based number of the step that raises, if any."""
    batches = zip(np.split(x, STEP_COUNT), np.split(ids, STEP_COUNT), strict=True)
    for step_number, batch in enumerate(batches, 1):
        try:
            step(*map(tf.constant, batch))
        except tf.errors.InvalidArgumentError:
            return step_number
    return None


SEEDS_THAT_RAISE = (3, 11, 13)


@pytest.mark.fast_cases("9", "10", "11")
@pytest.mark.parametrize("seed", range(14))
def test_random_step_matches_eager_weights_and_errors(seed):
    check_random_step(seed, contextlib.nullcontext())


def check_random_step(seed, strategy_scope):
    """tests/integration/distributed/interface_cases.py also calls this, with the scope of a strategy."""
    rng = np.random.default_rng(seed)
    example_count = STEP_COUNT * BATCH_SIZE
    x = rng.normal(size=(example_count, WIDTH)).astype("float32")
    ids = rng.integers(4, size=example_count, dtype="int32")
    # An id of 9 is out of range for the gather, and fails the assertion.
    ids[rng.integers(2 * BATCH_SIZE, example_count)] = 9 if seed % 2 else 3
    initial_weights = [rng.normal(size=(size, WIDTH)).astype("float32") / 2 for size in (WIDTH, 8)]

    eager_step, expected_weights = generate_step(seed, initial_weights)
    failing_step = run_eagerly(eager_step, x, ids)
    assert (failing_step is not None) == (seed in SEEDS_THAT_RAISE)
    expectation = contextlib.nullcontext()
    if failing_step is not None:
        expectation = pytest.raises(tf.errors.InvalidArgumentError, match=f"at step {failing_step} ")

    with strategy_scope:
        step, weights = generate_step(seed, initial_weights)
        loop = loops.Loop(step, weights)
    with expectation:
        loop.run((x, ids), batch_size=BATCH_SIZE, shuffle=False, verbose=0)
    for actual, expected in zip(weights, expected_weights, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)
    if not loop.jit_compiled:  # allowed only if XLA cannot compile the unrewritten step either
        step, _ = generate_step(seed, initial_weights)
        with pytest.raises(tf.errors.OpError):
            tf.function(step, jit_compile=True, autograph=False)(x[:BATCH_SIZE], ids[:BATCH_SIZE])


KERNEL = tf.constant(np.linspace(-1, 1, 9).reshape(3, 3), tf.float32)
BRANCH_INDICES = tf.constant([0, 1, 1, 0])


def apply_dense(x, activation):
    return kernels.dense(x, KERNEL, KERNEL[0], activation)


def apply_bfloat16_dense(x):
    return tf.cast(kernels.dense(tf.cast(x, tf.bfloat16), KERNEL, None, "tanh"), tf.float32)


FUNCTIONS = {
    "mish": functools.partial(apply_dense, activation="mish"),
    "gelu": functools.partial(apply_dense, activation="gelu"),
    "silu": functools.partial(apply_dense, activation="silu"),
    "softplus": functools.partial(apply_dense, activation="softplus"),
    "softmax": functools.partial(apply_dense, activation="softmax"),
    "bfloat16": apply_bfloat16_dense,
    "gated_dense": lambda x: kernels.gated_dense(x, KERNEL, -KERNEL),
    "layer_norm": lambda x: kernels.layer_norm(x * KERNEL[2], epsilon=1.0),
    "dropout": lambda x: kernels.dropout(tf.sin(x), 0.5, 1),
    "switch": lambda x: kernels.switch([tf.sin, lambda h: tf.tanh(h @ KERNEL)], x, BRANCH_INDICES),
    "fused_op": kernels.fused_op(lambda x: x**3, lambda upstream, x: upstream * 3 * x**2),
    "surrogate_gradient": tf.custom_gradient(lambda x: (tf.round(x), lambda upstream: upstream * x)),
    "concat": lambda x: tf.sin(tf.concat([x[:, 1:], x[:, :1] ** 2], 1)),
}


def differentiate_with_tapes(function, x, mode):
    """Like `differentiate`, with two tapes for forward mode. TensorFlow's own fails at the third order."""
    if mode == "reverse":
        return differentiate(function, x, mode)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    upstream = tf.ones_like(y)
    with tf.GradientTape() as outer_tape:
        outer_tape.watch(upstream)
        gradient = tape.gradient(y, x, upstream)
    return outer_tape.gradient(gradient, upstream)


def create_derivative(name, modes, differentiate_once):
    """Returns the derivative of sin(FUNCTIONS[name](x)) in each of `modes`, from the innermost."""

    def apply_function(x):
        return tf.sin(FUNCTIONS[name](x))

    derivative = apply_function
    for mode in modes:
        derivative = functools.partial(differentiate_once, derivative, mode=mode)
    return derivative


def assert_derivative_matches_eager(rewrite_function, x, name, modes):
    (actual,), _ = rewrite_function(create_derivative(name, modes, differentiate), x)()
    expected = create_derivative(name, modes, differentiate_with_tapes)(tf.constant(x))
    tolerance = 0.5 if name == "bfloat16" else 1e-3
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=tolerance)


@pytest.mark.slow
@pytest.mark.fast_cases("softmax", "fused_op", "surrogate_gradient", "concat")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_third_derivative_in_reverse_mode(rewrite_function, normal, name):
    assert_derivative_matches_eager(rewrite_function, normal(4, 3), name, ["reverse", "reverse", "reverse"])


@pytest.mark.fast_cases("fused_op", "surrogate_gradient")
@pytest.mark.parametrize("name", ["mish", "bfloat16", "switch", "fused_op", "surrogate_gradient"])
def test_third_derivative_with_tape_around_two_accumulators(rewrite_function, normal, name):
    assert_derivative_matches_eager(rewrite_function, normal(4, 3), name, ["forward", "forward", "reverse"])


@pytest.mark.parametrize("forward", [tf.round, tf.sin])
def test_forward_mode_uses_custom_gradient_as_eager_does(rewrite_function, normal, forward):
    op = tf.custom_gradient(lambda x: (forward(x), lambda upstream: upstream * x))
    rewrite_function(lambda x: differentiate(op, x, "forward"), normal(3)).assert_matches_eager()


@pytest.mark.slow
def test_consecutive_inner_loops_compile(normal):
    model = layers.Sequential([layers.Dense(2), keras.layers.Bidirectional(keras.layers.LSTM(2))])
    trainer = loops.Trainer(model, "mse", "sgd", jit_compile=True)
    history = trainer.fit(normal(8, 3, 2), normal(8, 4), 2, verbose=0)
    assert history["loss"][1] < history["loss"][0]


def test_fallback_ops_are_logged_once(classification_data, caplog):
    x, y = classification_data
    model = layers.Sequential([lambda h: tf.strings.to_number(tf.strings.as_string(h)), layers.Dense(3)])
    trainer = loops.Trainer(model, "sparse_categorical_crossentropy")
    for _ in range(2):
        trainer.fit(x, y, batch_size=50, validation_data=(x, y), verbose=0)
        trainer.predict(x)
    assert caplog.messages.count(trainer.loop.jit_reason) == 1
    assert "AsString, StringToNumber" in trainer.loop.jit_reason
    assert trainer.jit_compiled


def test_debug_log_names_each_rule_that_fires_and_its_op(rewrite_function, normal, caplog):
    def gather_and_multiply(x, ids):
        gathered = tf.gather(x, ids, name="lookup")
        # Rules match the AddV2 too, but leave it unchanged.
        return tf.matmul(gathered + gathered, x, name="projection")

    caplog.set_level(logging.DEBUG, graph_rewriter.logger.name)
    rewrite_function(gather_and_multiply, normal(3, 3), [2, 0]).assert_matches_eager()
    records = [record for record in caplog.records if record.name == graph_rewriter.logger.name]
    assert [record.levelno for record in records] == [logging.DEBUG, logging.DEBUG]
    assert records[0].message == f"Rule {indices.RULE.name} fired on the GatherV2 op lookup."
    assert records[1].message.startswith("Rule matmul.")
    assert records[1].message.endswith(" fired on the MatMul op projection.")


def test_rules_have_distinct_names():
    rules = pipeline.create_correctness_rules([], always_hash_random=True, on_gpu=False)
    rules += pipeline.create_optimization_rules(optimize_matmuls=True, on_gpu=False)
    names = [rule.name for rule in rules]
    assert len(set(names)) == len(names)
    assert names[0].startswith("indices.")
