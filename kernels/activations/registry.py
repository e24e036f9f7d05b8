"""Looks up activations by name, and registers user-defined ones."""

import dataclasses
import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from fusetape.kernels.activations.formulas import ALIASES, BUILT_IN_FUNCTIONS
from fusetape.kernels.fusion import fused_op
from fusetape.kernels.types import TensorLike
from fusetape.kernels.xla.tracing import convert_with_autograph, disable_autograph

ActivationFunction = Callable[..., tf.Tensor]
ActivationLike = str | ActivationFunction | None


@disable_autograph
@dataclasses.dataclass(frozen=True, repr=False)
class NamedActivation:
    """A built-in or registered activation, with the values of its parameters.

    Attributes:
        name: The name under which it is looked up and saved.
        function: The function `function(z, **parameters)`.
        derivative: Its elementwise derivative, or None for automatic differentiation.
        parameters: The bound keyword arguments, as sorted (name, value) pairs so that they are hashable.
        built_in: Whether it is a built-in activation, as opposed to a registered one.
    """

    name: str
    function: ActivationFunction
    derivative: ActivationFunction | None = None
    parameters: tuple[tuple[str, Any], ...] = ()
    built_in: bool = False

    def __call__(self, z: TensorLike, **parameters: object) -> tf.Tensor:
        parameters = dict(self.parameters, **parameters)
        derivative = self.derivative
        if derivative is None:
            function = self.function
            if not self.built_in:
                function = convert_with_autograph(function)
            return function(tf.convert_to_tensor(z), **parameters)

        def compute_gradient(upstream: tf.Tensor, z: tf.Tensor, **parameters: object) -> tf.Tensor:
            return upstream * convert_with_autograph(derivative)(z, **parameters)

        return fused_op(self.function, compute_gradient).inline(z, **parameters)

    def __repr__(self) -> str:
        if not self.parameters:
            return self.name
        arguments = ", ".join(f"{key}={value!r}" for key, value in self.parameters)
        return f"{self.name}({arguments})"

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle by name. `function` may be unpicklable: the decorator rebinds its name to this object.
        module_name = None if self.built_in else self.function.__module__
        return _unpickled, (self.name, module_name, self.parameters)

    def __deepcopy__(self, memo: object) -> "NamedActivation":
        return self

    @property
    def __name__(self) -> str:
        return self.name

    def bind_parameters(self, **parameters: object) -> "NamedActivation":
        """Returns a copy with `parameters` bound, or raises `ValueError` if they do not fit the signature."""
        merged = dict(self.parameters, **parameters)
        try:
            inspect.signature(self.function).bind(None, **merged)
        except TypeError as error:
            raise ValueError(
                f"The activation {self.name!r} cannot be called with the parameters {merged}: {error}. "
                f"Pass its parameters as get_activation({self.name!r}, parameter=value)."
            ) from None
        return dataclasses.replace(self, parameters=tuple(sorted(merged.items())))


built_in_activations = {
    name: NamedActivation(name, function, built_in=True) for name, function in BUILT_IN_FUNCTIONS.items()
}
built_in_activations |= {alias: built_in_activations[name] for alias, name in ALIASES.items()}
registered_activations: dict[str, NamedActivation] = {}


@disable_autograph
def get_activation(
    identifier: str | ActivationFunction | None, /, **parameters: object
) -> ActivationFunction:
    """Returns the activation function for a name or a callable.

    Every activation name of Keras 3 and tf-keras is built in, with Keras 3's definition. A name from
    `register_activation` takes precedence over a built-in one.

    Args:
        identifier: A name, a callable, or None for the identity.
        **parameters: Keyword arguments to bind to the activation, such as `negative_slope`.

    Returns:
        A function of one tensor. An unregistered callable without `parameters` is returned unchanged.

    Raises:
        ValueError: If the name is unknown, or if `parameters` do not fit the signature of a named activation.
        TypeError: If `identifier` is not a string, a callable or None.

    Example:
        >>> get_activation("leaky_relu", negative_slope=0.5)([-2.0, 2.0]).numpy()
        array([-1.,  2.], dtype=float32)
    """
    if identifier is None:
        return built_in_activations["linear"]
    if isinstance(identifier, str):
        return _get_activation_by_name(identifier).bind_parameters(**parameters)
    if not callable(identifier):
        raise TypeError(f"An activation must be a name or a callable. Received: {identifier!r}.")
    if isinstance(identifier, NamedActivation) and not parameters:
        return identifier
    function = identifier
    if isinstance(identifier, functools.partial) and not identifier.args:
        function = identifier.func
        parameters = identifier.keywords | parameters
    for activation in registered_activations.values():
        if activation.function is function:
            return activation.bind_parameters(**parameters)
    if isinstance(function, NamedActivation):
        return function.bind_parameters(**parameters)
    if parameters:
        return functools.partial(function, **parameters)
    return identifier


def register_activation(
    name: str, fn: ActivationFunction | None = None, derivative: ActivationFunction | None = None
) -> Any:
    """Registers a custom activation, so that kernels, layers and the Keras layers accept its name.

    A saved model stores the name, so register the activation before loading the model.

    Args:
        name: The name that layers and saved models use. It replaces an earlier registration.
        fn: A function `fn(z, **parameters)` of TensorFlow ops, where `z` is the pre-activation. Omit it to
            use `register_activation` as a decorator.
        derivative: A function `derivative(z, **parameters)` that returns the derivative of an elementwise
            `fn`. Defaults to automatic differentiation.

    Returns:
        The registered activation, or a decorator that registers its argument if `fn` is None.

    Raises:
        TypeError: If `name` is not a string, or if `fn` or `derivative` is not callable.

    Example:
        >>> @register_activation("scaled_square")
        ... def scaled_square(z, scale=1.0):
        ...     return scale * z * z
        >>> get_activation("scaled_square", scale=2.0)([3.0]).numpy()
        array([18.], dtype=float32)
    """
    if not isinstance(name, str):
        raise TypeError(f"`name` must be a string, as in @register_activation('snake'). Received: {name!r}.")
    if fn is None:
        return functools.partial(register_activation, name, derivative=derivative)
    if not callable(fn) or not (derivative is None or callable(derivative)):
        raise TypeError(
            f"`fn` and `derivative` of the activation {name!r} must be callable. "
            f"Received: fn={fn!r}, derivative={derivative!r}."
        )
    registered_activations[name] = NamedActivation(name, fn, derivative)
    return registered_activations[name]


def _get_activation_by_name(name: str) -> NamedActivation:
    activation = registered_activations.get(name) or built_in_activations.get(name)
    if activation is None:
        valid_names = ", ".join(sorted(built_in_activations | registered_activations))
        raise ValueError(f"Unknown activation {name!r}. The valid names are {valid_names}.")
    return activation


# Pickles store the name, module and argument order of this function, so they must not change.
def _unpickled(
    name: str, module_name: str | None, parameters: tuple[tuple[str, Any], ...]
) -> NamedActivation:
    """Restores a pickled activation. `module_name` is the module that defines it, or None for a built-in."""
    if module_name is None:
        return dataclasses.replace(built_in_activations[name], parameters=parameters)
    if name not in registered_activations:
        importlib.import_module(module_name)
    if name not in registered_activations:
        raise ValueError(f"Register the activation {name!r} before unpickling a layer that uses it.")
    return dataclasses.replace(registered_activations[name], parameters=parameters)
