import numpy as np
import pytest
import tensorflow as tf

WITH_NAN = np.float32([[1, np.nan, 3], [np.nan, -2, 0], [4, 6, 5]])
CASES = {
    "elementwise": (lambda x: [tf.maximum(x, x[::-1]), tf.minimum(x, x[::-1])], WITH_NAN),
    "reduction": (lambda x: [tf.reduce_max(x, 1), tf.reduce_min(x, 0, keepdims=True)], WITH_NAN),
    "search": (lambda x: [tf.argmax(x, 1), tf.argmin(x, 1)], WITH_NAN),
    "searchsorted": (lambda x: tf.searchsorted([[0.0, 2.0]] * 3, x, "right"), WITH_NAN),
    "top_k": (lambda x: list(tf.math.top_k(x, 3)), np.float32([-0.0, 0.0, -1, 1])),
}


@pytest.mark.parametrize("name", CASES)
def test_comparison_op_matches_eager_for_nan_and_signed_zero(rewrite_function, name):
    function, x = CASES[name]
    rewrite_function(function, x).assert_matches_eager()
