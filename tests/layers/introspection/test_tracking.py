"""Finding the submodules and weights of models that mix tf.Modules with Keras layers."""

import keras
import pytest
import tensorflow as tf

from fusetape import layers
from fusetape.layers.introspection import tracking


def test_modules_are_yielded_once_with_parents_first(keras_variant):
    keras_dense = keras_variant.keras.layers.Dense(2)
    keras_model = keras_variant.keras.Sequential([keras_dense])
    shared = layers.Dense(2)
    root = tf.Module()
    root.children = {"first": [shared, keras_model], "second": (shared, root)}
    assert list(tracking.iter_modules(root, into_keras=False)) == [root, shared, keras_model]
    assert list(tracking.iter_modules(root)) == [root, shared, keras_model, keras_dense]


def test_plain_module_is_frozen_with_its_enclosing_layer():
    module = tf.Module()
    module.counter = tf.Variable(0.0, trainable=False)
    module.bias = tf.Variable(0.0)
    layer = layers.Layer()
    layer.module = module
    assert list(map(id, tracking.get_weights(layer))) == [id(module.bias), id(module.counter)]
    assert list(map(id, tracking.get_trainable_weights(layer))) == [id(module.bias)]
    assert tracking.get_weight_owners(layer)[id(module.bias)] is layer
    layer.trainable = False
    assert tracking.get_trainable_weights(layer) == []


def test_keras_variable_is_a_duplicate_of_its_tf_variable():
    variable = keras.Variable(1.0)
    (remaining,) = tracking.deduplicate_variables([variable, variable.value, variable])
    assert remaining is variable


def test_patch_attributes_restores_the_object_after_an_exception():
    module = tf.Module()
    module.rate = 1
    with pytest.raises(ZeroDivisionError), tracking.patch_attributes(module, rate=0, numerator=2):
        module.numerator / module.rate
    assert module.rate == 1
    assert not hasattr(module, "numerator")
