import pytest
import tensorflow as tf

X = tf.reshape(tf.range(8), (2, 4))
# A function of one integer, a valid argument, an invalid argument, and the expected message.
CASES = {
    "division": (lambda n: X // n, 2, 0, "An integer divisor must be nonzero. Received: 0 "),
    "random_bounds": (
        lambda n: tf.random.stateless_uniform([3], [1, 2], 0, n, tf.int32),
        1,
        0,
        "`minval` must be less than `maxval`. Received: 0 and 0 ",
    ),
    "bincount": (
        lambda n: tf.raw_ops.DenseBincount(input=X[0] + n, size=9, weights=X[0]),
        1,
        -1,
        "must be non-negative. Received: -1 ",
    ),
    "reverse_sequence": (
        lambda n: tf.reverse_sequence(X, [n, 1], 1),
        4,
        5,
        "`seq_lengths` must be between 0 and 4 inclusive. Received: 5 ",
    ),
    "slice": (lambda n: tf.slice(X, [0, n], [1, 2]), 2, 3, "begins at 3 is out of range for a size of 4 "),
}


@pytest.mark.parametrize("name", CASES)
def test_check_fails_for_argument_that_eager_execution_rejects(rewrite_function, name):
    function, valid_argument, invalid_argument, message = CASES[name]
    # The argument passes through a loop, because XLA would treat a function argument as a constant.
    rewritten = rewrite_function(
        lambda n: tf.map_fn(function, tf.stack([n, n])), valid_argument
    ).assert_matches_eager()
    with pytest.raises(tf.errors.InvalidArgumentError):
        function(tf.constant(invalid_argument))
    _, failure = rewritten(invalid_argument)
    assert message in failure
