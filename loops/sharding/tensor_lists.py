"""Plans the ops on TensorLists, in which loops keep their sequences and the values for their gradients.

A list cannot be sent to another replica. So all lists that are derived from each other form a group with one
layout for its elements, and each tensor is converted to that layout before it enters a list.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.graph.blocks import Block, Node, Value
from fusetape.kernels.graph.subgraphs import LOOP_OPS
from fusetape.kernels.xla import private
from fusetape.loops.sharding import layouts
from fusetape.loops.sharding.layouts import REPLICATED, Layout, NodePlan, Sharded


class _ListOp(NamedTuple):
    """The indices of an op's operands. A stacked tensor has a leading axis over the elements."""

    tensor_input: int | None = None
    tensor_output: int | None = None
    shape_input: int | None = None
    is_stacked: bool = False


_LIST_OPS = {
    "AddN": _ListOp(),
    "EmptyTensorList": _ListOp(shape_input=0),
    "TensorListElementShape": _ListOp(),
    "TensorListFromTensor": _ListOp(tensor_input=0, shape_input=1, is_stacked=True),
    "TensorListGetItem": _ListOp(tensor_output=0, shape_input=2),
    "TensorListLength": _ListOp(),
    "TensorListPopBack": _ListOp(tensor_output=1, shape_input=1),
    "TensorListPushBack": _ListOp(tensor_input=1),
    "TensorListReserve": _ListOp(shape_input=0),
    "TensorListSetItem": _ListOp(tensor_input=2),
    "TensorListStack": _ListOp(tensor_output=0, shape_input=1, is_stacked=True),
    "ZerosLike": _ListOp(),
}


@dataclasses.dataclass(eq=False)
class _Group:
    """`element_shape` is None unless the elements may be sharded."""

    lists: list[Value]
    element_shape: tf.TensorShape | None = None
    layout: Sharded | None = None


class ListPlanner:
    """Holds the groups of one step. Each takes the layout of the first sharded tensor that enters it."""

    def __init__(self, block: Block) -> None:
        self._groups: dict[Value, _Group] = {}
        nodes = list(block.iter_nodes())
        for node in nodes:
            for values in _iter_related_values(node):
                self._join_groups([value for value in values if value.dtype == tf.variant])
        shapes: dict[_Group, list[tf.TensorShape]] = {group: [] for group in self._groups.values()}
        for value in (*block.inputs, *block.outputs):
            if value in self._groups:
                shapes[self._groups[value]].append(tf.TensorShape(None))
        for node in nodes:
            if group := self._find_group(node):
                shapes[group] += _get_element_shapes(node)
        for group, (first, *others) in ((group, found) for group, found in shapes.items() if found):
            if first.is_fully_defined() and all(shape == first for shape in others):
                group.element_shape = first

    def count_sharded_groups(self) -> int:
        """Returns the number of groups that have a layout so far."""
        return sum(group.layout is not None for group in set(self._groups.values()))

    def plan_node(self, node: Node, value_layouts: Mapping[Value, Layout]) -> NodePlan | None:
        """Returns the plan of an op on a list with sharded elements, and None for any other node."""
        group = self._find_group(node)
        if group is None or group.element_shape is None:
            return None
        list_op = _LIST_OPS[node.type]
        if group.layout is None and list_op.tensor_input is not None:
            layout = value_layouts.get(node.inputs[list_op.tensor_input])
            if isinstance(layout, Sharded) and layout.axis >= list_op.is_stacked:
                group.layout = layout._replace(axis=layout.axis - list_op.is_stacked)
        if group.layout is None:
            return None
        layout = group.layout._replace(axis=group.layout.axis + list_op.is_stacked)
        return NodePlan(
            [layout if index == list_op.tensor_input else REPLICATED for index in range(len(node.inputs))],
            [layout if index == list_op.tensor_output else REPLICATED for index in range(len(node.outputs))],
            functools.partial(_emit_list_op, node, group.element_shape, group.layout),
        )

    def _join_groups(self, lists: Sequence[Value]) -> None:
        groups = {self._groups.get(value) or _Group([value]) for value in lists}
        joined = _Group([value for group in groups for value in group.lists])
        self._groups.update(dict.fromkeys(joined.lists, joined))

    def _find_group(self, node: Node) -> _Group | None:
        if node.blocks:
            return None
        return next((self._groups[x] for x in (*node.inputs, *node.outputs) if x in self._groups), None)


def _iter_related_values(node: Node) -> Iterator[list[Value]]:
    if not node.blocks:
        yield [*node.inputs, *node.outputs]
        return
    for index, outer in enumerate(node.inputs):
        yield [outer, *(inner for _, inner in node.get_inner_inputs(index))]
    for index, outer in enumerate(node.outputs):
        if node.type in LOOP_OPS:
            yield [outer, node.inputs[index], node.blocks[1].outputs[index]]
        else:
            yield [outer, *(block.outputs[index] for block in node.blocks)]


def _get_element_shapes(node: Node) -> list[tf.TensorShape]:
    """Returns the shape of each element that `node` adds or reads. An unknown one prevents sharding."""
    list_op = _LIST_OPS.get(node.type)
    if list_op is None:
        return [tf.TensorShape(None)]
    if list_op.tensor_input is not None:
        tensor = node.inputs[list_op.tensor_input]
    elif list_op.tensor_output is not None:
        tensor = node.outputs[list_op.tensor_output]
    else:
        return []
    return [tensor.shape[list_op.is_stacked :] if layouts.is_distributable(tensor) else tf.TensorShape(None)]


def _emit_list_op(
    node: Node, element_shape: tf.TensorShape, layout: Sharded, inputs: Sequence[Tensor], replica_index: int
) -> Sequence[Tensor]:
    if node.type == "TensorListElementShape":
        return [tf.constant(element_shape.as_list(), node.outputs[0].dtype)]
    inputs = list(inputs)
    shape_input = _LIST_OPS[node.type].shape_input
    if shape_input is not None:
        local_shape = layouts.get_local_shape(element_shape, layout, replica_index)
        inputs[shape_input] = tf.constant(local_shape.as_list(), inputs[shape_input].dtype)
    return private.copy_op(node.op, inputs, node.op.name.rpartition("/")[2])
