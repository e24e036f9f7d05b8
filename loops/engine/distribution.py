"""Finds the distribution strategy of a model, and creates variables outside it."""

import contextlib
from collections.abc import Iterable

import tensorflow as tf

from fusetape.kernels.graph.blocks import build_block
from fusetape.kernels.types import ConcreteFunction
from fusetape.kernels.xla import private
from fusetape.layers.introspection import tracking
from fusetape.loops.engine.variables import get_captured_variables, list_state_variables


def disable_distribution() -> contextlib.AbstractContextManager[None]:
    """Returns a scope in which new variables are plain, even in a strategy's scope or a second trace."""
    return tf.variable_creator_scope(lambda _, **options: private.create_plain_variable(**options))


def get_strategy(state: object) -> tf.distribute.Strategy | None:
    """Returns the strategy of the current scope, or else that of the variables in `state`, if any."""
    if tf.distribute.has_strategy():
        return tf.distribute.get_strategy()
    for variable in map(tracking.get_tf_variable, list_state_variables(state)):
        if isinstance(variable, tf.distribute.DistributedValues):
            return variable.distribute_strategy
    return None


def check_no_strategy(state: object, feature: str) -> None:
    """Raises ValueError if a strategy's scope is active, or if the variables in `state` are distributed."""
    strategy = get_strategy(state)
    if strategy is not None:
        name = type(strategy).__name__.replace("CollectiveAllReduce", "MultiWorkerMirrored")
        raise ValueError(
            f"{feature} cannot run under {name}. To train on its replicas, create a Loop or a Trainer inside "
            "its scope, and call `run` or `fit`."
        )


def check_no_distributed_update(trace: ConcreteFunction) -> None:
    """Raises ValueError if `trace`, which runs on one device, writes a weight that has copies on others."""
    weights = [x for x in get_captured_variables(trace) if x.trainable]
    weights_by_handle = {id(x.handle): x for x in weights if len(private.get_variable_copies(x)) > 1}
    if not weights_by_handle:
        return
    block = build_block(trace.graph, inlines_jit_calls=True)
    for value in block.inputs:
        weight = weights_by_handle.get(id(value.captured))
        if weight is not None and block.writes_value(value):
            raise ValueError(
                f"The step updates the distributed variable {weight.name!r}, but runs without its strategy. "
                "Create the Loop in the strategy's scope, or pass the model in `state`."
            )


def update_distributed_copies(variables: Iterable[tf.Variable]) -> None:
    """Assigns each of the primary `variables` to its other copies, which `strategy.run` and Keras read.

    A variable that is read as the sum of its copies is skipped.
    """
    for variable in variables:
        if not private.is_summed_on_read(variable):
            for copy in private.get_variable_copies(variable)[1:]:
                copy.assign(variable.read_value())
