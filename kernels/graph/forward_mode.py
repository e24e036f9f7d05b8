"""Patches TensorFlow's forward-mode differentiation in graphs, while a kernel or a step is traced."""

from collections.abc import Sequence

import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.graph.blocks import Node, Stage, build_block
from fusetape.kernels.graph.interpreter import Interpreter
from fusetape.kernels.graph.schedule import find_used_nodes
from fusetape.kernels.types import ConcreteFunction
from fusetape.kernels.xla import private
from fusetape.kernels.xla.patches import SharedPatch

Tangents = Sequence[Tensor | None]

_PATCH = SharedPatch(
    apply=lambda: private.set_jvp_function(_compute_jvp),
    revert=lambda: private.set_jvp_function(private.compute_builtin_jvp),
)


def patch_forward_mode() -> SharedPatch:
    """Returns a reentrant context manager in which each `ForwardAccumulator` emits its JVPs as plain ops.

    TensorFlow emits each JVP as a function call. A tape around two accumulators then silently misses terms.
    """
    return _PATCH


class _RecordingInterpreter(Interpreter[Tensor]):
    """Copies each op, and records it on the active tapes and accumulators as its Python wrapper would."""

    def run_node(self, node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        outputs = self.copy_node(node, inputs)
        if inputs:
            private.record_gradient(node.op, inputs, outputs)
        return outputs


def _compute_jvp(
    op_type: str,
    attributes: tuple[object, ...],
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    tangents: Sequence[Tensor],
    is_batched: bool = False,
) -> Tangents:
    """Returns the tangents of one op's `outputs`, given the `tangents` of its `inputs`."""
    arguments = (op_type, attributes, inputs, outputs, tangents, is_batched)
    if tf.executing_eagerly() or is_batched:
        return list(private.compute_builtin_jvp(*arguments))
    if op_type == "IdentityN" and private.is_creating_custom_gradient():
        # As in eager execution, the custom gradient applies only where the forward ops give no tangent.
        return [None if _is_zero(tangent) else tangent for tangent in tangents]
    jvp_function = private.trace_builtin_jvp(*arguments)
    tensors = [x for x in tf.nest.flatten(arguments) if tf.is_tensor(x)]
    tensors += jvp_function.captured_inputs
    calls_functions = bool(jvp_function.graph.as_graph_def().library.function)
    if calls_functions or len(tensors) != len(jvp_function.graph.inputs):
        return list(private.compute_builtin_jvp(*arguments))
    return _inline_function(jvp_function, tensors)


def _inline_function(function: ConcreteFunction, inputs: Sequence[Tensor]) -> Tangents:
    """Emits the ops that the outputs of `function` depend on, and returns its flat outputs."""
    block = build_block(function.graph, inlines_jit_calls=True)
    used_nodes = find_used_nodes(block.nodes, block.outputs)
    block.stages = [Stage(False, [node for node in block.nodes if node in used_nodes])]
    # A block has no identities, so an output could otherwise be one of `inputs`.
    results = map(tf.identity, _RecordingInterpreter().run_block(block, inputs))
    return [None if y is None else next(results) for y in tf.nest.flatten(function.structured_outputs)]


def _is_zero(tangent: Tensor) -> bool:
    value = tf.get_static_value(tangent)
    if value is None:
        return tangent.op.type == "ZerosLike"
    return not value.any()
