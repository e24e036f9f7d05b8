"""Selects the values of a user's step that can be reported as one number for each epoch."""

import logging
from collections.abc import Mapping

import tensorflow as tf

from fusetape.kernels.types import Nest
from fusetape.loops.engine.multi_step import BatchStep

logger = logging.getLogger(__name__)

# The rank of a batch of images without a channel axis, and of one image with it.
_MIN_IMAGE_RANK = 3


class ReportedValues:
    """Calls `step`, and warns once about each returned array that has several elements for each example.

    An array with the rank of an image is dropped. The loss is always kept, for the divergence check.
    """

    def __init__(self, step: BatchStep) -> None:
        self._step = step
        self._logged_names: set[str] = set()

    def __call__(self, batch: Nest) -> Mapping[str, tf.Tensor]:
        values = {}
        for name, value in self._step(batch).items():
            shape = tf.convert_to_tensor(value).shape
            if name == "loss" or shape.rank is None or shape[1:].num_elements() == 1:
                values[name] = value
            elif shape.rank < _MIN_IMAGE_RANK:
                values[name] = value
                self._warn_once(name, shape, "The history has the mean of all its elements")
            else:
                self._warn_once(name, shape, "It is omitted from the history")
        return values

    def _warn_once(self, name: str, shape: tf.TensorShape, consequence: str) -> None:
        if name in self._logged_names:
            return
        self._logged_names.add(name)
        logger.warning(
            "The step returns %r with shape %s. %s. Return a scalar, or log the array with "
            "tf.summary.image or tf.summary.histogram and a loops.TensorBoard callback.",
            name,
            shape,
            consequence,
        )
