"""`fit` trains each weight that the model differentiates through, or raises."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from fusetape import layers
from fusetape.loops.keras import fit, untrained_weights


class Shift(tf.Module):
    """Creates its weight in its first call."""

    offset = None

    def __call__(self, x):
        if self.offset is None:
            self.offset = tf.Variable(1.0, name="untracked_offset")
        return x + self.offset


def build_bare_variable_function():
    scale = tf.Variable(2.0, name="untracked_scale")
    return lambda x: x * scale


def build_model(keras_module, untracked, train_step=None):
    class Network(keras_module.Model):
        def __init__(self):
            super().__init__()
            self.blocks = {"untracked": [untracked]}
            self.head = keras_module.layers.Dense(1)

        def build(self, input_shape):
            """Leaves the inner layers unbuilt until the first step."""

        def call(self, x):
            return self.head(self.blocks["untracked"][0](x))

    if train_step is not None:
        Network.train_step = train_step
    model = Network()
    model.compile("sgd", "mse")
    return model


UNTRACKED_FACTORIES = {
    "layer": lambda: layers.Dense(3, name="untracked"),
    "module": Shift,
    "variable": build_bare_variable_function,
}


@pytest.mark.parametrize(
    ("kind", "options"),
    [("layer", {}), ("module", {}), ("variable", {}), ("layer", {"shuffle": "batch"})],
)
def test_untracked_weight_is_rejected_before_any_step(kind, options, classification_data):
    model = build_model(keras, UNTRACKED_FACTORIES[kind]())
    with pytest.raises(ValueError, match="(?s)untracked.*ModuleLayer"):
        fit(model, *classification_data, verbose=0, **options)
    assert model.optimizer.iterations == 0


def test_untracked_weight_is_rejected_in_an_eager_run(classification_data):
    model = build_model(keras, UNTRACKED_FACTORIES["layer"]())
    model.run_eagerly = True
    with pytest.raises(ValueError, match="untracked/kernel.*ModuleLayer"):
        fit(model, *classification_data, verbose=0)


@pytest.mark.slow
def test_tf_keras_trains_a_module_and_rejects_a_variable_in_a_closure(classification_data):
    tf_keras = pytest.importorskip("tf_keras")
    shift = Shift()
    fit(build_model(tf_keras, shift), *classification_data, verbose=0, jit_compile=False)
    assert shift.offset != 1
    with pytest.raises(ValueError, match="untracked_scale.*ModuleLayer"):
        fit(build_model(tf_keras, build_bare_variable_function()), *classification_data, verbose=0)


@pytest.mark.fast_cases("frozen_layer", "stop_gradient")
@pytest.mark.parametrize("kind", ["frozen_layer", "frozen_parent", "stop_gradient"])
def test_weight_that_is_excluded_from_training_is_accepted(kind, classification_data):
    dense = layers.Dense(3, trainable=kind != "frozen_layer", kernel_initializer="ones")
    untracked = dense
    if kind == "frozen_parent":
        untracked = keras.layers.Lambda(dense, output_shape=(3,), trainable=False)
    elif kind == "stop_gradient":
        untracked = layers.Sequential([dense, tf.stop_gradient])
    model = build_model(keras, untracked)
    fit(model, *classification_data, batch_size=50, verbose=0, jit_compile=False)
    assert model.optimizer.iterations == 2
    np.testing.assert_array_equal(dense.kernel, 1)


@pytest.mark.parametrize("updates_shift", [True, False])
def test_custom_train_step_must_update_the_weight_itself(updates_shift, classification_data):
    shift = Shift()

    def train_step(self, data):
        targets = self.teacher(data[0])
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(data[0]) - targets) ** 2)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        if updates_shift:
            tf.cond(loss >= 0, lambda: shift.offset.assign_add(1.0), lambda: 0.0)
        return {"loss": loss}

    model = build_model(keras, shift, train_step)
    model.teacher = layers.Dense(1, name="teacher")
    if updates_shift:
        fit(model, *classification_data, batch_size=50, verbose=0, jit_compile=False)
        assert shift.offset == 3
    else:
        with pytest.raises(ValueError, match=r"does not track \S*untracked_offset in"):
            fit(model, *classification_data, verbose=0)


def test_weight_in_the_ops_of_a_functional_model_is_rejected(keras_variant, classification_data):
    inputs = keras_variant.keras.Input((6,))
    outputs = keras_variant.keras.layers.Dense(1)(inputs * tf.Variable(2.0, name="untracked_scale"))
    model = keras_variant.keras.Model(inputs, outputs)
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="untracked_scale.*ModuleLayer"):
        fit(model, *classification_data, verbose=0)
    if keras_variant.name == "tf_keras":  # Keras 3 rejects this call itself
        with pytest.raises(ValueError, match="untracked/kernel.*ModuleLayer"):
            layers.Dense(1, name="untracked")(inputs)


VARIABLE_USES = {
    "assign": (True, lambda variable: variable.assign([0.0, 0.0])),
    "slice_assign": (True, lambda variable: variable[:1].assign([0.0])),
    "scatter": (True, lambda variable: variable.scatter_nd_add([[0]], [1.0])),
    "optimizer_op": (
        True,
        lambda variable: tf.raw_ops.ResourceApplyGradientDescent(
            var=variable.handle, alpha=0.1, delta=[1.0, 1.0]
        ),
    ),
    "read": (False, lambda variable: variable + 1),
    "gather": (False, lambda variable: tf.gather(variable, 0)),
    "is_initialized": (False, lambda variable: variable.is_initialized()),
    "read_in_function": (False, lambda variable: tf.function(lambda: variable + 1)()),
}


@pytest.mark.parametrize("use", VARIABLE_USES)
def test_only_writing_ops_count_as_updates(use):
    is_update, use_variable = VARIABLE_USES[use]
    variable = tf.Variable([1.0, 2.0])

    def run_step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(variable**2)
        tape.gradient(loss, [])
        use_variable(variable)

    weights = untrained_weights._select_untrained_weights(run_step, [variable])
    assert len(weights) == (0 if is_update else 1)
