import keras
import pytest
import tensorflow as tf

from fusetape import loops


def count_epochs_with_rising_value(monitor, metric=None):
    """Returns how many of four epochs run if the monitored value rises in each."""
    counter = tf.Variable(0.0)

    def run_step(x):
        value = counter.assign_add(1.0)
        if metric is None:
            return {monitor: value}
        metric.update_state([[1.0, 0.0]], tf.stack([[value, 100.0]]))
        return {}

    metrics = [] if metric is None else [metric]
    loop = loops.Loop(run_step, [counter], metrics=metrics, run_eagerly=True)
    history = loop.run([0.0], 4, callbacks=[loops.EarlyStopping(monitor, patience=1)], verbose=0)
    return len(history[monitor])


@pytest.mark.parametrize(
    ("monitor", "expected_epochs"), [("score_matching_loss", 2), ("mae", 2), ("accuracy", 4), ("auc", 4)]
)
def test_direction_is_inferred_from_the_name(monitor, expected_epochs):
    assert count_epochs_with_rising_value(monitor) == expected_epochs


def test_direction_of_the_metric_object_overrides_its_name():
    assert count_epochs_with_rising_value("error", keras.metrics.CosineSimilarity("error")) == 4


def test_unknown_direction_requires_mode():
    with pytest.raises(ValueError, match="whether a higher 'brier_score' is better. Pass mode"):
        count_epochs_with_rising_value("brier_score")


@pytest.mark.parametrize(("tie_break", "expected_best_epoch"), [(None, 2), ("loss", 4)])
def test_tie_break_selects_the_epoch_with_the_lowest_loss(tie_break, expected_best_epoch):
    epoch_index = tf.Variable(-1)
    accuracies = tf.constant([0.5, 0.8, 0.8, 0.8, 0.7, 0.8])
    losses = tf.constant([1.0, 5.0, 6.0, 3.0, 2.0, 4.0])

    def run_step(x):
        index = epoch_index.assign_add(1)
        return {"accuracy": tf.gather(accuracies, index), "loss": tf.gather(losses, index)}

    early_stopping = loops.EarlyStopping("accuracy", patience=9, tie_break=tie_break)
    loop = loops.Loop(run_step, [epoch_index], run_eagerly=True)
    loop.run([0.0], 6, callbacks=[early_stopping], verbose=0)
    assert early_stopping.best_epoch == expected_best_epoch


def test_stored_state_keys_are_stable():
    state, _ = loops.EarlyStopping().get_state()
    assert state.keys() == {"best", "best_epoch"}
    assert loops.EarlyStopping.checkpoint_key == "EarlyStopping"
