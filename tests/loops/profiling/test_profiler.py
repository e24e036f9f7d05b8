import keras
import numpy as np
import pytest
import tensorflow as tf

from fusetape import kernels, layers, loops


@pytest.fixture
def data(rng):
    x = rng.normal(size=(70, 8)).astype("float32")
    return x, x[:, :1]


def create_model(layer_module, names=("first", "wide", "last")):
    """The second layer has over 97% of the multiplications."""
    sizes = zip((512, 512, 1), names, strict=True)
    return [layer_module.Dense(units, activation="tanh", name=name) for units, name in sizes]


def create_loop(model, **options):
    optimizer = keras.optimizers.SGD(0.01, name="descent")

    def train_step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
        weights = model.trainable_variables
        optimizer.apply(tape.gradient(loss, weights), weights)
        return loss

    return loops.Loop(train_step, [model, optimizer], seed=0, **options)


def assert_wide_layer_dominates(report, prefix):
    assert {f"{prefix}/{name}" for name in ("first", "wide", "last")} <= report.layer_times.keys()
    wide = report.layer_times[f"{prefix}/wide"]
    last = report.layer_times[f"{prefix}/last"]
    assert wide.forward > last.forward and wide.backward > last.backward


def test_time_is_attributed_to_fusetape_layers(data):
    report = loops.profile_step(create_loop(layers.Sequential(create_model(layers), name="model")), data)
    assert_wide_layer_dominates(report, "model")
    assert report.other_times["descent"].forward > 0
    assert len(report.regions) == 1 and report.fallback_ops == []
    assert "model/wide" in str(report)
    # The products that replace the layer's own keep its name, in both passes.
    products = [
        line for line in report.hlo.splitlines() if "custom-call(" in line and "= (f32[512,512]" in line
    ]
    assert products and all("gradient_tape/model/wide/" in line for line in products)


def test_time_is_attributed_to_keras_layers(keras_variant, data):
    model = keras_variant.keras.Sequential(create_model(keras_variant.keras.layers), name="model")
    assert_wide_layer_dominates(loops.profile_step(loops.Trainer(model, "mse"), data), "model")


def test_step_without_xla_has_layer_times_and_no_hlo(data):
    loop = create_loop(layers.Sequential(create_model(layers), name="model"), jit_compile=False)
    report = loops.profile_step(loop, data)
    assert_wide_layer_dominates(report, "model")
    assert (report.regions, report.hlo) == ([], "")


def test_names_do_not_come_from_equal_model_compiled_earlier(data):
    create_loop(layers.Dense(256, name="earlier")).run(data, batch_size=35, verbose=0)
    report = loops.profile_step(create_loop(layers.Dense(256, name="later")), data, batch_size=35)
    assert list(report.layer_times) == ["later"]
    assert "f32[35,256]" in report.hlo or "f32[256,35]" in report.hlo


def fill_double(x, y):
    y[:] = 2 * x


@pytest.mark.slow
def test_reports_native_kernels_fallback_ops_and_rules(data):
    double = kernels.native_op(fill_double, lambda x: x, lambda upstream, x: double(upstream))

    class Double(layers.Layer):
        def call(self, x):
            return double(x)

    class Sine(layers.Layer):
        def call(self, x):
            return x + tf.ensure_shape(tf.numpy_function(np.sin, [tf.stop_gradient(x)], x.dtype), x.shape)

    dense_layers = [layers.Dense(8, "tanh") for _ in range(4)]
    loop = create_loop(layers.Sequential([*dense_layers, Double(), Sine()], name="model"))
    report = loops.profile_step(loop, tf.data.Dataset.from_tensor_slices(data).batch(16))
    assert report.native_kernels == {"fill_double": 2}
    assert report.fired_rules["native_calls._check_native_call"] == 2
    assert "pooling._rewrite_pooling" not in report.fired_rules
    assert report.fallback_ops == ["PyFunc"]
    assert len(report.regions) == report.hlo.count("HloModule") == 2
    assert report.layer_times["model/double"].backward > 0
    assert report.layer_times["model/sine"].forward > 0


@pytest.mark.slow
def test_profiling_does_not_change_later_runs(data):
    def train_model(should_profile):
        model = layers.Sequential([layers.Dense(4), layers.Dropout(0.5), layers.Dense(1)])
        trainer = loops.Trainer(model, "mse", metrics=["mae"], seed=0)
        histories = []
        for _ in range(2):
            if should_profile:
                loops.profile_step(trainer, data, batch_size=35)
            histories.append(trainer.fit(*data, batch_size=35, verbose=0))
        assert trainer.loop.compiler.trace_cache.version == 0  # no program was traced again
        return (
            histories,
            trainer.loop.get_counters(),
            model.get_weights(),
            trainer.optimizer.iterations.numpy(),
        )

    np.testing.assert_equal(train_model(True), train_model(False))


def test_failed_check_raises_and_restores_variables():
    counter = tf.Variable(0)

    def count_step():
        tf.debugging.assert_less(counter.assign_add(1), 2, "too many steps")

    with pytest.raises(loops.CheckError, match="too many steps"):
        loops.profile_step(loops.Loop(count_step, [counter]))
    assert counter.numpy() == 0


def test_invalid_arguments_raise(data):
    with pytest.raises(TypeError, match="must be a Loop or a Trainer"):
        loops.profile_step(layers.Dense(1), data)
    with pytest.raises(TypeError, match=r"must be \(x, y\)"):
        loops.profile_step(loops.Trainer(layers.Dense(1), "mse"), data[0])
    with pytest.raises(ValueError, match="run_eagerly"):
        loops.profile_step(create_loop(layers.Dense(1), run_eagerly=True), data)


@pytest.mark.slow
def test_gradient_of_inner_loop_counts_toward_its_layer(rng):
    model = layers.Sequential([keras.layers.SimpleRNN(64, name="rnn")], name="model")
    x = rng.normal(size=(32, 3, 64)).astype("float32")
    report = loops.profile_step(create_loop(model), (x, x[:, 0]))
    assert report.layer_times.keys() == {"model/rnn", "model/rnn/simple_rnn_cell"}
    assert report.layer_times["model/rnn/simple_rnn_cell"].backward > 0
