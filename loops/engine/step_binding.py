"""Calls a user's step function in the way that its signature asks for."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from fusetape.kernels.context import SeedSource
from fusetape.kernels.types import Nest
from fusetape.kernels.xla.tracing import convert_with_autograph

Arguments = dict[int | str, Nest]  # by position or by keyword


class StepBinding:
    """Binds data and seeds to the parameters of `step`, and converts it with AutoGraph."""

    def __init__(self, step: Callable[..., Any], seed_source: SeedSource) -> None:
        self._step = step
        self._seed_source = seed_source
        self._parameters = inspect.signature(step).parameters

    def call_with_arguments(self, arguments: Arguments) -> Nest:
        """Calls the step with positional and keyword arguments, and with a seed if it accepts one."""
        args = [value for key, value in arguments.items() if isinstance(key, int)]
        kwargs = {key: value for key, value in arguments.items() if isinstance(key, str)}
        unbound_names = list(self._parameters)[len(args) :]
        if "seed" in unbound_names and "seed" not in kwargs:
            kwargs["seed"] = self._seed_source.next()
        return convert_with_autograph(self._step)(*args, **kwargs)

    def call_on_batch(self, batch: Nest) -> Mapping[str, tf.Tensor]:
        """Binds a batch to the step's parameters, and returns the step's scalars by name."""
        arguments: Arguments
        if batch is None:
            arguments = {}
        elif isinstance(batch, dict) and batch.keys() <= self._parameters.keys():
            arguments = batch
        elif isinstance(batch, list | tuple):
            arguments = dict(enumerate(batch))
        else:
            arguments = {0: batch}
        result = self.call_with_arguments(arguments)
        if isinstance(result, list | tuple):
            raise TypeError(
                "A step must return its values by name, as in {'loss': loss}, but returned a "
                f"{type(result).__name__}."
            )
        if result is None:
            return {}
        if isinstance(result, Mapping):
            return result
        return {"loss": result}
