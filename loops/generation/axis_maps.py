"""For each op that can process the positions independently, where the axes of its inputs go.

An axis map has one entry for each axis of an input: the axis of the outputs whose index i depends only on
index i of that axis, or None if there is none. An op that is not listed here prevents caching.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from fusetape.kernels.graph.blocks import Node
from fusetape.loops.generation.values import Operand, create_op_error, get_constant

AxisMap = list[int | None]


class Signature(NamedTuple):
    """An op, with the static shape of each of its inputs. That of a variable is the shape of its value."""

    node: Node
    inputs: Sequence[Operand]
    shapes: Sequence[Sequence[int]]

    def get_rank(self, index: int) -> int:
        """Returns the rank of the input at `index`."""
        return len(self.shapes[index])

    def get_constant(self, index: int) -> np.ndarray:
        """Returns the elements of the input at `index`, which must be a constant."""
        return get_constant(self.node, self.inputs[index])

    def get_axes(self, index: int, rank: int) -> list[int]:
        """Returns the input at `index` as nonnegative axes of a tensor of `rank`."""
        return [int(axis) % rank for axis in np.ravel(self.get_constant(index))]


def get_axis_maps(signature: Signature) -> list[AxisMap]:
    """Returns the axis map of each input.

    Raises:
        UncacheableError: The op is unknown, or one of its axes is not a constant.
    """
    node = signature.node
    if node.type not in _MAP_FUNCTIONS:
        raise create_op_error(node)
    maps = _MAP_FUNCTIONS[node.type](signature)
    return maps + [[None] * len(shape) for shape in signature.shapes[len(maps) :]]


def _match_labels(labels: Sequence[Hashable], output_labels: Sequence[Hashable]) -> AxisMap:
    return [
        output_labels.index(label) if labels.count(label) == output_labels.count(label) == 1 else None
        for label in labels
    ]


def _keep_axes(rank: int, mixed_axes: Sequence[int] = ()) -> AxisMap:
    return [None if axis in mixed_axes else axis for axis in range(rank)]


def _remove_axes(rank: int, removed_axes: Sequence[int]) -> AxisMap:
    return _match_labels(range(rank), [axis for axis in range(rank) if axis not in removed_axes])


def _insert_axis(rank: int, new_axis: int) -> AxisMap:
    return [axis + (axis >= new_axis % (rank + 1)) for axis in range(rank)]


def _map_broadcast(signature: Signature) -> list[AxisMap]:
    if signature.node.get_attr("data_format", "NHWC") != "NHWC":
        raise create_op_error(signature.node)
    rank = max(map(len, signature.shapes))
    return [list(range(rank - len(shape), rank)) for shape in signature.shapes]


def _map_reduction(signature: Signature) -> list[AxisMap]:
    rank = signature.get_rank(0)
    map_axes = _keep_axes if signature.node.get_attr("keep_dims") else _remove_axes
    return [map_axes(rank, signature.get_axes(1, rank))]


def _map_scan(signature: Signature) -> list[AxisMap]:
    """For an op that preserves the rank, and mixes the axes in its last input."""
    rank = signature.get_rank(0)
    return [_keep_axes(rank, signature.get_axes(-1, rank))]


def _map_last_axis_op(signature: Signature) -> list[AxisMap]:
    rank = signature.get_rank(0)
    return [_keep_axes(rank, [rank - 1])]


def _map_matmul(signature: Signature) -> list[AxisMap]:
    node = signature.node
    a_labels = "ki" if node.get_attr("transpose_a") or node.get_attr("adj_x") else "ik"
    b_labels = "jk" if node.get_attr("transpose_b") or node.get_attr("adj_y") else "kj"
    return _map_einsum(signature, f"...{a_labels},...{b_labels}->...ij")


def _map_einsum(signature: Signature, equation: str | None = None) -> list[AxisMap]:
    *terms, output_term = (equation or signature.node.get_attr("equation")).replace("->", ",").split(",")
    output_labels = _expand_ellipsis(output_term, signature.node.outputs[0].shape.rank)
    pairs = zip(terms, signature.shapes, strict=True)
    return [_match_labels(_expand_ellipsis(term, len(shape)), output_labels) for term, shape in pairs]


def _expand_ellipsis(term: str, rank: int) -> list[Hashable]:
    """Returns the labels of an einsum's term. Those of "..." are ..., -2, -1, so that they broadcast."""
    prefix, _, suffix = term.partition("...")
    return [*prefix, *range(len(prefix) + len(suffix) - rank, 0), *suffix]


def _map_transpose(signature: Signature) -> list[AxisMap]:
    rank = signature.get_rank(0)
    return [_match_labels(range(rank), signature.get_axes(1, rank))]


def _map_expand_dims(signature: Signature) -> list[AxisMap]:
    return [_insert_axis(signature.get_rank(0), signature.get_constant(1).item())]


def _map_squeeze(signature: Signature) -> list[AxisMap]:
    rank = signature.get_rank(0)
    axes = signature.node.get_attr("squeeze_dims") or range(rank)  # the default depends on the length
    return [_remove_axes(rank, [axis % rank for axis in axes])]


def _map_pack(signature: Signature) -> list[AxisMap]:
    return [_insert_axis(len(shape), signature.node.get_attr("axis")) for shape in signature.shapes]


def _map_one_hot(signature: Signature) -> list[AxisMap]:
    return _map_pack(signature)[:1]


def _map_unpack(signature: Signature) -> list[AxisMap]:
    rank = signature.get_rank(0)
    return [_remove_axes(rank, [signature.node.get_attr("axis") % rank])]


def _map_concat(signature: Signature) -> list[AxisMap]:
    return _map_scan(signature) * (len(signature.inputs) - 1)


def _map_split(signature: Signature) -> list[AxisMap]:
    rank = signature.get_rank(1)
    return [[], _keep_axes(rank, signature.get_axes(0, rank))]


def _map_pad(signature: Signature) -> list[AxisMap]:
    return [_keep_axes(signature.get_rank(0), np.flatnonzero(signature.get_constant(1).any(1)).tolist())]


def _map_tile(signature: Signature) -> list[AxisMap]:
    return [_keep_axes(signature.get_rank(0), np.flatnonzero(signature.get_constant(1) != 1).tolist())]


def _map_gather(signature: Signature) -> list[AxisMap]:
    rank = signature.get_rank(0)
    index_rank = signature.get_rank(1)
    batch_rank = signature.node.get_attr("batch_dims")
    if batch_rank < 0:
        batch_rank += index_rank
    axis = batch_rank if signature.node.type == "ResourceGather" else signature.get_axes(2, rank)[0]
    new_labels = list(range(rank, rank + index_rank - batch_rank))
    output_labels = [*range(axis), *new_labels, *range(axis + 1, rank)]
    index_labels = [*range(batch_rank), *new_labels]
    return [_match_labels(range(rank), output_labels), _match_labels(index_labels, output_labels)]


_FUNCTIONS_BY_OPS: dict[str, Callable[[Signature], list[AxisMap]]] = {
    """Abs Acos Acosh Add AddN AddV2 Asin Asinh Atan Atan2 Atanh BiasAdd BitwiseAnd BitwiseOr BitwiseXor Cast
    Ceil ClipByValue Cos Cosh DivNoNan Elu EnsureShape Equal Erf Erfc Exp Expm1 Floor FloorDiv FloorMod
    Greater GreaterEqual IsFinite IsInf IsNan LeakyRelu Less LessEqual Log Log1p LogicalAnd LogicalNot
    LogicalOr Maximum Minimum Mul MulNoNan Neg NotEqual OnesLike Pow PreventGradient RealDiv Reciprocal Relu
    Relu6 Round Rsqrt SelectV2 Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Square SquaredDifference
    StopGradient Sub Tan Tanh Xdivy Xlog1py Xlogy ZerosLike""": _map_broadcast,
    "All Any ArgMax ArgMin Max Mean Min Prod Sum": _map_reduction,
    "Cumprod Cumsum ReverseV2 Roll SplitV": _map_scan,
    "LogSoftmax Softmax TopKV2": _map_last_axis_op,
    "BatchMatMulV2 BatchMatMulV3 MatMul": _map_matmul,
    "Einsum": _map_einsum,
    "Transpose": _map_transpose,
    "ExpandDims": _map_expand_dims,
    "Squeeze": _map_squeeze,
    "Pack": _map_pack,
    "OneHot": _map_one_hot,
    "Unpack": _map_unpack,
    "ConcatV2": _map_concat,
    "Split": _map_split,
    "Pad PadV2": _map_pad,
    "Tile": _map_tile,
    "GatherV2 ResourceGather": _map_gather,
}
_MAP_FUNCTIONS = {op: function for ops, function in _FUNCTIONS_BY_OPS.items() for op in ops.split()}
