"""Consecutive runs that are counted in steps read the batches that one long run does."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from fusetape import loops

VALUES = np.arange(9, dtype="float32")


class BatchDataset(keras.utils.PyDataset):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return VALUES[2 * index : 2 * index + 2]


SOURCES = {
    "arrays": lambda: {"data": VALUES, "batch_size": 2},
    "dataset": lambda: {"data": tf.data.Dataset.from_tensor_slices(VALUES).shuffle(9, seed=0).batch(2)},
    "generator": lambda: {"data": (np.full(2, float(index)) for index in range(99))},
    "py_dataset": lambda: {"data": BatchDataset()},
}


def build_loop():
    return loops.Loop(lambda x: x[0], seed=0, jit_compile=False)


def run_steps(loop, steps, **options):
    """Returns the first value of each batch."""
    return loop.run(steps=steps, report_every=1, verbose=0, **options)["loss"]


@pytest.mark.fast_cases("arrays", "dataset")
@pytest.mark.parametrize("source", SOURCES)
def test_consecutive_runs_equal_one_run(source):
    loop = build_loop()
    options = SOURCES[source]()
    actual = []
    for steps in (3, 2, 7):
        actual += run_steps(loop, steps, **options)
        loop.run_step(VALUES)
    assert actual == run_steps(build_loop(), 12, **SOURCES[source]())


def test_each_array_has_separate_cursor():
    loop = build_loop()
    actual = [run_steps(loop, 2, data=VALUES + shift, batch_size=1, shuffle=False) for shift in (0, 10, 0)]
    assert actual == [[0, 1], [10, 11], [2, 3]]


def test_run_after_an_error_repeats_no_batch_and_skips_none():
    def raise_interrupt(report):
        raise KeyboardInterrupt

    loop = build_loop()
    dataset = tf.data.Dataset.from_tensor_slices(VALUES).batch(1)
    with pytest.raises(KeyboardInterrupt):
        run_steps(loop, 5, data=dataset, callbacks=[raise_interrupt])
    assert run_steps(loop, 2, data=dataset) == [1, 2]


@pytest.mark.parametrize("source", ["arrays", "py_dataset"])
def test_checkpoint_of_second_run_stores_batch_offset(source, tmp_path):
    expected = run_steps(build_loop(), 12, **SOURCES[source]())
    loop = build_loop()
    options = SOURCES[source]()
    run_steps(loop, 3, **options)
    run_steps(loop, 1, checkpoint_dir=tmp_path, **options)
    loop = build_loop()
    assert run_steps(loop, 6, checkpoint_dir=tmp_path, **options) == expected[3:9]
    assert run_steps(loop, 3, **options) == expected[9:]
