"""Runs that are counted in steps, with `Sample` data or without data."""

import numpy as np
import pytest
import tensorflow as tf

from fusetape import loops

SAMPLES = {
    "interior": loops.Sample(np.arange(7), batch_size=5),
    "boundary": loops.Sample((np.arange(3), [0, 2, 4]), batch_size=8),
}


def build_counting_loop(jit_compile="auto"):
    """Returns a loop whose `state` counts how often it has received each row of each source in SAMPLES."""
    histograms = [tf.Variable(tf.zeros(7)), tf.Variable(tf.zeros(3))]

    def count_rows(interior, boundary):
        boundary_indices, doubled_indices = boundary
        for histogram, indices in zip(histograms, (interior, boundary_indices), strict=True):
            histogram.assign_add(tf.reduce_sum(tf.one_hot(indices, histogram.shape[0]), 0))
        return {"misalignment": doubled_indices - 2 * boundary_indices, "noise": tf.random.normal([])}

    return loops.Loop(count_rows, histograms, seed=0, jit_compile=jit_compile)


def run_steps(loop, steps, report_every=300, **options):
    return loop.run(SAMPLES, steps=steps, report_every=report_every, verbose=0, **options)


def test_each_source_is_sampled_uniformly_at_its_batch_size():
    loop = build_counting_loop()
    assert run_steps(loop, 2000)["misalignment"] == [0] * 7
    for histogram, batch_size in zip(loop.state, (5, 8), strict=True):
        assert np.sum(histogram) == 2000 * batch_size
        np.testing.assert_allclose(histogram, np.mean(histogram), rtol=0.1)


@pytest.mark.parametrize("jit_compile", [False, pytest.param("auto", marks=pytest.mark.slow)])
def test_sampled_rows_are_independent_of_splitting_and_resuming(jit_compile, tmp_path):
    reference_loop = build_counting_loop(jit_compile)
    expected_history = run_steps(reference_loop, 1000)

    split_loop = build_counting_loop(jit_compile)
    run_steps(split_loop, 450)
    run_steps(split_loop, 550, report_every=7)
    np.testing.assert_array_equal(split_loop.state[0], reference_loop.state[0])

    run_steps(build_counting_loop(jit_compile), 600, checkpoint_dir=tmp_path)
    resumed_loop = build_counting_loop(jit_compile)
    assert run_steps(resumed_loop, 1000, checkpoint_dir=tmp_path) == expected_history
    np.testing.assert_array_equal(resumed_loop.state[0], reference_loop.state[0])
    with pytest.raises(ValueError, match="already past step 999"):
        run_steps(resumed_loop, 999, checkpoint_dir=tmp_path)


@pytest.mark.parametrize("run_eagerly", [False, True])
def test_run_without_data_reports_validates_and_keeps_history(run_eagerly, capsys):
    count = tf.Variable(0.0)
    reported_steps = []
    loop = loops.Loop(lambda seed: tf.math.log(24 - count.assign_add(1)), [count], run_eagerly=run_eagerly)
    options = {
        "callbacks": [lambda report: reported_steps.append(report.step)],
        "validate": lambda: {"count": float(count)},
    }
    history = loop.run(steps=10, report_every=4, **options)
    assert history["val_count"] == reported_steps == [4, 8, 10]
    assert capsys.readouterr().err.startswith("Step 10/10: loss")
    with pytest.raises(loops.DivergenceError, match="step 14: the loss"):
        loop.run(steps=99, report_every=5, **options)
    assert count == 23
    assert loop.history["val_count"] == [15, 20]


@pytest.mark.parametrize(
    ("arguments", "error_type", "message"),
    [
        ({}, ValueError, "requires `steps`"),
        ({"steps": 5, "epochs": 1}, ValueError, "epochs.*steps|steps.*epochs"),
        ({"data": (loops.Sample([1.0]), [[1.0]]), "steps": 5}, TypeError, "every source must be one"),
        ({"data": loops.Sample([np.nan]), "steps": 5}, ValueError, "holds NaN"),
    ],
    ids=["no_steps", "steps_and_epochs", "sample_and_array", "nan"],
)
def test_run_rejects_invalid_arguments(arguments, error_type, message):
    with pytest.raises(error_type, match=message):
        loops.Loop(lambda *_: None).run(**arguments)
