"""Keeps a step in a compiled loop when its only fallback ops are side effects, such as summaries.

Each call of a region costs about as much as a small model's step. So the loop carries the inputs of those
ops, and exits only after a step in which one of them has an effect. They then run, and the loop resumes.
"""

import tensorflow as tf
from tensorflow import Tensor

from fusetape.kernels.graph.blocks import Block, Node, Value
from fusetape.kernels.graph.schedule import is_stateful
from fusetape.kernels.graph.subgraphs import IF_OPS
from fusetape.loops.rewrites.graph_rewriter import Tensors
from fusetape.loops.rewrites.random import seeded_random


class Deferral:
    """Computes the loop state of the deferred ops: their inputs, and last whether one has a pending effect.

    Args:
        inputs: The values that the deferred ops read from the region or from the batch.
        nodes: The deferred ops.
    """

    def __init__(self, inputs: list[Value], nodes: list[Node]) -> None:
        self.inputs = inputs
        # `writer.as_default()` ends with a flush, which has no effect until a summary has been written.
        self._effects = [node for node in nodes if is_stateful(node) and node.type != "FlushSummaryWriter"]

    def create_state(self) -> list[Tensor]:
        """Returns the state before the first step."""
        return [*(tf.zeros(value.shape, value.dtype) for value in self.inputs), tf.constant(False)]

    def update_state(self, tensors: Tensors) -> list[Tensor]:
        """Returns the state after a step that computed `tensors` for `inputs`."""
        environment = dict(zip(self.inputs, tensors, strict=True))
        conditions = [_has_effect(node, environment) for node in self._effects]
        return [*tensors, tf.reduce_any(conditions or [False])]


def find_deferral(block: Block) -> Deferral | None:
    """Returns a `Deferral` if `block` is one region, followed by fallback ops on which no output depends."""
    if [stage.is_compiled for stage in block.stages] != [True, False]:
        return None
    region, deferred = (stage.nodes for stage in block.stages)
    if any(value.producer in deferred for value in block.outputs):
        return None
    if any(inner.type in seeded_random.OPS for node in deferred for inner in node.iter_nodes()):
        return None
    step_values = {value for node in region for value in node.outputs}
    step_values |= {value for value in block.inputs if value.captured is None}
    deferred_inputs = dict.fromkeys(value for node in deferred for value in node.inputs)
    inputs = [value for value in deferred_inputs if value in step_values]
    if not all(value.is_compilable and value.shape.is_fully_defined() for value in (*inputs, *block.outputs)):
        return None
    if any(value.dtype == tf.resource for value in inputs):
        return None
    return Deferral(inputs, deferred)


def _has_effect(node: Node, environment: dict[Value, Tensor]) -> Tensor:
    """Returns whether `node` has a side effect in this step."""
    if node.type not in IF_OPS or node.inputs[0] not in environment:
        return tf.constant(True)
    then_has_effect, else_has_effect = (any(map(is_stateful, branch.nodes)) for branch in node.blocks)
    predicate = tf.cast(environment[node.inputs[0]], tf.bool)
    return tf.where(predicate, then_has_effect, else_has_effect)
