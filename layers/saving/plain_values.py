"""Encodes nested containers of numbers, strings and arrays as JSON, with the arrays stored separately."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fusetape.kernels.types import Json
from fusetape.layers.saving import model_keys as keys
from fusetape.layers.saving.config import Decoder, Encoder


class _ArrayCollectingEncoder(Encoder):
    """Appends each array to `arrays`, and encodes it as a reference to its index."""

    def __init__(self) -> None:
        super().__init__()
        self.arrays: list[np.ndarray] = []

    def encode(self, value: object) -> Any:
        if not isinstance(value, np.ndarray):
            return super().encode(value)
        self.arrays.append(value)
        return {keys.TAG_PATH_REFERENCE: [len(self.arrays) - 1]}


def is_plain_value(value: object) -> bool:
    """Returns whether `pack_value` supports `value`."""
    if isinstance(value, Mapping):
        return is_plain_value([*value, *value.values()])
    if isinstance(value, list | tuple | set):
        return all(map(is_plain_value, value))
    if isinstance(value, tf.Tensor):
        return not tf.is_symbolic_tensor(value) and (value.dtype.is_numeric or value.dtype.is_bool)
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufV"
    return value is None or isinstance(value, bool | int | float | str)


def pack_value(value: object) -> tuple[Any, list[np.ndarray]]:
    """Returns `value` as JSON, and the arrays that the JSON references by index."""
    encoder = _ArrayCollectingEncoder()
    packed = encoder.encode(value)
    return packed, encoder.arrays


def unpack_value(packed: Json, arrays: Sequence[np.ndarray]) -> Any:
    """Returns the value that `pack_value` received, with copies of the arrays."""
    return Decoder(lambda path: arrays[path[0]].copy()).decode(packed)
