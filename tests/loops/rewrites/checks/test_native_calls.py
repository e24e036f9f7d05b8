"""A layer with a native op trains, fails, saves and exports like the same layer in TensorFlow ops."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from fusetape import kernels, layers, loops
from fusetape.loops.keras import fit

X = np.random.default_rng(0).normal(size=(22, 4)).astype("float32")
Y = X[:, :1] * X[:, 1:2]


def compute_prefix_sums(x, sums, *, reverse):
    width = x.shape[1]
    for row in range(len(x)):
        total = 0.0
        for step in range(width):
            column = width - 1 - step if reverse else step
            if abs(x[row, column]) > 1e4:
                raise ValueError("an input is too large")
            total += x[row, column]
            sums[row, column] = total


def compute_reference(x, *, reverse):
    return tf.matmul(x, tf.constant(np.tri(x.shape[1], dtype="float32")), transpose_b=not reverse)


def compute_gradient(upstream, x, *, reverse):
    return prefix_sum(upstream, reverse=not reverse)


prefix_sum = kernels.native_op(compute_prefix_sums, lambda x: x, compute_gradient, parallel=True)
exportable_prefix_sum = kernels.native_op(compute_prefix_sums, lambda x: x, reference=compute_reference)
OPS = {"native": prefix_sum, "reference": compute_reference, "exportable": exportable_prefix_sum}


class PrefixSum(layers.Layer):
    def __init__(self, implementation):
        super().__init__()
        self.implementation = implementation

    def call(self, x):
        return OPS[self.implementation](x, reverse=False)


def create_trainer(implementation, seed=0, learning_rate=0.01, **options):
    model = layers.Sequential([layers.Dense(3), PrefixSum(implementation), layers.Dense(1)])
    return loops.Trainer(model, "mse", keras.optimizers.SGD(learning_rate), seed=seed, **options)


def train_model(trainer, epochs=2, **options):
    return trainer.fit(X, Y, epochs, batch_size=11, verbose=0, **options)["loss"]


@pytest.mark.fast_cases("xla")
@pytest.mark.parametrize(
    "options", [{}, {"jit_compile": False}, {"run_eagerly": True}], ids=["xla", "graph", "eager"]
)
def test_trainer_matches_tensorflow_ops(options):
    trainer = create_trainer("native", **options)
    reference = create_trainer("reference", run_eagerly=True)
    np.testing.assert_allclose(train_model(trainer), train_model(reference), rtol=1e-5)
    np.testing.assert_allclose(trainer.predict(X), reference.predict(X), atol=1e-5)
    assert trainer.loop.fallback_ops == []


@pytest.mark.parametrize("jit_compile", ["auto", False])
def test_exception_rolls_back_to_the_failing_step(jit_compile):
    count = tf.Variable(0.0)

    def run_step():
        return prefix_sum(tf.reshape(count.assign_add(1) * 271, [1, 1]), reverse=False)

    loop = loops.Loop(run_step, [count], jit_compile=jit_compile)
    with pytest.raises(loops.CheckError, match=r"step 37: .*compute_prefix_sums raised.*too large"):
        loop.run(steps=200, verbose=0)
    assert count == 36


def test_kernel_is_skipped_after_an_earlier_check_fails():
    def read_element(index, y):
        y[()] = index[index[0]]  # which would crash the process

    op = kernels.native_op(read_element, lambda index: tf.TensorSpec([], index.dtype), bounds_check=False)

    def run_step(index):
        tf.debugging.assert_less(index, tf.constant(1, tf.int64), "the index is too large")
        return op(index)

    loop = loops.Loop(run_step)
    assert loop.run_step(np.array([0])) == 0
    with pytest.raises(loops.CheckError, match="the index is too large"):
        loop.run_step(np.array([2**45]))


def test_op_runs_between_fallback_ops_and_on_data_dependent_shapes():
    def run_step(x):
        magnitudes = tf.ensure_shape(tf.numpy_function(np.abs, [x], x.dtype), x.shape)
        sums = prefix_sum(magnitudes, reverse=False)
        selected = tf.boolean_mask(prefix_sum(x, reverse=True), x[:, 0] > 0)
        return {"sums": tf.reduce_sum(sums), "selected": tf.reduce_sum(prefix_sum(selected, reverse=False))}

    expected = run_step(tf.constant(X))
    loop = loops.Loop(run_step)
    assert tf.nest.map_structure(float, loop.run_step(X)) == pytest.approx(
        tf.nest.map_structure(float, expected)
    )
    assert loop.jit_compiled


@pytest.mark.slow
def test_population_trains_together_and_isolates_a_failing_member(caplog):
    settings = [(0, 0.01), (1, 0.02), (2, 1e4)]
    population = loops.Population(create_trainer("native", *setting) for setting in settings)
    histories = population.fit(X, Y, 2, batch_size=11, shuffle=False, verbose=0)
    for history, setting in zip(histories[:2], settings, strict=False):
        expected = train_model(create_trainer("reference", *setting, run_eagerly=True), shuffle=False)
        np.testing.assert_allclose(history["loss"], expected, rtol=1e-4)
    assert list(population.failures) == [2]
    assert "an input is too large" in population.failures[2]
    assert "sequentially" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("runner", ["fusetape", "keras", "keras_xla"])
def test_keras_layer_trains_and_reloads(keras_variant, runner, tmp_path):
    keras_module = keras_variant.keras

    class KerasPrefixSum(keras_module.layers.Layer):
        def call(self, x):
            return prefix_sum(x, reverse=False)

    def create_model(layer):
        initializer = keras_module.initializers.Constant(0.3)
        dense_layers = [keras_module.layers.Dense(units, kernel_initializer=initializer) for units in (3, 1)]
        model = keras_module.Sequential([keras_module.Input([4]), dense_layers[0], layer, dense_layers[1]])
        model.compile("sgd", "mse", jit_compile=runner == "keras_xla")
        return model

    options = {"epochs": 2, "batch_size": 8, "shuffle": False, "verbose": 0}
    reference = create_model(keras_module.layers.Lambda(lambda x: tf.cumsum(x, 1)))
    expected = reference.fit(X, Y, **options).history["loss"]
    model = create_model(KerasPrefixSum())
    history = fit(model, X, Y, **options) if runner == "fusetape" else model.fit(X, Y, **options)
    np.testing.assert_allclose(history.history["loss"], expected, rtol=1e-5)
    model.save(tmp_path / "model.keras")
    loaded = keras_module.models.load_model(tmp_path / "model.keras", {"KerasPrefixSum": KerasPrefixSum})
    np.testing.assert_allclose(loaded(X), reference(X), atol=1e-5)
    with pytest.raises(ValueError, match="compute_prefix_sums cannot be exported"):
        model.export(str(tmp_path / "export"))


@pytest.mark.slow
def test_run_resumes_and_the_model_reloads(tmp_path):
    train_model(create_trainer("native"), 1, checkpoint_dir=tmp_path / "run")
    resumed = create_trainer("native")
    assert train_model(resumed, 3, checkpoint_dir=tmp_path / "run") == train_model(
        create_trainer("native"), 3
    )
    layers.save(resumed.model, tmp_path / "model.fusetape")
    np.testing.assert_array_equal(layers.load(tmp_path / "model.fusetape")(X), resumed.model(X))


@pytest.mark.fast_cases("saved_model")
@pytest.mark.parametrize("name", ["saved_model", "model.tflite"])
def test_export_needs_a_reference(name, tmp_path):
    def export_model(implementation):
        model = layers.Sequential([PrefixSum(implementation)])
        model(X)
        layers.export(model, tmp_path / name)

    with pytest.raises(ValueError, match=r"compute_prefix_sums cannot be exported.*`reference`"):
        export_model("native")
    assert not (tmp_path / name).exists()
    export_model("exportable")
    if name == "saved_model":
        assert b"PyFunc" not in (tmp_path / name / "saved_model.pb").read_bytes()
        actual = tf.saved_model.load(str(tmp_path / name)).serve(X)
        np.testing.assert_allclose(actual, np.cumsum(X, 1), atol=1e-5)


def test_loop_retraces_when_a_value_that_the_kernel_reads_changes():
    factors = np.array([2.0])

    def scale_input(x, y):
        y[0] = x[0] * factors[0]

    op = kernels.native_op(scale_input, lambda x: x)
    loop = loops.Loop(lambda x: op(x))
    assert loop.run_step(np.ones(1)) == 2
    factors[0] = 3
    assert loop.run_step(np.ones(1)) == 3
