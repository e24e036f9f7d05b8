"""The checkpoint files survive corruption, a full disk and a second process."""

import errno
import zipfile

import filelock
import numpy as np
import pytest
import tensorflow as tf

from fusetape import layers, loops


def run_epochs(directory, epochs):
    """Returns the history and the final value of a variable that depends on the order of all rows."""
    total = tf.Variable(0.0)
    loop = loops.Loop(lambda x: total.assign(total / 2 + x[0]), [total], seed=0, jit_compile=False)
    history = loop.run(np.arange(4.0), epochs, batch_size=1, checkpoint_dir=directory, verbose=0)
    return history, float(total)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_damaged_checkpoint_falls_back_to_previous_one(tmp_path):
    run_epochs(tmp_path, 1)
    run_epochs(tmp_path, 2)
    latest_path = max(tmp_path.glob("checkpoint-*"))
    content = bytearray(latest_path.read_bytes())
    content[content.index(b"1.bin") + len(b"1.bin")] ^= 1  # the first byte of that array
    latest_path.write_bytes(content)
    with pytest.warns(UserWarning, match="damaged.*Resuming from"):
        actual = run_epochs(tmp_path, 3)
    assert actual == run_epochs(None, 3)


def test_locked_directory_is_rejected_unmodified(tmp_path):
    run_epochs(tmp_path, 1)
    expected_files = read_files(tmp_path)
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(ValueError, match="Another process"):
        run_epochs(tmp_path, 2)
    assert read_files(tmp_path) == expected_files


def test_model_with_checkpoint_file_name_is_not_deleted(tmp_path):
    model = layers.Dense(1, input_shape=(1,))
    for name in ("checkpoint-1.fusetape", "checkpoint-000002.fusetape"):
        layers.save(model, tmp_path / name)
    model_files = read_files(tmp_path)
    for epochs in range(1, 5):
        run_epochs(tmp_path, epochs)
    assert read_files(tmp_path).items() > model_files.items()


def test_full_disk_leaves_existing_checkpoints_intact(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    run_epochs(tmp_path, 1)
    expected_files = read_files(tmp_path)
    monkeypatch.setattr(zipfile.ZipFile, "writestr", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        run_epochs(tmp_path, 2)
    assert read_files(tmp_path) == expected_files
