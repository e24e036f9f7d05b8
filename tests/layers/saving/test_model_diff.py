"""Saving, copying and pickling preserve the mutations that a model has had since its construction."""

import copy
import dataclasses
import operator
import pickle
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf

from fusetape import kernels, layers

X = np.linspace(-2, 2, 12, dtype="float32").reshape(3, 4)


@dataclasses.dataclass
class Options:
    power: int = 1


@dataclasses.dataclass(frozen=True)
class FrozenOptions:
    slope: float = 1.0


GLOBAL_OPTIONS = FrozenOptions()


class KerasShift(keras.Layer):
    def __init__(self, offset=0.0, **kwargs):
        super().__init__(**kwargs)
        self._offset = offset

    def call(self, x):
        return x + self._offset


@keras.saving.register_keras_serializable()
class KerasScale(keras.Layer):
    def __init__(self, factor=1.0, **kwargs):
        super().__init__(**kwargs)
        self.factor = factor

    def call(self, x):
        return x * self.factor


class Preprocessor(layers.Layer):
    def __init__(self, class_name):
        super().__init__()
        self.inner = getattr(keras.layers, class_name)()

    def call(self, x):
        return self.inner(x)


class Block(layers.Layer):
    """A layer with an attribute of each type that can be mutated."""

    def __init__(self, units=4, factor=1.0):
        super().__init__()
        self.units = units
        self.factor = factor
        self._shift = np.zeros((), "float32")
        self.options = Options()
        self.table = {"terms": [0.0, (1.0, 2.0)]}
        self.projection = np.random.default_rng().normal(size=(4, 4)).astype("float32")
        self.first = layers.Dense(4, "tanh")
        self.second = layers.Dense(4)
        self.leaky_relu = keras.layers.LeakyReLU(0.1)
        self.keras_shift = KerasShift()
        self.transform = lambda x: x / 2
        self.frozen_options = GLOBAL_OPTIONS
        self.ordered_terms = {"a": 0.0, "b": 1.0}
        self.columns = slice(0, 4)
        self.adjacency = tf.sparse.eye(4)
        self.codes = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)
        self.polynomial = np.poly1d([1.0, 0.0])
        self.extra = SimpleNamespace(gain=tf.Variable(1.0))

    def build(self, input_shape):
        self.kernel = self.add_weight("kernel", (4, self.units))

    def call(self, x):
        x = self.second(self.first(x @ self.projection))
        x = self.keras_shift(self.leaky_relu(x))
        self.last_activations = x
        terms = self.table["terms"][0] + sum(self.table["terms"][1]) + self._shift
        x = x * self.frozen_options.slope * float(self.polynomial(1))
        x += next(iter(self.ordered_terms.values()))
        return self.transform(x**self.options.power * self.factor + terms) @ self.kernel


def insert_mutated_layer(block):
    block.second = Block()
    block.second.factor = 2


MUTATIONS = {
    "none": lambda block: None,
    "number": lambda block: setattr(block, "factor", 3.0),
    "numpy_scalar": lambda block: setattr(block, "factor", np.float32(3)),
    "tensor": lambda block: setattr(block, "factor", tf.range(4.0)),
    "array_in_place": lambda block: block._shift.fill(2),
    "dataclass": lambda block: setattr(block.options, "power", 2),
    "list_in_dict": lambda block: operator.setitem(block.table["terms"], 0, 5.0),
    "tuple": lambda block: operator.setitem(block.table["terms"], 1, (1.0, 2.0, 3.0)),
    "sublayer_activation": lambda block: setattr(block.first, "activation", kernels.get_activation("relu")),
    "sublayer": lambda block: setattr(block, "second", layers.GatedDense(4)),
    "mutated_sublayer": insert_mutated_layer,
    "shared_sublayer": lambda block: setattr(block, "second", block.first),
    "built_in_keras_layer": lambda block: setattr(block.leaky_relu, "negative_slope", 0.7),
    "custom_keras_layer": lambda block: setattr(block.keras_shift, "_offset", 4.0),
    "frozen_dataclass": lambda block: setattr(block, "frozen_options", FrozenOptions(2.0)),
    "dict_order": lambda block: setattr(block, "ordered_terms", {"b": 1.0, "a": 0.0}),
    "keras_dtype_policy": lambda block: setattr(block.leaky_relu, "dtype_policy", "mixed_bfloat16"),
    "function": lambda block: setattr(block, "transform", tf.nn.relu),
}

# By the attribute path that the error names.
UNSUPPORTED_MUTATIONS = {
    "transform": lambda block: setattr(block, "transform", lambda x: x / 3),
    "factor": lambda block: setattr(block, "factor", tf.Variable(2.0)),
    "options.source": lambda block: setattr(block.options, "source", object()),
    "columns": lambda block: setattr(block, "columns", slice(1, 4)),
    "adjacency": lambda block: setattr(block, "adjacency", block.adjacency * 2),
    "codes": lambda block: block.codes.insert(np.array([1]), [2.0]),
    "extra.gain": lambda block: block.extra.gain.assign(2.0),
    "optimizer": lambda block: setattr(block, "optimizer", keras.optimizers.SGD()),
}


def save_and_load(model, directory):
    layers.save(model, directory / "model.fusetape")
    return layers.load(directory / "model.fusetape")


@pytest.mark.fast_cases("*dataclass", "list_in_dict", "*_sublayer", "custom_keras_layer", "function")
@pytest.mark.parametrize("mutation", MUTATIONS)
def test_save_preserves_mutation(mutation, tmp_path):
    model = layers.Sequential([Block(), layers.Dense(2)])
    model(X)
    MUTATIONS[mutation](model.layers[0])
    expected = model(X)
    loaded = save_and_load(model, tmp_path)
    np.testing.assert_allclose(loaded(X), expected, atol=1e-6)
    assert len(loaded.variables) == len(model.variables)
    assert GLOBAL_OPTIONS.slope == 1


def test_save_preserves_mutation_before_build(tmp_path):
    block = Block()
    block.units = 7
    expected = block(X)
    np.testing.assert_allclose(save_and_load(block, tmp_path)(X), expected, atol=1e-6)


@pytest.mark.fast_cases("transform", "factor", "extra.gain")
@pytest.mark.parametrize("path", UNSUPPORTED_MUTATIONS)
def test_save_rejects_unsupported_mutation_with_its_path(path, tmp_path):
    model = layers.Sequential([Block()])
    model(X)
    UNSUPPORTED_MUTATIONS[path](model.layers[0])
    with pytest.raises((TypeError, ValueError), match=rf"Cannot save model.layers\[0\].{path}"):
        layers.save(model, tmp_path / "model.fusetape")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "copy_model", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["deepcopy", "pickle"]
)
def test_copy_has_equal_outputs_and_independent_weights(copy_model):
    kernels.register_activation("scaled", lambda z, factor=2: factor * z)
    dense = layers.Dense(4, kernels.get_activation("scaled", factor=3), kernel_regularizer="l2")
    model = layers.Sequential(
        [dense, dense, layers.Dropout(0.5), keras.layers.Dense(3), layers.GatedDense(2, trainable=False)],
        activity_regularizer="l1",
    )
    tf.function(model)(X)
    model_copy = copy_model(model)
    np.testing.assert_array_equal(model_copy(X, training=True), model(X, training=True))
    np.testing.assert_array_equal(model_copy.losses, model.losses)
    assert model_copy.layers[0] is model_copy.layers[1]
    assert model_copy.layers[0].kernel.path == dense.kernel.path
    model_copy.set_weights([weight + 1 for weight in model_copy.get_weights()])
    assert len(model_copy.trainable_variables) == 4
    assert not np.allclose(model_copy(X), model(X))


def test_save_succeeds_after_a_large_sublayer_was_replaced(tmp_path):
    class WideHead(layers.Layer):
        def __init__(self):
            super().__init__()
            self.head = layers.Dense(300_000)

        def call(self, x):
            return self.head(x)

    model = WideHead()
    model.head = layers.Dense(2)
    expected = model(X)
    np.testing.assert_array_equal(save_and_load(model, tmp_path)(X), expected)


def test_regularizer_and_constraint_set_after_build_apply_before_and_after_loading(tmp_path):
    dense = layers.Dense(2, bias_regularizer="l1", input_shape=(4,))
    dense(X)
    dense.kernel_regularizer = "l2"
    dense.bias_regularizer = None
    dense.kernel_constraint = "non_neg"
    for layer in (dense, save_and_load(dense, tmp_path)):
        np.testing.assert_allclose(layer.losses, [0.01 * np.sum(np.square(dense.kernel))], rtol=1e-6)
        assert isinstance(layer.kernel.constraint, keras.constraints.NonNeg)


def test_copy_preserves_mutations_and_random_state_of_keras_layers():
    dense = keras.layers.Dense(4)
    scale = KerasScale()
    model = layers.Sequential([dense, keras.layers.Dropout(0.5), keras.layers.Rescaling(2.0), scale])
    model(X, training=True)
    dense.kernel.trainable = False
    scale.factor = 5.0
    model_copy = copy.deepcopy(model)
    np.testing.assert_array_equal(model_copy(X, training=True), model(X, training=True))
    assert len(model_copy.trainable_variables) == 1


def test_save_preserves_adapted_normalization(tmp_path):
    model = Preprocessor("Normalization")
    model.inner.adapt(3 * X + 1)
    expected = model(X)
    np.testing.assert_allclose(save_and_load(model, tmp_path)(X), expected, atol=1e-6)


def test_save_rejects_adapted_lookup_table(tmp_path):
    model = Preprocessor("IntegerLookup")
    model.inner.adapt(np.array([1, 1, 7]))
    model(np.array([[7]]))
    with pytest.raises((TypeError, ValueError), match="Cannot save model.inner"):
        layers.save(model, tmp_path / "model.fusetape")
