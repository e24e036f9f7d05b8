"""Saves the second trace of Keras's own `train_step`.

`tf.function` traces again after a trace that creates variables, since code may behave differently once they
exist. The stock step builds the optimizer, the loss and the metrics before it uses them, so it does not.
"""

import contextlib
from collections.abc import Iterator

import keras
import tensorflow as tf

from fusetape.kernels.xla import private
from fusetape.layers.introspection import code_origin, tracking
from fusetape.layers.introspection.keras_versions import CompileLoss, CompileMetrics, Model, is_keras_builtin

_STEP_MEMBERS = ("train_step", "compute_loss", "compute_metrics", "get_metrics_result", "metrics")


@contextlib.contextmanager
def build_without_retrace(model: Model) -> Iterator[None]:
    """Hides from `tf.function` the variables of a Keras 3 model's optimizer, loss and metrics."""
    with contextlib.ExitStack() as patches:
        if _has_stock_step(model):
            for value in vars(model).values():
                if isinstance(value, keras.Optimizer | CompileLoss | CompileMetrics) and not value.built:
                    build = _create_ordinary_variables()(value.build)
                    patches.enter_context(tracking.patch_attributes(value, build=build))
        yield


def _has_stock_step(model: Model) -> bool:
    if not isinstance(model, keras.Model) or not vars(model).keys().isdisjoint(_STEP_MEMBERS):
        return False
    optimizer = model.optimizer
    return (
        all(getattr(type(model), name) is getattr(keras.Model, name) for name in _STEP_MEMBERS)
        and is_keras_builtin(optimizer)
        and not code_origin.has_user_method(type(optimizer))
        # Until it is built, this one scales the loss by a constant.
        and not isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    )


@contextlib.contextmanager
def _create_ordinary_variables() -> Iterator[None]:
    with tf.init_scope(), private.bypass_function_variable_creator():
        yield
