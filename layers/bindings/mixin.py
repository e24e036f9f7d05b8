"""The base of the mixins that `bind_layers` combines with a Keras class, which also sets `keras_module`."""

from typing import TYPE_CHECKING

__all__ = ["Mixin"]

if TYPE_CHECKING:
    from keras import Layer as Mixin
else:
    Mixin = object
