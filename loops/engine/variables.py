"""Lists the variables that a step reads and writes."""

from collections.abc import Iterable, Sequence

import tensorflow as tf

from fusetape.kernels.graph.blocks import READ_OPS
from fusetape.kernels.types import ConcreteFunction
from fusetape.layers.introspection import tracking
from fusetape.layers.introspection.keras_versions import get_variables


def get_local_variables(variables: Iterable[tracking.Variable]) -> list[tf.Variable]:
    """Returns the distinct `tf.Variable`s behind Keras or distributed variables.

    A distributed variable contributes its primary copy on this worker, which is the one that a trace uses.
    """
    tf_variables = map(tracking.get_tf_variable, variables)
    return tracking.deduplicate_variables([getattr(x, "values", [x])[0] for x in tf_variables])


def get_state_variables(state: object) -> list[tf.Variable]:
    """Returns the result of `get_local_variables` for the variables in `state`."""
    return get_local_variables(list_state_variables(state))


def list_state_variables(state: object) -> list[tracking.Variable]:
    """Returns the variables in a nest of modules, Keras layers, optimizers, metrics and bare variables."""
    variables = tracking.get_weights(state)
    for leaf in tracking.iter_leaves(state):
        if tracking.is_variable(leaf):
            variables.append(leaf)
        elif not tracking.is_module(leaf):
            variables += get_variables(leaf)
    return variables


def get_captured_variables(trace: ConcreteFunction) -> list[tf.Variable]:
    """Returns the variables of `trace` in capture order, which checkpoints rely on.

    `trace.variables` comes from a set, so its order differs between processes.
    """
    indices = {id(handle): index for index, handle in enumerate(trace.captured_inputs)}
    variables = get_local_variables(trace.variables)
    return sorted(variables, key=lambda variable: indices.get(id(variable.handle), -1))


def get_written_variables(trace: ConcreteFunction, state: object) -> list[tf.Variable]:
    """Returns the variables of `trace` and `state` that the trace may write, in capture order."""
    candidates = [*get_local_variables(trace.variables), *get_state_variables(state)]
    by_handle = {id(variable.handle): variable for variable in candidates}
    return [
        by_handle[id(handle)]
        for handle, placeholder in trace.graph.captures
        if id(handle) in by_handle and any(op.type not in READ_OPS for op in placeholder.consumers())
    ]


def get_read_handles(graph: tf.Graph | None) -> list[tf.Tensor]:
    """Returns the captures of a traced step that it does more with than to overwrite them."""
    captures = [] if graph is None else graph.captures
    return [
        handle
        for handle, placeholder in captures
        if any(op.type != "AssignVariableOp" for op in placeholder.consumers())
    ]


def are_all_finite(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """Returns a boolean scalar that is False if any floating-point tensor holds a NaN or infinity."""
    flags = [tf.reduce_all(tf.math.is_finite(tensor)) for tensor in tensors if tensor.dtype.is_floating]
    return tf.reduce_all(flags or [True])
