"""Lets equal traces, such as those of two models of one architecture, share one XLA compilation.

TensorFlow caches XLA programs by function name, and never frees one. Here each traced function is registered
under the hash of its content, and receives its variables as arguments, so an equal trace hits that cache.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from fusetape.kernels.graph.hashing import hash_function_def
from fusetape.kernels.types import ConcreteFunction
from fusetape.kernels.xla import compile_limit
from fusetape.kernels.xla.private import FunctionDef, NodeDef, eager_context, get_value_shape, quick_execute
from fusetape.loops.engine import persistent_cache

# Attributes that hold only names, and differ between equal traces.
_NAME_ATTRIBUTES = (
    "_class",
    "_gradient_op_type",
    "_user_specified_name",
    "_XlaScope",
    "_XlaSeparateCompiledGradients",
)
_compiled_keys: set[str] = set()  # the function name and the shapes of each compilation in this process


def create_cached_call(
    trace: ConcreteFunction,
    uses_xla: bool,
    is_single_xla_call: bool,
    captures: Sequence[tf.Tensor] | None = None,
) -> Callable[..., Sequence[tf.Tensor]]:
    """Returns a function from the flat arguments of `trace` to its flat outputs, with little call overhead.

    Args:
        trace: The function to call.
        uses_xla: Whether any part of it is compiled.
        is_single_xla_call: Whether all of it is compiled as one program.
        captures: Tensors to pass in place of those that it has captured.

    Raises:
        CompileLimitError: It needs a new compilation, and the process has reached its limit.
    """
    library = {function.signature.name: function for function in trace.graph.as_graph_def().library.function}
    name = _register_by_content_hash(trace.function_def, library, {})
    captures = list(trace.captured_inputs if captures is None else captures)
    # XLA compiles a function again for each shape of its arguments and variables.
    key = repr([name, *map(get_value_shape, [*trace.inputs, *captures])])
    if uses_xla and key not in _compiled_keys:
        compile_limit.check_mmap_limit()
        _compiled_keys.add(key)
    output_count = len(trace.function_def.signature.output_arg)
    # The few small ops around a compiled call are faster on the calling thread than in a thread pool. That
    # executor hangs on a graph that spans devices.
    executor = ""
    if is_single_xla_call and len(tf.config.list_logical_devices()) == 1:
        executor = "SINGLE_THREADED_EXECUTOR"
    config = eager_context().function_call_options.config_proto_serialized
    attributes = ("executor_type", executor, "config_proto", config)

    def call_function(*tensors: tf.Tensor, _keep_alive: ConcreteFunction = trace) -> Any:
        return quick_execute(name, output_count, [*tensors, *captures], attributes, eager_context())

    if not uses_xla:
        return call_function
    return persistent_cache.add_persistence(call_function, key, compiles_once=is_single_xla_call)


def _register_by_content_hash(
    original: FunctionDef, library: Mapping[str, FunctionDef], new_names: dict[str, str]
) -> str:
    """Registers a copy of `original` and of each function that it calls, and returns the copy's name.

    `new_names` maps the name of each function that has been registered so far to that of its copy.
    """
    if original.signature.name in new_names:
        return new_names[original.signature.name]
    function = FunctionDef()
    function.CopyFrom(original)
    for proto in (function, *function.node_def, *function.arg_attr.values()):
        for attribute_name in _NAME_ATTRIBUTES:
            proto.attr.pop(attribute_name, None)
    for node in function.node_def:
        if node.op in library:
            node.op = _register_by_content_hash(library[node.op], library, new_names)
        for callee in _iter_callees(node):
            callee.name = _register_by_content_hash(library[callee.name], library, new_names)
    name = f"fusetape_{hash_function_def(function)}"
    function.signature.name = name
    if not eager_context().has_function(name):
        eager_context().add_function_def(function)
    new_names[original.signature.name] = name
    return name


def _iter_callees(node: NodeDef) -> Iterator[Any]:
    """Yields the function references in the attributes of `node`."""
    for value in node.attr.values():
        if value.HasField("func"):
            yield value.func
        yield from value.list.func
