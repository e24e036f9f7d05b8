"""Resolves identifiers to Keras initializers, regularizers, constraints, losses, metrics and optimizers."""

import inspect
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias

import keras

# A name, a config, a class, an instance or a function, as Keras accepts for a loss or an initializer.
Identifier: TypeAlias = str | dict[str, Any] | Callable[..., Any] | keras.Optimizer | None


def check_tensorflow_backend() -> None:
    """Raises RuntimeError unless the backend of Keras 3 is TensorFlow."""
    backend = keras.backend.backend()
    if backend != "tensorflow":
        raise RuntimeError(
            f"fusetape needs Keras 3 to run on TensorFlow, but its backend is {backend!r}. "
            "Set KERAS_BACKEND=tensorflow before importing Keras."
        )


def resolve_identifier(kind: str, identifier: Identifier) -> Any:
    """Returns the Keras object that `identifier` denotes, or None for None.

    Args:
        kind: The kind of object, such as "initializer" or "loss", which selects the Keras module.
        identifier: A name or config to look up, a class to instantiate, or an object to return unchanged.

    Raises:
        ValueError: Keras has no such name.
        TypeError: `identifier` has none of these types.
    """
    check_tensorflow_backend()
    if inspect.isclass(identifier):
        return identifier()
    if isinstance(identifier, str | dict):
        module = keras.losses if kind == "loss" else getattr(keras, f"{kind}s")
        try:
            return module.get(identifier)
        except (ValueError, TypeError):
            valid_names = ", ".join(_list_valid_names(module))
            raise ValueError(f"Unknown {kind} {identifier!r}. The valid names are {valid_names}.") from None
    is_optimizer = kind == "optimizer" and hasattr(identifier, "apply_gradients")
    if identifier is None or callable(identifier) or is_optimizer:
        return identifier
    raise TypeError(f"The {kind} must be a name or a Keras object. Received: {identifier!r}.")


def _list_valid_names(module: ModuleType) -> list[str]:
    """Returns one spelling that `module.get` accepts for each member of a Keras module, sorted."""
    valid_names = set()
    for name in dir(module):
        snake_case_name = re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", name).lower()
        for spelling in (snake_case_name, name.lower(), name):
            try:
                module.get(spelling)
            except Exception:  # an unknown name, or a class with required arguments
                continue
            valid_names.add(spelling)
            break
    return sorted(valid_names)
