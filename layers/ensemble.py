"""The Ensemble layer, which averages several models."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from fusetape.kernels.types import Nest, TrainingFlag
from fusetape.layers.core import calling, masks
from fusetape.layers.core.layer import Layer
from fusetape.layers.introspection.tracking import LayerLike
from fusetape.layers.switch import validate_branches


class Ensemble(Layer):
    """Calls each member on the same input, and averages the outputs.

    Args:
        members: Layers, modules or functions whose outputs have the same structure and shapes.
        **kwargs: The arguments of `Layer`, such as `name` and `dtype`.

    Raises:
        ValueError: If `members` is empty.

    Example:
        >>> Ensemble([tf.negative, tf.square])(tf.constant([[3.0]])).numpy()
        array([[3.]], dtype=float32)
    """

    autocast = False
    passes_mask = False  # the members propagate the mask

    def __init__(self, members: Sequence[LayerLike], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.members = validate_branches(members, "members")
        first_member = self.members[0]
        if isinstance(first_member, Layer) and self._record.input_spec is None:
            self._record.input_spec = first_member._record.input_spec

    def call(self, x: Nest, training: TrainingFlag = False) -> Any:
        """Averages the outputs of the members.

        Args:
            x: The input of every member.
            training: The training flag for the members.

        Returns:
            The mean of each output, with the padding mask of the first member's output.
        """
        outputs = [calling.call_layer(member, x, training) for member in self.members]
        return tf.nest.map_structure(_compute_mean, *outputs)


def _compute_mean(*tensors: tf.Tensor) -> tf.Tensor:
    return masks.attach_mask(tf.add_n(tensors) / len(tensors), masks.get_mask(tensors[0]))
