"""Prints the optimized HLO of each XLA call in a traced program."""

from collections.abc import Iterator, Sequence

import tensorflow as tf

from fusetape.kernels.graph.subgraphs import CALL_OPS, get_subgraphs, is_jit_call
from fusetape.kernels.types import ConcreteFunction
from fusetape.kernels.xla import private


def compile_hlo(trace: ConcreteFunction, arguments: Sequence[tf.Tensor]) -> str:
    """Returns the text of one module for each XLA call that `trace(*arguments)` can make."""
    return "\n".join(_iter_modules(trace.graph, [*arguments, *trace.captured_inputs]))


def _iter_modules(graph: tf.Graph, inputs: Sequence[tf.Tensor | None]) -> Iterator[str]:
    """`inputs` has the eager value of each input of `graph`, or None if another op computes it."""
    # A conditional's first input selects the branch, so the lists are aligned at their ends.
    known_values = {x.name: value for x, value in zip(graph.inputs[::-1], inputs[::-1], strict=False)}
    for op in graph.get_operations():
        subgraphs = get_subgraphs(op)
        if not subgraphs:
            continue
        values = [_find_value(x, known_values) for x in op.inputs]
        if op.type in CALL_OPS and is_jit_call(op):
            yield _compile_call(op, values)
        else:
            for subgraph in subgraphs:
                yield from _iter_modules(subgraph, values)


def _find_value(tensor: tf.Tensor, known_values: dict[str, tf.Tensor | None]) -> tf.Tensor | None:
    if tensor.name in known_values:
        return known_values[tensor.name]
    if tensor.op.type == "Identity":
        return _find_value(tensor.op.inputs[0], known_values)
    value = tf.get_static_value(tensor)
    return None if value is None else tf.constant(value, tensor.dtype)


def _compile_call(op: tf.Operation, values: Sequence[tf.Tensor | None]) -> str:
    """Only the shapes of the computed inputs matter to XLA, so zeros replace them."""
    function_name = op.get_attr("f").name
    try:
        inputs = [
            tf.zeros(x.shape, x.dtype) if value is None else value
            for x, value in zip(op.inputs, values, strict=True)
        ]
        return private.get_optimized_hlo(function_name, tf.zeros(()).device, inputs)
    except (ValueError, tf.errors.OpError) as error:
        reason = str(error).partition("\n")[0]
        return f"// The HLO of {function_name} depends on values that only a run computes: {reason}\n"
