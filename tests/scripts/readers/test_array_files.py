"""Reading .npz files and directories of IDX files."""

import gzip
import struct

import numpy as np
import pytest


def write_idx(path, array):
    content = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
    if path.suffix == ".gz":
        content = gzip.compress(content)
    path.write_bytes(content)


def test_npz_and_idx_yield_the_same_data(prepare_training_file, tmp_path, rng):
    x = rng.integers(256, size=(40, 3, 3), dtype="uint8")
    y = np.arange(40, dtype="uint8") % 2
    one_hot = np.eye(2)[y]
    np.savez(
        tmp_path / "images.npz", X_train=x[:30], y_train=one_hot[:30], X_test=x[30:], y_test=one_hot[30:]
    )
    directory = tmp_path / "idx"
    directory.mkdir()
    write_idx(directory / "train-images-idx3-ubyte.gz", x[:30])
    write_idx(directory / "train-labels-idx1-ubyte.gz", y[:30])
    write_idx(directory / "t10k-images.idx3-ubyte", x[30:])
    write_idx(directory / "t10k-labels.idx1-ubyte", y[30:])
    idx_data = prepare_training_file(directory)
    npz_data = prepare_training_file(tmp_path / "images.npz")
    for field in ["inputs", "targets", "training_indices", "validation_indices", "test_indices"]:
        np.testing.assert_array_equal(idx_data._asdict()[field], npz_data._asdict()[field])
    np.testing.assert_allclose(idx_data.inputs, x / 255, rtol=1e-6)
    assert idx_data.test_indices.tolist() == list(range(30, 40))


def test_truncated_idx_file_is_rejected(prepare_training_file, tmp_path):
    path = tmp_path / "t10k-labels.idx1-ubyte"
    write_idx(path, np.zeros(10, "uint8"))
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="corrupt or truncated"):
        prepare_training_file(tmp_path)
