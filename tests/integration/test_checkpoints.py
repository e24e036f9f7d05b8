"""Runs that resume in another process."""

import signal
import subprocess
import sys
import time

import numpy as np

from fusetape import layers, loops

X = np.sin(np.arange(600.0)).reshape(100, 6)
Y = X[:, :3].argmax(1)


def train_model(directory, epochs, **options):
    model = layers.Sequential([layers.Dense(4, "tanh"), layers.Dropout(0.2), layers.Dense(3, "softmax")])
    trainer = loops.Trainer(model, "sparse_categorical_crossentropy", "adam", ["accuracy"], seed=0)
    history = trainer.fit(X, Y, epochs=epochs, batch_size=10, checkpoint_dir=directory, **options)
    return history, model.get_weights()


def test_resume_accepts_changed_setting_that_step_never_reads(run_python):
    code = """
        import os, keras, numpy as np
        from fusetape import layers, loops

        config = {"epochs": int(os.environ["EPOCHS"]), "slope": 0.1}
        stack = [layers.Dense(4), lambda x: x * config["slope"], keras.layers.LSTM(2, dropout=0.1)]
        trainer = loops.Trainer(layers.Sequential(stack), "mse", jit_compile=False)
        trainer.fit(np.ones((4, 3, 2)), np.ones((4, 2)), config["epochs"], checkpoint_dir="run")
    """
    run_python(code, EPOCHS="1")
    assert "resumes in epoch 2" in run_python(code, EPOCHS="2").stderr


def test_run_resumed_after_sigkill_and_sigterm_is_bit_identical(tmp_path):
    epochs = 6000
    # The callback limits each compiled call to one epoch, so that the run outlasts its first checkpoint.
    call = f"['train_model']({str(tmp_path)!r}, {epochs}, callbacks=[id])"
    code = f"import runpy; runpy.run_path({__file__!r}){call}"
    expected_statuses = {signal.SIGKILL: -signal.SIGKILL, signal.SIGTERM: 128 + signal.SIGTERM}
    for signal_number, expected_status in expected_statuses.items():
        previous_paths = set(tmp_path.glob("checkpoint-*"))
        with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.DEVNULL) as process:
            while process.poll() is None and set(tmp_path.glob("checkpoint-*")) <= previous_paths:
                time.sleep(0.01)
            process.send_signal(signal_number)
        assert process.returncode == expected_status
    np.testing.assert_equal(train_model(tmp_path, epochs), train_model(None, epochs))
