"""Assigns each op of a traced graph to XLA or to TensorFlow's own kernel."""

from collections.abc import Callable, Iterator

import tensorflow as tf

from fusetape.kernels.graph import allowlist, folding
from fusetape.kernels.graph.blocks import Block, Node, Stage, Value
from fusetape.kernels.graph.schedule import calls_python, has_collective, schedule_block
from fusetape.kernels.graph.subgraphs import CALL_OPS, IF_OPS, LOOP_OPS
from fusetape.kernels.xla import hardware, private

# Their outputs follow from static shapes, so they are constants for XLA.
_SHAPE_QUERIES = (*folding.SHAPE_OPS, "TensorListElementShape", "TensorListLength", "VariableShape")
_MIN_REGION_SIZE = 12  # in ops


def place_block(block: Block, use_xla: bool, is_excluded: Callable[[Node], bool] = lambda _: False) -> None:
    """Sets `Node.is_compiled` and `Block.stages`, at every depth of a function's block.

    Args:
        block: From `build_block`.
        use_xla: Whether to compile. If False, only the calls with `jit_compile=True` have compiled regions.
        is_excluded: Selects ops of the allowlist that are to be fallback ops nevertheless.
    """
    for value in block.inputs:
        value.is_constant = value.captured is not None and value.dtype not in (tf.resource, tf.variant)
        value.is_static = value.shape.is_fully_defined()
        if value.dtype == tf.resource and value.captured is not None:
            value.is_static = private.has_static_variable_shape(value.captured)
        value.is_compilable = value.is_static and value.dtype in (*allowlist.COMPILABLE_DTYPES, tf.resource)
    device = hardware.get_device() if use_xla else None
    _Placer(is_excluded).place_block(block, device, in_region=False)
    regions = [stage for stage in block.stages if stage.is_compiled]
    _merge_small_regions(block, max(regions, key=lambda stage: len(stage.nodes), default=None))


def can_compile_whole(block: Block) -> bool:
    """Returns whether one XLA call can compute all outputs of a placed block."""
    return block.is_compiled and all(value.is_compilable for value in block.outputs)


def get_fallback_ops(block: Block) -> list[str]:
    """Returns the sorted op types that cause fallback stages.

    An op that is a fallback op only because of another one's output is left out, unless no other is found.
    So are the collective ops of a distributed step.
    """
    fallback_nodes = [node for node in _iter_fallback_nodes(block) if not has_collective(node)]
    leaves = [node for node in fallback_nodes if not node.blocks]
    causes = [node for node in leaves if _causes_fallback(node)]
    return sorted({node.type for node in causes or leaves or fallback_nodes})


def _merge_small_regions(block: Block, main_region: Stage | None = None) -> None:
    """Turns each region but `main_region` into a fallback stage if it would save less than its call costs."""
    for index, stage in enumerate(block.stages):
        if not stage.is_compiled:
            for node in stage.nodes:
                for inner in node.blocks:
                    _merge_small_regions(inner)
        elif stage is not main_region and len(stage.nodes) < _MIN_REGION_SIZE:
            is_plain = not any(node.blocks or _returns_list(node) for node in stage.nodes)
            if is_plain and not any(node.scope.in_jit_call or node.runs_on_shard for node in stage.nodes):
                block.stages[index] = Stage(False, stage.nodes)


def _iter_fallback_nodes(block: Block) -> Iterator[Node]:
    for stage in block.stages:
        for node in stage.nodes:
            if node.is_compiled:
                continue
            yield node
            for inner in node.blocks:
                yield from _iter_fallback_nodes(inner)


def _causes_fallback(node: Node) -> bool:
    if node.type not in allowlist.ALLOWLIST:
        return True
    if not all(value.is_static for value in node.inputs):
        return False
    has_list = any(value.dtype == tf.variant for value in (*node.inputs, *node.outputs))
    return not (has_list and allowlist.is_verified(node))


def _returns_list(node: Node) -> bool:
    return any(value.dtype == tf.variant for value in node.outputs)


class _Placer:
    """Places one function. In its methods, a `device` of None means that the block is not compiled."""

    def __init__(self, is_excluded: Callable[[Node], bool]) -> None:
        self._is_excluded = is_excluded
        self._demoted: set[Node] = set()

    def place_block(self, block: Block, device: str | None, in_region: bool) -> None:
        """Places and schedules `block`, and demotes nodes to fallback ops until no TensorList escapes.

        XLA has its own representation of a TensorList, so no list may leave the region that created it.
        """
        while True:
            for node in list(block.nodes):
                if node.blocks:
                    self._place_control_flow(node, device)
                else:
                    self._place_op(node, device)
                if device and node.type in IF_OPS and not (node.is_compiled or calls_python(node)):
                    for read in _hoist_scalar_reads(node, block):
                        self._place_op(read, device)
            block.stages = schedule_block(block)
            escaping = _find_escaping_lists(block, in_region)
            if not escaping or (in_region and not block.is_compiled):
                return
            self._demoted |= escaping

    def _place_op(self, node: Node, device: str | None) -> None:
        is_verified = allowlist.is_verified(node)
        # Folding a shape op avoids passing its input into another stage.
        if (node.type in folding.SHAPE_OPS or not is_verified) and folding.fold_node(node):
            for value in node.outputs:
                _annotate_value(value, is_static=True, is_constant=True, is_in_region=False)
            return
        # An assertion's message is no operand: its rule keeps the text outside XLA.
        operands = [x for x in node.inputs if not (node.type == "Assert" and x.is_constant)]
        node.is_compiled = (
            is_verified
            and self._is_available(node, device)
            and all(x.is_compilable for x in operands)
            and all(y.dtype in (*allowlist.COMPILABLE_DTYPES, tf.variant) for y in node.outputs)
            and not self._is_excluded(node)
        )
        is_pure = not node.op.op_def.is_stateful and all(x.is_constant for x in node.inputs)
        is_constant = is_verified and not _returns_list(node) and (is_pure or node.type in _SHAPE_QUERIES)
        has_opaque_list = any(x.dtype == tf.variant and not x.is_compilable for x in node.inputs)
        for value in node.outputs:
            is_static = value.shape.is_fully_defined() or (is_verified and not has_opaque_list)
            _annotate_value(value, is_static, is_constant and not has_opaque_list, node.is_compiled)

    def _place_control_flow(self, node: Node, device: str | None) -> None:
        """Compiles a loop or conditional as a whole, or else leaves it to TensorFlow with regions inside."""
        node.is_compiled = False
        if node.type in CALL_OPS:
            device = node.scope.device or hardware.get_device()
        elif self._is_available(node, device):
            self._place_inner_blocks(node, device, in_region=True)
            node.is_compiled = _can_compile_control_flow(node)
        if not node.is_compiled:
            self._place_inner_blocks(node, device, in_region=False)
        for value in node.outputs:
            _annotate_value(value, value.shape.is_fully_defined(), False, node.is_compiled)

    def _place_inner_blocks(self, node: Node, device: str | None, in_region: bool) -> None:
        for index, outer in enumerate(node.inputs):
            for _, value in node.get_inner_inputs(index):
                if is_loop_carried(node, index):
                    _annotate_value(value, value.shape.is_fully_defined(), False, outer.is_compilable)
                else:
                    value.is_static = outer.is_static
                    value.is_constant = outer.is_constant
                    value.is_compilable = outer.is_compilable
                value.is_compilable &= in_region or value.dtype != tf.variant
        for block in node.blocks:
            self.place_block(block, device, in_region)

    def _is_available(self, node: Node, device: str | None) -> bool:
        """Returns whether a region on `device` can hold `node`, and reach its variables."""
        if device is None or node in self._demoted:
            return False
        devices = [_get_variable_device(x) for x in node.inputs if x.dtype == tf.resource and not node.blocks]
        return all(hardware.is_same_device(other, device) for other in (node.scope.device, *devices))


def _annotate_value(value: Value, is_static: bool, is_constant: bool, is_in_region: bool) -> None:
    value.is_static = is_static
    value.is_constant = is_constant
    if value.dtype == tf.variant:
        value.is_compilable = is_static and is_in_region
    else:
        value.is_compilable = is_static and value.dtype in allowlist.COMPILABLE_DTYPES


def _get_variable_device(handle: Value) -> str:
    while handle.outer is not None:
        handle = handle.outer
    return "" if handle.captured is None else str(handle.captured.device)


def is_loop_carried(node: Node, index: int) -> bool:
    """Returns whether `node` is a loop whose body changes its input at `index`."""
    return node.type in LOOP_OPS and node.blocks[1].outputs[index] is not node.blocks[1].inputs[index]


def _can_compile_control_flow(node: Node) -> bool:
    if not (node.type in allowlist.ALLOWLIST and all(block.is_compiled for block in node.blocks)):
        return False
    if node.type in LOOP_OPS:
        condition, body = node.blocks
        # After a failed check the condition is evaluated once more, so it must have no side effect.
        if any(x.dtype == tf.resource and condition.writes_value(x) for x in condition.inputs):
            return False
        carried = [index for index in range(len(node.inputs)) if is_loop_carried(node, index)]
        groups = [node.inputs, body.inputs, body.outputs]
        return all(group[index].is_compilable for group in groups for index in carried)
    for index, output in enumerate(node.outputs):
        results = [block.outputs[index] for block in node.blocks]
        if output.dtype == tf.resource:
            if len({result.outer for result in results}) > 1:
                return False
        elif not _have_one_static_shape(results):
            return False
    return node.inputs[0].is_compilable


def _have_one_static_shape(results: list[Value]) -> bool:
    """Returns whether the branches' `results` have one static shape. XLA would pad them otherwise."""
    is_known = all(result.is_compilable and result.shape.is_fully_defined() for result in results)
    return is_known and len({tuple(result.shape) for result in results}) == 1


def _find_escaping_lists(block: Block, in_region: bool) -> set[Node]:
    """Returns the compiled nodes with a TensorList that another stage, or TensorFlow's executor, reads."""
    stage_indices = {node: index for index, stage in enumerate(block.stages) for node in stage.nodes}
    uses = [(value, index) for node, index in stage_indices.items() for value in node.inputs]
    if not in_region:
        uses += [(value, -1) for value in block.outputs]
    return {
        value.producer
        for value, index in uses
        if value.dtype == tf.variant
        and value.producer is not None
        and value.producer.is_compiled
        and stage_indices[value.producer] != index
    }


def _hoist_scalar_reads(node: Node, block: Block) -> Iterator[Node]:
    """Reads before a conditional each scalar variable that its branches only read, and yields those reads.

    A summary reads the step counter in its branch. Without the hoisting, it would have to run before the
    optimizer increments that counter, in the middle of the step.
    """
    for index, handle in enumerate(node.inputs):
        if handle.dtype != tf.resource:
            continue
        pairs = node.get_inner_inputs(index)
        reads = [inner for branch, value in pairs for inner in branch.nodes if value in inner.inputs]
        if not reads or any(read.type != "ReadVariableOp" or read.outputs[0].shape != [] for read in reads):
            continue
        if any(value in branch.outputs for branch, value in pairs):
            continue
        hoisted = Node(reads[0].op, node.scope, [handle])
        scalar = Value(reads[0].outputs[0].dtype, tf.TensorShape([]), hoisted)
        hoisted.outputs = [scalar]
        block.nodes.insert(block.nodes.index(node), hoisted)
        yield hoisted
        node.inputs[index] = scalar
        for branch, value in pairs:
            branch.replace_reads(value, scalar)
            branch.stages = schedule_block(branch)
