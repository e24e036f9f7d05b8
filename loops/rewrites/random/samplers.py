"""Stateless equivalents of the ops that sample candidate classes, as for `nce_loss`, and boxes to crop."""

import math

import tensorflow as tf
from tensorflow import Tensor

from fusetape.loops.rewrites.graph_rewriter import RewriteContext, Tensors

OPS = ("LogUniformCandidateSampler", "SampleDistortedBoundingBoxV2", "UniformCandidateSampler")
_BOX_ATTRIBUTES = ("aspect_ratio_range", "area_range", "max_attempts", "use_image_if_no_bounding_boxes")


def sample_stateless(context: RewriteContext, seed: Tensor) -> Tensors:
    """Returns the outputs of one of `OPS` for `seed`. These ops always run in a fallback stage."""
    if context.op.type == "SampleDistortedBoundingBoxV2":
        return _sample_bounding_box(context, seed)
    if context.get_attr("unique") and context.get_attr("num_sampled") > context.get_attr("range_max"):
        return context.apply_next_rule()  # TensorFlow's kernel reports the invalid attributes
    return _sample_candidates(context, seed)


def _sample_bounding_box(context: RewriteContext, seed: Tensor) -> Tensors:
    image_size, boxes, min_object_covered = context.inputs
    options = {name: context.get_attr(name) for name in _BOX_ATTRIBUTES}
    outputs = tf.image.stateless_sample_distorted_bounding_box(
        image_size, boxes, seed, min_object_covered, **options
    )
    return list(outputs)


def _sample_candidates(context: RewriteContext, seed: Tensor) -> Tensors:
    """Returns the sampled classes, and the expected counts of the true classes and of the sampled ones."""
    class_count = context.get_attr("range_max")
    sample_count = context.get_attr("num_sampled")
    is_uniform = context.op.type == "UniformCandidateSampler"

    def sample_classes(count: Tensor) -> Tensor:
        uniform = tf.random.stateless_uniform([count], seed, dtype=tf.float64)
        if is_uniform:
            return tf.cast(uniform * class_count, tf.int64) % class_count
        log_uniform = tf.math.expm1(uniform * math.log1p(class_count))
        return tf.cast(log_uniform, tf.int64) % class_count

    def has_too_few_unique(count: Tensor) -> Tensor:
        return tf.size(tf.unique(sample_classes(count)).y) < sample_count

    def compute_expected_counts(classes: Tensor, trial_count: Tensor) -> Tensor:
        classes = tf.cast(classes, tf.float64)
        if is_uniform:
            probability = tf.ones_like(classes) / class_count
        else:
            probability = tf.math.log1p(1 / (classes + 1)) / math.log1p(class_count)
        inclusion_probability = -tf.math.expm1(tf.cast(trial_count, tf.float64) * tf.math.log1p(-probability))
        counts = tf.where(trial_count == sample_count, probability * sample_count, inclusion_probability)
        return tf.cast(counts, tf.float32)

    trial_count = tf.constant(sample_count)
    if context.get_attr("unique"):  # double the number of trials until there are enough unique classes
        (max_trials,) = tf.while_loop(has_too_few_unique, lambda count: [2 * count], [2 * trial_count])
        unique_classes, unique_indices = tf.unique(sample_classes(max_trials))
        trial_count = tf.argmax(unique_indices == sample_count - 1, output_type=tf.int32) + 1
        sampled_classes = unique_classes[:sample_count]
    else:
        sampled_classes = sample_classes(sample_count)
    return [
        sampled_classes,
        compute_expected_counts(context.inputs[0], trial_count),
        compute_expected_counts(sampled_classes, trial_count),
    ]
