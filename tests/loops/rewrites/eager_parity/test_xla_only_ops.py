import numpy as np
import tensorflow as tf

from fusetape import loops
from fusetape.kernels.xla import private


def test_xla_only_ops_run_without_xla():
    def run_step(x, start):
        (x,) = private.optimization_barrier(x)
        updated = private.dynamic_update_slice(x, tf.zeros([1, 2]), start)
        half = tf.cast(updated[None], tf.bfloat16)
        return updated, tf.raw_ops.BatchMatMulV3(x=half, y=half, Tout=tf.float32, adj_y=True)

    x = np.float32([[1, 2, 3], [4, 5, 6]])
    start = np.int32([1, 2])  # which is clamped to [1, 1]
    updated, gram_matrix = loops.Loop(run_step, jit_compile=False).run_step(x, start)
    expected = np.float32([[1, 2, 3], [4, 0, 0]])
    np.testing.assert_array_equal(updated, expected, strict=True)
    np.testing.assert_array_equal(gram_matrix[0], expected @ expected.T, strict=True)
