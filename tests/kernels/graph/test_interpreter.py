"""The interpreter emits a graph that is equivalent to the traced one, and calls a pass on every node."""

import numpy as np
import pytest
import tensorflow as tf

from fusetape.kernels.graph.blocks import build_block
from fusetape.kernels.graph.interpreter import Interpreter
from fusetape.kernels.graph.placement import place_block
from fusetape.kernels.graph.subgraphs import LOOP_OPS, get_subgraphs

X = tf.constant([0.5, -1.0])


def apply_call(x):
    return tf.function(lambda y: tf.sin(y), jit_compile=True, autograph=False)(x) + 1


def apply_cond(x):
    return tf.cond(x[0] > 0, lambda: tf.sin(x), lambda: -tf.sin(tf.sin(x)))


def apply_case(x):
    return tf.switch_case(tf.cast(x[0] > 0, tf.int32), [lambda: x, lambda: tf.sin(tf.sin(x))])


def apply_loop(x):
    return tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, tf.sin(y) + x), (0, x))[1]


def apply_cond_in_loop(x):
    return tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, apply_cond(y)), (0, x))[1]


def trace_block(function):
    graph = tf.function(function, autograph=False).get_concrete_function(X).graph
    return build_block(graph, inlines_jit_calls=False)


def run_in_graph(function, jit_compile=False):
    return tf.function(function, jit_compile=jit_compile, autograph=False)(X)


class SinCounter(Interpreter):
    """Counts in `state` the Sin ops that run."""

    def __init__(self):
        super().__init__(state=tf.constant(0))

    def run_node(self, node, inputs):
        if node.type == "Sin":
            self.state += 1
        return self.copy_node(node, inputs)


def count_sin_ops(block, jit_compile):
    def run_block(x):
        interpreter = SinCounter()
        (output,) = interpreter.run_block(block, [x])
        return output, interpreter.state

    return run_in_graph(run_block, jit_compile)


@pytest.mark.parametrize("function", [apply_call, apply_cond, apply_case, apply_loop, apply_cond_in_loop])
def test_default_interpreter_emits_equivalent_graph(function):
    block = trace_block(function)
    (actual,) = run_in_graph(lambda x: Interpreter().run_block(block, [x]))
    np.testing.assert_allclose(actual, function(X), rtol=1e-6)


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize(
    ("function", "expected_count"),
    [(apply_call, 1), (apply_cond, 1), (apply_case, 2), (apply_loop, 3), (apply_cond_in_loop, 2)],
)
def test_state_is_threaded_through_control_flow(function, expected_count, jit_compile):
    output, count = count_sin_ops(trace_block(function), jit_compile)
    assert count == expected_count
    np.testing.assert_allclose(output, function(X), rtol=1e-5)


def test_state_update_of_last_loop_condition_is_kept_under_xla():
    block = trace_block(lambda x: tf.while_loop(lambda y: tf.sin(y[0]) < 0, lambda y: [y + 1], [x])[0])
    _, count = count_sin_ops(block, jit_compile=True)
    assert count == 1


def test_compiled_stage_becomes_one_xla_call():
    def apply_with_fallback_op(x):
        return tf.sin(tf.strings.to_number(tf.strings.as_string(x))) * 2 + tf.cos(x)

    block = trace_block(apply_with_fallback_op)
    place_block(block, use_xla=True)
    emitted = tf.function(lambda x: Interpreter().run_block(block, [x]), autograph=False)
    ops = emitted.get_concrete_function(X).graph.get_operations()
    op_types = [op.type for op in ops if op.type not in ("Identity", "Placeholder")]
    assert op_types == ["AsString", "StringToNumber", "PartitionedCall"]
    output, count = count_sin_ops(block, jit_compile=False)
    assert count == 1
    np.testing.assert_allclose(output, apply_with_fallback_op(X), rtol=1e-5)


def test_pass_can_use_results_that_are_not_tensors():
    class Formatter(Interpreter):
        def run_node(self, node, inputs):
            return [f"{node.type}({', '.join(inputs)})"]

    block = trace_block(lambda x: tf.identity(tf.sin(x)) * x)
    assert Formatter().run_block(block, ["x"]) == ["Mul(Sin(x), x)"]


def test_control_inputs_apply_to_later_nodes():
    class NoOpInserter(Interpreter):
        def run_node(self, node, inputs):
            outputs = self.copy_node(node, inputs)
            if node.type == "Sin":
                self.control_inputs = [tf.no_op()]
            return outputs

    block = trace_block(lambda x: tf.cos(tf.sin(x)))
    emitted = tf.function(lambda x: NoOpInserter().run_block(block, [x]), autograph=False)
    ops = {op.type: op for op in emitted.get_concrete_function(X).graph.get_operations()}
    assert ops["Sin"].control_inputs == []
    assert ops["Cos"].control_inputs == [ops["NoOp"]]


def test_loop_counters_hold_iteration_index():
    class CounterAdder(Interpreter):
        def run_node(self, node, inputs):
            if node.type == "Sin":
                self.state += self.loop_counters[-1]
            return self.copy_node(node, inputs)

    def sum_counters(x):
        interpreter = CounterAdder(state=tf.constant(0, tf.int64))
        interpreter.run_block(block, [x])
        return interpreter.state

    block = trace_block(apply_loop)
    assert run_in_graph(sum_counters) == 0 + 1 + 2


def test_run_loop_freezes_variables_and_records_tensors():
    class LoopRecorder(Interpreter):
        def run_node(self, node, inputs):
            if node.type not in LOOP_OPS:
                return self.copy_node(node, inputs)
            _, body = get_subgraphs(node.op)
            sines = [op.outputs[0] for op in body.get_operations() if op.type == "Sin"]
            float_indices = [index for index, x in enumerate(inputs) if x.dtype == tf.float32]
            outputs, self.records = self.run_loop(node, inputs, float_indices, sines, max_iterations=4)
            return outputs

    def record_sines(x):
        interpreter = LoopRecorder()
        return interpreter.run_block(block, [x]), interpreter.records

    block = trace_block(apply_loop)
    (output,), (record,) = run_in_graph(record_sines)
    np.testing.assert_array_equal(output, X)
    np.testing.assert_allclose(record, [np.sin(X), np.sin(X), np.sin(X), [0, 0]], rtol=1e-6)
