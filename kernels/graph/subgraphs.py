"""Queries on the control flow ops and calls of a traced graph."""

import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.xla import private

CALL_OPS = ("PartitionedCall", "StatefulPartitionedCall")
LOOP_OPS = ("While", "StatelessWhile")
IF_OPS = ("If", "StatelessIf")
CASE_OPS = ("Case", "StatelessCase")
IDENTITY_OPS = ("Identity", "IdentityN")
COLLECTIVE_OPS = ("CollectiveGatherV2", "CollectiveReduceV2")

_FUNCTION_ATTRIBUTES = {
    **dict.fromkeys(CALL_OPS, ("f",)),
    **dict.fromkeys(LOOP_OPS, ("cond", "body")),
    **dict.fromkeys(IF_OPS, ("then_branch", "else_branch")),
}


def get_subgraphs(op: tf.Operation) -> list[tf.Graph]:
    """Returns the graphs inside a loop, conditional or call, and no graph for any other op."""
    if op.type in CASE_OPS:
        functions = op.get_attr("branches")
    else:
        functions = [op.get_attr(name) for name in _FUNCTION_ATTRIBUTES.get(op.type, ())]
    return [private.get_function(op, function.name).graph for function in functions]


def is_jit_call(op: tf.Operation) -> bool:
    """Returns whether `op` calls a `tf.function` with `jit_compile=True`."""
    if op.type not in CALL_OPS:
        return False
    attributes = private.get_function(op, op.get_attr("f").name).cached_definition.attr
    return "_XlaMustCompile" in attributes and bool(attributes["_XlaMustCompile"].b)


def skip_identities(tensor: Tensor) -> Tensor:
    """Returns the tensor that `tensor` is a copy of, or `tensor` itself."""
    while tensor.op.type in IDENTITY_OPS:
        tensor = tensor.op.inputs[tensor.value_index]
    return tensor
