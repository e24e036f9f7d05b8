"""Decides what the replicas do with an op that has a state or an effect outside the variables."""

from fusetape.kernels.graph.allowlist import ALLOWLIST
from fusetape.kernels.graph.blocks import Block, Node
from fusetape.kernels.graph.schedule import is_stateful
from fusetape.loops.rewrites.random import seeded_random

# Every replica that runs one of these on equal inputs gets equal results, or updates its own variable.
_REPEATABLE_OPS = frozenset(
    {*ALLOWLIST, *seeded_random.OPS, "CheckNumericsV2", "DisableCopyOnRead", "VarIsInitializedOp"}
    | {"LookupTableFindV2", "LookupTableSizeV2", "StatelessRandomGetAlg"}
)
_VARIABLE_OP_PREFIXES = ("ResourceApply", "ResourceGather", "ResourceScatter", "ResourceSparseApply")


def writes_output(node: Node) -> bool:
    """Returns whether `node` prints or writes a summary. Only the first replica of each worker does that."""
    is_summary = node.type.startswith("Write") and node.type.endswith("Summary")
    return is_summary or node.type in ("FlushSummaryWriter", "PrintV2")


def find_unrepeatable_ops(block: Block) -> list[str]:
    """Returns the sorted types of the ops whose results could differ between replicas, as Python's can."""
    return sorted({node.type for node in block.iter_nodes() if not _is_repeatable(node)})


def _is_repeatable(node: Node) -> bool:
    if node.blocks or not is_stateful(node) or writes_output(node):
        return True
    return node.type in _REPEATABLE_OPS or node.type.startswith(_VARIABLE_OP_PREFIXES)
