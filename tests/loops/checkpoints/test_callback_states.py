"""Resuming never drops a callback's state, or starts a stateful callback without one, silently."""

import keras
import numpy as np
import pytest

from fusetape import loops
from fusetape.loops.checkpoints.callback_states import get_checkpoint_key
from fusetape.loops.keras import fit

X = np.ones((2, 1), "float32")


class EpochCounter:
    def __init__(self):
        self.count = 0

    def __call__(self, report):
        self.count += 1

    def get_state(self):
        return self.count, []

    def set_state(self, state, arrays):
        self.count = state


class RenamedCounter(EpochCounter):
    pass


class RenamedCounterWithKey(EpochCounter):
    checkpoint_key = "EpochCounter"


class KerasEpochCounter(keras.callbacks.Callback):
    count = 0

    def on_epoch_end(self, epoch, logs=None):
        self.count += 1


def run_epochs(directory, epochs, callbacks):
    loop = loops.Loop(lambda x: x, jit_compile=False)
    return loop.run(X, epochs, callbacks=callbacks, checkpoint_dir=directory, verbose=0)


def fit_keras_model(directory, epochs, callbacks):
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=False)
    return fit(model, X, X, epochs=epochs, callbacks=callbacks, checkpoint_dir=directory, verbose=0)


def test_resume_rejects_renamed_callback(tmp_path):
    run_epochs(tmp_path, 1, [EpochCounter()])
    with pytest.raises(ValueError, match="callback 'EpochCounter 0', but `callbacks` has 'RenamedCounter 0'"):
        run_epochs(tmp_path, 2, [RenamedCounter()])


def test_resume_logs_added_and_removed_callbacks(tmp_path, caplog):
    run_epochs(tmp_path, 1, [EpochCounter()])
    counters = [EpochCounter(), EpochCounter()]
    run_epochs(tmp_path, 2, counters)
    assert [counter.count for counter in counters] == [2, 1]
    assert "'EpochCounter 1' is new" in caplog.text
    assert len(run_epochs(tmp_path, 3, [])["loss"]) == 3
    assert "without its callback 'EpochCounter 0'" in caplog.text


def test_checkpoint_key_keeps_state_of_renamed_class(tmp_path):
    run_epochs(tmp_path, 2, [EpochCounter()])
    counter = RenamedCounterWithKey()
    run_epochs(tmp_path, 3, [counter, lambda report: None])
    assert counter.count == 3


def test_subclass_does_not_inherit_checkpoint_key():
    class Subclass(RenamedCounterWithKey):
        pass

    assert get_checkpoint_key(Subclass()) == "Subclass"


def test_keras_resume_accepts_added_and_removed_loggers(tmp_path):
    directory = tmp_path / "run"
    model_checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / "best.keras", "loss", save_best_only=True)
    fit_keras_model(directory, 1, [model_checkpoint, keras.callbacks.TerminateOnNaN()])
    history = fit_keras_model(directory, 2, [keras.callbacks.LambdaCallback()])
    assert len(history.history["loss"]) == 2


@pytest.mark.slow
def test_keras_resume_rejects_replaced_callback(tmp_path):
    fit_keras_model(tmp_path, 1, [KerasEpochCounter()])
    with pytest.raises(ValueError, match="has the state of the callback 'KerasEpochCounter 0'"):
        fit_keras_model(tmp_path, 2, [keras.callbacks.EarlyStopping("loss")])
