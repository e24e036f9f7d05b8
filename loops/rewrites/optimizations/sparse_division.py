"""Removes the branch with dynamic shapes from Keras 3's division of a sparse gradient by a dense table.

Keras searches the whole divisor for a zero or a NaN, and takes that branch if it finds one. The divisor of
Adagrad and RMSprop is √(v + ε), where v accumulates squares. It contains neither, except in rows that have
already received a NaN gradient.
"""

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.graph.subgraphs import skip_identities

_MAX_DEPTH = 8
# The output of each op is non-negative if this many leading inputs are.
_SIGN_OPERAND_COUNTS = {"AddV2": 2, "Mul": 2, "UnsortedSegmentSum": 1}


def get_static_predicate(predicate: Tensor) -> object:
    """Returns the value of the predicate of a conditional if it is known at trace time, and else None."""
    divisor = _find_searched_divisor(predicate)
    if divisor is not None and _is_positive_root(divisor):
        return False
    return tf.get_static_value(predicate)


def _find_searched_divisor(predicate: Tensor) -> Tensor | None:
    """Returns `x` if `predicate` is `any((x == 0) | is_nan(x))`, and else None."""
    op = skip_identities(predicate).op
    while op.type in ("Any", "Squeeze"):
        op = skip_identities(op.inputs[0]).op
    if op.type != "LogicalOr":
        return None
    equal_op, is_nan_op = (x.op for x in op.inputs)
    if equal_op.type != "Equal" or is_nan_op.type != "IsNan":
        return None
    divisor, comparand = equal_op.inputs
    if divisor is is_nan_op.inputs[0] and np.array_equal(tf.get_static_value(comparand), 0):
        return divisor
    return None


def _is_positive_root(x: Tensor) -> bool:
    """Returns whether `x` is √(v + ε), for ε > 0 and a variable v that the step keeps non-negative."""
    if x.op.type != "Sqrt":
        return False
    add_op = x.op.inputs[0].op
    if add_op.type != "AddV2":
        return False
    read_op = skip_identities(add_op.inputs[0]).op
    epsilon = tf.get_static_value(add_op.inputs[1])
    if read_op.type != "ReadVariableOp" or epsilon is None or not np.all(epsilon > 0):
        return False
    handle = read_op.inputs[0]
    write_ops = [op for op in handle.consumers() if op.type != "ReadVariableOp"]
    return bool(write_ops) and all(_is_non_negative_write(op, handle) for op in write_ops)


def _is_non_negative_write(op: tf.Operation, handle: Tensor) -> bool:
    return op.type in ("AssignVariableOp", "ResourceScatterAdd") and _is_non_negative(op.inputs[-1], handle)


def _is_non_negative(x: Tensor, handle: Tensor, depth: int = 0) -> bool:
    """Returns whether `x` is non-negative, provided that the variable of `handle` is."""
    op = skip_identities(x).op
    if op.type == "Square":
        return True
    if op.type == "Const":
        return bool(np.all(tf.get_static_value(x) >= 0))
    if op.type == "ReadVariableOp":
        return op.inputs[0] is handle
    if op.type not in _SIGN_OPERAND_COUNTS or depth == _MAX_DEPTH:
        return False
    operands = op.inputs[: _SIGN_OPERAND_COUNTS[op.type]]
    return all(_is_non_negative(operand, handle, depth + 1) for operand in operands)
