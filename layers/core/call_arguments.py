"""Passes the training flag and the padding mask to functions whose signatures declare them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from fusetape.kernels.types import Nest, TrainingFlag
from fusetape.layers.core import masks

_TRAINING_PARAMETER_NAMES = ("training", "is_training")  # the conventions of Keras and of Sonnet


def get_context_arguments(
    function: Callable[..., Any], training: TrainingFlag, x: Nest, positional_count: int = 0
) -> dict[str, Any]:
    """Returns the training flag and the mask of `x` as keyword arguments, if `function` declares them.

    Args:
        function: The function to be called.
        training: The value for a parameter named `training` or `is_training`.
        x: The input. Its mask, if it has one, is the value for a parameter named `mask`.
        positional_count: The number of leading parameters that the caller passes by position.
    """
    parameter_names = _get_keyword_parameter_names(function, positional_count)
    kwargs: dict[str, Any] = {name: training for name in parameter_names if name in _TRAINING_PARAMETER_NAMES}
    if "mask" in parameter_names:
        mask = masks.get_masks(x)
        if mask is not None:
            kwargs["mask"] = mask
    return kwargs


@functools.lru_cache(maxsize=1024)
def _get_keyword_parameter_names(function: Callable[..., Any], positional_count: int) -> list[str]:
    """Returns the names of the parameters that `positional_count` positional arguments leave unbound."""
    names = []
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        if index >= positional_count or parameter.kind is parameter.KEYWORD_ONLY:
            names.append(parameter.name)
    return names
