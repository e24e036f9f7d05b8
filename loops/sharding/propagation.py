"""Follows the batch axis through a step, and chooses a plan for each node.

Every layout can be converted to every other, so the choices here affect only the speed. The result is right
if the rules are.
"""

import collections
from collections.abc import Sequence

from fusetape.kernels.graph.blocks import Block, Node, Value
from fusetape.kernels.graph.placement import is_loop_carried
from fusetape.kernels.graph.subgraphs import CALL_OPS, LOOP_OPS
from fusetape.kernels.xla.random_bits import HASH_KEYS_MARKER
from fusetape.loops.sharding import layouts
from fusetape.loops.sharding.batched_nodes import BatchedNode
from fusetape.loops.sharding.layouts import PARTIAL, REPLICATED, Layout, NodePlan, Sharded
from fusetape.loops.sharding.rules import contractions, elementwise, images, indexing, reductions, shapes
from fusetape.loops.sharding.signature import Signature, plan_split
from fusetape.loops.sharding.tensor_lists import ListPlanner

RULES = (
    elementwise.RULES | reductions.RULES | contractions.RULES | shapes.RULES | indexing.RULES | images.RULES
)
# Each op is linear in all of its float inputs together, so it maps partial sums to a partial sum.
_LINEAR_OPS = ("AddN", "AddV2", "ConcatV2", "Neg", "Reshape", "StridedSliceGrad", "Sub", "Transpose")
_SAMPLING_OPS = (
    "RandomStandardNormal",
    "RandomUniform",
    "RandomUniformInt",
    "StatelessRandomNormalV2",
    "StatelessRandomUniformIntV2",
    "StatelessRandomUniformV2",
    "StatelessTruncatedNormalV2",
    "TruncatedNormal",
)


class StepPlan:
    """The layouts of a whole step.

    Args:
        block: From `prepare_block`.
        input_layouts: The layout of each argument of the step.
        replica_count: The number of replicas.

    Attributes:
        node_plans: The plan of each node at any depth.
        layouts: The layout in which each value is produced. A missing value is replicated.
        output_layouts: The layouts in which each block returns its outputs.
    """

    def __init__(self, block: Block, input_layouts: Sequence[Layout], replica_count: int) -> None:
        self.node_plans: dict[Node, NodePlan] = {}
        self.layouts: dict[Value, Layout] = dict(zip(block.inputs, input_layouts, strict=False))
        self.output_layouts: dict[Block, Sequence[Layout]] = {block: [REPLICATED] * len(block.outputs)}
        self._replica_count = replica_count
        # As `layouts`, but sharded for a replicated value whose consumers should be split nevertheless.
        self._preferred_layouts = dict(self.layouts)
        # By output of a loop, the first layout other than REPLICATED that its loop variable has had.
        self._carried_layouts: dict[Value, Layout] = {}
        self._lists = ListPlanner(block)
        self._batch_sizes = {layout.bounds[-1] for layout in input_layouts if isinstance(layout, Sharded)}
        reads = [node for node in block.iter_nodes() if node.type == "ReadVariableOp"]
        self._variable_shapes = [node.outputs[0].shape for node in reads]
        choice_count = -1
        while choice_count < (new_count := len(self._carried_layouts) + self._lists.count_sharded_groups()):
            choice_count = new_count
            self._plan_block(block)

    def _plan_block(self, block: Block) -> None:
        use_counts = collections.Counter([*block.outputs, *(x for node in block.nodes for x in node.inputs)])
        for node in block.nodes:
            plan: NodePlan | None
            if node.type in LOOP_OPS:
                plan = self._plan_loop(node)
            elif node.blocks:
                plan = self._plan_branches(node)
            else:
                plan = self._lists.plan_node(node, self._preferred_layouts)
                plan = plan or self._plan_partial_sum(node, use_counts) or self._plan_split(node)
            if plan is None:
                emit = node.emit_call if isinstance(node, BatchedNode) else None
                plan = NodePlan([REPLICATED] * len(node.inputs), [REPLICATED] * len(node.outputs), emit)
                preferred_layouts = [self._suggest_layout(node, value) for value in node.outputs]
            else:
                preferred_layouts = list(plan.outputs)
            self.node_plans[node] = plan
            self.layouts.update(zip(node.outputs, plan.outputs, strict=True))
            self._preferred_layouts.update(zip(node.outputs, preferred_layouts, strict=True))

    def _get_layout(self, value: Value) -> Layout:
        return self._preferred_layouts.get(value, REPLICATED)

    def _plan_split(self, node: Node) -> NodePlan | None:
        """Keeps the layout of the largest input that the op's rule allows, and converts the others."""
        candidates = [(index, self._get_layout(value)) for index, value in enumerate(node.inputs)]
        if isinstance(node, BatchedNode) and node.call.is_always_split:
            candidates = [(0, layouts.split_evenly(node.inputs[0], 0, self._replica_count))]
        sharded = [(index, layout) for index, layout in candidates if isinstance(layout, Sharded)]
        signature = _find_signature(node) if sharded else None
        if signature is None:
            return None
        sharded.sort(key=lambda candidate: -node.inputs[candidate[0]].shape.num_elements())
        return next(filter(None, (plan_split(node, signature, *candidate) for candidate in sharded)), None)

    def _plan_partial_sum(self, node: Node, use_counts: collections.Counter[Value]) -> NodePlan | None:
        """Moves an all-reduce past a linear op, so that a loop's gradient needs none in each iteration."""
        if node.type not in _LINEAR_OPS or not layouts.is_distributable(node.outputs[0]):
            return None
        terms = [value for value in node.inputs if value.dtype.is_floating]
        partial_terms = [value for value in terms if self._get_layout(value) is PARTIAL]
        if not partial_terms or any(use_counts[value] > 1 for value in partial_terms):
            return None
        for value in terms:
            is_inner_input = value.outer is not None and self._get_layout(value) is REPLICATED
            if not (value in partial_terms or (is_inner_input and layouts.is_distributable(value))):
                return None
        return NodePlan([PARTIAL if value in terms else REPLICATED for value in node.inputs], [PARTIAL])

    def _suggest_layout(self, node: Node, output: Value) -> Layout:
        """Returns how to split the consumers of a value that every replica has computed whole."""
        if not layouts.is_distributable(output) or not output.shape.rank:
            return REPLICATED
        is_like_weight = output.shape in self._variable_shapes
        if node.type in _SAMPLING_OPS and not node.get_attr(HASH_KEYS_MARKER):
            if output.shape[0] in self._batch_sizes or not is_like_weight:
                return layouts.split_evenly(output, 0, self._replica_count)
            return REPLICATED
        for layout in map(self._get_layout, node.inputs):
            if not isinstance(layout, Sharded) or layout.axis >= output.shape.rank or is_like_weight:
                continue
            if output.shape[layout.axis] == layout.bounds[-1]:
                return layout
            if node.type == "ConcatV2" or output.shape[layout.axis] in self._batch_sizes:
                return layouts.split_evenly(output, layout.axis, self._replica_count)
        return REPLICATED

    def _bind_inner_inputs(self, node: Node, input_layouts: Sequence[Layout]) -> None:
        for index, layout in enumerate(input_layouts):
            for _, inner in node.get_inner_inputs(index):
                self.layouts[inner] = layout
                self._preferred_layouts[inner] = layout

    def _get_entry_layout(self, node: Node, index: int) -> Layout:
        """Returns the layout in which an input that is not loop-carried enters the blocks of `node`."""
        layout = self._get_layout(node.inputs[index])
        inner_inputs = [inner for _, inner in node.get_inner_inputs(index)]
        is_accepted = inner_inputs and all(map(layouts.is_distributable, inner_inputs))
        return (
            layout
            if isinstance(layout, Sharded) and is_accepted and node.type not in CALL_OPS
            else REPLICATED
        )

    def _plan_loop(self, node: Node) -> NodePlan:
        condition, body = node.blocks
        carried_indices = [index for index in range(len(node.inputs)) if is_loop_carried(node, index)]
        loop_layouts = [self._get_entry_layout(node, index) for index in range(len(node.inputs))]
        for index in carried_indices:
            loop_layouts[index] = self._choose_carried_layout(node, index, node.inputs[index])
        self._bind_inner_inputs(node, loop_layouts)
        for block, output_layouts in ((condition, [REPLICATED]), (body, loop_layouts)):
            self._plan_block(block)
            self.output_layouts[block] = output_layouts
        for index in carried_indices:
            self._choose_carried_layout(node, index, body.outputs[index])
        return NodePlan(loop_layouts, loop_layouts)

    def _choose_carried_layout(self, node: Node, index: int, source: Value) -> Layout:
        """Returns the layout of a loop variable, which becomes that of `source` if it has none yet."""
        body = node.blocks[1]
        values = [node.inputs[index], body.inputs[index], body.outputs[index], node.outputs[index]]
        if self._get_layout(source) is not REPLICATED and _have_one_shape(values):
            self._carried_layouts.setdefault(node.outputs[index], self._get_layout(source))
        return self._carried_layouts.get(node.outputs[index], REPLICATED)

    def _plan_branches(self, node: Node) -> NodePlan:
        """Plans a conditional, whose predicate is replicated, or a call that is compiled as a whole."""
        input_layouts = [self._get_entry_layout(node, index) for index in range(len(node.inputs))]
        self._bind_inner_inputs(node, input_layouts)
        for block in node.blocks:
            self._plan_block(block)
        output_layouts: list[Layout] = [REPLICATED] * len(node.blocks[0].outputs)
        for index, output in enumerate(node.outputs):
            results = [block.outputs[index] for block in node.blocks]
            if _have_one_shape([output, *results]):
                found = (layout for layout in map(self._get_layout, results) if layout is not REPLICATED)
                output_layouts[index] = next(found, REPLICATED)
        for block in node.blocks:
            self.output_layouts[block] = output_layouts
        return NodePlan(input_layouts, output_layouts[: len(node.outputs)])


def _find_signature(node: Node) -> Signature | None:
    if not all(value.shape.is_fully_defined() for value in (*node.inputs, *node.outputs)):
        return None
    if isinstance(node, BatchedNode):
        return node.get_signature()
    return RULES[node.type](node) if node.type in RULES else None


def _have_one_shape(values: Sequence[Value]) -> bool:
    return all(layouts.is_distributable(value) and value.shape == values[0].shape for value in values)
