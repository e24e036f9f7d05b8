import numpy as np
import pytest
import tensorflow as tf

from fusetape import layers
from fusetape.kernels.ops import switch


def compute_reference(layer, x):
    """Returns the output and the load-balancing penalty, by running every expert on every token."""
    probabilities = tf.nn.softmax(x @ layer.router_kernel + layer.router_bias)
    is_selected = np.argsort(np.argsort(-probabilities.numpy())) < layer.top_k
    gates = probabilities * is_selected
    if layer.top_k > 1:
        gates /= tf.reduce_sum(gates, -1, keepdims=True)
    y = sum(gates[..., index, None] * expert(x) for index, expert in enumerate(layer.experts))
    loads = (is_selected.mean((0, 1)) * len(layer.experts) / layer.top_k * 32 + 1) / 33
    imbalance = np.mean(1 / loads + np.log(loads) - 1)
    # This term is zero, and has the gradient of the imbalance.
    log_probabilities = tf.math.log(tf.reduce_mean(probabilities, [0, 1]))
    surrogate = tf.reduce_mean((log_probabilities - tf.stop_gradient(log_probabilities)) * (1 - 1 / loads))
    return y, layer.balance * (imbalance + surrogate)


def call_layer(layer, x):
    return layer(x), sum(layer.losses)


def compute_with_gradients(forward, layer, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y, penalty = forward(layer, x)
        loss = tf.reduce_sum(tf.sin(y)) + penalty
    return y, penalty, *tape.gradient(loss, [x, *layer.trainable_variables])


@pytest.mark.fast_cases("eager-*")
@pytest.mark.parametrize(("top_k", "block_threshold"), [(1, 2**24), (2, 0)], ids=["top_1", "top_2_blocks"])
def test_matches_running_every_expert(top_k, block_threshold, execution_mode, rng, monkeypatch):
    monkeypatch.setattr(switch, "_BLOCK_ROUTING_THRESHOLD", block_threshold)
    layer = layers.MixtureOfExperts([layers.Dense(2, "tanh") for _ in range(3)], top_k, balance=0.5)
    x = tf.constant(rng.normal(size=(4, 9, 5)), tf.float32)
    layer(x)
    layer.router_bias.assign([2, 0, 0])  # so that one expert needs several blocks
    results = execution_mode(lambda x: compute_with_gradients(call_layer, layer, x))(x)
    for actual, expected in zip(results, compute_with_gradients(compute_reference, layer, x), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5)


def test_padding_mask_propagates_and_is_excluded_from_penalty():
    mixture = layers.MixtureOfExperts([layers.Dense(2) for _ in range(3)], top_k=1)
    model = layers.Sequential([layers.Embedding(5, 4, "random_normal", mask_zero=True), mixture])
    model(np.array([[1, 2, 3]]))
    unpadded_penalty = sum(model.losses)
    y = model(np.array([[1, 2, 3, 0, 0]]))
    np.testing.assert_allclose(sum(model.losses), unpadded_penalty, rtol=1e-6)
    assert y._keras_mask.numpy().tolist() == [[True, True, True, False, False]]


@pytest.mark.fast_cases("keras")
def test_keras_layer_trains_and_reloads(keras_variant, tmp_path, rng):
    keras = keras_variant.keras
    x, y = rng.normal(size=(2, 8, 3, 4)).astype("float32")
    experts = [keras.layers.Dense(4), layers.Dense(4), tf.nn.relu]
    layer = keras_variant.fusetape_layers.MixtureOfExperts(experts, balance=0.3)
    inputs = keras.Input((3, 4))
    model = keras.Model(inputs, layer(inputs))
    model.compile("sgd", "mse")
    expected_output, penalty = compute_reference(layer, tf.constant(x))
    initial_weights = model.get_weights()

    loss = model.fit(x, y, verbose=0).history["loss"][0]
    assert loss == pytest.approx(np.mean(np.square(expected_output - y)) + penalty.numpy(), rel=1e-5)
    assert len(initial_weights) == 6
    assert not any(map(np.array_equal, initial_weights, model.get_weights()))

    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(loaded(x), model(x), atol=1e-6)


def test_top_k_above_expert_count_raises():
    with pytest.raises(ValueError, match="must not exceed the number of experts.*top_k=2, 1 experts"):
        layers.MixtureOfExperts([layers.Dense(2)])
