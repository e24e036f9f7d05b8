"""Orders the nodes of a block into as few alternating compiled and fallback stages as possible."""

import collections
from collections.abc import Iterable, Iterator

import tensorflow as tf

from fusetape.kernels.graph.blocks import Block, Node, Stage, Value
from fusetape.kernels.graph.subgraphs import COLLECTIVE_OPS, LOOP_OPS

_ASSERTIONS = ("Assert", "CheckNumerics", "CheckNumericsV2")
_PYTHON_CALLS = ("EagerPyFunc", "PyFunc")


def schedule_block(block: Block) -> list[Stage]:
    """Returns the stages of `block`, without folded nodes or fallback ops whose results are unused.

    Each node runs as late as its successors allow. So a variable is read in the region that uses it, and a
    fallback op on which nothing depends, such as a summary, comes after the last region.
    """
    nodes = [node for node in block.nodes if not node.is_folded]
    if not all(node.is_compiled for node in nodes):
        nodes = _remove_unused_nodes(nodes, block.outputs)
    if all(node.is_compiled for node in nodes):
        return [Stage(True, nodes)] if nodes else []

    successors = collections.defaultdict(list)
    for earlier, later in iter_dependencies(nodes):
        successors[earlier].append(later)
    depths: dict[Node, int] = {}  # counted from the end: even for fallback stages, odd for regions
    for node in reversed(nodes):
        depth = max((depths[later] for later in successors[node]), default=0)
        depths[node] = depth + (depth + node.is_compiled) % 2
    stages = {depth: Stage(depth % 2 == 1, []) for depth in sorted(set(depths.values()), reverse=True)}
    for node in nodes:
        stages[depths[node]].nodes.append(node)
    return list(stages.values())


def is_stateful(node: Node) -> bool:
    """Returns whether `node` or an op inside it reads or changes anything beside its inputs and outputs."""
    return any(inner.op.op_def.is_stateful for inner in node.iter_nodes() if not inner.blocks)


def calls_python(node: Node) -> bool:
    """Returns whether `node` runs Python code, which may read or write any variable."""
    return any(inner.type in _PYTHON_CALLS for inner in node.iter_nodes())


def has_assertion(node: Node) -> bool:
    """Returns whether `node` or an op inside it is an assertion."""
    return any(inner.type in _ASSERTIONS for inner in node.iter_nodes())


def has_collective(node: Node) -> bool:
    """Returns whether `node` or an op inside it communicates with other replicas."""
    return any(inner.type in COLLECTIVE_OPS for inner in node.iter_nodes())


def find_used_nodes(nodes: list[Node], outputs: list[Value], roots: Iterable[Node] = ()) -> set[Node]:
    """Returns `roots`, and the `nodes` whose results one of `roots` or `outputs` depends on."""
    used = {value.producer for value in outputs if value.producer}
    used.update(roots)
    for node in reversed(nodes):
        if node in used:
            used.update(value.producer for value in node.inputs if value.producer)
    return used


def _remove_unused_nodes(nodes: list[Node], outputs: list[Value]) -> list[Node]:
    """Removes unused fallback ops, and their consumers. Unused compiled ops stay, for their checks."""
    used = find_used_nodes(nodes, outputs, roots=filter(is_stateful, nodes))
    removed: set[Node | None] = set()
    for node in nodes:
        if node not in used and (not node.is_compiled or any(x.producer in removed for x in node.inputs)):
            removed.add(node)
    return [node for node in nodes if node not in removed]


def iter_dependencies(nodes: list[Node]) -> Iterator[tuple[Node, Node]]:
    """Yields each pair of nodes that must keep its program order."""
    resources = {value for node in nodes for value in node.inputs if value.dtype == tf.resource}
    writers: dict[Value | None, Node] = {}
    readers: dict[Value | None, list[Node]] = collections.defaultdict(list)
    last_assertion = None
    for node in nodes:
        yield from ((value.producer, node) for value in node.inputs if value.producer)
        for resource, is_write in _get_accesses(node, resources).items():
            if resource in writers:
                yield writers[resource], node
            if is_write:
                yield from ((reader, node) for reader in readers.pop(resource, ()))
                writers[resource] = node
            else:
                readers[resource].append(node)
        # An assertion guards the fallback ops after it, which no rollback undoes, and loops, which may hang.
        is_guarded = not node.is_compiled or any(inner.type in LOOP_OPS for inner in node.iter_nodes())
        if last_assertion and (is_guarded or has_assertion(node)):
            yield last_assertion, node
        if has_assertion(node):
            last_assertion = node


def _get_accesses(node: Node, resources: set[Value]) -> dict[Value | None, bool]:
    """Returns whether `node` writes each resource that it uses. None stands for all other side effects."""
    accesses: dict[Value | None, bool] = {}
    for index, value in enumerate(node.inputs):
        if value.dtype == tf.resource:
            accesses[value] = accesses.get(value, False) or node.writes_input(index)
    if not node.is_compiled and is_stateful(node):
        accesses[None] = True
    if calls_python(node):
        accesses |= dict.fromkeys(resources, True)
    return accesses
