import numpy as np
import pytest
import tensorflow as tf

from fusetape import kernels, loops

MULTIPLES = tf.range(50.0) * 41
CASES = {
    "epsilon": (lambda p: tf.math.log(1 - p + 1e-8), tf.ones(3)),
    "epsilon_in_fallback_stage": (lambda p: tf.math.log(1 - p[p > 0] + 1e-8), tf.ones(3)),
    "rounding_by_addition": (lambda x: x + 12582912.0 - 12582912.0, tf.constant([0.3, 1.7])),
    "floor_division": (lambda x: x // 41.0, MULTIPLES),
    "floor_of_quotient": (lambda x: tf.floor(x / 41.0), MULTIPLES),
    "cast_of_quotient": (lambda x: tf.cast(x / 41.0, tf.int32), MULTIPLES),
    "remainder": (lambda x: x % 41.0, MULTIPLES),
    "large_integer_power": (lambda x: x**70, tf.constant([2, 3])),
    "one_hot_of_uint8": (lambda x: tf.one_hot(x, 300), tf.constant([3], tf.uint8)),
    "sorted_zero": (lambda x: 1 / tf.sort(x), tf.constant([2.0, 0.0])),
}
WRAPPERS = {
    "xla": lambda function: loops.Loop(function, stop_on_divergence=False).run_step,
    "graph": lambda function: loops.Loop(function, jit_compile=False, stop_on_divergence=False).run_step,
    "fused_op": kernels.fused_op,
}


@pytest.mark.fast_cases("epsilon-*", "floor_of_quotient-*")
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("name", CASES)
def test_op_with_constant_operand_matches_eager(name, wrapper):
    function, x = CASES[name]
    wrapped_function = WRAPPERS[wrapper](function)
    np.testing.assert_allclose(wrapped_function(x), function(x), rtol=1e-6)
