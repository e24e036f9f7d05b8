"""Names each value of a step by how it is computed, so that workers agree whatever order their ops have."""

import collections
from collections.abc import Mapping

from fusetape.kernels.graph.blocks import READ_OPS, Block, Node, Value
from fusetape.kernels.graph.hashing import hash_op
from fusetape.kernels.graph.placement import is_loop_carried
from fusetape.layers.introspection.fingerprints import compute_digest


def hash_values(block: Block, input_labels: Mapping[Value, str]) -> dict[Value, str]:
    """Returns the hash of each value at any depth of a prepared block."""
    hashes = collections.defaultdict(str, input_labels)
    effect_count = 0  # distinguishes two reads of one variable, and two random ops

    def hash_block(block: Block) -> None:
        for node in block.nodes:
            inputs = list(map(get_hash, node.inputs))
            if node.blocks:
                hash_control_flow(node, inputs)
            else:
                hash_outputs(node, sorted(inputs) if node.type == "AddN" else inputs)

    def hash_control_flow(node: Node, inputs: list[str]) -> None:
        for index, input_hash in enumerate(inputs):
            for _, inner in node.get_inner_inputs(index):
                hashes[inner] = compute_digest([input_hash, is_loop_carried(node, index) and str(index)])
        for inner_block in node.blocks:
            hash_block(inner_block)
        for index, value in enumerate(node.outputs):
            results = [result for inner in node.blocks for result in inner.outputs[index : index + 1]]
            hashes[value] = compute_digest([inputs[0], list(map(get_hash, results))])

    def hash_outputs(node: Node, inputs: list[str]) -> None:
        nonlocal effect_count
        is_random = node.get_attr("seed2") is not None
        effect_count += is_random or writes_variable(node)
        version = effect_count if is_random or node.type in READ_OPS else None
        for index, value in enumerate(node.outputs):
            hashes[value] = hash_op(node.op, [inputs, index, version])

    def get_hash(value: Value) -> str:
        if value not in hashes and value.producer is not None:  # which is folded, and so not in the block
            is_literal = value.producer.type == "Const"
            hashes[value] = hash_op(value.producer.op, None if is_literal else value.evaluated)
        return hashes[value]

    hash_block(block)
    return hashes


def writes_variable(node: Node) -> bool:
    """Returns whether `node` is a single op that changes a variable."""
    return node.type.startswith(("Assign", "Resource", "Rng")) and node.type not in READ_OPS
