"""`skip_checks` marks the ops inside it and their gradient ops, and no others."""

import numpy as np
import pytest
import tensorflow as tf

from fusetape import loops
from fusetape.kernels.graph.blocks import build_block
from fusetape.kernels.graph.forward_mode import patch_forward_mode
from fusetape.kernels.runtime_checks import SKIP_CHECKS_MARKER, CheckError, skip_checks

X = tf.constant([[1.0, 2.0], [3.0, 4.0]])
INDICES = tf.constant([[1, 0], [0, 1]])


def gather_unchecked(x):
    with skip_checks():
        return tf.gather_nd(tf.square(x), INDICES)


def gather_in_call(x):
    return tf.function(gather_unchecked, autograph=False)(x)


def gather_in_branch(x):
    return tf.cond(x[0, 0] > 0, lambda: gather_unchecked(x), lambda: x[0])


def gather_in_loop(x):
    def run_body(index, total):
        return index + 1, total + gather_unchecked(x)

    return tf.while_loop(lambda index, _: index < 2, run_body, (0, tf.zeros(2)))[1]


def gather_in_unchecked_branch(x):
    with skip_checks():
        return tf.cond(x[0, 0] > 0, lambda: tf.gather_nd(tf.square(x), INDICES), lambda: x[0])


def differentiate(function):
    def compute_gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.sin(function(x))
        return tape.gradient(y, x)

    return compute_gradient


def differentiate_forward(function):
    def compute_tangent(x):
        with patch_forward_mode(), tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
            y = function(x)
        return accumulator.jvp(y)

    return compute_tangent


def get_skip_flags(function, op_types):
    """Returns the values of `skips_checks` among the ops of `op_types`, after comparing with eager."""
    trace = tf.function(function, autograph=False).get_concrete_function(X)
    np.testing.assert_allclose(trace(X), function(X), rtol=1e-5)
    block = build_block(trace.graph, inlines_jit_calls=True)
    return {node.skips_checks for node in block.iter_nodes() if node.type in op_types}


@pytest.mark.parametrize(
    "function",
    [gather_unchecked, gather_in_call, gather_in_branch, gather_in_loop, gather_in_unchecked_branch],
)
def test_marker_reaches_gradient_ops(function):
    assert get_skip_flags(differentiate(function), {"ScatterNd"}) == {True}
    assert get_skip_flags(differentiate(function), {"Sin", "Cos"}) == {False}


@pytest.mark.parametrize("inner", [differentiate, differentiate_forward])
def test_marker_reaches_second_derivatives(inner):
    assert get_skip_flags(differentiate(inner(gather_unchecked)), {"GatherNd", "ScatterNd"}) == {True}


def test_gradient_of_unmarked_op_is_not_marked():
    def gather_twice(x):
        return gather_unchecked(x) + tf.gather_nd(x, INDICES)

    assert get_skip_flags(differentiate(gather_twice), {"ScatterNd"}) == {False, True}


@pytest.mark.parametrize("scope", ["checks_skipped", "skip_checks", f"layer{SKIP_CHECKS_MARKER}"])
def test_name_scope_does_not_disable_checks(scope):
    def run_step(indices):
        with tf.name_scope(scope):
            return tf.reduce_sum(tf.gather(X, indices))

    with pytest.raises(CheckError, match="out of range"):
        loops.Loop(run_step, jit_compile=True).run(np.array([1, 7]), verbose=0)
