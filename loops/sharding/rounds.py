"""Orders the nodes of a block so that as few exchanges as possible lie between them."""

import collections
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from fusetape.kernels.graph.blocks import Block, Node, Value
from fusetape.kernels.graph.schedule import iter_dependencies
from fusetape.loops.sharding.layouts import REPLICATED, Layout
from fusetape.loops.sharding.propagation import StepPlan


class Round(NamedTuple):
    """One exchange, after which every replica holds `exchanged_values` whole, and the nodes that follow."""

    exchanged_values: list[Value]
    nodes: list[Node]


def schedule_rounds(block: Block, plan: StepPlan, value_hashes: Mapping[Value, str]) -> list[Round]:
    """Returns the rounds of `block`. Each node runs as late as it can, so all gradients share one exchange.

    Two traces of one step may list their ops in different orders. So `value_hashes` orders each exchange.
    """
    successors = collections.defaultdict(list)
    for earlier, later in iter_dependencies(block.nodes):
        successors[earlier].append(later)
    # Both count the rounds from the end.
    node_depths: dict[Node, int] = {}
    exchange_depths: dict[Value, int] = {}

    def request_values(values: Iterable[Value], layouts: Iterable[Layout], depth: int) -> None:
        for value, layout in zip(values, layouts, strict=False):
            if plan.layouts.get(value, REPLICATED) not in (REPLICATED, layout):
                exchange_depths[value] = max(depth, exchange_depths.get(value, 0))

    request_values(block.outputs, plan.output_layouts[block], 0)
    for node in reversed(block.nodes):
        depths = [node_depths[later] for later in successors[node]]
        depths += [exchange_depths[value] + 1 for value in node.outputs if value in exchange_depths]
        node_depths[node] = max(depths, default=0)
        request_values(node.inputs, plan.node_plans[node].inputs, node_depths[node])

    rounds = [Round([], []) for _ in range(max(node_depths.values(), default=0) + 1)]
    for value in sorted(exchange_depths, key=value_hashes.__getitem__):
        rounds[exchange_depths[value]].exchanged_values.append(value)
    for node in block.nodes:
        rounds[node_depths[node]].nodes.append(node)
    return rounds[::-1]
