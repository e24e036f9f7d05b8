import numpy as np
import pytest
import tensorflow as tf

from fusetape.kernels.native.builtin import dispatch, streaming_matmul


def try_matmul(x, matrix):
    @tf.function(jit_compile=True, autograph=False)
    def multiply_matrices(x, matrix):
        with dispatch.enable_kernels():
            return streaming_matmul.try_matmul(x, matrix)

    return multiply_matrices(x, matrix)


@pytest.mark.slow
@pytest.mark.parametrize(("x_shape", "width"), [((1, 256), 128), ((3, 2, 301), 459), ((8, 3), 50_001)])
def test_matches_float64_numpy(x_shape, width, rng):
    x = rng.normal(size=x_shape).astype("float32")
    matrix = rng.normal(size=(x_shape[-1], width)).astype("float32")
    np.testing.assert_allclose(try_matmul(x, matrix), x.astype("float64") @ matrix, atol=1e-4)


@pytest.mark.parametrize(("row_count", "width", "dtype"), [(9, 256, "f4"), (1, 16, "f4"), (1, 256, "f8")])
def test_declines_many_rows_small_matrices_and_other_dtypes(row_count, width, dtype):
    assert try_matmul(np.ones((row_count, 256), dtype), np.ones((256, width), dtype)) is None
