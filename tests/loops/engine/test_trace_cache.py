"""A mutation of the model, the optimizer or the step causes retracing, and nothing else does."""

import collections
import copy
import functools
import pickle
import random
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf

from fusetape import kernels, layers, loops
from fusetape.loops.engine.compiler import Compiler
from fusetape.loops.engine.trace_cache import TraceCache

SPARSE = "sparse_categorical_crossentropy"
WEIGHT = 1.0


class TunableLayer(layers.Layer):
    def __init__(self):
        super().__init__()
        self._factor = np.float32(1)
        self.shift = np.zeros(5, "float32")
        self.options = SimpleNamespace(terms={"power": [1]}, slope=tf.constant(1.0))
        self.skipped = set()

    def call(self, x):
        self.inputs = [x]
        self.seen = x = x ** self.options.terms["power"][0] * self._factor * self.options.slope
        return x if "shift" in self.skipped else x + self.shift


class Schedule(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self):
        self.rates = {"base": np.array(0.05, "float32")}

    def __call__(self, step):
        return tf.constant(self.rates["base"])


class ScaledLoss(keras.losses.SparseCategoricalCrossentropy):
    factor = 1.0

    def call(self, y, output):
        return self.factor * super().call(y, output)


def create_objects():
    model = layers.Sequential(
        [layers.Dense(5, "tanh"), TunableLayer(), keras.layers.LeakyReLU(0.1), layers.Dense(3, "softmax")]
    )
    schedule = Schedule()
    optimizer = keras.optimizers.SGD(schedule)
    return SimpleNamespace(model=model, schedule=schedule, loss=ScaledLoss(), optimizer=optimizer)


MUTATIONS = [
    lambda run: setattr(run.model.layers[1], "_factor", np.float32(random.random())),
    lambda run: run.model.layers[1].shift.fill(random.random()),
    lambda run: run.model.layers[1].options.terms["power"].insert(0, 3),
    lambda run: setattr(run.model.layers[1].options, "slope", tf.constant(random.random())),
    lambda run: run.model.layers[1].skipped.add("shift"),
    lambda run: setattr(run.model.layers[2], "negative_slope", random.random()),
    lambda run: setattr(run.model.layers[0], "activation", kernels.get_activation("elu", alpha=0.3)),
    lambda run: setattr(run.model.layers[0], "trainable", not run.model.layers[0].trainable),
    lambda run: run.model.layers.__setitem__(-1, layers.Dense(3, "softmax")),
    lambda run: run.model.layers.insert(3, layers.Dense(5)),
    lambda run: run.schedule.rates["base"].fill(random.random()),
    lambda run: setattr(run.loss, "factor", random.random()),
    lambda run: setattr(run.optimizer, "clipvalue", 0.01),
]


@pytest.fixture
def traced_functions(monkeypatch):
    """The list of the functions that are traced."""
    functions = []
    trace_function = Compiler.trace_function

    def record_trace(compiler, function, *specs):
        functions.append(function)
        return trace_function(compiler, function, *specs)

    monkeypatch.setattr(Compiler, "trace_function", record_trace)
    return functions


@pytest.mark.parametrize("mutation_index", range(len(MUTATIONS)))
def test_each_mutation_invalidates_the_cache(mutation_index):
    objects = create_objects()
    objects.model(np.ones((1, 6), "float32"))
    cache = TraceCache(vars(objects))
    entry = cache.get_or_create("key", object)
    cache.invalidate_if_mutated()
    assert cache.get_or_create("key", object) is entry
    MUTATIONS[mutation_index](objects)
    cache.invalidate_if_mutated()
    assert cache.get_or_create("key", object) is not entry


@pytest.mark.slow
def test_trainer_matches_a_new_trainer_after_random_mutations(classification_data):
    objects = create_objects()
    x, y = classification_data
    options = {"batch_size": 50, "shuffle": False, "verbose": 0}
    trainer = loops.Trainer(objects.model, objects.loss, objects.optimizer, jit_compile=False)
    for mutate_objects in [lambda _: None, *random.Random(0).sample(MUTATIONS, len(MUTATIONS))]:
        mutate_objects(objects)
        np.testing.assert_allclose(trainer.predict(x), objects.model(x), atol=1e-6)
        optimizer = keras.optimizers.SGD(objects.schedule, clipvalue=trainer.optimizer.clipvalue)
        reference = loops.Trainer(copy.deepcopy(objects.model), objects.loss, optimizer, run_eagerly=True)
        assert trainer.evaluate(x, y) == pytest.approx(reference.evaluate(x, y), rel=1e-5)
        trainer.fit(x, y, **options)
        reference.fit(x, y, **options)
        for actual, expected in zip(objects.model.get_weights(), reference.model.get_weights(), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.fast_cases("keras")
def test_no_retracing_without_a_mutation(keras_variant, classification_data, traced_functions):
    class CountingLayer(layers.Layer):
        calls = 0

        def call(self, x):
            self.calls += 1
            return x

    inner = keras_variant.keras.Sequential([keras_variant.keras.layers.Dense(5, activity_regularizer="l2")])
    trainer = loops.Trainer(
        layers.Sequential([inner, TunableLayer(), CountingLayer(), layers.Dense(3)]), SPARSE
    )
    for _ in range(2):
        trainer.fit(
            *classification_data, 3, 50, validation_data=classification_data, callbacks=[id], verbose=0
        )
        trainer.predict(classification_data[0])
        inner(classification_data[0])
        trainer.optimizer.learning_rate = 0.5
        trainer.optimizer.beta_1 = float("0.9")
    assert len(traced_functions) == 3


def test_only_values_that_the_step_reads_cause_retracing(traced_functions, monkeypatch):
    class Agent:
        def __init__(self):
            self.gamma = 2.0
            self.memory = np.zeros(9)

        def apply_discount(self, x):
            return self.gamma * x

        def step(self, x):
            return self.apply_discount(x) * WEIGHT * enclosed

    agent = Agent()
    enclosed = 1.0
    loop = loops.Loop(agent.step, jit_compile=False)

    def compute_loss():
        return loop.run([1.0], verbose=0)["loss"][0]

    assert compute_loss() == 2
    agent.memory[0] = agent.epsilon = 1.0
    assert compute_loss() == 2 and len(traced_functions) == 1
    agent.gamma = 3.0
    assert compute_loss() == 3
    monkeypatch.setitem(globals(), "WEIGHT", 2.0)
    assert compute_loss() == 6
    enclosed = 2.0
    assert compute_loss() == 12


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_unpickled_trainer_continues_like_the_original(policy, classification_data):
    model = layers.Sequential([layers.Dense(4, "relu", dtype=policy), layers.Dropout(0.2), layers.Dense(3)])
    metrics = ["accuracy", keras.metrics.SparseTopKCategoricalAccuracy(2)]
    trainer = loops.Trainer(model, ScaledLoss(), keras.optimizers.Adam(Schedule()), metrics)
    trainer.fit(*classification_data, batch_size=50, verbose=0)
    restored = pickle.loads(pickle.dumps(trainer))
    assert restored.fit(*classification_data, 2, 50, verbose=0) == trainer.fit(
        *classification_data, 2, 50, verbose=0
    )
    np.testing.assert_equal(restored.model.get_weights(), model.get_weights())


def test_a_pickled_trainer_keeps_what_is_excluded_from_weight_decay(classification_data):
    optimizer = keras.optimizers.AdamW(weight_decay=9.0)
    optimizer.exclude_from_weight_decay(var_names=["kernel"])
    trainer = loops.Trainer(layers.Dense(3), SPARSE, optimizer, seed=0, run_eagerly=True)
    for _ in range(2):  # before it is built, and after
        restored = pickle.loads(pickle.dumps(trainer))
        assert restored.history == trainer.history
        assert restored.fit(*classification_data, 2, 100, verbose=0) == trainer.fit(
            *classification_data, 2, 100, verbose=0
        )


SETTINGS = SimpleNamespace(
    table=collections.UserDict(), ordered=collections.OrderedDict(), **dict.fromkeys("abcde", 1.0)
)


@tf.custom_gradient
def apply_surrogate(x):
    return x * SETTINGS.e, lambda upstream: upstream


class Base:
    def step(self, x):
        return x * SETTINGS.a


class Indirect(Base):
    b = property(lambda self: SETTINGS.b)
    c = staticmethod(lambda: SETTINGS.c)
    d = classmethod(lambda cls: SETTINGS.d)

    def step(self, x):
        first = next(iter(SETTINGS.ordered.values()))
        return apply_surrogate(super().step(x)) * self.b * self.c() * self.d() * SETTINGS.table["f"] * first


def test_mutation_is_detected_through_every_kind_of_wrapper(monkeypatch):
    SETTINGS.table["f"] = 1.0
    SETTINGS.ordered.update(one=1.0, two=2.0)
    loop = loops.Loop(Indirect().step, jit_compile=False)
    mutations = [functools.partial(monkeypatch.setattr, SETTINGS, name, 2.0) for name in "abcde"]
    mutations += [lambda: SETTINGS.table.update(f=2.0), lambda: SETTINGS.ordered.move_to_end("one")]
    for doublings, mutate_settings in enumerate([lambda: None, *mutations]):
        mutate_settings()
        assert loop.run([1.0], verbose=0)["loss"] == [2**doublings]
