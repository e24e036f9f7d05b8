import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from hypothesis import given, settings
from hypothesis import strategies as st

# Each optimizer, and whether its update runs on the kernel.
OPTIMIZERS = {
    "Adam": (keras.optimizers.Adam, True),
    "AdamW": (lambda: keras.optimizers.AdamW(0.01, weight_decay=0.5), True),
    "Adagrad": (keras.optimizers.Adagrad, True),
    "RMSprop": (lambda: keras.optimizers.RMSprop(momentum=0.5), True),
    "Nesterov": (lambda: keras.optimizers.SGD(momentum=0.9, nesterov=True), True),
    "moving_average": (lambda: keras.optimizers.Adam(use_ema=True), True),
    "tf_keras_Adam": (tf_keras.optimizers.Adam, True),
    "SGD": (keras.optimizers.SGD, False),
    "amsgrad": (lambda: keras.optimizers.Adam(amsgrad=True), True),
    "Lamb": (keras.optimizers.Lamb, False),
    "Adadelta": (keras.optimizers.Adadelta, False),
}


def count_kernels(rewritten):
    return rewritten.get_optimized_hlo().count('custom_call_target="fusetape_update_variables')


def compare_steps(rewrite_function, create_step, inputs):
    """Asserts that each call returns what a second, eager step does. Returns the rewritten step."""
    rewritten = rewrite_function(create_step(), inputs[0])
    eager_step = create_step()
    for x in inputs:
        outputs, failure = rewritten(x)
        assert failure is None
        np.testing.assert_allclose(outputs, eager_step(tf.constant(x)), rtol=1e-5, atol=1e-6)
    return rewritten


def create_training_step(optimizer, initial_value, compute_loss):
    weight = tf.Variable(initial_value)
    optimizer.build([weight])

    def run_step(x):
        with tf.GradientTape() as tape:
            loss = compute_loss(weight, x)
        optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])
        return [v + 0 for v in (weight, *optimizer.variables) if tuple(v.shape) == initial_value.shape]

    return run_step


@pytest.mark.fast_cases("Adam", "Lamb")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_matches_eager(rewrite_function, normal, name):
    create_optimizer, is_fused = OPTIMIZERS[name]

    def create_step():
        # It is large enough for several tasks, and ends with a partial vector.
        return create_training_step(create_optimizer(), normal(301, 239), lambda w, x: tf.sin(w - x))

    rewritten = compare_steps(rewrite_function, create_step, [2.0, 2.5, -3.0])
    assert count_kernels(rewritten) == is_fused


@pytest.mark.fast_cases("Adam-21")
@pytest.mark.parametrize("width", [3, 16, 21])
@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_sparse_gradient_matches_eager(rewrite_function, normal, name, width):
    def create_step():
        optimizer = OPTIMIZERS[name][0]()
        return create_training_step(optimizer, normal(4001, width), lambda w, ids: tf.sin(tf.gather(w, ids)))

    rewritten = compare_steps(rewrite_function, create_step, [[3, 7, 3, 4000], [0, 0, 0, 0], [9, 3, 5, 2001]])
    assert count_kernels(rewritten) == (width >= 16)


def test_assignment_in_loop_keeps_later_value_of_variable_that_was_read_outside(rewrite_function, normal):
    def create_step():
        source, copy, total = (tf.Variable(normal(5)) for _ in range(3))

        def run_step(x):
            source.assign_add(tf.fill([5], x))
            value = source.read_value()

            def run_iteration(index):
                source.assign_add(tf.ones(5))
                copy.assign(value)
                total.assign_add(copy * 2.0)
                return [index + 1]

            tf.while_loop(lambda index: index < 3, run_iteration, [0])
            return [variable.read_value() for variable in (source, copy, total)]

        return run_step

    compare_steps(rewrite_function, create_step, [1.0, 2.0])


STATEMENTS = {
    "assign": lambda target, a, b, x: target.assign(a * x - b),
    "copy": lambda target, a, b, x: target.assign(a),
    "add": lambda target, a, b, x: target.assign_add(a / (tf.square(b) + 1)),
    "subtract": lambda target, a, b, x: target.assign_sub(-a * x),
    "scatter": lambda target, a, b, x: target.scatter_add(tf.IndexedSlices(a[:1], [2])),
    "branch": lambda target, a, b, x: tf.cond(x > 0, lambda: target.assign_add(a) + 0, lambda: target + 0),
}


@pytest.mark.slow
@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(st.sampled_from([*STATEMENTS, "add", "subtract"]), *[st.integers(0, 6)] * 3),
        min_size=3,
        max_size=7,
    )
)
def test_generated_assignments_match_eager(rewrite_function, normal, statements):
    """An operand is a variable, or a value that has been read from one earlier."""

    def create_step():
        variables = [tf.Variable(normal(4, 5) + index / 4) for index in range(3)]

        def run_step(x):
            operands = list(variables)
            for name, target_index, *operand_indices in statements:
                target = variables[target_index % 3]
                STATEMENTS[name](target, *(operands[index % len(operands)] for index in operand_indices), x)
                operands.append(target.read_value())
            return [variable.read_value() for variable in variables]

        return run_step

    compare_steps(rewrite_function, create_step, [0.5, -0.25])
