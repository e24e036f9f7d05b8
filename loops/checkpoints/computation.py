"""Identifies the computation of a traced step, independently of the Python code that traced it."""

import functools
import itertools
import operator
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import keras
import tensorflow as tf

from fusetape.kernels.graph.blocks import READ_OPS
from fusetape.kernels.graph.hashing import hash_graph
from fusetape.kernels.graph.subgraphs import get_subgraphs
from fusetape.kernels.xla.hardware import supports_half_matmul
from fusetape.layers.introspection.fingerprints import compute_checksum, compute_digest
from fusetape.loops.engine.program import Program

# Checkpoints store this key. Its value is compared only between runs of the same library source.
_COMPUTATION_KEY = "step's computation ({environment_hash}, XLA {uses_xla})"
_PYTHON_CALL_OPS = ("EagerPyFunc", "PyFunc", "PyFuncStateless")
_LOGGING_OPS = ("Assert", "PrintV2", "Timestamp")


class _PrunedGraph(NamedTuple):
    """Some ops of a graph, with the interface that `hash_graph` reads."""

    inputs: list[tf.Tensor]
    operations: list[tf.Operation]

    def get_operations(self) -> list[tf.Operation]:
        return self.operations


def describe_computation(
    program: Program, hyperparameters: Sequence[object], monitors: Collection[str] = ()
) -> dict[str, str]:
    """Returns the entry of a run signature that holds the hash of the step and its `hyperparameters`.

    The hash omits the ops that only serve logging: metrics, summaries and returned values other than the
    loss, unless a callback acts on one of those values, which `monitors` then names. The key contains a hash
    of the library's source, the versions of Keras and TensorFlow and the processor's features, so only steps
    that were traced alike are compared. The result is empty if the graph does not show the whole computation.
    """
    graph = program.graph
    if graph is None:
        return {}
    operations = _select_training_ops(program, graph, monitors)
    used_ops = set(operations)
    captures = [(outer, inner) for outer, inner in graph.captures if inner.op in used_ops]
    untracked_ids = set(map(id, program.untracked_handles))
    if any(id(outer) in untracked_ids for outer, _ in captures) or any(map(_calls_python, operations)):
        return {}

    # A logged value may read a capture earlier, so captures are ordered by what they are.
    metric_ids = set(map(id, program.metric_variables))
    variables = [variable for variable in program.get_variables() if id(variable) not in metric_ids]
    variable_labels = {id(variable.handle): f"variable {index}" for index, variable in enumerate(variables)}

    def get_label(outer: tf.Tensor) -> str:
        if outer.dtype.is_numeric or outer.dtype.is_bool or outer.dtype == tf.string:
            return compute_checksum(outer)
        return variable_labels.get(id(outer), "")

    labelled_inputs = sorted(
        ((get_label(outer), inner) for outer, inner in captures), key=operator.itemgetter(0)
    )
    capture_ops = {inner.op for _, inner in graph.captures}
    inputs = [x for x in graph.inputs if x.op not in capture_ops]
    inputs += [inner for _, inner in labelled_inputs]
    labels = [label for label, _ in labelled_inputs]
    # `hash_graph` ignores the order of ops and the values of strings.
    access_orders = [_list_accesses(x, operations) for x in inputs if x.dtype == tf.resource]
    graph_hash = hash_graph(_PrunedGraph(inputs, operations))
    digest = compute_digest([graph_hash, labels, access_orders, _hash_strings(operations), hyperparameters])
    environment = [_hash_library_source(), keras.__version__, tf.__version__, supports_half_matmul()]
    key = _COMPUTATION_KEY.format(environment_hash=compute_digest(environment), uses_xla=program.uses_xla)
    return {key: digest}


def hash_traced_graph(graph: tf.Graph, excluded_capture: tf.Tensor | None = None) -> str:
    """Returns a hash of the ops of `graph`, and of its captured numbers other than `excluded_capture`."""
    captures = [outer for outer, _ in graph.captures if outer is not excluded_capture]
    checksums = [compute_checksum(x) for x in captures if x.dtype.is_numeric or x.dtype.is_bool]
    return compute_digest([hash_graph(graph), checksums])


def _select_training_ops(program: Program, graph: tf.Graph, monitors: Collection[str]) -> list[tf.Operation]:
    """Returns the ops that the loss or the next value of a variable depends on, in the graph's order."""
    logging_variables = list(program.metric_variables)
    if program.summary_step_index is not None:
        logging_variables.append(program.summary_step_index)
    logging_ids = {id(variable.handle) for variable in logging_variables}
    logging_handles = {inner.op for outer, inner in graph.captures if id(outer) in logging_ids}

    def updates_only_logging_variables(op: tf.Operation) -> bool:
        handles = {x.op for x in op.inputs if x.dtype == tf.resource}
        return bool(handles) and handles <= logging_handles

    effects = [op for op in graph.get_operations() if any(map(_changes_state, _iter_leaf_ops(op)))]
    roots = [tensor.op for tensor in program.get_objective_tensors()]
    if any(name != "loss" and name in program.scalar_names for name in monitors):
        roots += [tensor.op for tensor in graph.outputs]
    roots += itertools.filterfalse(updates_only_logging_variables, effects)
    selected_ops = _find_ancestors(roots)
    if selected_ops & logging_handles:  # training reads a metric
        selected_ops = _find_ancestors([*roots, *effects])
    return [op for op in graph.get_operations() if op in selected_ops]


def _list_accesses(handle: tf.Tensor, operations: Sequence[tf.Operation]) -> list[bool]:
    """Returns, for each of `operations` that uses `handle`, whether it may write a variable."""
    consumers = set(handle.consumers())
    return [any(map(_changes_state, _iter_leaf_ops(op))) for op in operations if op in consumers]


def _hash_strings(operations: Sequence[tf.Operation]) -> list[str]:
    """Returns the sorted checksums of the string constants, except for those that are only messages."""
    checksums = []
    for op in operations:
        if not get_subgraphs(op):  # whose inputs include the messages of the assertions inside it
            strings = [x for x in op.inputs if x.dtype == tf.string and x.op.type == "Const"]
            checksums += [compute_checksum(tf.get_static_value(x)) for x in strings]
    return sorted(checksums)


def _find_ancestors(roots: Iterable[tf.Operation]) -> set[tf.Operation]:
    """Returns `roots` and the ops whose outputs they depend on."""
    visited_ops = set()
    stack = list(roots)
    while stack:
        op = stack.pop()
        if op not in visited_ops:
            visited_ops.add(op)
            stack.extend(x.op for x in op.inputs)
    return visited_ops


def _iter_leaf_ops(op: tf.Operation) -> Iterator[tf.Operation]:
    """Yields the ops inside a loop, conditional or call, or else `op`."""
    subgraphs = get_subgraphs(op)
    if not subgraphs:
        yield op
    for subgraph in subgraphs:
        for inner_op in subgraph.get_operations():
            yield from _iter_leaf_ops(inner_op)


def _changes_state(op: tf.Operation) -> bool:
    """Returns whether `op` may affect a later step. A random op does, through the seeds of the others."""
    is_inert = op.type in READ_OPS or op.type in _LOGGING_OPS or "Summary" in op.type
    return bool(op.op_def.is_stateful) and not is_inert


def _calls_python(op: tf.Operation) -> bool:
    return any(leaf.type in _PYTHON_CALL_OPS for leaf in _iter_leaf_ops(op))


@functools.cache
def _hash_library_source() -> str:
    """Returns a hash of the library's source, any change to which may change the ops of the same run."""
    root = Path(__file__).parents[2]
    paths: list[Path] = []
    for package in ("kernels", "layers", "loops"):
        paths += sorted((root / package).rglob("*.py"))
    return compute_digest([path.read_bytes() for path in paths])
