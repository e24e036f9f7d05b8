"""The graph hash: its stored values, and the functions that it must tell apart."""

import types

import numpy as np
import pytest
import tensorflow as tf

from fusetape.kernels.graph.hashing import hash_function_def, hash_graph
from fusetape.loops.checkpoints.computation import describe_computation, hash_traced_graph
from fusetape.loops.engine.compile_cache import create_cached_call

SPEC = tf.TensorSpec([2, 2])
SCALE = tf.constant(np.arange(200, dtype="float32").reshape(50, 2, 2))  # large enough to be captured


def trace_function(function, *specs):
    return tf.function(function, autograph=False).get_concrete_function(*(specs or [SPEC]))


def apply_arithmetic(x):
    first, second = tf.unstack(x)
    return tf.add_n([tf.sin(first), second, tf.matmul(x, x, transpose_a=True)[0]]) * SCALE


def apply_volatile_ops(x):
    tf.debugging.check_numerics(x, "a message")
    return x + tf.random.uniform([], seed=3), tf.constant("a string")


def differentiate_control_flow(x):
    def run_body(index, y):
        return index + 1, tf.cond(index > 0, lambda: tf.sin(y), lambda: -y)

    y = tf.while_loop(lambda index, _: index < 3, run_body, (0, x))[1]
    y = tf.switch_case(tf.cast(x[0, 0], tf.int32), [lambda: y, lambda: tf.cos(y)])
    return tf.gradients(y, x)[0], tf.function(lambda z: z * z, autograph=False)(x)


# Computed by the release that wrote tests/stored/v2. Checkpoints store these values.
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (apply_arithmetic, "#ba5dd637335c4ef3"),
        (apply_volatile_ops, "#dbe03b99daa4f2f3"),
        (differentiate_control_flow, "#c15303dc14f068af"),
    ],
)
def test_stored_hash_is_unchanged(function, expected):
    assert hash_traced_graph(trace_function(function).graph) == expected


def describe_function(function):
    graph = trace_function(function).graph
    program = types.SimpleNamespace(
        graph=graph,
        untracked_handles=[],
        uses_xla=True,
        metric_variables=[],
        summary_step_index=None,
        get_variables=list,
        get_objective_tensors=lambda: graph.outputs,
    )
    return describe_computation(program, [0.5])


def test_signature_entry_identifies_the_computation():
    ((key, value),) = describe_function(apply_arithmetic).items()
    assert key.startswith("step's computation (#")
    assert key.endswith(", XLA True)")
    # The key has a hash of the library's source, so the value may differ between releases.
    assert describe_function(apply_arithmetic) == {key: value}
    assert describe_function(tf.sin)[key] != value


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tf.py_function(tf.sin, [x], tf.float32),
        lambda x: tf.numpy_function(np.sin, [x], tf.float32),
        lambda x: tf.numpy_function(np.sin, [x], tf.float32, stateful=False),
    ],
    ids=["EagerPyFunc", "PyFunc", "PyFuncStateless"],
)
def test_step_that_calls_python_has_no_signature_entry(function):
    assert describe_function(function) == {}


def test_hash_graph_ignores_op_order():
    def add_in_reverse_order(x):
        cosine = tf.cos(x)
        return tf.add_n([cosine, tf.sin(x)])

    expected = hash_graph(trace_function(lambda x: tf.add_n([tf.sin(x), tf.cos(x)])).graph)
    assert hash_graph(trace_function(add_in_reverse_order).graph) == expected


def test_both_hashes_ignore_op_names():
    first = trace_function(lambda x: tf.sin(x, name="first"))
    second = trace_function(lambda x: tf.sin(x, name="second"))
    assert hash_graph(first.graph) == hash_graph(second.graph)
    assert hash_function_def(first.function_def) == hash_function_def(second.function_def)


def combine_random_ops(first_index, second_index):
    samples = [tf.raw_ops.RandomUniform(shape=shape, dtype=tf.float32) for shape in [tf.constant([2])] * 2]
    return samples[first_index] - samples[second_index]


def apply_on_device(x, device):
    with tf.device(device):
        return tf.sin(x)


def apply_after_no_op(x, has_dependency):
    no_op = tf.no_op()
    with tf.control_dependencies([no_op] if has_dependency else []):
        return tf.sin(x)


def return_in_order(x, order):
    return [tf.sin(x), tf.cos(x)][::order]


DIFFERENT_FUNCTIONS = {
    "op-type": (lambda x: tf.sin(x), lambda x: tf.cos(x)),
    "constant": (lambda x: x + 1, lambda x: x + 2),
    "string-constant": (lambda x: tf.constant("a"), lambda x: tf.constant("b")),
    "attribute": (lambda x: tf.matmul(x, x), lambda x: tf.matmul(x, x, transpose_a=True)),
    "seed": (lambda x: tf.random.uniform([], seed=1), lambda x: tf.random.uniform([], seed=2)),
    "input-order": (lambda x: tf.add_n([x, -x, x]), lambda x: tf.add_n([x, x, -x])),
    "output-index": (lambda x: tf.unstack(x)[0], lambda x: tf.unstack(x)[1]),
    "result-order": (lambda x: return_in_order(x, 1), lambda x: return_in_order(x, -1)),
    "identical-random-ops": (lambda x: combine_random_ops(0, 0), lambda x: combine_random_ops(0, 1)),
    "device": (lambda x: apply_on_device(x, "CPU:0"), lambda x: apply_on_device(x, "GPU:0")),
    "control-input": (lambda x: apply_after_no_op(x, True), lambda x: apply_after_no_op(x, False)),
}


@pytest.mark.parametrize("difference", DIFFERENT_FUNCTIONS)
def test_hash_function_def_distinguishes_functions(difference):
    first, second = map(trace_function, DIFFERENT_FUNCTIONS[difference])
    assert hash_function_def(first.function_def) != hash_function_def(second.function_def)


def test_hash_function_def_distinguishes_argument_dtypes():
    first, second = (trace_function(lambda x: 1, tf.TensorSpec([], dtype)) for dtype in ("int32", "int64"))
    assert hash_function_def(first.function_def) != hash_function_def(second.function_def)


def test_compile_cache_distinguishes_called_functions():
    def call_in_branch(function):
        trace = trace_function(lambda x: tf.cond(x[0, 0] > 0, lambda: function(x), lambda: x))
        (output,) = create_cached_call(trace, uses_xla=False, is_single_xla_call=False)(tf.ones([2, 2]))
        return output

    for function in (tf.sin, tf.cos):
        np.testing.assert_allclose(call_in_branch(function), function(tf.ones([2, 2])))
