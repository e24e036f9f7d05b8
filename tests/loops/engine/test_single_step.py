import keras
import numpy as np
import pytest
import tensorflow as tf

from fusetape import layers, loops

LOOP_OPTIONS = [{}, {"jit_compile": False}, {"run_eagerly": True}]


def create_loop(**options):
    model = layers.Dense(2, kernel_initializer="ones", input_shape=(3,))
    optimizer = keras.optimizers.Adam(0.1)

    def train_step(x, action, scale=1.0):
        with tf.GradientTape() as tape:
            errors = tf.gather(model(x), action, batch_dims=1) - 1
            loss = tf.reduce_mean(errors**2) / scale
        optimizer.apply(tape.gradient(loss, model.variables), model.variables)
        return {"loss": loss, "errors": errors, "nothing": None}

    return model, train_step, loops.Loop(train_step, [model, optimizer], **options)


@pytest.mark.parametrize("options", LOOP_OPTIONS, ids=str)
def test_run_step_returns_unreduced_outputs_and_rolls_back_a_failed_step(options, rng):
    eager_model, train_step, _ = create_loop()
    model, _, loop = create_loop(**options)
    x = rng.normal(size=(4, 3))
    action = np.array([0, 1, 1, 0])
    invalid_arguments = {
        "step 2: .* 5 ": (x, action + 5 * (action == 0), 2.0),
        "step 3: the loss": (x, action, 0.0),
        r"arguments\[0\] holds NaN in row 0": (x * np.nan, action, 2.0),
    }
    for message, (*arguments, scale) in invalid_arguments.items():
        actual = loop.run_step(x, action, scale=2.0)
        expected = train_step(tf.constant(x, tf.float32), action, 2.0)
        assert actual["nothing"] is None
        np.testing.assert_allclose(actual["errors"], expected["errors"], atol=1e-5)
        with pytest.raises(ValueError, match=message):
            loop.run_step(*arguments, scale=scale)
        np.testing.assert_allclose(model.get_weights()[0], eager_model.get_weights()[0], atol=1e-5)


def test_run_step_samples_new_values_and_retraces_after_a_mutation():
    settings = {"scale": 1.0}
    loop = loops.Loop(lambda: settings["scale"] * tf.random.uniform([]), seed=0)
    assert loop.run_step() != loop.run_step()
    settings["scale"] = 0.0
    assert loop.run_step() == 0


def test_any_model_predicts_without_a_trainer(classification_data):
    model = keras.Sequential([keras.layers.Dense(2), keras.layers.Dropout(0.5)])
    np.testing.assert_allclose(
        loops.Predictor(model)(classification_data[0]), model(classification_data[0]), atol=1e-6
    )


def test_a_python_float_is_as_precise_as_the_model():
    weight = tf.Variable(1.0, dtype=tf.float64)
    assert loops.Loop(lambda x: x * weight, [weight]).run_step(0.1).numpy() == 0.1
