import numpy as np
import pytest
import tensorflow as tf

from fusetape.kernels.native.builtin.gather import gather_rows


@pytest.mark.fast_cases("float32-*")
@pytest.mark.parametrize("shape", [(9,), (9, 3, 5), (9, 30001)])
@pytest.mark.parametrize("dtype", ["float32", "uint8", "bool", "int64"])
def test_rows_match_numpy(rng, dtype, shape):
    offset = 3
    buffer = rng.integers(3, size=offset + np.prod(shape)).astype(dtype)
    indices = np.array([8, 0, 3, 3, -2, 11, 5], "int32")
    compiled = tf.function(lambda x, ids: gather_rows(x, offset, shape, ids), jit_compile=True)
    expected = buffer[offset:].reshape(shape).take(indices, 0, mode="clip")
    np.testing.assert_array_equal(compiled(buffer, indices), expected, strict=True)
