import functools
import itertools
import math

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from fusetape import kernels
from fusetape.kernels.activations.formulas import ALIASES, BUILT_IN_FUNCTIONS

erf = np.vectorize(math.erf)


def softplus(z):
    return np.logaddexp(0, z)


def sigmoid(z):
    return np.exp(-softplus(-z))


def log_softmax(z):
    z = z - z.max(-1, keepdims=True)
    return z - np.log(np.exp(z).sum(-1, keepdims=True))


def sparsemax(z):
    z = z - z.max(-1, keepdims=True)
    thresholds = (np.sort(z)[:, ::-1].cumsum(-1) - 1) / np.arange(1, z.shape[-1] + 1)
    return np.maximum(z - thresholds.max(-1, keepdims=True), 0)


def elu(z, alpha=1.0):
    return np.where(z > 0, z, alpha * np.expm1(np.minimum(z, 0)))


NUMPY_REFERENCES = {
    "celu": elu,
    "elu": elu,
    "exponential": np.exp,
    "gelu": lambda z: z * (1 + erf(z / math.sqrt(2))) / 2,
    "glu": lambda z: z[:, :4] * sigmoid(z[:, 4:]),
    "hard_shrink": lambda z: z * (abs(z) > 0.5),
    "hard_sigmoid": lambda z: np.clip(z / 6 + 0.5, 0, 1),
    "hard_silu": lambda z: z * np.clip(z / 6 + 0.5, 0, 1),
    "hard_tanh": lambda z: np.clip(z, -1, 1),
    "leaky_relu": lambda z: np.maximum(z, 0.2 * z),
    "linear": lambda z: z,
    "log_sigmoid": lambda z: -softplus(-z),
    "log_softmax": log_softmax,
    "mish": lambda z: z * np.tanh(softplus(z)),
    "relu": lambda z: np.maximum(z, 0),
    "relu6": lambda z: np.clip(z, 0, 6),
    "selu": lambda z: 1.0507009873554805 * elu(z, 1.6732632423543772),
    "sigmoid": sigmoid,
    "silu": lambda z: z * sigmoid(z),
    "soft_shrink": lambda z: np.sign(z) * np.maximum(abs(z) - 0.5, 0),
    "softmax": lambda z: np.exp(log_softmax(z)),
    "softplus": softplus,
    "softsign": lambda z: z / (1 + abs(z)),
    "sparse_plus": lambda z: np.where(z <= -1, 0, np.where(z >= 1, z, (z + 1) ** 2 / 4)),
    "sparse_sigmoid": lambda z: np.clip((z + 1) / 2, 0, 1),
    "sparsemax": sparsemax,
    "squareplus": lambda z: (z + np.sqrt(z * z + 4)) / 2,
    "tanh": np.tanh,
    "tanh_shrink": lambda z: z - np.tanh(z),
    "threshold": lambda z: np.where(z > 0.25, z, -1),
}


def get_test_activation(name):
    """Returns a built-in activation, with the parameters that `NUMPY_REFERENCES` assumes."""
    if name == "threshold":
        return kernels.get_activation(name, threshold=0.25, default_value=-1.0)
    return kernels.get_activation(name)


@pytest.mark.parametrize("keras_module", [keras, tf_keras], ids=["keras", "tf_keras"])
def test_every_keras_activation_is_built_in(keras_module):
    names = {name for name in dir(keras_module.activations) if name[0] != "_" and name.islower()}
    assert names - {"get", "serialize", "deserialize"} <= BUILT_IN_FUNCTIONS.keys() | ALIASES.keys()


# The fast cases are the activations with hand-written derivatives, and one for each other execution mode.
@pytest.mark.fast_cases("xla-mish", "xla-gelu", "xla-silu", "xla-softplus", "graph-sparsemax", "eager-tanh")
@pytest.mark.parametrize("name", BUILT_IN_FUNCTIONS)
def test_dense_value_and_first_two_derivatives_match_numpy(name, execution_mode, rng):
    x = rng.normal(size=(5, 3))
    kernel = rng.normal(size=(3, 8)) * 1.5
    bias = rng.normal(size=8)
    direction = rng.normal(size=kernel.shape)
    weights = rng.normal(size=NUMPY_REFERENCES[name](x @ kernel).shape)

    @execution_mode
    def compute_derivatives(t):
        with tf.GradientTape() as outer_tape:
            outer_tape.watch(t)
            with tf.GradientTape() as inner_tape:
                inner_tape.watch(t)
                y = kernels.dense(x + t, kernel + t * direction, bias + t, get_test_activation(name))
                total = tf.reduce_sum(y * weights)
            first_derivative = inner_tape.gradient(total, t)
        return y, first_derivative, outer_tape.gradient(first_derivative, t)

    def compute_reference(t):
        return NUMPY_REFERENCES[name]((x + t) @ (kernel + t * direction) + bias + t)

    y, first_derivative, second_derivative = compute_derivatives(tf.constant(0.0, tf.float64))
    lower, center, upper = (np.sum(compute_reference(t) * weights) for t in (-1e-4, 0, 1e-4))
    np.testing.assert_allclose(y, compute_reference(0), rtol=1e-7, atol=1e-9)
    np.testing.assert_allclose(first_derivative, (upper - lower) / 2e-4, rtol=1e-5)
    np.testing.assert_allclose(second_derivative, (upper - 2 * center + lower) / 1e-8, rtol=1e-4, atol=1e-4)


@pytest.mark.fast_cases("eager", "xla")
def test_extreme_float32_inputs_do_not_overflow(execution_mode):
    z = np.array([[-1e30, -1e4, -100, -20, 20, 100, 1e4, 1e30]], "float32")
    names = [name for name in BUILT_IN_FUNCTIONS if name != "exponential"]

    @execution_mode
    def compute_outputs_and_gradients(z):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(z)
            outputs = [get_test_activation(name)(z) for name in names]
        return outputs, [tape.gradient(y, z) for y in outputs]

    outputs, gradients = compute_outputs_and_gradients(tf.constant(z))
    for name, y, gradient in zip(names, outputs, gradients, strict=True):
        expected = NUMPY_REFERENCES[name](z.astype("float64"))
        np.testing.assert_allclose(y, expected, rtol=1e-5, atol=1e-6, err_msg=name)
        assert np.isfinite(gradient).all(), name


@pytest.mark.parametrize("name", sorted(BUILT_IN_FUNCTIONS.keys() - {"threshold"} | ALIASES.keys()))
def test_activation_matches_keras_3(name, rng):
    z = rng.normal(size=(4, 8)).astype("float32") * 3
    expected = keras.activations.get(name)(tf.constant(z))
    np.testing.assert_allclose(get_test_activation(name)(z), expected, atol=1e-5, rtol=1e-5)


def test_get_activation_rejects_invalid_identifiers():
    with pytest.raises(ValueError, match="Unknown activation 'rellu'.*mish, relu"):
        kernels.get_activation("rellu")
    with pytest.raises(ValueError, match="threshold"):
        kernels.get_activation("threshold")
    with pytest.raises(TypeError, match="name or a callable"):
        kernels.get_activation(3)


def test_dense_uses_registered_derivative(execution_mode):
    kernels.register_activation("straight_through", tf.sign, derivative=tf.ones_like)

    @execution_mode
    def compute_output_and_gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = kernels.dense(x, [[3.0]], activation="straight_through")
        return y, tape.gradient(y, x)

    y, gradient = compute_output_and_gradient(tf.constant([[-2.0]]))
    assert y.numpy().item() == -1
    assert gradient.numpy().item() == 3


def test_decorator_registers_activation_with_parameters():
    @kernels.register_activation("scaled")
    def scale_input(z, factor=1.0):
        return z * factor

    activation = kernels.get_activation("scaled", factor=3.0)
    assert activation(2.0) == 6
    assert kernels.get_activation(functools.partial(scale_input, factor=3.0)) == activation


PARAMETER_GRIDS = {
    "celu": {"alpha": [0.5, 2.0]},
    "elu": {"alpha": [0.5, -1.0]},
    "gelu": {"approximate": [True]},
    "glu": {"axis": [0]},
    "hard_shrink": {"threshold": [0.0, 1.5]},
    "leaky_relu": {"negative_slope": [-0.5, 0.0, 2.0]},
    "log_softmax": {"axis": [0]},
    "relu": {"negative_slope": [0.0, 0.3], "max_value": [None, 0.5, 6.0], "threshold": [-1.0, 0.0, 1.0]},
    "soft_shrink": {"threshold": [0.0, 1.5]},
    "softmax": {"axis": [0]},
    "sparsemax": {"axis": [0]},
    "squareplus": {"b": [0.0, 1.0]},
    "threshold": {"threshold": [-1.0, 1.0], "default_value": [2.0]},
}


@pytest.mark.parametrize("name", PARAMETER_GRIDS)
def test_activation_parameters_match_keras_3(name, rng):
    z = tf.constant(rng.normal(size=(4, 8)).astype("float32") * 3)
    grid = PARAMETER_GRIDS[name]
    for values in itertools.product(*grid.values()):
        parameters = dict(zip(grid, values, strict=True))
        expected = keras.activations.get(name)(z, **parameters)
        actual = kernels.get_activation(name, **parameters)(z)
        np.testing.assert_allclose(actual, expected, atol=1e-5, err_msg=str(parameters))
