"""Runs convolutions and their gradients on the microkernel. XLA's CPU kernels are very slow inside a loop.

A Conv1D is traced as a Conv2D of height one, and a transposed convolution as the gradient of its images.
"""

from typing import NamedTuple

import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.graph.blocks import Node
from fusetape.kernels.native.builtin import convolution
from fusetape.kernels.native.builtin.window import Window
from fusetape.kernels.xla import hardware
from fusetape.loops.rewrites.graph_rewriter import RewriteContext, Rule, Tensors
from fusetape.loops.rewrites.optimizations.windows import can_run_natively, get_gradient_shape, read_window

_FORWARD_OPS = {"Conv2D", "Conv3D", "DepthwiseConv2dNative"}
_IMAGE_GRADIENT_OPS = {"Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput"}
_KERNEL_GRADIENT_OPS = {
    "Conv2DBackpropFilter",
    "Conv3DBackpropFilterV2",
    "DepthwiseConv2dNativeBackpropFilter",
}
_DEPTHWISE_OPS = {
    "DepthwiseConv2dNative",
    "DepthwiseConv2dNativeBackpropInput",
    "DepthwiseConv2dNativeBackpropFilter",
}


class _Geometry(NamedTuple):
    window: Window
    kernel_shape: list[int]  # of the op
    grouped_kernel_shape: list[int]  # (*window, channels of a group, filters)

    @property
    def repeat_count(self) -> int:
        """The copies of each channel. With a few filters for each, the vectors would be mostly empty."""
        *_, group_channel_count, filter_count = self.grouped_kernel_shape
        multiplier = filter_count // self.window.channel_count
        is_depthwise = group_channel_count == 1 and self.window.channel_count > 1
        return multiplier if is_depthwise and multiplier < hardware.get_vector_lane_count() else 1

    @property
    def repeated_window(self) -> Window:
        """The window over the repeated channels."""
        return self.window._replace(channel_count=self.window.channel_count * self.repeat_count)


def is_native(node: Node) -> bool:
    """Returns whether the rule rewrites `node`."""
    return _read_geometry(node) is not None


def _read_geometry(node: Node) -> _Geometry | None:
    """Returns None for shapes that are unknown or inconsistent, which TensorFlow's kernel then rejects."""
    image_shape = get_gradient_shape(node, 0) if node.type in _IMAGE_GRADIENT_OPS else node.inputs[0].shape
    kernel_shape = get_gradient_shape(node, 1) if node.type in _KERNEL_GRADIENT_OPS else node.inputs[1].shape
    if not kernel_shape.num_elements() or not can_run_natively(node):
        return None
    *window_size, group_channel_count, filter_count = kernel_shape
    window = read_window(node, image_shape, window_size)
    if window is None:
        return None
    if node.type in _DEPTHWISE_OPS:
        if group_channel_count != window.channel_count:
            return None
        filter_count *= group_channel_count
        group_channel_count = 1
    group_count, remainder = divmod(window.channel_count, group_channel_count)
    if remainder or filter_count % group_count:
        return None
    if node.type not in _FORWARD_OPS and node.inputs[2].shape != window.get_output_shape(filter_count):
        return None
    return _Geometry(window, kernel_shape.as_list(), [*window_size, group_channel_count, filter_count])


def _rewrite_convolution(context: RewriteContext) -> Tensors:
    geometry = _read_geometry(context.node)
    if geometry is None:
        return context.apply_next_rule()
    operands = [tf.cast(x, tf.float32) for x in context.inputs]
    if context.node.type in _IMAGE_GRADIENT_OPS:
        result = _emit_image_gradient(geometry, *operands[1:])
    elif context.node.type in _KERNEL_GRADIENT_OPS:
        result = _emit_kernel_gradient(geometry, operands[0], operands[2])
    else:
        result = _emit_convolution(geometry, *operands)
    return [tf.cast(result, context.op.outputs[0].dtype)]


def _emit_convolution(geometry: _Geometry, images: Tensor, kernel: Tensor) -> Tensor:
    kernel = tf.reshape(kernel, geometry.grouped_kernel_shape)
    return convolution.convolve(_repeat_channels(geometry, images), kernel, geometry.repeated_window)


def _emit_kernel_gradient(geometry: _Geometry, images: Tensor, upstream: Tensor) -> Tensor:
    gradient = convolution.compute_kernel_gradient(
        _repeat_channels(geometry, images), upstream, geometry.repeated_window, geometry.grouped_kernel_shape
    )
    return tf.reshape(gradient, geometry.kernel_shape)


def _emit_image_gradient(geometry: _Geometry, kernel: Tensor, upstream: Tensor) -> Tensor:
    kernel = tf.reshape(kernel, geometry.grouped_kernel_shape)
    gradient = convolution.compute_image_gradient(upstream, kernel, geometry.repeated_window)
    if geometry.repeat_count == 1:
        return gradient
    return tf.reduce_sum(tf.reshape(gradient, [*geometry.window.image_shape, geometry.repeat_count]), -1)


def _repeat_channels(geometry: _Geometry, images: Tensor) -> Tensor:
    if geometry.repeat_count == 1:
        return images
    return tf.reshape(tf.stack([images] * geometry.repeat_count, -1), geometry.repeated_window.image_shape)


RULE = Rule(_FORWARD_OPS | _IMAGE_GRADIENT_OPS | _KERNEL_GRADIENT_OPS, _rewrite_convolution)
