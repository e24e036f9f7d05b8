"""Computes Keras's cross-entropy losses from logits, and checks that other outputs are probabilities."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels import logits, runtime_checks
from fusetape.kernels.ops.cross_entropy import chunked_cross_entropy, cross_entropy
from fusetape.kernels.xla.matmul_layouts import get_accumulation_dtype
from fusetape.kernels.xla.tracing import disable_autograph
from fusetape.layers.core.masks import attach_mask, get_mask
from fusetape.loops.trainer import targets

# From this many logits in a batch (128 MB), computing them in chunks is faster than storing them.
_CHUNKING_THRESHOLD = 2**25
_MIN_CHUNKED_CLASSES = 4096
# How far rounding can move a probability outside [0, 1], even in half precision.
_PROBABILITY_TOLERANCE = 0.01

_SPARSE_LOSS = "sparse_categorical_crossentropy"
_GENERALIZED_LOSS = "categorical_generalized_cross_entropy"
_SIGMOID_LOSSES = frozenset({"binary_crossentropy", "binary_focal_crossentropy"})
# The names of Keras's loss functions whose targets are class indices.
LABEL_LOSSES = frozenset({_SPARSE_LOSS, "sparse_categorical_focal_crossentropy", _GENERALIZED_LOSS})
# The names of Keras's loss functions that take probabilities.
CROSS_ENTROPY_LOSSES = frozenset(
    {*_SIGMOID_LOSSES, *LABEL_LOSSES, "categorical_crossentropy", "categorical_focal_crossentropy"}
)


@disable_autograph
class CrossEntropyFunction:
    """Replaces a Keras cross-entropy loss's `fn` for one call. The loss still masks, weights and reduces.

    Args:
        keras_function: One of the functions in `CROSS_ENTROPY_LOSSES`.
        allow_fused_kernel: Whether fusetape's kernel may replace Keras's sparse cross-entropy.

    Attributes:
        probabilities: After the call, the probabilities for the metrics, if the model's output is logits
            that the loss was not told about.
        predicted_classes: After the call, the argmax of the logits, if the fused kernel computed it.
    """

    def __init__(self, keras_function: Callable[..., Tensor], allow_fused_kernel: bool) -> None:
        self.probabilities: Tensor | None = None
        self.predicted_classes: Tensor | None = None
        self._keras_function = keras_function
        self._name = keras_function.__name__
        self._allow_fused_kernel = allow_fused_kernel and self._name == _SPARSE_LOSS

    def __call__(self, y: Tensor, output: Tensor, **options: Any) -> Tensor:
        attached_logits = logits.get_logits(output)
        if attached_logits is None and not options.get("from_logits"):
            if logits.get_affine_operands(output) is None:
                _assert_probabilities(output)
            else:  # the output of a Dense without an activation is logits, whatever `from_logits` says
                probabilities = self._compute_probabilities(output, options.get("axis", -1))
                self.probabilities = logits.attach_logits(probabilities, output)
                if self._name == _GENERALIZED_LOSS:  # has no `from_logits`
                    output = probabilities
                else:
                    options["from_logits"] = True
        if self._allow_fused_kernel and not options.get("label_smoothing"):
            ignore_class = options.get("ignore_class")
            if attached_logits is None and options.get("from_logits"):
                return self._call_fused_kernel(y, output, ignore_class)
            if attached_logits is not None and ignore_class is None and _is_softmax_to_keras(output):
                return self._call_fused_kernel(y, attached_logits, None)
        return self._keras_function(y, output, **options)

    def _compute_probabilities(self, output: Tensor, axis: int) -> Tensor:
        if self._name in _SIGMOID_LOSSES:
            return tf.sigmoid(output)
        return tf.nn.softmax(output, axis)

    def _call_fused_kernel(self, labels: Tensor, class_logits: Tensor, ignore_class: int | None) -> Tensor:
        """Returns the sparse cross-entropy. The kernel also finds the argmax, which accuracy reuses."""
        if labels.shape.rank == class_logits.shape.rank:
            labels = labels[..., 0]
        class_count = class_logits.shape[-1]
        affine_operands = logits.get_affine_operands(class_logits)
        if affine_operands is not None and _should_chunk(class_logits.shape):
            # An ignored label may be out of range. Its loss is masked below, so any class can replace it.
            valid_labels = tf.clip_by_value(tf.cast(labels, tf.int32), 0, class_count - 1)
            losses, self.predicted_classes = chunked_cross_entropy(affine_operands, valid_labels)
        else:
            class_logits = tf.cast(class_logits, get_accumulation_dtype(class_logits.dtype))
            losses, self.predicted_classes = cross_entropy(class_logits, labels)
        if ignore_class is None:
            return losses
        is_counted = tf.cast(labels, tf.float64) != ignore_class
        return attach_mask(tf.where(is_counted, losses, 0), is_counted)


def _should_chunk(logits_shape: tf.TensorShape) -> bool:
    logit_count = logits_shape.num_elements() or 0
    return logit_count >= _CHUNKING_THRESHOLD and logits_shape[-1] >= _MIN_CHUNKED_CLASSES


def _is_softmax_to_keras(output: Tensor) -> bool:
    """Returns whether Keras's own loss would also use the logits behind `output`."""
    return hasattr(output, "_keras_logits") or output.op.type == "Softmax"


def _assert_probabilities(output: Tensor) -> None:
    """Adds a runtime check. Keras would silently clip logits to [0, 1], and most would get no gradient."""
    # NaN passes this check, and is reported as divergence.
    is_valid = ~((output < -_PROBABILITY_TOLERANCE) | (output > 1 + _PROBABILITY_TOLERANCE))
    mask = get_mask(output)
    if mask is not None:
        is_valid |= tf.logical_not(targets.expand_to_rank(mask, output.shape.rank))
    remedy = (
        "as one. If its outputs are logits, pass a Keras loss with from_logits=True, or end the model in "
        "softmax or sigmoid."
    )
    runtime_checks.assert_all_valid(
        is_valid, ["The loss takes probabilities, but the model returned", output, remedy]
    )
