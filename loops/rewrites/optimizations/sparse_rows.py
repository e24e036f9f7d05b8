"""Restricts an optimizer's arithmetic on a whole embedding table to the rows of the sparse gradient."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.xla import private
from fusetape.loops.rewrites.graph_rewriter import RewriteContext, Rule, Tensors, is_static_float

ELEMENTWISE_OPS = frozenset(
    """Abs AddN AddV2 Cast DivNoNan Greater GreaterEqual IsFinite Less LessEqual Maximum Minimum
    Mul Neg Pow RealDiv Rsqrt SelectV2 Sign Sqrt Square Sub""".split()  # noqa: SIM905
)
_MAX_DEPTH = 8
_MIN_ROWS_PER_INDEX = 4  # with fewer table rows for each index, an access counts as dense
# Each op is linear if this many of its inputs are tables, and the others are scalars.
_LINEAR_TABLE_COUNTS = {"AddV2": 2, "Mul": 1, "Sub": 2}

# Creates its ops only when called, so a rule that does not apply leaves the graph unchanged.
_LazyTensor = Callable[[], Tensor]


class _SparseTerm(NamedTuple):
    """A table that is zero except for the values in the rows at `indices`."""

    indices: Tensor
    compute_values: _LazyTensor


def _hoist_gather(context: RewriteContext) -> Tensors:
    """Rewrites `gather(f(table), indices)` as `f(gather(table, indices))` for an elementwise `f`."""
    table, indices, axis = context.inputs
    if not is_static_float(table) or not _is_sparse_access(indices, table):
        return context.apply_next_rule()
    if tf.get_static_value(axis) != 0 or context.get_attr("batch_dims"):
        return context.apply_next_rule()
    if not _is_elementwise_in_variables(table, _MAX_DEPTH):
        return context.apply_next_rule()
    return [_compute_on_rows(table, indices)]


def _compute_on_rows(x: Tensor, indices: Tensor) -> Tensor:
    """Recomputes the elementwise expression `x` from the rows at `indices` of its variables."""
    if not x.shape.rank:
        return x
    if x.op.type == "ReadVariableOp":
        return tf.gather(x, indices)
    operands = [_compute_on_rows(operand, indices) for operand in x.op.inputs]
    return private.copy_op(x.op, operands)[0]


def _is_elementwise_in_variables(x: Tensor, max_depth: int) -> bool:
    """Returns whether `x` is an elementwise function of scalars and of variables with the shape of `x`."""
    if not tf.is_symbolic_tensor(x):  # a constant captured from outside the step
        return False
    if x.op.type == "ReadVariableOp":
        return True
    if x.op.type not in ELEMENTWISE_OPS or max_depth == 0:
        return False
    tables = [operand for operand in x.op.inputs if operand.shape.rank != 0]
    return all(
        table.shape == x.shape and _is_elementwise_in_variables(table, max_depth - 1) for table in tables
    )


def _split_assignment(context: RewriteContext) -> Tensors:
    """Assigns the dense term of a value to the variable, and then scatters the sparse terms.

    For a sparse g, Adam's m += (g − m)·c would otherwise allocate a dense table that is mostly zeros.
    """
    handle, value = context.inputs
    compute_dense_term, sparse_terms = _split_terms(value, _MAX_DEPTH)
    if compute_dense_term is None or not sparse_terms:
        return context.apply_next_rule()
    private.copy_op(context.op, [handle, compute_dense_term()])
    sign = -1 if context.op.type == "AssignSubVariableOp" else 1
    for term in sparse_terms:  # XLA skips a negative index, as the segment sum does
        updates = sign * term.compute_values()
        tf.raw_ops.ResourceScatterAdd(resource=handle, indices=term.indices, updates=updates)
    return []


def _split_terms(x: Tensor, max_depth: int) -> tuple[_LazyTensor | None, list[_SparseTerm]]:
    """Returns the dense term of the table `x`, or None if it has none, and its sparse terms."""
    if not tf.is_symbolic_tensor(x):
        return lambda: x, []
    if is_sparse_segment_sum(x):
        values, segment_ids, _ = x.op.inputs
        indices = tf.cast(segment_ids, tf.int64)
        return None, [_SparseTerm(indices, lambda: sum_at_last_occurrence(values, indices, x.shape[0]))]
    tables = [operand for operand in x.op.inputs if operand.shape.rank != 0]
    is_linear = _LINEAR_TABLE_COUNTS.get(x.op.type) == len(tables)
    if not (max_depth and is_linear and all(table.shape == x.shape for table in tables)):
        return lambda: x, []

    dense_terms: list[_LazyTensor] = []
    sparse_terms: list[_SparseTerm] = []
    for table, coefficient in zip(tables, _get_coefficients(x.op), strict=True):
        dense_term, table_sparse_terms = _split_terms(table, max_depth - 1)
        if dense_term is not None:
            dense_terms.append(_scale_lazily(dense_term, coefficient))
        for term in table_sparse_terms:
            sparse_terms.append(_SparseTerm(term.indices, _scale_lazily(term.compute_values, coefficient)))
    if not dense_terms:
        return None, sparse_terms
    return lambda: tf.add_n([compute_term() for compute_term in dense_terms]), sparse_terms


def _get_coefficients(op: tf.Operation) -> list[Tensor | int]:
    """Returns the coefficient of each table among the inputs of a linear op."""
    if op.type == "Mul":
        return [operand for operand in op.inputs if operand.shape.rank == 0]
    return [1, -1] if op.type == "Sub" else [1, 1]


def _scale_lazily(compute_tensor: _LazyTensor, coefficient: Tensor | int) -> _LazyTensor:
    return lambda: compute_tensor() * coefficient


def sum_at_last_occurrence(values: Tensor, indices: Tensor, row_count: int | Tensor) -> Tensor:
    """Returns `values` with the sum for each repeated index at its last occurrence, and zeros at the others.

    Added to a large table entry one at a time, small values would be lost to rounding.

    Args:
        values: One row for each index.
        indices: A vector of row indices. The values for a negative index are dropped.
        row_count: The number of rows in the table.
    """
    return compact_rows(values, indices, row_count)[1][1:]


def compact_rows(values: Tensor, indices: Tensor, row_count: int | Tensor) -> tuple[Tensor, Tensor]:
    """Returns `row_indices` and `rows`, for which `tf.gather(rows, row_indices)` is the table of sums.

    `rows` is a row of zeros, followed by the result of `sum_at_last_occurrence` for the same arguments.
    """
    index_count = indices.shape[0]
    positions = tf.range(1, index_count + 1, dtype=tf.int64)
    row_indices = tf.tensor_scatter_nd_max(tf.zeros([row_count], tf.int64), indices[:, None], positions)
    segment_ids = tf.where(indices < 0, tf.constant(-1, tf.int64), tf.gather(row_indices, indices))
    return row_indices, tf.math.unsorted_segment_sum(values, segment_ids, index_count + 1)


def is_sparse_segment_sum(x: Tensor) -> bool:
    """Returns whether `x` is a sparse gradient that has been converted to a table, with few nonzero rows."""
    if x.op.type != "UnsortedSegmentSum" or not is_static_float(x):
        return False
    segment_ids = x.op.inputs[1]
    return segment_ids.shape.rank == 1 and _is_sparse_access(segment_ids, x)


def _is_sparse_access(indices: Tensor, table: Tensor) -> bool:
    index_count = indices.shape.num_elements() or 0
    return bool(0 < _MIN_ROWS_PER_INDEX * index_count <= table.shape[0])


RULES = [
    Rule({"GatherV2"}, _hoist_gather),
    Rule({"AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"}, _split_assignment),
]
