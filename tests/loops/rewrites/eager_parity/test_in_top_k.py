import numpy as np
import tensorflow as tf


def test_in_top_k_is_false_for_invalid_target_and_non_finite_row(rewrite_function):
    predictions = np.float32([[1, 2, 3], [1, 2, 3], [1, 2, 3], [1, 2, 3], [np.nan, 2, 3], [1, 2, np.inf]])
    targets = [2, 0, 3, -1, 2, 2]
    rewritten = rewrite_function(lambda *inputs: tf.math.in_top_k(*inputs, k=2), targets, predictions)
    (actual,), _ = rewritten.assert_matches_eager()()
    assert actual.tolist() == [True, False, False, False, False, False]
