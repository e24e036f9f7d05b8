"""The result of a sharding rule: which axes of an op's inputs and outputs correspond, as in an einsum."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.graph.blocks import Node, Value
from fusetape.kernels.graph.folding import get_constant
from fusetape.kernels.xla import private
from fusetape.loops.sharding import layouts
from fusetape.loops.sharding.layouts import PARTIAL, REPLICATED, Layout, NodePlan, Sharded

# One label for each leading axis of a tensor. An axis with the label None, or without one, is never split.
Labels = Sequence[Hashable]


class Signature(NamedTuple):
    """States that an op may run on corresponding slices of all the axes that have one label.

    An input without that label, or whose axis has a length of 1, is passed whole.

    Attributes:
        inputs: The labels of the leading inputs.
        outputs: The labels of each output.
        is_summed: Whether an output without the label is the sum of the slices' results. If False, every
            output must have the label.
        checks_values: Whether TensorFlow's kernel raises for some values of a sharded input. One replica must
            not raise alone, so the op is then split only if XLA compiles it.
        shape_input: The index of an input that holds the shape of the first output.
        emit: Replaces the op. It receives the local inputs, and the local shape of the first output.
    """

    inputs: Sequence[Labels]
    outputs: Sequence[Labels]
    is_summed: bool = False
    checks_values: bool = False
    shape_input: int | None = None
    emit: Callable[[Sequence[Tensor], list[int]], Sequence[Tensor]] | None = None


# Receives a node whose tensors have static shapes, and returns None if it is not sure.
ShardingRule = Callable[[Node], Signature | None]


def label_axes(value: Value, excluded_axes: Sequence[int] = ()) -> list[int | None]:
    """Labels each axis of `value` with its index, except `excluded_axes`."""
    return [None if axis in excluded_axes else axis for axis in range(value.shape.rank)]


def read_axes(axes: Value, rank: int) -> list[int] | None:
    """Returns the non-negative form of each of `axes`, or None unless they are constant and in range."""
    constant = get_constant(axes)
    if constant is None or not all(-rank <= axis < rank for axis in constant.flat):
        return None
    return [int(axis) % rank for axis in constant.flat]


def plan_split(node: Node, signature: Signature, input_index: int, layout: Sharded) -> NodePlan | None:
    """Returns the plan that keeps the input at `input_index` in `layout`, or None if there is none."""
    input_labels = [*signature.inputs, *[()] * (len(node.inputs) - len(signature.inputs))]
    label = dict(enumerate(input_labels[input_index])).get(layout.axis)
    if label is None or (signature.checks_values and not node.is_compiled):
        return None

    def find_layouts(values: list[Value], labels: Sequence[Labels], default: Layout | None) -> list[Layout]:
        """Leaves out each value that has no layout."""
        found = (_find_layout(*pair, label, layout, default) for pair in zip(values, labels, strict=True))
        return [result for result in found if result is not None]

    inputs = find_layouts(node.inputs, input_labels, REPLICATED)
    outputs = find_layouts(node.outputs, signature.outputs, PARTIAL if signature.is_summed else None)
    if len(inputs) < len(node.inputs) or len(outputs) < len(node.outputs):
        return None
    return NodePlan(inputs, outputs, functools.partial(_emit_split, node, signature, outputs[0]))


def _find_layout(
    value: Value, labels: Labels, label: Hashable, layout: Sharded, default: Layout | None
) -> Layout | None:
    """Returns `layout` on the axis of `value` that has `label`, or `default` if there is no such axis."""
    axes = [axis for axis, other in enumerate(labels) if other == label and value.shape[axis] != 1]
    if not axes and default is REPLICATED:
        return default
    if len(axes) > 1 or not layouts.is_distributable(value):
        return None
    return layout.move_to_axis(axes[0], value.shape[axes[0]]) if axes else default


def _emit_split(
    node: Node, signature: Signature, output_layout: Layout, inputs: Sequence[Tensor], replica_index: int
) -> Sequence[Tensor]:
    shape = layouts.get_local_shape(node.outputs[0].shape, output_layout, replica_index).as_list()
    if signature.emit is not None:
        return signature.emit(inputs, shape)
    inputs = list(inputs)
    if signature.shape_input is not None:
        inputs[signature.shape_input] = tf.constant(shape, inputs[signature.shape_input].dtype)
    return private.copy_op(node.op, inputs, node.op.name.rpartition("/")[2])
