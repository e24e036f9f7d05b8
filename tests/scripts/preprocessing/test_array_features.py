"""New arrays must have the layout and the scale of training."""

import numpy as np
import pytest


@pytest.fixture
def images(rng):
    return rng.integers(256, size=(40, 6, 5, 3), dtype="uint8")


@pytest.fixture
def transform_array(prepare_training_file, transform_new_rows, tmp_path):
    """Returns a function that fits the preprocessing on one array, and returns the inputs for another."""

    def fit_and_transform(training_array, new_array):
        np.savez(tmp_path / "training.npz", x=training_array, y=np.arange(40) % 2)
        np.savez(tmp_path / "new.npz", x=new_array)
        return transform_new_rows(prepare_training_file(tmp_path / "training.npz"), tmp_path / "new.npz")

    return fit_and_transform


@pytest.mark.parametrize(
    ("modify_images", "message"),
    [
        (lambda x: x.transpose(0, 3, 1, 2), r"shape \(6, 5, 3\), but got rows of shape \(3, 6, 5\)"),
        (lambda x: x.transpose(0, 2, 1, 3), "but got rows of shape"),
        (lambda x: x.reshape(40, -1), "but got rows of shape"),
        (lambda x: x / 255, "reach about 25.*, but these reach 0.9"),
        (lambda x: x.astype("uint16") * 257, "but these reach 6"),
        (lambda x: x - 128.0, "never negative"),
    ],
    ids=["channels_first", "transposed", "flat", "unit_range", "uint16", "centered"],
)
def test_images_of_another_layout_or_scale_are_rejected(transform_array, images, modify_images, message):
    with pytest.raises(ValueError, match=message):
        transform_array(images, modify_images(images))


@pytest.mark.parametrize(
    "modify_images", [lambda x: x[:1] // 10, lambda x: x[..., None].astype(float)], ids=["dark", "extra_axis"]
)
def test_compatible_images_are_accepted(transform_array, images, modify_images):
    new_images = modify_images(images)
    inputs = transform_array(images, new_images)
    np.testing.assert_allclose(inputs.ravel() * 255, new_images.ravel(), atol=1e-4)


@pytest.mark.parametrize("factor", [255, 1 / 255])
def test_flat_rows_on_another_scale_are_rejected(transform_array, rng, factor):
    x = rng.uniform(size=(40, 64))
    with pytest.raises(ValueError, match="same scale"):
        transform_array(x, x * factor)
