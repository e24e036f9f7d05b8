"""The Keras layers, under Keras 3 and tf-keras.

Without XLA a drop-in layer runs Keras's own code, so parity is only informative under XLA. Those tests use
`kernel_calls` to assert that fusetape's kernels ran. No parity test catches exceptions.
"""

import collections
import importlib
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

from fusetape import layers, loops
from fusetape.layers.bindings import binding, drop_ins


class Shift(tf.Module):
    def __init__(self):
        self.offset = tf.Variable(tf.zeros(6))

    def __call__(self, x):
        return x + self.offset


@pytest.fixture
def kernel_calls(monkeypatch):
    """Counts the calls that the drop-in layers make to each kernel."""
    counts = collections.Counter()

    def count_calls(name, function):
        def call_and_count(*args, **kwargs):
            counts[name] += 1
            return function(*args, **kwargs)

        return call_and_count

    dense_spy = SimpleNamespace(inline=count_calls("dense", drop_ins.dense_op.inline))
    monkeypatch.setattr(drop_ins, "dense_op", dense_spy)
    monkeypatch.setattr(drop_ins, "apply_activation", count_calls("activation", drop_ins.apply_activation))
    return counts


def apply_layers(sublayers, x):
    for layer in sublayers:
        x = layer(x)
    return x


def build_model(keras, layers_module, api="sequential", **dense_options):
    def create_layers():
        return [
            layers_module.Dense(
                8, "mish", kernel_regularizer="l2", activity_regularizer="l1", **dense_options
            ),
            layers_module.Dropout(0.0),
            layers_module.Dense(5, kernel_constraint=keras.constraints.MaxNorm(0.8), **dense_options),
            layers_module.Activation("hard_sigmoid"),
            layers_module.Dense(3, "softmax"),
        ]

    class SubclassedModel(keras.Model):
        def __init__(self):
            super().__init__()
            self.sublayers = create_layers()

        def call(self, x):
            return apply_layers(self.sublayers, x)

    x = keras.Input((6,))
    if api == "functional":
        return keras.Model(x, apply_layers(create_layers(), x))
    model = SubclassedModel() if api == "subclassed" else keras.Sequential([x, *create_layers()])
    model(np.zeros((1, 6), "float32"))
    return model


def build_model_pair(keras_variant, api="sequential", **dense_options):
    """Returns a model of drop-in layers, and a reference of built-in layers with the same weights."""
    keras = keras_variant.keras
    reference = build_model(keras, keras.layers, api, **dense_options)
    model = build_model(keras, keras_variant.fusetape_layers, api, **dense_options)
    model.set_weights(reference.get_weights())
    return model, reference


def get_changed_flags(initial_weights, model):
    pairs = zip(initial_weights, model.get_weights(), strict=True)
    return [not np.array_equal(initial, current) for initial, current in pairs]


def test_outputs_and_gradients_under_xla_match_built_in_layers(
    keras_variant, classification_data, kernel_calls
):
    def compute_outputs_and_gradients(model):
        with tf.GradientTape() as tape:
            outputs = model(x)
            loss = tf.reduce_sum(outputs * tf.one_hot(labels, 3))
        return [outputs, *tape.gradient(loss, model.trainable_weights)]

    x, labels = classification_data
    model, reference = build_model_pair(keras_variant)
    expected_values = compute_outputs_and_gradients(reference)
    assert not kernel_calls
    compiled = tf.function(lambda: compute_outputs_and_gradients(model), jit_compile=True, autograph=False)
    for actual, expected in zip(compiled(), expected_values, strict=True):
        assert np.isfinite(expected).all()
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert kernel_calls == {"dense": 3, "activation": 1}


@pytest.mark.fast_cases("keras-sequential-xla")
@pytest.mark.parametrize(
    ("api", "jit_compile"),
    [("sequential", True), ("functional", False), ("subclassed", True)],
    ids=["sequential-xla", "functional-graph", "subclassed-xla"],
)
def test_thirty_training_steps_match_built_in_layers(
    keras_variant, api, jit_compile, classification_data, kernel_calls
):
    def fit_model(model):
        model.compile("adam", "sparse_categorical_crossentropy", jit_compile=jit_compile)
        history = model.fit(*classification_data, batch_size=10, epochs=3, shuffle=False, verbose=0)
        return history.history["loss"]

    model, reference = build_model_pair(keras_variant, api)
    expected_losses = fit_model(reference)
    assert expected_losses[-1] < expected_losses[0]
    np.testing.assert_allclose(fit_model(model), expected_losses, rtol=1e-5)
    for actual, expected in zip(model.get_weights(), reference.get_weights(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert bool(kernel_calls) == jit_compile


@pytest.mark.fast_cases("*-xla")
def test_mixed_precision_matches_built_in_layers(keras_variant, execution_mode, classification_data):
    x, _ = classification_data
    model, reference = build_model_pair(keras_variant, dtype="mixed_bfloat16")
    assert execution_mode(lambda x: model.layers[0](x))(x).dtype == tf.bfloat16
    np.testing.assert_allclose(execution_mode(lambda x: model(x))(x), reference(x), atol=0.01)


@pytest.mark.parametrize("softmax_layer", ["dense", "activation"])
def test_keras_loss_uses_the_logits_of_a_softmax(keras_variant, softmax_layer, execution_mode):
    keras = keras_variant.keras
    fusetape_layers = keras_variant.fusetape_layers
    if softmax_layer == "dense":
        sublayers = [fusetape_layers.Dense(2, "softmax", use_bias=False)]
    else:
        sublayers = [fusetape_layers.Dense(2, use_bias=False), fusetape_layers.Activation("softmax")]
    model = keras.Sequential([keras.Input((1,)), *sublayers])
    model.set_weights([np.array([[50.0, -50.0]])])

    @execution_mode
    def compute_loss(x):
        return keras.losses.sparse_categorical_crossentropy(tf.constant([1]), model(x))

    assert compute_loss(tf.ones((1, 1))).numpy().item() == pytest.approx(100)


def test_dropout_resamples_on_each_call_and_only_in_training(keras_variant, execution_mode):
    layer = keras_variant.fusetape_layers.Dropout(0.25, noise_shape=(None, 1, None))
    call_layer = execution_mode(lambda training: layer(tf.ones((50, 2, 50)), training=training))
    first = call_layer(True).numpy()
    second = call_layer(True).numpy()
    assert (call_layer(False).numpy() == 1).all()
    assert (first != second).any()
    assert (first[:, 0] == first[:, 1]).all()
    assert np.mean(first == 0) == pytest.approx(0.25, abs=0.04)


def test_drop_ins_propagate_masks(keras_variant):
    fusetape_layers = keras_variant.fusetape_layers
    sublayers = [
        keras_variant.keras.layers.Masking(),
        fusetape_layers.Dense(2),
        fusetape_layers.Activation("relu"),
        fusetape_layers.Dropout(0.5),
        fusetape_layers.GatedDense(2),
    ]
    output = apply_layers(sublayers, tf.constant([[[1.0], [0.0]]]))
    assert output._keras_mask.numpy().tolist() == [[True, False]]


def test_dense_accepts_sparse_and_ragged_inputs(keras_variant):
    x = np.eye(3, dtype="float32")
    dense = keras_variant.fusetape_layers.Dense(2, "relu")
    np.testing.assert_allclose(dense(tf.sparse.from_dense(x)), dense(x))
    if keras_variant.name == "tf_keras":
        np.testing.assert_allclose(dense(tf.RaggedTensor.from_row_lengths(x, [2, 1])).flat_values, dense(x))


def test_lora_and_quantization_match_built_in_layers(keras_variant, classification_data, kernel_calls):
    if keras_variant.name != "keras":
        pytest.skip("tf-keras has neither LoRA nor quantization")
    x, _ = classification_data
    model, reference = build_model_pair(keras_variant)
    for each_model in (reference, model):
        each_model.layers[0].enable_lora(2, a_initializer="ones", b_initializer="ones")
    np.testing.assert_allclose(tf.function(model, jit_compile=True)(x), reference(x), atol=1e-5)
    assert kernel_calls["dense"]
    for each_model in (reference, model):
        with pytest.warns(UserWarning, match="2 layer.s. were skipped"):  # Dropout and Activation
            each_model.quantize("int8")
    assert model.layers[2].kernel.dtype == "int8"
    np.testing.assert_allclose(model(x), reference(x), atol=1e-6)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.fast_cases("keras-*", "tf_keras-Dropout")
@pytest.mark.parametrize(
    ("class_name", "arguments", "output_size", "weight_count"),
    [
        pytest.param("Dense", {"units": 3, "activation": "relu"}, 3, 2, id="Dense"),
        pytest.param("GatedDense", {"units": 3}, 3, 4, id="GatedDense"),
        pytest.param("Activation", {"activation": "gelu"}, 4, 0, id="Activation"),
        pytest.param("Dropout", {"rate": 0.5}, 4, 0, id="Dropout"),
    ],
)
def test_layer_passes_the_keras_test_harness(keras_variant, class_name, arguments, output_size, weight_count):
    layer_class = getattr(keras_variant.fusetape_layers, class_name)
    if keras_variant.name == "keras":
        test_case = importlib.import_module("keras.src.testing").TestCase()
        test_case.run_layer_test(
            layer_class,
            arguments,
            input_shape=(2, 4),
            expected_output_shape=(2, output_size),
            expected_num_trainable_weights=weight_count,
            supports_masking=True,
        )
    else:
        output = importlib.import_module("tf_keras.src.testing_infra.test_utils").layer_test(
            layer_class,
            arguments,
            input_shape=(2, 4),
            expected_output_shape=(None, output_size),
            supports_masking=True,
        )
        assert output.shape == (2, output_size)


def test_weight_files_are_interchangeable_with_built_in_layers(keras_variant, tmp_path, classification_data):
    keras = keras_variant.keras
    fusetape_layers = keras_variant.fusetape_layers
    x, _ = classification_data
    for source_module, target_module in [(keras.layers, fusetape_layers), (fusetape_layers, keras.layers)]:
        source = build_model(keras, source_module)
        target = build_model(keras, target_module)
        source.save_weights(tmp_path / "model.weights.h5")
        target.load_weights(tmp_path / "model.weights.h5")
        np.testing.assert_array_equal(target(x), source(x))


def test_module_layer_weights_are_trained_constrained_frozen_and_saved(
    keras_variant, classification_data, tmp_path
):
    def build_wrapper_model():
        module = layers.Sequential(
            [
                layers.Dense(4, kernel_regularizer="l2", kernel_constraint="non_neg"),
                layers.Dense(3, trainable=False),
            ]
        )
        wrappers = map(keras_variant.fusetape_layers.ModuleLayer, [Shift(), module])
        return keras_variant.keras.Sequential([keras_variant.keras.Input((6,)), *wrappers])

    x, _ = classification_data
    model = build_wrapper_model()
    initial_weights = model.get_weights()
    model.compile("adam", "mse")
    model.fit(x, x[:, :3], verbose=0)
    assert get_changed_flags(initial_weights, model) == [True, True, True, False, False]
    kernel = model.get_weights()[1]
    assert kernel.min() >= 0
    model(x)
    assert float(sum(model.losses)) == pytest.approx(0.01 * np.sum(kernel**2))
    model.layers[0].trainable = False
    assert len(model.trainable_weights) == 2
    assert len(model.non_trainable_weights) == 3
    model.save_weights(tmp_path / "model.weights.h5")
    loaded = build_wrapper_model()
    loaded.load_weights(tmp_path / "model.weights.h5")
    np.testing.assert_array_equal(loaded(x), model(x))


def test_freezing_inside_a_module_takes_effect_after_wrapping(keras_variant):
    keras = keras_variant.keras
    module = layers.Sequential([layers.Dense(2), layers.Dense(3, trainable=False)])
    model = keras.Sequential([keras.Input((6,)), keras_variant.fusetape_layers.ModuleLayer(module)])
    module.layers[0].trainable = False
    module.layers[1].trainable = True
    assert [tuple(weight.shape) for weight in model.trainable_weights] == [(2, 3), (3,)]


@pytest.mark.fast_cases("keras-graph")
@pytest.mark.parametrize("jit_compile", [False, True], ids=["graph", "xla"])
def test_switch_trains_every_branch(keras_variant, jit_compile, classification_data):
    keras = keras_variant.keras
    x, labels = classification_data
    index = labels[:, None] > 0
    regularized_dense = keras.layers.Dense(4, activity_regularizer="l2")
    branches = [
        keras.Sequential([regularized_dense, keras.layers.Dropout(0.1), keras.layers.Dense(3)]),
        keras_variant.fusetape_layers.Dense(3),
    ]
    inputs = [keras.Input((6,)), keras.Input((1,), dtype="bool")]
    model = keras.Model(inputs, keras_variant.fusetape_layers.Switch(branches)(inputs))
    initial_weights = model.get_weights()
    model.compile("adam", "mse", jit_compile=jit_compile)
    model.fit([x, index], x[:, :3], verbose=0)
    assert get_changed_flags(initial_weights, model) == [True] * 6
    expected = np.where(index, branches[1](x), branches[0](x))
    np.testing.assert_allclose(model.predict([x, index], verbose=0), expected, atol=1e-5)


@pytest.mark.fast_cases("keras")
def test_switch_saves_regularized_and_function_branches_and_rejects_lambdas(
    keras_variant, tmp_path, classification_data
):
    def build_switch_model(function):
        inputs = [keras.Input((6,)), keras.Input((), dtype="int32")]
        branches = [keras.layers.Dense(6, kernel_regularizer="l2"), function]
        return keras.Model(inputs, keras_variant.fusetape_layers.Switch(branches)(inputs))

    keras = keras_variant.keras
    x, _ = classification_data
    inputs = [x, np.arange(100, dtype="int32") % 2]
    model = build_switch_model(tf.nn.relu)
    assert float(sum(model.losses)) == pytest.approx(0.01 * np.sum(model.get_weights()[0] ** 2))
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded(inputs), model(inputs))
    with pytest.raises(ValueError, match="lambda has no name.*register_activation"):
        build_switch_model(lambda x: 2 * x).save(tmp_path / "lambda.keras")


@pytest.mark.fast_cases("keras-subclassed", "tf_keras-functional")
@pytest.mark.parametrize("api", ["sequential", "functional", "subclassed"])
def test_fuse_returns_an_independent_copy_with_drop_in_layers(keras_variant, api, classification_data):
    def relu(z):  # a different function than the built-in of this name
        return tf.sin(z)

    keras = keras_variant.keras
    fusetape_layers = keras_variant.fusetape_layers
    x, _ = classification_data
    model = keras.Sequential(
        [keras.Input((6,)), keras.layers.Dense(6, relu), build_model(keras, keras.layers, api)]
    )
    fused = fusetape_layers.fuse(model)
    np.testing.assert_array_equal(fused(x), model(x))
    layer_classes = {type(layer) for layer in fused.layers[1].layers}
    assert layer_classes >= {fusetape_layers.Dense, fusetape_layers.Dropout, fusetape_layers.Activation}
    fused.set_weights([weight + 1 for weight in fused.get_weights()])
    assert type(model.layers[0]) is keras.layers.Dense
    assert not np.allclose(fused(x), model(x))


def test_binding_rejects_a_backend_other_than_tensorflow(monkeypatch):
    monkeypatch.setattr("keras.backend.backend", lambda: "jax")
    with pytest.raises(RuntimeError, match="backend is 'jax'.*KERAS_BACKEND=tensorflow"):
        binding.bind_layers.__wrapped__(sys.modules["keras"])


def test_check_error_passes_through_a_keras_layer(keras_variant):
    """Keras recreates the error to add the layer's arguments to its message."""
    wrapper = keras_variant.fusetape_layers.ModuleLayer(layers.Embedding(5, 2))
    with pytest.raises(loops.CheckError, match="The id 7 is out of range"):
        wrapper(tf.constant([[7]]))
