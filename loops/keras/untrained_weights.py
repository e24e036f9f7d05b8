"""Rejects weights that a Keras model holds and differentiates through, but never updates.

Keras 3 does not track a tf.Module or a bare tf.Variable, and neither version tracks one in a closure. Such
weights are missing from `model.trainable_weights`, so a `train_step` silently leaves them as initialized.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any
from unittest import mock

import tensorflow as tf

from fusetape.kernels.graph.blocks import READ_OPS
from fusetape.kernels.graph.subgraphs import get_subgraphs
from fusetape.kernels.types import Nest
from fusetape.kernels.xla.tracing import convert_with_autograph, disable_autograph
from fusetape.layers.introspection import object_graph, tracking
from fusetape.layers.introspection.keras_versions import (
    Model,
    get_keras_module,
    get_keras_module_name,
    get_node_arguments,
    is_keras_layer,
)

# The ops that require a variable's handle, but do not change its value.
_NON_WRITING_OPS = frozenset({*READ_OPS, "DisableCopyOnRead", "VarIsInitializedOp"})


class CheckedTrainStep:
    """Calls a model's `train_step`, and raises if that leaves an untracked weight untrained.

    The check follows the step, which may create the weights. During tracing, it still precedes any update.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._is_checked_eagerly = False

    @disable_autograph
    def __call__(self, train_step: Callable[[Nest], Any], data: Nest) -> Any:
        """Returns the result of `train_step(data)`.

        Raises:
            ValueError: The loss has a gradient for a weight that is neither tracked, frozen nor updated.
        """
        logs = convert_with_autograph(train_step)(data)
        if not (tf.executing_eagerly() and self._is_checked_eagerly):
            self._check_weights(lambda: convert_with_autograph(train_step)(data))
            self._is_checked_eagerly = tf.executing_eagerly()
        return logs

    def _check_weights(self, step: Callable[[], object]) -> None:
        weights = _find_untracked_weights(self._model)
        if not weights:
            return
        try:
            weights = _select_untrained_weights(step, weights)
        except Exception:
            # A step that only runs eagerly cannot be inspected, but the default `train_step` is known to
            # update only tracked weights.
            if type(self._model).train_step is not get_keras_module(self._model).Model.train_step:
                return
        if weights:
            names = ", ".join(map(tracking.get_variable_name, weights))
            raise ValueError(
                f"Keras does not track {names} in the model {self._model.name}, so it would not be trained. "
                "Wrap the module that holds it in `fusetape.layers.keras.ModuleLayer`, create it with "
                "`add_weight`, or freeze it with `trainable=False`."
            )


@contextlib.contextmanager
def check_weights_in_model_fit(model: Model) -> Iterator[None]:
    """Applies `CheckedTrainStep` to the calls of `Model.fit` in the block."""
    if _find_untracked_weights(model):
        model.train_function = None  # a cached trace would skip the check
    checked_step = CheckedTrainStep(model)
    train_step = model.train_step
    with tracking.patch_attributes(
        model, train_step=disable_autograph(lambda data: checked_step(train_step, data))
    ):
        yield


def _find_untracked_weights(model: Model) -> list[tracking.Variable]:
    """Returns the trainable weights in the model's attributes and `call` that Keras does not list."""
    layers = list(model._flatten_layers())
    arguments = (argument for layer in layers if layer.trainable for argument in get_node_arguments(layer))
    weights = list(filter(tracking.is_variable, arguments))
    ignored_weights = [weight for layer in layers for weight in tracking.get_direct_weights(layer)]
    skipped_paths: set[object_graph.ObjectPath] = set()
    code_paths: set[object_graph.ObjectPath] = set()
    for path, parent, value in object_graph.walk_object_graph({"model": model}, settings_only=True):
        if isinstance(parent, FunctionType) or path[:-1] in code_paths:
            code_paths.add(path)
        # Other methods may read networks that are not part of the model, such as a perceptual loss's.
        is_other_method = isinstance(parent, type) and path[-1] not in ("call", "__call__", "__bases__")
        is_external_layer = (
            path in code_paths
            and is_keras_layer(value)
            and get_keras_module_name(value) == get_keras_module_name(model)
        )
        if is_other_method or is_external_layer or path[:-1] in skipped_paths:
            skipped_paths.add(path)
        elif tracking.is_module(value) and not getattr(value, "trainable", True):
            skipped_paths.add(path)
            ignored_weights += _get_attribute_variables(value)
        elif tracking.is_module(value):
            weights += _get_attribute_variables(value)
        elif tracking.is_variable(value):
            weights.append(value)
    ignored_ids = {id(tracking.get_tf_variable(weight)) for weight in ignored_weights}
    return [
        weight
        for weight in tracking.deduplicate_variables(weights)
        if _is_differentiable(weight) and id(tracking.get_tf_variable(weight)) not in ignored_ids
    ]


def _is_differentiable(weight: tracking.Variable) -> bool:
    # tf-keras marks its integer step counters as trainable.
    dtype = tf.as_dtype(weight.dtype)
    return bool(weight.trainable and (dtype.is_floating or dtype.is_complex))


def _get_attribute_variables(module: tracking.Module) -> list[tracking.Variable]:
    """Returns the variables in the direct attributes of a layer or module, including private ones."""
    return list(filter(tracking.is_variable, tracking.iter_attribute_values(module)))


def _select_untrained_weights(
    step: Callable[[], object], weights: Sequence[tracking.Variable]
) -> list[tracking.Variable]:
    """Traces `step` without running it, and returns the weights that have a gradient but no update.

    A network that the step calls outside its tape or behind `stop_gradient`, such as a teacher, has none.
    """
    variables = list(map(tracking.get_tf_variable, weights))
    differentiated_ids: set[int] = set()
    compute_gradient = tf.GradientTape.gradient
    graphs: list[tf.Graph] = []

    def record_gradient(tape: tf.GradientTape, target: Nest, sources: Nest, *args: Any, **kwargs: Any) -> Any:
        # The default graph is per thread, so tapes of other threads are unaffected.
        # A tape that fills in zeros, as in a Switch, would report a gradient for every weight.
        options = [*args[1:], kwargs.get("unconnected_gradients")]
        fills_zeros = any(option in ("zero", tf.UnconnectedGradients.ZERO) for option in options)
        if fills_zeros or not _is_nested_graph(tf.compat.v1.get_default_graph(), graphs):
            return compute_gradient(tape, target, sources, *args, **kwargs)
        gradients, extra_gradients = compute_gradient(tape, target, (sources, variables), *args, **kwargs)
        for variable, gradient in zip(variables, extra_gradients, strict=True):
            if gradient is not None:
                differentiated_ids.add(id(variable))
        return gradients

    def run_step() -> None:
        graphs.append(tf.compat.v1.get_default_graph())
        step()

    # A tape is local to the step, and TensorFlow has no hook that reports what it differentiates.
    with mock.patch.object(tf.GradientTape, "gradient", disable_autograph(record_gradient)):
        graph = tf.function(run_step, autograph=False).get_concrete_function().graph
    updated_ids = {id(handle) for handle, placeparent in graph.captures if _is_updated(placeparent)}
    return [
        weight
        for weight, variable in zip(weights, variables, strict=True)
        if id(variable) in differentiated_ids and id(variable.handle) not in updated_ids
    ]


def _is_nested_graph(graph: tf.Graph | None, outer_graphs: Sequence[tf.Graph]) -> bool:
    while graph is not None and graph not in outer_graphs:
        graph = getattr(graph, "outer_graph", None)
    return graph is not None


def _is_updated(handle: tf.Tensor) -> bool:
    """Returns whether an op writes the variable, in this graph or in a function that receives its handle."""
    for op in handle.consumers() if handle.dtype == tf.resource else ():
        if _is_write_op(op):
            return True
        if op.type == "Identity" and _is_updated(op.outputs[0]):
            return True
        for function in get_subgraphs(op):
            # An If takes its condition before the arguments of its branches.
            arguments = zip(reversed(op.inputs), reversed(function.inputs), strict=False)
            if any(outer is handle and _is_updated(inner) for outer, inner in arguments):
                return True
    return False


def _is_write_op(op: tf.Operation) -> bool:
    """Returns whether `op` may write a variable. An unknown op that requires a handle is assumed to.

    An op that accepts any dtype, such as Identity or While, declares no resource input in its OpDef.
    """
    requires_handle = any(argument.type == tf.resource.as_datatype_enum for argument in op.op_def.input_arg)
    return requires_handle and op.type not in _NON_WRITING_OPS
