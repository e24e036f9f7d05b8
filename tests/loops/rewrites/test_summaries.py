"""`tf.summary` ops in a step, which run as deferred fallback ops after the compiled loop."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from fusetape import loops
from fusetape.loops.engine import run
from fusetape.loops.rewrites.pipeline import RewrittenStep


def read_summaries(directory, tag):
    """Returns the scalar summaries with `tag` by their step."""
    (path,) = directory.glob("events*")
    summaries = {}
    for event in tf.compat.v1.train.summary_iterator(str(path)):
        for value in event.summary.value:
            if value.tag == tag:
                summaries[event.step] = float(tf.make_ndarray(value.tensor))
    return summaries


@pytest.mark.fast_cases("True-python")
@pytest.mark.parametrize("decorator", [lambda step: step, tf.function], ids=["python", "tf_function"])
@pytest.mark.parametrize("writes_before_increment", [False, True])
def test_conditional_summary_is_written_outside_compiled_loop(
    decorator, writes_before_increment, tmp_path, monkeypatch
):
    counter = tf.Variable(0, dtype=tf.int64)
    total = tf.Variable(0.0)

    def run_step(x):
        if not writes_before_increment:
            counter.assign_add(1)
        with tf.summary.record_if(counter % 3 == 0):
            tf.summary.scalar("total", total.assign_add(x[0]), step=counter)
        if writes_before_increment:
            counter.assign_add(1)
        return x

    monkeypatch.setattr(RewrittenStep, "__call__", None)  # fails if the step runs outside a compiled loop
    loop = loops.Loop(decorator(run_step), [counter, total])
    data = np.arange(1.0, 9)
    writer = tf.summary.create_file_writer(str(tmp_path))
    with writer.as_default():
        history = loop.run(data, 2, batch_size=1, shuffle=False, verbose=0)
    writer.close()
    first_step = 0 if writes_before_increment else 1
    totals = enumerate(np.cumsum(np.tile(data, 2)), first_step)
    assert read_summaries(tmp_path, "total") == {step: value for step, value in totals if step % 3 == 0}
    assert history == {"loss": [4.5, 4.5]}
    assert loop.fallback_ops == ["WriteSummary"]


def test_compiled_loop_exits_only_for_steps_that_write_summary(tmp_path, monkeypatch):
    counter = tf.Variable(0, dtype=tf.int64)
    exit_steps = []
    writer = tf.summary.create_file_writer(str(tmp_path))
    run_deferred = RewrittenStep.run_deferred

    def record_exit(*arguments):
        tf.numpy_function(exit_steps.append, [counter], [])
        return run_deferred(*arguments)

    def run_step():
        with writer.as_default(), tf.summary.record_if(counter.assign_add(1) % 10 == 0):
            tf.summary.scalar("x", 1.0, step=counter)

    monkeypatch.setattr(RewrittenStep, "run_deferred", record_exit)
    monkeypatch.setattr(run, "_SECONDS_PER_CALL", 1e9)  # the second call then runs all remaining steps
    loops.Loop(run_step, [counter]).run(steps=25, verbose=0)
    assert exit_steps == [1, 10, 20, 25]
    assert read_summaries(tmp_path, "x") == {10: 1, 20: 1}


@pytest.mark.slow
def test_each_run_writes_to_current_default_writer(tmp_path):
    loop = loops.Loop(lambda x: {"written": tf.summary.scalar("x", x[0], step=0)})
    assert loop.run([1.0], verbose=0) == {"written": [0]}
    for value in 2.0, 3.0:
        directory = tmp_path / str(value)
        writer = tf.summary.create_file_writer(str(directory))
        with writer.as_default():
            loop.run([value], verbose=0)
        writer.close()
        assert read_summaries(directory, "x") == {0: value}


@pytest.mark.parametrize(
    ("writes_summary", "trace_count", "expected_summaries"),
    [(False, 1, {}), (True, 2, {0: 0.5, 1: 1.5})],
    ids=["without_summary", "with_summary"],
)
def test_new_default_step_retraces_only_if_summary_reads_it(
    writes_summary, trace_count, expected_summaries, tmp_path
):
    trace_counter = itertools.count()  # appending to a list would be a mutation, which causes a retrace

    def run_step(x):
        next(trace_counter)
        if writes_summary:
            tf.summary.scalar("x", x)
        return x

    loop = loops.Loop(run_step)
    writer = tf.summary.create_file_writer(str(tmp_path))
    for step in 0, 0, 1:
        with writer.as_default(step):
            loop.run_step(step + 0.5)
    writer.close()
    assert next(trace_counter) == trace_count
    assert read_summaries(tmp_path, "x") == expected_summaries
