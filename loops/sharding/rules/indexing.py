"""Slices, gathers and their gradients."""

from collections.abc import Hashable

from fusetape.kernels.graph.blocks import Node, Value
from fusetape.kernels.graph.conditions import get_constant_entry
from fusetape.loops.sharding.signature import ShardingRule, Signature, label_axes, read_axes


def _label_window(node: Node) -> Signature:
    """A window that is as long as its operand along an axis can only start at 0 there."""
    is_update = node.type == "XlaDynamicUpdateSlice"
    x = node.inputs[0]
    window = node.inputs[1] if is_update else node.outputs[0]
    labels = label_axes(x, [axis for axis in range(x.shape.rank) if x.shape[axis] != window.shape[axis]])
    if is_update:
        return Signature([labels, labels], [labels])
    return Signature([labels], [labels], shape_input=2)


def _label_strided_slice(node: Node) -> Signature | None:
    is_gradient = node.type == "StridedSliceGrad"
    x = node.outputs[0] if is_gradient else node.inputs[0]
    labels = _label_sliced_axes(node, x)
    if labels is None:
        return None
    if is_gradient:
        return Signature([(), (), (), (), labels], [label_axes(x)], shape_input=0)
    return Signature([label_axes(x)], [labels])


def _label_sliced_axes(node: Node, x: Value) -> list[int | None] | None:
    """Returns for each axis of a strided slice of `x` the axis of `x` that it contains whole, or None."""
    entries = range(node.inputs[1].shape[0])

    def has_flag(name: str, entry: int) -> bool:
        return bool(node.get_attr(f"{name}_mask") >> entry & 1)

    indexing_count = sum(
        not (has_flag("ellipsis", entry) or has_flag("new_axis", entry)) for entry in entries
    )
    labels: list[int | None] = []
    axis = 0
    for entry in entries:
        if has_flag("ellipsis", entry):
            labels += range(axis, axis + x.shape.rank - indexing_count)
            axis += x.shape.rank - indexing_count
        elif has_flag("new_axis", entry):
            labels.append(None)
        elif has_flag("shrink_axis", entry):
            axis += 1
        else:
            begin, end, stride = (get_constant_entry(bound, entry) for bound in node.inputs[1:4])
            has_start = has_flag("begin", entry) or begin == 0
            has_end = has_flag("end", entry) or (end is not None and end >= x.shape[axis])
            labels.append(axis if has_start and has_end and stride == 1 else None)
            axis += 1
    labels += range(axis, x.shape.rank)
    sliced = node.outputs[0] if x is node.inputs[0] else node.inputs[4]
    return labels if len(labels) == sliced.shape.rank else None


def _label_gather(node: Node) -> Signature | None:
    table, indices, axis_value = node.inputs
    axes = read_axes(axis_value, table.shape.rank)
    batch_rank = node.get_attr("batch_dims")
    if axes is None or batch_rank < 0:
        return None
    table_labels = label_axes(table, axes)
    own_labels = [f"index {axis}" for axis in range(batch_rank, indices.shape.rank)]
    index_labels: list[Hashable] = [*table_labels[:batch_rank], *own_labels]
    output_labels = [*table_labels[: axes[0]], *own_labels, *table_labels[axes[0] + 1 :]]
    return Signature([table_labels, index_labels], [output_labels], checks_values=True)


def _label_lookup(node: Node) -> Signature | None:
    """For a gather from a table or variable that every replica holds whole."""
    if node.get_attr("batch_dims"):
        return None
    has_coordinates = node.type == "GatherNd"
    labels = range(node.inputs[1].shape.rank - has_coordinates)
    return Signature([(), labels], [labels], checks_values=True)


def _label_segment_sum(node: Node) -> Signature | None:
    """A sparse gradient stays sparse: its rows are gathered if they are fewer than those of the table."""
    values, segment_ids, _ = node.inputs
    if values.shape.num_elements() < node.outputs[0].shape.num_elements():
        return None
    labels = label_axes(segment_ids)
    return Signature([labels, labels], [()], is_summed=True, checks_values=True)


RULES: dict[str, ShardingRule] = {
    **dict.fromkeys(("Slice", "XlaDynamicSlice", "XlaDynamicUpdateSlice"), _label_window),
    **dict.fromkeys(("StridedSlice", "StridedSliceGrad"), _label_strided_slice),
    **dict.fromkeys(("GatherNd", "ResourceGather"), _label_lookup),
    "GatherV2": _label_gather,
    "UnsortedSegmentSum": _label_segment_sum,
}
