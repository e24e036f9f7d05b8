"""Calls a Keras loss or a custom loss function on one output, with targets that never broadcast."""

import contextlib
import functools
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels import logits
from fusetape.kernels.types import Nest
from fusetape.kernels.xla.matmul_layouts import get_accumulation_dtype
from fusetape.kernels.xla.tracing import convert_with_autograph
from fusetape.layers.core import keras_objects
from fusetape.layers.core.keras_objects import Identifier
from fusetape.layers.core.masks import get_mask
from fusetape.layers.introspection import tracking
from fusetape.layers.introspection.keras_versions import (
    LossFunctionWrapper,
    is_keras_builtin,
    is_keras_loss,
    reduce_weighted_values,
)
from fusetape.loops.trainer import targets
from fusetape.loops.trainer.cross_entropy_losses import (
    CROSS_ENTROPY_LOSSES,
    LABEL_LOSSES,
    CrossEntropyFunction,
)

# Histories and checkpoints store the name of a loss, as in "own_loss".
_UNNAMED_LOSS = "own"
_MEAN_REDUCTIONS = ("mean", "sum_over_batch_size", "auto")
# Keras's losses that combine the examples of a batch before the reduction.
_BATCH_LEVEL_LOSSES = ("dice", "tversky", "circle")
# Keras's losses whose targets are neither shaped like the output nor indices into it.
_UNCHECKED_LOSSES = ("ctc", "circle")


class MetricInputs(NamedTuple):
    """One output's batch, as its metrics receive it.

    Attributes:
        targets: The targets, aligned with the outputs.
        outputs: The outputs, as probabilities if the loss treated them as logits.
        mask: The Keras mask of the outputs, if any.
        predicted_classes: The argmax of the outputs, if the loss computed it.
    """

    targets: Any
    outputs: Any
    mask: Tensor | None = None
    predicted_classes: Tensor | None = None


class LossAdapter:
    """Wraps a loss that is given by name, as a Keras object, or as any `function(targets, outputs)`."""

    def __init__(self, loss: Identifier) -> None:
        if loss is None:
            raise TypeError(
                "`loss` must not be None. Pass a loss such as 'mse' or 'sparse_categorical_crossentropy'."
            )
        self.loss = keras_objects.resolve_identifier("loss", loss)
        if isinstance(loss, str):
            self.name = loss
        else:
            self.name = getattr(loss, "name", None) or getattr(loss, "__name__", _UNNAMED_LOSS)

    @property
    def is_keras_function(self) -> bool:
        """Whether Keras defines the underlying function, which then takes a single output."""
        return is_keras_builtin(self._function)

    @property
    def takes_labels(self) -> bool:
        """Whether the targets are class indices."""
        return self._builtin_name in LABEL_LOSSES and self._options.get("axis", -1) == -1

    @property
    def is_example_mean(self) -> bool:
        """Whether the loss is a mean over examples, so that without a mask the batch size has no effect."""
        return (
            self._is_builtin
            and self._reduction in _MEAN_REDUCTIONS
            and self._builtin_name not in _BATCH_LEVEL_LOSSES
            and self._options.get("ignore_class") is None
            and self._options.get("axis") != 0
        )

    def check_targets(self, path: str, y: np.ndarray, output: tf.TensorSpec) -> None:
        """Raises ValueError if the targets `y`, which the message calls `path`, do not match `output`."""
        name = self._builtin_name
        if not self._is_builtin or name in _UNCHECKED_LOSSES:
            return
        if self.takes_labels:
            targets.check_labels(name, path, y, output.shape, self._options.get("ignore_class"))
        elif name not in LABEL_LOSSES:
            are_probabilities = name in CROSS_ENTROPY_LOSSES
            targets.check_dense_targets(name, path, y, output.shape, are_probabilities)

    def __call__(self, y: Nest, outputs: Any, sample_weight: Tensor | None) -> tuple[Tensor, MetricInputs]:
        """Returns the loss of a batch, as its reduction gives it, and the inputs of its metrics."""
        cross_entropy = self._create_cross_entropy()
        if tf.nest.is_nested(outputs) or tf.nest.is_nested(y):
            return self._call_loss(y, outputs, sample_weight, cross_entropy), MetricInputs(y, outputs)
        outputs = logits.cast_output(outputs, get_accumulation_dtype(outputs.dtype))
        y = targets.align_targets(y, outputs, self.takes_labels)
        mask = get_mask(outputs)
        if self.is_keras_function and outputs.shape.rank == 1:  # Keras would treat it as a single example
            y = y[:, None]
            outputs = logits.reshape_output(outputs, lambda tensor: tensor[:, None])
        loss = self._call_loss(y, outputs, sample_weight, cross_entropy)
        if cross_entropy is None:
            return loss, MetricInputs(y, outputs, mask)
        if cross_entropy.probabilities is not None:
            outputs = cross_entropy.probabilities
        return loss, MetricInputs(y, outputs, mask, cross_entropy.predicted_classes)

    @property
    def _function(self) -> Any:
        """The function that the loss wraps, or else the loss itself."""
        if isinstance(self.loss, functools.partial) and not self.loss.args:
            return self.loss.func
        if is_keras_loss(self.loss):
            return getattr(self.loss, "fn", self.loss)
        return self.loss

    @property
    def _options(self) -> dict[str, Any]:
        """The keyword arguments that a Keras loss object or a partial passes to `_function`."""
        return dict(getattr(self.loss, "_fn_kwargs", None) or getattr(self.loss, "keywords", {}))

    @property
    def _reduction(self) -> str | None:
        return getattr(self.loss, "reduction", "mean")

    @property
    def _builtin_name(self) -> str:
        """The name of `_function` if Keras defines it, and otherwise the empty string."""
        if not self.is_keras_function:
            return ""
        return getattr(self._function, "__name__", "")

    @property
    def _is_builtin(self) -> bool:
        """Whether this is a function or class of Keras, and not a subclass, which may change the result."""
        is_subclass = is_keras_loss(self.loss) and not is_keras_builtin(type(self.loss))
        return bool(self._builtin_name) and not is_subclass

    def _create_cross_entropy(self) -> CrossEntropyFunction | None:
        if self._builtin_name not in CROSS_ENTROPY_LOSSES:
            return None
        allow_fused_kernel = self._is_builtin and self.takes_labels
        return CrossEntropyFunction(self._function, allow_fused_kernel)

    def _call_loss(
        self, y: Nest, outputs: Any, sample_weight: Tensor | None, cross_entropy: CrossEntropyFunction | None
    ) -> Tensor:
        if is_keras_loss(self.loss):
            return _call_keras_loss(self.loss, y, outputs, sample_weight, cross_entropy)
        if self._builtin_name:
            loss = LossFunctionWrapper(self._function, dtype=outputs.dtype.name, **self._options)
            return _call_keras_loss(loss, y, outputs, sample_weight, cross_entropy)
        return _call_custom_function(self.loss, y, outputs, sample_weight)


def _call_keras_loss(
    loss: Any, y: Nest, outputs: Any, sample_weight: Tensor | None, cross_entropy: CrossEntropyFunction | None
) -> Tensor:
    """Calls a Loss object of either Keras version, with `cross_entropy` in place of its function."""
    if isinstance(loss, keras.Loss) and tf.is_tensor(outputs):  # Keras's own cast would drop the logits
        outputs = logits.cast_output(outputs, tf.as_dtype(loss.dtype))
    with contextlib.ExitStack() as stack:
        if cross_entropy is not None:
            stack.enter_context(tracking.patch_attributes(loss, fn=cross_entropy))
        if (
            sample_weight is not None
            and tf.is_tensor(outputs)
            and sample_weight.shape.rank < outputs.shape.rank - 1
        ):
            # Only the rank of these values is used.
            values = convert_with_autograph(loss.call)(tf.cast(y, outputs.dtype), outputs)
            sample_weight = targets.expand_to_rank(sample_weight, values.shape.rank)
        if not is_keras_builtin(type(loss)):
            loss = convert_with_autograph(loss)
        return tf.convert_to_tensor(loss(y, outputs, sample_weight=sample_weight))


def _call_custom_function(function: Any, y: Nest, outputs: Any, sample_weight: Tensor | None) -> Tensor:
    """Calls and reduces a loss function. Unlike Keras's wrapper, this keeps integer labels as integers."""
    values = tf.convert_to_tensor(convert_with_autograph(function)(y, outputs))
    if sample_weight is not None and not values.shape.rank:
        raise ValueError(
            "With sample weights, the loss function must return a value for each example, but it returned "
            "a scalar. Remove its reduction over the batch."
        )
    mask = get_mask(outputs) if values.shape.rank else None
    sample_weight = targets.expand_to_rank(sample_weight, values.shape.rank)
    return reduce_weighted_values(values, sample_weight, mask, dtype=values.dtype.name)
