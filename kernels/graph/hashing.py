"""Hashes a graph by its structure, independently of the names of its ops.

Each op's hash covers its type, its attributes and the hashes of its inputs. The graph's hash is that of the
sorted hashes of its ops. `hash_graph` and `hash_function_def` differ in how much of an op they pass in.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
import xxhash

from fusetape.kernels.graph.subgraphs import get_subgraphs
from fusetape.kernels.xla.private import FunctionDef

# Prefixes of the attributes that hold names or seeds, which differ between two traces of one step.
_VOLATILE_ATTRIBUTE_PREFIXES = ("_", "config", "container", "message", "seed", "shared_name", "token")
_SIGNATURE_NAME = "<signature>"  # which no op can have


class _Op(NamedTuple):
    """What is hashed of one op.

    Attributes:
        name: Identifies it among the inputs of other ops. It is not hashed.
        inputs: The name of the producer and the index or name of the output, for each input.
        details: Any further values to hash, by their `repr`.
        is_commutative: Whether to ignore the order of `inputs`.
    """

    name: str
    type: str
    inputs: list[tuple[str, Any]]
    details: list[object]
    is_commutative: bool = False


def hash_graph(graph: tf.Graph) -> str:
    """Returns a hash that is equal for two traces of one computation, in any process.

    It ignores op order, which varies between the traces of a gradient tape, and also devices, control
    dependencies, seeds and string constants. Checkpoints store the value, so it must never change.
    """
    input_names = [x.op.name for x in graph.inputs]
    input_ops = {x.op for x in graph.inputs}
    ops = []
    for op in graph.get_operations():
        if op in input_ops:
            continue
        inputs = [(x.op.name, x.value_index) for x in op.inputs]
        attributes = {key: value for key, value in op.node_def.attr.items() if not _is_volatile(key, value)}
        details: list[object] = [_serialize_attributes(attributes), list(map(hash_graph, get_subgraphs(op)))]
        ops.append(_Op(op.name, op.type, inputs, details, is_commutative=op.type == "AddN"))
    return _hash_ops(input_names, ops, _compute_xxhash)


def hash_function_def(function: FunctionDef) -> str:
    """Returns a hash that differs for any two functions that differ in more than their own and op names.

    Called functions count by their names, so the caller first renames each of them to its own hash.
    """
    signature = function.signature
    input_names = [argument.name for argument in signature.input_arg]
    # With its position, an op is distinct from an identical one, as two random ops have to be.
    names = [*input_names, *(node.name for node in function.node_def)]
    positions = {name: position for position, name in enumerate(names)}

    def create_op(name: str, op_type: str, references: Sequence[str], details: list[object]) -> _Op:
        """A reference is "^name" for a control input, and else "name" or "name:output"."""
        control_inputs = sorted(positions[x[1:]] for x in references if x.startswith("^"))
        inputs = [x.partition(":")[::2] for x in references if not x.startswith("^")]
        input_positions = [positions[producer] for producer, _ in inputs]
        return _Op(name, op_type, inputs, [positions.get(name), input_positions, control_inputs, *details])

    ops = [
        create_op(node.name, node.op, node.input, [node.device, _serialize_attributes(node.attr)])
        for node in function.node_def
    ]
    results = [function.ret[output.name] for output in signature.output_arg]
    results += [f"^{name}" for name in function.control_ret.values()]
    signature_details: list[object] = [
        [argument.type for argument in signature.input_arg],
        sorted((index, _serialize_attributes(holder.attr)) for index, holder in function.arg_attr.items()),
        sorted(function.resource_arg_unique_id.items()),
        _serialize_attributes(function.attr),
    ]
    ops.append(create_op(_SIGNATURE_NAME, _SIGNATURE_NAME, results, signature_details))
    return _hash_ops(input_names, ops, _compute_sha256)


def hash_op(op: tf.Operation, details: object) -> str:
    """Returns a hash of the type and attributes of `op` that is equal in any process, and of `details`."""
    attributes = {key: value for key, value in op.node_def.attr.items() if not _is_volatile(key, value)}
    return _compute_xxhash([op.type, _serialize_attributes(attributes), details])


def _hash_ops(input_names: Sequence[str], ops: Sequence[_Op], compute_hash: Callable[[object], str]) -> str:
    hashes = {name: f"input {index}" for index, name in enumerate(input_names)}
    for op in ops:
        # A loop's gradient gives the loop inputs whose producers come after it, and have no hash yet.
        inputs = [(hashes.get(producer, ""), output) for producer, output in op.inputs]
        if op.is_commutative:
            inputs.sort()
        hashes[op.name] = compute_hash([op.type, inputs, *op.details])
    return compute_hash(sorted(hashes.values()))


def _is_volatile(name: str, attribute: Any) -> bool:
    """Returns whether an attribute may differ between two traces of one computation."""
    names_functions = attribute.HasField("func") or bool(attribute.list.func)
    is_string_tensor = attribute.tensor.dtype == tf.string.as_datatype_enum
    return name.startswith(_VOLATILE_ATTRIBUTE_PREFIXES) or names_functions or is_string_tensor


def _serialize_attributes(attributes: Mapping[str, Any]) -> list[tuple[str, bytes]]:
    return sorted((name, value.SerializeToString(deterministic=True)) for name, value in attributes.items())


def _compute_xxhash(value: object) -> str:
    return f"#{xxhash.xxh3_64_hexdigest(repr(value).encode())}"


def _compute_sha256(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]
