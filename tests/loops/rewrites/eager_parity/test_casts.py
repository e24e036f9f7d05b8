import numpy as np
import tensorflow as tf


def test_cast_of_nan_and_out_of_range_values_matches_eager(rewrite_function):
    x = np.array([np.nan, np.inf, -np.inf, 1e30, -1e30, 3e9, -2.7, 2.7], "float32")
    rewrite_function(lambda x: [tf.cast(x, tf.int32), tf.cast(x, tf.int64)], x).assert_matches_eager()
