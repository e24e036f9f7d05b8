import numpy as np
import pytest
import tensorflow as tf

from fusetape.kernels.native.builtin import launch

# A reduction, and whether the rule rewrites it.
CASES = {
    "sum": (lambda x: tf.reduce_sum(x * x, (0, 1)), True),
    "product": (lambda x: tf.reduce_sum(x * tf.cos(x), (0, 1)), True),
    "broadcast_product": (lambda x: tf.reduce_sum(x * x[0, 0], (0, 1)), True),
    "mean": (lambda x: tf.reduce_mean(tf.square(x), (-2, 0), keepdims=True), True),
    "bias_gradient": (lambda x: tf.raw_ops.BiasAddGrad(out_backprop=x * x), True),
    "channels_first": (lambda x: tf.raw_ops.BiasAddGrad(out_backprop=x * x, data_format="NCHW"), False),
    "trailing_axes": (lambda x: tf.reduce_sum(x * x, (1, 2)), False),
    "all_axes": (lambda x: tf.reduce_sum(x * x), False),
    "small_input": (lambda x: tf.reduce_sum(tf.square(x[:20]), (0, 1)), False),
}


@pytest.mark.parametrize("name", CASES)
def test_only_large_reduction_over_leading_axes_is_separated_from_producer(rewrite_function, normal, name):
    function, is_rewritten = CASES[name]
    rewritten = rewrite_function(function, normal(160, 50, 6)).assert_matches_eager()
    assert ("SelectV2" in rewritten.op_types) == is_rewritten


@pytest.mark.skipif(not launch.is_available(), reason="built-in kernels cannot run")
@pytest.mark.fast_cases("mean", "product")
@pytest.mark.parametrize("name", CASES)
def test_large_reduction_with_enough_columns_runs_natively(rewrite_function, normal, name):
    function, is_rewritten = CASES[name]
    rewritten = rewrite_function(function, normal(97, 23, 37)).assert_matches_eager()
    assert ("XlaCallModule" in rewritten.op_types) == is_rewritten


@pytest.mark.fast_cases("3")
@pytest.mark.parametrize("width", [3, 9])
def test_mean_of_million_rows_has_eager_precision_and_propagates_nan(rewrite_function, width):
    x = np.full((1024, 1024, width), 0.3, "float32")
    x[5, 7, 2] = np.nan
    (actual,), _ = rewrite_function(lambda x: tf.reduce_mean(x * x, (0, 1)), x)()
    eager_error = abs(tf.reduce_mean(x * x, (0, 1)).numpy()[0] - 0.09)
    np.testing.assert_allclose(actual[:3], [0.09, 0.09, np.nan], atol=eager_error)
