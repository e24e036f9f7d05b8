import re

import numpy as np
import pytest
import tensorflow as tf

from fusetape import loops

VALID_INPUT = np.array([1, 2, 3, 4, 5], "float32")


def assert_in_loop(x):
    def check_element(index):
        tf.debugging.assert_less(x[index], 9.0, "too large")
        return [index + 1]

    tf.while_loop(lambda index: index < 5, check_element, [0])


def assert_in_branch(x):
    tf.cond(x[0] > 0, lambda: tf.debugging.check_numerics(x, "not finite"), lambda: x)


@tf.function
def assert_in_call(x):
    tf.debugging.assert_positive(x, "in a call")
    return x


def assert_small_sum(x):
    tf.debugging.Assert(tf.reduce_sum(x) < 20, ["the sum is", tf.reduce_sum(x)])


# An assertion, an element that fails it, and a regex for the message.
CASES = {
    "non_negative": (
        lambda x: tf.debugging.assert_non_negative(x, "negative input"),
        -7,
        "negative input.* -7 ",
    ),
    "near": (lambda x: tf.debugging.assert_near(x, VALID_INPUT), 77, " 77 "),
    "equal": (
        lambda x: tf.debugging.assert_equal(tf.cast(x, tf.int32), VALID_INPUT.astype("int32")),
        77,
        " 77 ",
    ),
    "assert_op": (assert_small_sum, 40, "sum is 50 "),
    "check_numerics": (lambda x: tf.debugging.check_numerics(x, "hidden"), np.nan, "hidden.*nan"),
    "all_finite": (lambda x: tf.debugging.assert_all_finite(x, "hidden"), -np.inf, "hidden.*-inf"),
    "in_call": (assert_in_call, 0, "in a call"),
    "in_loop": (assert_in_loop, 11, "too large.* 11 "),
    "in_branch": (assert_in_branch, np.inf, "not finite.*inf"),
}


@pytest.mark.parametrize("name", CASES)
def test_failed_assertion_reports_message_and_value(rewrite_function, name):
    check_input, invalid_element, message_regex = CASES[name]

    def run_step(x):
        check_input(x)
        return 2 * x

    rewritten = rewrite_function(run_step, VALID_INPUT).assert_matches_eager()
    _, failure = rewritten(np.append(VALID_INPUT[:4], invalid_element).astype("float32"))
    assert re.search(message_regex, failure)


def test_first_failure_is_reported_and_untaken_branch_is_not_checked(rewrite_function):
    def run_step(x):
        assert_in_branch(x)
        tf.debugging.assert_positive(x, "first")
        tf.debugging.assert_positive(x, "second")
        return x

    _, failure = rewrite_function(run_step, np.array([-1, np.inf], "float32"))()
    assert failure.startswith("first")


@pytest.mark.fast_cases("xla-xla", "fallback-fallback")
@pytest.mark.parametrize("preprocess", [tf.identity, lambda x: x[None][x[None] < 9]], ids=["xla", "fallback"])
@pytest.mark.parametrize(
    "postprocess", [tf.identity, lambda x: tf.linalg.inv(x[None, None])], ids=["xla", "fallback"]
)
def test_failed_check_terminates_subsequent_while_loop(preprocess, postprocess):
    def sum_increments(increment):
        tf.debugging.assert_positive(preprocess(increment))
        (total,) = tf.while_loop(lambda total: total < 1, lambda total: [total + increment], [0.0])
        return postprocess(total)

    loop = loops.Loop(sum_increments)
    assert loop.run_step(0.5) == 1
    with pytest.raises(ValueError, match="x > 0"):
        loop.run_step(0.0)


def test_failed_check_in_loop_condition_raises():
    loop = loops.Loop(lambda x: tf.while_loop(lambda i: x[i] > 0, lambda i: [i + 1], [0])[0])
    assert loop.run_step([1.0, 1.0, 0.0]) == 2
    with pytest.raises(ValueError, match="index 3 is out of range"):
        loop.run_step([1.0, 1.0, 1.0])
