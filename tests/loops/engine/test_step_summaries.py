"""The `tf.summary` calls in a step reach the run's `TensorBoard` callback."""

import collections
import itertools

import numpy as np
import pytest
import tensorflow as tf

from fusetape import layers, loops
from fusetape.loops.rewrites.pipeline import RewrittenStep


def read_summaries(directory):
    """Returns the arrays in the event files of `directory`, by tag and step."""
    summaries = collections.defaultdict(dict)
    for path in directory.glob("events*"):
        for event in tf.compat.v1.train.summary_iterator(str(path)):
            for value in event.summary.value:
                summaries[value.tag][event.step] = tf.make_ndarray(value.tensor)
    return summaries


def build_counting_loop(**options):
    count = tf.Variable(0.0)

    def run_step():
        tf.summary.scalar("count", count.assign_add(1.0))
        return count

    return loops.Loop(run_step, [count], **options)


def test_scalars_histograms_and_images_are_written_from_compiled_loop(tmp_path, monkeypatch):
    count = tf.Variable(0.0)

    def run_step():
        value = count.assign_add(1.0)
        tf.summary.scalar("count", value)
        tf.summary.histogram("values", value + tf.range(6.0), buckets=2)
        tf.summary.image("image", tf.fill([1, 2, 3, 1], value / 10))
        return value

    monkeypatch.setattr(RewrittenStep, "__call__", None)  # fails if the step runs outside a compiled loop
    callbacks = [loops.TensorBoard(tmp_path, update_freq=4)]
    loops.Loop(run_step, [count]).run(steps=10, report_every=5, callbacks=callbacks, verbose=0)
    summaries = read_summaries(tmp_path / "train")
    assert summaries["count"] == {0: 1, 4: 5, 8: 9}
    assert summaries["epoch_loss"] == {0: 3, 1: 8}
    assert summaries["values"].keys() == summaries["image"].keys() == {0, 4, 8}
    np.testing.assert_allclose(summaries["values"][4], [[5, 7.5, 3], [7.5, 10, 3]])
    np.testing.assert_allclose(tf.io.decode_png(summaries["image"][4][2]), np.full((2, 3, 1), 127.5), atol=1)


@pytest.mark.slow
def test_resumed_run_continues_step_index(tmp_path):
    build_counting_loop().run(steps=2, checkpoint_dir=tmp_path / "run", verbose=0)
    for step_count in 5, 10:
        callbacks = [loops.TensorBoard(tmp_path, update_freq=3)]
        build_counting_loop().run(steps=step_count, callbacks=callbacks, checkpoint_dir=tmp_path / "run")
    assert read_summaries(tmp_path / "train")["count"] == {3: 4, 6: 7, 9: 10}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"run_eagerly": True}, {"jit_compile": False}], ids=str)
def test_later_runs_write_to_their_own_callback(options, tmp_path):
    loop = build_counting_loop(**options)
    first, second = (loops.TensorBoard(tmp_path / name, update_freq=2) for name in "ab")
    for callback in first, second, first:
        loop.run(steps=3, callbacks=[callback], verbose=0)
    assert read_summaries(tmp_path / "a/train")["count"] == {0: 1, 2: 3, 6: 7, 8: 9}
    assert read_summaries(tmp_path / "b/train")["count"] == {4: 5}


@pytest.mark.slow
def test_step_keeps_its_own_writer_and_condition(tmp_path):
    writer = tf.summary.create_file_writer(str(tmp_path / "custom"))

    def run_step():
        with writer.as_default():
            tf.summary.scalar("custom", 1.0)
        with tf.summary.record_if(True):
            tf.summary.scalar("always", 1.0)

    loops.Loop(run_step).run(steps=3, callbacks=[loops.TensorBoard(tmp_path)], verbose=0)
    assert read_summaries(tmp_path / "custom")["custom"].keys() == {0, 1, 2}
    assert read_summaries(tmp_path / "train")["always"].keys() == {0, 1, 2}


@pytest.mark.slow
def test_layer_of_trainer_writes_only_in_training(tmp_path):
    def log_inputs(x):
        tf.summary.scalar("input", tf.reduce_mean(x))
        return x

    trainer = loops.Trainer(layers.Sequential([log_inputs, layers.Dense(1)]), "mse")
    x = np.ones((4, 1))
    callbacks = [loops.TensorBoard(tmp_path, update_freq=1)]
    trainer.fit(x, x, 2, 2, validation_data=(2 * x, x), callbacks=callbacks, verbose=0)
    summaries = read_summaries(tmp_path / "train")
    (tag,) = summaries.keys() - {"epoch_loss"}  # it has the layer's name scope
    assert summaries[tag] == dict.fromkeys(range(4), 1)


def test_new_callback_does_not_retrace_step_without_summary(tmp_path):
    trace_counter = itertools.count()
    loop = loops.Loop(lambda: float(next(trace_counter)), jit_compile=False)
    for name in "ab":
        history = loop.run(steps=1, callbacks=[loops.TensorBoard(tmp_path / name)], verbose=0)
    assert history == {"loss": [0]}


def test_returned_image_is_omitted_from_history_with_warning(caplog):
    def run_step(x):
        return {"loss": x, "image": x, "flat": x[:, 0], "per_example": x[:, 0, :1]}

    history = loops.Loop(run_step, jit_compile=False).run(np.ones((3, 2, 2)), batch_size=2, verbose=0)
    assert history == {"loss": [1], "flat": [1], "per_example": [1]}
    image_message, flat_message = caplog.messages
    assert "'image' with shape (2, 2, 2). It is omitted" in image_message
    assert "'flat' with shape (2, 2). The history has the mean" in flat_message
