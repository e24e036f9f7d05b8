"""Compiled inference for any model. Pickles refer to `Predictor` by this module's path."""

import functools
import inspect
from typing import Any

from fusetape.kernels.types import Nest
from fusetape.layers.introspection import object_graph, tracking
from fusetape.layers.introspection.tracking import LayerLike
from fusetape.loops.data.feeds import Data
from fusetape.loops.engine.compiler import Compiler
from fusetape.loops.engine.inference import InferenceRunner
from fusetape.loops.engine.options import EngineOptions, JitCompile
from fusetape.loops.engine.output_info import trace_forward_pass
from fusetape.loops.engine.trace_cache import TraceCache
from fusetape.loops.engine.tracer import Tracer


class Predictor:
    """Runs a model's forward pass under XLA, on any number of examples, with few compiles.

    Args:
        model: A fusetape layer, any callable `tf.Module`, a Keras layer or model, or a function of one
            batch. A function receives `training=False` if it has that parameter.
        seed: Seeds the random ops that stay active in inference, as in Monte Carlo dropout.
        jit_compile: As for `Loop`.
        run_eagerly: As for `Loop`.
        check_finite: Whether to reject inputs that hold a NaN or infinity.

    Raises:
        TypeError: `model` is not callable, or is a class.
        ValueError: `seed` or `jit_compile` is invalid.

    Example:
        >>> import numpy as np
        >>> from fusetape import layers, loops
        >>> predictor = loops.Predictor(layers.Dense(3, "softmax"))
        >>> predictor(np.ones((5, 4), "float32")).shape
        (5, 3)
    """

    def __init__(
        self,
        model: LayerLike,
        *,
        seed: int | None = None,
        jit_compile: JitCompile = "auto",
        run_eagerly: bool = False,
        check_finite: bool = True,
    ) -> None:
        if inspect.isclass(model) or not callable(model):
            raise TypeError(f"`model` must be a layer, a callable module or a function. Received: {model!r}.")
        state = _find_state(model)
        self.check_finite = check_finite
        self._model = model
        self._create_copy = functools.partial(
            Predictor, seed=seed, jit_compile=jit_compile, run_eagerly=run_eagerly, check_finite=check_finite
        )
        options = EngineOptions(jit_compile, run_eagerly)
        tracer = Tracer(state, seed, seed_layers=False)
        compiler = Compiler(tracer, TraceCache({"model": model}), options)

        def build_model(x: Nest, batch_size: int) -> None:
            trace_forward_pass(model, x, compiler, batch_size)

        self._runner = InferenceRunner(model, compiler, build_model)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickles the model and the options, without the traces."""
        return self._create_copy, (self._model,)

    def __call__(self, x: Data, batch_size: int | None = None) -> Any:
        """Calls the model on `x` with `training=False`.

        Args:
            x: An array or a nest of arrays. Or a batched Dataset, generator or PyDataset that yields inputs,
                or tuples that start with them.
            batch_size: For arrays, the number of examples in each call. By default it follows their size.

        Returns:
            The outputs as NumPy arrays, in the structure that the model returns. Half floats become float32.

        Raises:
            CheckError: A runtime check failed, such as that of an embedding's indices.
            TypeError: The model returned a ragged or sparse tensor.
            ValueError: `x` is empty, infinite or not finite, or an output lacks the batch axis.
        """
        return self._runner.predict(x, batch_size, self.check_finite)


def _find_state(model: LayerLike) -> list[object]:
    """Returns the module, or the modules and variables that a function references."""
    if tracking.is_module(model):
        return [model]
    values = (node.value for node in object_graph.walk_object_graph({"model": model}, settings_only=True))
    return [value for value in values if tracking.is_module(value) or tracking.is_variable(value)]
