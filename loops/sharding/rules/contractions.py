"""Matmuls and einsums. Splitting a contracted axis, as a weight's gradient does, gives a partial sum."""

from collections.abc import Hashable

from fusetape.kernels.graph.blocks import Node, Value
from fusetape.loops.sharding.signature import ShardingRule, Signature


def _label_matmul(node: Node) -> Signature:
    a_term = "...ki" if node.get_attr("transpose_a") or node.get_attr("adj_x") else "...ik"
    b_term = "...jk" if node.get_attr("transpose_b") or node.get_attr("adj_y") else "...kj"
    return _label_equation(node, f"{a_term},{b_term}->...ij")


def _label_einsum(node: Node) -> Signature:
    return _label_equation(node, node.get_attr("equation"))


def _label_equation(node: Node, equation: str) -> Signature:
    input_terms, output_term = equation.split("->")
    inputs = list(map(_label_term, input_terms.split(","), node.inputs))
    return Signature(inputs, [_label_term(output_term, node.outputs[0])], is_summed=True)


def _label_term(term: str, value: Value) -> list[Hashable]:
    """The axes of an ellipsis are broadcast, so their labels count from its end."""
    before, _, after = term.partition("...")
    return [*before, *range(len(before) + len(after) - value.shape.rank, 0), *after]


RULES: dict[str, ShardingRule] = {
    **dict.fromkeys(("BatchMatMulV2", "BatchMatMulV3", "MatMul"), _label_matmul),
    "Einsum": _label_einsum,
}
