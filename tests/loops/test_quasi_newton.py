import keras
import numpy as np
import pytest
import scipy.optimize
import tensorflow as tf

from fusetape import layers, loops


def create_rosenbrock_problem():
    """Returns a loss function and its variable."""
    x = tf.Variable([-1.2, 1, -1.2, 1], dtype="float64")

    def compute_loss():
        return tf.reduce_sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    return compute_loss, x


def test_iterations_match_scipy():
    compute_loss, x = create_rosenbrock_problem()
    expected = scipy.optimize.minimize(
        scipy.optimize.rosen,
        x.numpy(),
        method="L-BFGS-B",
        jac=scipy.optimize.rosen_der,
        options={"maxiter": 12, "maxcor": 50},
    )
    history = loops.lbfgs(compute_loss, x, steps=12, report_every=5)
    np.testing.assert_allclose(x, expected.x, rtol=1e-6)
    assert history["loss"][2:] == [pytest.approx(expected.fun)]


@pytest.mark.fast_cases("float32-*")
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-7)])
def test_builds_the_model_skips_frozen_layers_and_stops_at_the_minimum(dtype, tolerance, rng):
    x = rng.normal(size=(30, 2)).astype(dtype)
    y = x @ [2, 3] + 1
    frozen_layer = layers.Dense(2, kernel_initializer="identity", trainable=False, dtype=dtype)
    model = layers.Sequential([frozen_layer, layers.Dense(1, dtype=dtype)])
    history = loops.lbfgs(lambda: tf.reduce_mean((model(x)[:, 0] - y) ** 2), model, steps=5000)
    flat_weights = np.concatenate(model.get_weights(), axis=None)
    np.testing.assert_allclose(flat_weights, [1, 0, 0, 1, 0, 0, 2, 3, 1], atol=tolerance)
    assert len(history["loss"]) == 1


def test_resumes_exactly_and_rejects_changed_memory(tmp_path):
    compute_loss, expected_x = create_rosenbrock_problem()
    expected_history = loops.lbfgs(compute_loss, expected_x, steps=30, report_every=5)
    loops.lbfgs(*create_rosenbrock_problem(), steps=10, report_every=5, checkpoint_dir=tmp_path)

    compute_loss, x = create_rosenbrock_problem()
    assert loops.lbfgs(compute_loss, x, steps=30, report_every=5, checkpoint_dir=tmp_path) == expected_history
    np.testing.assert_array_equal(x, expected_x)
    with pytest.raises(ValueError, match="another `memory`"):
        loops.lbfgs(compute_loss, x, steps=40, memory=9, report_every=5, checkpoint_dir=tmp_path)


def test_backtracks_from_nan_but_rejects_a_nan_initial_loss():
    x = tf.Variable(0.5)

    def compute_loss():
        return 9 * x - tf.math.log(x)

    loops.lbfgs(compute_loss, x)
    assert x.numpy() == pytest.approx(1 / 9, rel=1e-2)
    x.assign(-1)
    with pytest.raises(loops.DivergenceError, match="step 1: the loss"):
        loops.lbfgs(compute_loss, x)
    assert x == -1


def test_restarts_after_a_callback_assigns_a_variable_and_keeps_dropout_masks_fixed():
    x = tf.Variable(tf.zeros(64))
    target_scale = tf.Variable(1.0, trainable=False)
    dropout = keras.layers.Dropout(0.5)

    def compute_loss():
        target = target_scale * (1 + dropout(tf.ones(64), training=True))
        return tf.reduce_sum((x - target) ** 4)

    callbacks = [lambda _: target_scale.assign(3)]
    history = loops.lbfgs(compute_loss, x, steps=40, report_every=5, callbacks=callbacks)
    assert history["loss"][-1] < 1e-6
    assert np.mean(np.round(x) == 9) == pytest.approx(0.5, abs=0.2)


def test_weight_constraint_is_rejected():
    model = layers.Dense(1, kernel_constraint="non_neg")
    with pytest.raises(ValueError, match="constraint on dense/kernel"):
        loops.lbfgs(lambda: model(tf.ones((1, 1)))[0], model)
