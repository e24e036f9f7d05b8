import numpy as np
import pytest
import tensorflow as tf

from fusetape import kernels
from fusetape.kernels import benchmarking


@pytest.fixture(autouse=True)
def _limit_rounds(monkeypatch):
    monkeypatch.setattr(benchmarking, "_MAX_ROUNDS", 5)


def test_reports_memory_fusions_and_speedup(rng):
    x = rng.normal(size=(512, 4)).astype("float32")
    result = kernels.benchmark_op(
        lambda x: x @ tf.matmul(x, x, transpose_a=True),
        x,
        baseline=lambda x: tf.matmul(x, x, transpose_b=True) @ x,
    )
    gram_bytes = 512 * 512 * 4
    assert result.mismatch is None
    assert x.nbytes <= result.op.forward.peak_bytes < 4 * x.nbytes
    assert gram_bytes + x.nbytes <= result.baseline.forward.peak_bytes < 2 * gram_bytes
    assert result.op.forward_backward.peak_bytes >= 2 * x.nbytes
    assert result.forward_speedup == result.baseline.forward.seconds / result.op.forward.seconds
    assert f"Speedup, forward+backward: {result.forward_backward_speedup:.2f}x" in str(result)


def test_nested_inputs_and_static_arguments_reach_fused_op():
    op = kernels.fused_op(lambda parts, bias, *, power: tf.tanh(parts["x"]) ** power + parts["y"])
    result = kernels.benchmark_op(op, {"x": tf.ones(64), "y": tf.ones(64)}, None, power=2)
    assert result.op.forward[1:] == (64 * 4, 1, 0)
    assert result.baseline is None and result.forward_speedup is None


def fill_double(x, y):
    for index in range(len(x)):
        y[index] = 2 * x[index]


def test_native_op_without_backward_has_only_forward_measurement():
    op = kernels.native_op(fill_double, lambda x: x)
    result = kernels.benchmark_op(op, np.arange(4.0), baseline=lambda x: 2 * x)
    assert (result.op.forward.native_call_count, result.baseline.forward.native_call_count) == (1, 0)
    assert result.op.forward_backward is None and result.forward_backward_speedup is None
    assert result.mismatch is None
    assert "op has no backward pass: The native op fill_double cannot be differentiated" in str(result)


def test_integer_op_has_no_backward_pass():
    assert "No float output" in kernels.benchmark_op(tf.negative, [1, 2]).op.no_gradient_reason


@pytest.mark.parametrize(
    ("baseline", "message"),
    [
        (lambda x: x * x + 0.5, "output 0 differs from the op's by up to 0.5"),
        (lambda x: tf.reduce_sum(x), r"output 0 is float32 of shape ()"),
        (lambda x: x * tf.stop_gradient(x), "gradient 0 differs"),
    ],
    ids=["value", "shape", "gradient"],
)
def test_baseline_with_other_results_is_reported(baseline, message):
    result = kernels.benchmark_op(tf.square, [1.0, 2.0], baseline=baseline)
    assert message in result.mismatch
    assert f"WARNING: {result.mismatch}" in str(result)


def test_op_that_xla_cannot_compile_raises():
    with pytest.raises(ValueError, match="XLA cannot compile `op`.*PyFunc"):
        kernels.benchmark_op(lambda x: tf.numpy_function(np.sin, [x], x.dtype), [1.0])
