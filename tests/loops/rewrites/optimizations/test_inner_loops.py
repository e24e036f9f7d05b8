import numpy as np
import pytest
import tensorflow as tf

# For 7 iterations, a batch size of 3 and 5 units.
STACKED_WEIGHTS_SHAPE = "f32[7,5,5]"
STACKED_OPERANDS_SHAPE = "f32[21,5]"


def create_recurrent_step(weights, get_iteration_count=lambda state: 6, weight_increment=None):
    """Returns a step that computes the loss of a recurrence and its gradient with respect to `weights`."""

    def run_iteration(index, state):
        state = tf.tanh(tf.matmul(state, weights))
        if weight_increment is not None:
            weights.assign_add(tf.fill(weights.shape, weight_increment))
        return index + 1, state

    def run_step(state):
        with tf.GradientTape() as tape:
            count = get_iteration_count(state)
            _, state = tf.while_loop(lambda i, _: i < count, run_iteration, (0, state), maximum_iterations=7)
            loss = tf.reduce_sum(tf.sin(state))
        return loss, tape.gradient(loss, weights)

    return run_step


@pytest.mark.fast_cases("3")
@pytest.mark.parametrize("iteration_count", [0, 3, 7])
def test_weight_is_saved_once_and_its_gradient_is_one_matmul(rewrite_function, normal, iteration_count):
    state = normal(3, 5)
    state[0, 0] = iteration_count
    step = create_recurrent_step(tf.Variable(normal(5, 5)), lambda state: tf.cast(state[0, 0], tf.int32))
    rewritten = rewrite_function(step, state)
    (loss, gradient), _ = rewritten()
    expected_loss, expected_gradient = tf.function(step)(tf.constant(state))
    np.testing.assert_allclose(loss, expected_loss, atol=1e-5)
    np.testing.assert_allclose(gradient, expected_gradient, atol=1e-5)
    hlo = rewritten.get_optimized_hlo()
    assert STACKED_WEIGHTS_SHAPE not in hlo
    assert STACKED_OPERANDS_SHAPE in hlo


def test_weight_modified_in_loop_is_saved_in_every_iteration(rewrite_function, normal):
    def create_step():
        return create_recurrent_step(tf.Variable(normal(5, 5)), weight_increment=0.1)

    state = tf.constant(normal(3, 5))
    rewritten = rewrite_function(create_step(), state)
    (_, gradient), _ = rewritten()
    _, expected_gradient = create_step()(state)
    np.testing.assert_allclose(gradient, expected_gradient, atol=1e-5)
    assert STACKED_WEIGHTS_SHAPE in rewritten.get_optimized_hlo()


@pytest.mark.slow
def test_second_order_gradient_matches_eager(rewrite_function, normal):
    weights = tf.Variable(normal(5, 5))
    step = create_recurrent_step(weights)

    def compute_penalty_gradient(state):
        with tf.GradientTape() as tape:
            _, gradient = step(state)
            penalty = tf.reduce_sum(gradient**2)
        return tape.gradient(penalty, weights)

    rewrite_function(compute_penalty_gradient, normal(3, 5)).assert_matches_eager()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Layer .* does not support masking")  # Keras 3.16 warns for its own layer
@pytest.mark.parametrize("class_name", ["LSTM", "GRU"])
def test_masked_bidirectional_keras_layer_matches_eager(rewrite_function, normal, keras_variant, class_name):
    keras_layers = keras_variant.keras.layers
    layer_class = getattr(keras_layers, class_name)
    layer = keras_layers.Bidirectional(layer_class(6, return_sequences=True))
    x = normal(3, 4, 5)
    mask = tf.sequence_mask([4, 1, 2])
    layer(x)

    def compute_gradients(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(tf.sin(layer(x, mask=mask)))
        return tape.gradient(loss, [x, *layer.trainable_weights])

    rewrite_function(compute_gradients, x).assert_matches_eager()
