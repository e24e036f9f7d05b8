"""Data of many shapes causes few compiles, and trains as it would with a program for each shape."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

from fusetape import kernels, layers, loops
from fusetape.kernels.xla import compile_limit
from fusetape.loops.data import array_buffers
from fusetape.loops.engine import chunk_planner
from fusetape.loops.engine.compile_budget import CompileBudget
from fusetape.loops.engine.multi_step import MultiStepProgram
from fusetape.loops.trainer import runners


@pytest.fixture
def xla_flags(monkeypatch):
    """For each multi-step program that is created, whether XLA compiles it."""
    flags = []
    compile_call = MultiStepProgram._create_call

    def record_compile(program, inputs):
        flags.append(program.uses_xla)
        return compile_call(program, inputs)

    monkeypatch.setattr(MultiStepProgram, "_create_call", record_compile)
    return flags


def test_budget_admits_the_first_shapes_and_keeps_each_decision():
    budget = CompileBudget(initial_shape_count=2)
    assert [budget.should_compile(shape) for shape in "abcabc"] == [True, True, False] * 2


def test_budget_admits_a_later_shape_after_enough_steps():
    budget = CompileBudget(initial_shape_count=0)
    assert [budget.should_compile("a", step_count) for step_count in (600, 399, 1)] == [False, False, True]


def test_budget_gives_its_initial_capacity_to_the_first_shapes_with_enough_steps():
    budget = CompileBudget(initial_shape_count=2)
    decisions = [budget.should_compile(shape, 5, min_initial_steps=10) for shape in "abcbcab"]
    assert decisions == [False, False, False, True, True, False, True]


def test_budget_resumes_from_its_step_counts():
    step_counts = {}
    CompileBudget(step_counts, initial_shape_count=1).should_compile("a")
    resumed = CompileBudget(dict(step_counts), initial_shape_count=1)
    assert [resumed.should_compile(shape) for shape in "ba"] == [False, True]


@pytest.mark.fast_cases("zero_copy")
@pytest.mark.parametrize("is_zero_copy", [False, True], ids=["copied", "zero_copy"])
def test_growing_arrays_reuse_their_programs(classification_data, xla_flags, monkeypatch, is_zero_copy):
    x, y = classification_data

    def train_model(example_counts, **options):
        model = layers.Sequential([keras.layers.GaussianNoise(0.5), layers.Dropout(0.2), layers.Dense(3)])
        trainer = loops.Trainer(model, "sparse_categorical_crossentropy", "sgd", seed=0, **options)
        return [trainer.fit(x[:count], y[:count], 2, 16, verbose=0)["loss"] for count in example_counts]

    if is_zero_copy:
        monkeypatch.setattr(array_buffers, "_ZERO_COPY_THRESHOLD", 1)
    losses = train_model([33, 37, *range(48, 100, 5)])
    assert xla_flags.count(False) == 1
    assert xla_flags.count(True) == (2 if is_zero_copy else 1)
    if not is_zero_copy:
        np.testing.assert_allclose(losses[:3], train_model([33, 37, 48], jit_compile=True), rtol=1e-5)


@pytest.mark.parametrize(
    ("get_length", "program_count"),
    [(lambda x: tf.size(x[0]), 1), (lambda x: tf.reduce_sum(tf.ones(99)[: x.shape[1]]), 9)],
    ids=["dynamic_shape", "static_shape"],
)
def test_batches_of_many_lengths_run_without_xla(xla_flags, get_length, program_count):
    loop = loops.Loop(lambda x: tf.reduce_sum(x) * tf.cast(get_length(x), tf.float32))
    batches = tf.data.Dataset.range(1, 10).map(lambda length: tf.ones((2, length)))
    expected_loss = np.mean(2 * np.arange(1, 10) ** 2)
    assert loop.run(batches, 2, verbose=0)["loss"] == pytest.approx([expected_loss] * 2)
    assert xla_flags == [False] * program_count


def test_frequent_length_is_compiled(xla_flags, monkeypatch):
    monkeypatch.setattr(chunk_planner, "_FREQUENT_SHAPE_STEP_COUNT", 3)
    batches = (np.ones((2, length), "float32") for length in [1, 4, 2, 4, 3, 4, 5, 4])
    assert loops.Loop(lambda x: tf.reduce_sum(x)).run(batches, verbose=0)["loss"] == [2 * 27 / 8]
    assert xla_flags == [False, True]


def test_constant_shape_is_compiled_although_the_dataset_declares_none(xla_flags):
    batches = tf.data.Dataset.range(5).map(lambda index: tf.ones([index * 0 + 3])).padded_batch(2)
    loops.Loop(lambda x: tf.reduce_sum(x)).run(batches, verbose=0)
    assert xla_flags == [True, True]


def create_tagging_batches(lengths):
    rng = np.random.default_rng(0)
    return [(rng.integers(9, size=(4, length)), rng.integers(3, size=(4, length))) for length in lengths]


def create_tagging_trainer(**options):
    model = layers.Sequential([keras.layers.Embedding(9, 4), layers.Dense(3)])
    return loops.Trainer(model, "sparse_categorical_crossentropy", "sgd", seed=0, **options)


def test_trainer_traces_many_lengths_once_and_matches_eager(xla_flags, monkeypatch):
    batches = create_tagging_batches(range(2, 9))
    expected = create_tagging_trainer(run_eagerly=True).fit(iter(batches), verbose=0)["loss"]
    trace_forward_pass = mock.Mock(wraps=runners.trace_forward_pass)
    monkeypatch.setattr(runners, "trace_forward_pass", trace_forward_pass)
    assert create_tagging_trainer().fit(iter(batches), verbose=0)["loss"] == pytest.approx(expected, 1e-5)
    assert trace_forward_pass.call_count == 2  # for the first length, and for any length
    assert xla_flags == [False]


@pytest.mark.parametrize(
    ("labels", "message"),
    [(np.full((4, 5), 3), "label 3 in row 0"), (np.zeros((4, 5, 2), int), "one label for each example")],
    ids=["range", "shape"],
)
def test_targets_of_a_later_length_are_checked(labels, message):
    first_batch, (x, _) = create_tagging_batches([2, 5])
    with pytest.raises(ValueError, match=message):
        create_tagging_trainer().fit(iter([first_batch, (x, labels)]), verbose=0)


def test_mmap_limit_turns_xla_off_for_new_programs_and_logs_once(monkeypatch, caplog):
    def create_trainer(units):
        return loops.Trainer(layers.Sequential([layers.Dense(units), layers.Dense(1)]), "mse")

    compiled_loop = loops.Loop(lambda x: 3 * x)
    compiled_loop.run([1.0], verbose=0)
    create_trainer(7).evaluate([[0.0]], [1.0])
    monkeypatch.setattr(compile_limit, "_RESERVED_MAPPINGS", 10**12)
    monkeypatch.setattr(compile_limit, "limit_reached", False)

    assert kernels.dense(np.ones((1, 77), "float32"), np.ones((77, 1), "float32")) == 77
    new_loop = loops.Loop(lambda x: 77.25 * x, jit_compile=True)
    assert new_loop.run([1.0], verbose=0)["loss"] == [77.25]
    assert not new_loop.jit_compiled
    cached_loop = loops.Loop(compiled_loop.step)
    assert cached_loop.run([1.0], verbose=0)["loss"] == [3]
    assert cached_loop.jit_compiled
    wider_trainer = create_trainer(8)
    assert wider_trainer.evaluate([[0.0]], [1.0]) == {"loss": 1}
    assert not wider_trainer.test_loop.jit_compiled
    assert caplog.text.count("vm.max_map_count") == 1
