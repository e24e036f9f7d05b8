import tensorflow as tf


def test_computed_index_becomes_dynamic_slice(rewrite_function, with_gradients, normal):
    def slice_at_argmax(x):
        index = tf.argmax(x[0, 0, :3], output_type=tf.int32)
        return x[1:, None, ..., index - 3] + tf.slice(x, [0, index, 0], [1, 1, 4])

    rewritten = rewrite_function(with_gradients(slice_at_argmax), normal(3, 4, 5)).assert_matches_eager()
    assert {"XlaDynamicSlice", "XlaDynamicUpdateSlice"} <= rewritten.op_types
