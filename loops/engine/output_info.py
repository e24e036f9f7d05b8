"""Traces a model's forward pass once, to build the model and to get the specs of its outputs."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import tensorflow as tf

from fusetape.kernels import context
from fusetape.kernels.types import Nest
from fusetape.layers.core import calling, inputs
from fusetape.layers.core.masks import get_masks
from fusetape.layers.core.randomness import get_generator_states
from fusetape.layers.introspection import object_graph, tracking
from fusetape.layers.introspection.batch_independence import is_batch_independent
from fusetape.layers.introspection.tracking import LayerLike
from fusetape.loops.data.array_buffers import ArrayBundle, pack_structure, pad_rows
from fusetape.loops.engine.compiler import Compiler
from fusetape.loops.engine.rollback import VariableSnapshot
from fusetape.loops.engine.variables import get_local_variables


class OutputInfo(NamedTuple):
    """The properties of a model's outputs.

    Attributes:
        output_spec: A nest of TensorSpecs.
        ignores_batch_size: Whether the loss is independent of which examples share a batch. Batch
            statistics, a mask or an added loss make it False.
    """

    output_spec: Nest
    ignores_batch_size: bool


def trace_forward_pass(
    model: LayerLike,
    x: Nest,
    compiler: Compiler,
    batch_size: int,
    shapes: Sequence[tf.TensorShape] | None = None,
) -> OutputInfo:
    """Traces `model` on a batch like `x`, which builds it and changes none of its state.

    `batch_size` must be that of a real batch, since a stateful layer keeps a state for each example.
    `shapes`, one for each array, replace those of the batch, and may have unknown dimensions.
    """
    bundle = ArrayBundle(x)
    cast_inputs = compiler.create_input_cast(bundle.keeps_dtype)
    arrays = [pad_rows(array[:batch_size], batch_size) for array in bundle.arrays]
    flat_batch = cast_inputs(list(map(tf.constant, arrays)))
    infos = []

    def run_forward_pass(flat_batch: list[tf.Tensor]) -> None:
        with context.override_context(training=False, penalties=[]) as call_context:
            outputs = calling.call_layer(model, pack_structure(bundle.structure, flat_batch), False)
        has_keras_losses = any(getattr(module, "_losses", None) for module in tracking.iter_modules(model))
        has_mask = get_masks(outputs) is not None
        ignores_batch_size = not (call_context.penalties or has_keras_losses or has_mask)
        infos.append(OutputInfo(inputs.get_specs(outputs), ignores_batch_size))

    tracer = compiler.tracer
    with tracer.enter_step():
        if compiler.options.run_eagerly:
            with _preserve_state(model, tracer.seed_stream.state):
                run_forward_pass(flat_batch)
        else:
            if shapes is not None:
                flat_batch = list(map(tf.TensorSpec, shapes, [tensor.dtype for tensor in flat_batch]))
            tf.function(run_forward_pass, autograph=False).get_concrete_function(flat_batch)
    tracer.seed_keras_layers()
    info = infos[-1]
    return info._replace(ignores_batch_size=info.ignores_batch_size and is_batch_independent(model))


@contextlib.contextmanager
def _preserve_state(model: LayerLike, seed_state: tf.Variable) -> Iterator[None]:
    """Restores the model's non-trainable variables, and zeroes recurrent states that the block creates."""
    values = (node.value for node in object_graph.walk_object_graph({"model": model}))
    model_variables = filter(tracking.is_variable, values)
    variables = get_local_variables([seed_state, *model_variables, *get_generator_states(model)])
    snapshot = VariableSnapshot.capture_values([variable for variable in variables if not variable.trainable])
    yield
    for layer in tracking.iter_modules(model):
        if getattr(layer, "stateful", False):
            states = tracking.iter_leaves(getattr(layer, "states", None))
            for state in filter(tracking.is_variable, states):
                state.assign(tf.zeros(state.shape, state.dtype))
    snapshot.restore_values()
