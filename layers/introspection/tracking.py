"""Finds the submodules and weights of a model that mixes tf.Modules with Keras 3 and tf-keras layers.

Neither framework can: a tf.Module does not track a Keras 3 layer, nor a Keras 3 layer a tf.Module.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from fusetape.kernels.types import Nest
from fusetape.layers.introspection.keras_versions import get_keras_module_name, is_keras_layer

Module: TypeAlias = tf.Module | keras.Layer  # a tf-keras layer is a tf.Module
LayerLike: TypeAlias = Module | Callable[..., Nest]
Variable: TypeAlias = tf.Variable | keras.Variable

_SCALAR_TYPES = frozenset({type(None), bool, int, float, str})


def is_module(value: object) -> bool:
    """Returns whether `value` is a tf.Module or a Keras layer, and so can own weights."""
    return isinstance(value, Module)


def is_variable(value: object) -> bool:
    """Returns whether `value` is a TensorFlow or Keras 3 variable."""
    return isinstance(value, Variable)


def is_dtype_policy(value: object) -> bool:
    """Returns whether `value` is a dtype policy of Keras 3 or tf-keras."""
    return hasattr(type(value), "compute_dtype") and not is_module(value)


def get_tf_variable(variable: Variable) -> tf.Variable:
    """Returns the tf.Variable that a Keras 3 variable wraps, or else `variable`."""
    return variable.value if isinstance(variable, keras.Variable) else variable


def unwrap_with_constraint(variable: Variable) -> tf.Variable:
    """Returns the tf.Variable, after copying the constraint of its Keras 3 wrapper to it for custom steps."""
    if isinstance(variable, keras.Variable) and variable.constraint is not None:
        variable.value._constraint = variable.constraint
    return get_tf_variable(variable)


def get_variable_name(variable: Variable) -> str:
    """Returns the path of `variable` if it has one, and otherwise its name."""
    return str(getattr(variable, "path", variable.name)).removesuffix(":0")


def deduplicate_variables(variables: Iterable[Any]) -> list[Any]:
    """Returns the first occurrence of each variable. A Keras 3 wrapper counts as its tf.Variable."""
    variables_by_id: dict[int, Any] = {}
    for variable in variables:
        variables_by_id.setdefault(id(get_tf_variable(variable)), variable)
    return list(variables_by_id.values())


def iter_leaves(value: object) -> Iterator[Any]:
    """Yields the non-scalar items of nested lists, tuples and mappings in order, or else `value`."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            if type(item) not in _SCALAR_TYPES:
                yield from iter_leaves(item)
    else:
        yield value


def iter_attribute_values(module: Module) -> Iterator[Any]:
    """Yields the leaves of a module's attributes, except for TensorFlow's tracking state."""
    return iter_leaves([value for name, value in vars(module).items() if not name.startswith("_self_")])


def get_submodules(module: Module) -> list[Any]:
    """Returns the modules that `module` references directly, each once."""
    candidates: list[Any] = []
    if is_keras_layer(module):  # a tf-keras model stores its layers in its tracking state
        candidates.extend(iter_leaves(getattr(module, "layers", ())))
    candidates.extend(iter_attribute_values(module))
    submodules_by_id = {id(value): value for value in candidates if is_module(value)}
    return list(submodules_by_id.values())


def iter_modules(root: object, into_keras: bool = True) -> Iterator[Any]:
    """Yields each module under `root` once, parents first.

    A module's submodules are looked up after it is yielded, so the caller may build it in between.

    Args:
        root: A module, or nested containers of modules.
        into_keras: Whether to yield the submodules of Keras layers too.
    """
    return (module for module, _ in _iter_modules_with_owners(root, into_keras))


def get_weights(root: object) -> list[Any]:
    """Returns every weight under `root`, in Keras's order."""
    return deduplicate_variables(
        weight for module in iter_modules(root) for weight in get_direct_weights(module)
    )


def get_trainable_weights(root: object) -> list[Any]:
    """Returns the weights under `root` that are trainable and whose layer is not frozen."""
    trainable_weights = []
    # The outermost Keras layer that lists a weight decides whether it is trainable.
    keras_weight_ids: set[int] = set()
    for module, owner in _iter_modules_with_owners(root, into_keras=True):
        is_keras = is_keras_layer(module)
        if is_keras:
            candidates = module.trainable_weights
        elif owner is None or owner.trainable:
            candidates = [weight for weight in get_direct_weights(module) if weight.trainable]
        else:
            continue
        for weight in candidates:
            if id(get_tf_variable(weight)) not in keras_weight_ids:
                trainable_weights.append(weight)
        if is_keras:
            keras_weight_ids.update(id(get_tf_variable(weight)) for weight in module.weights)
    return deduplicate_variables(trainable_weights)


def get_weight_owners(root: object) -> dict[int, Any]:
    """Returns, by the id of each weight, the innermost layer that can freeze it, or None."""
    owners = {}
    for module, owner in _iter_modules_with_owners(root, into_keras=True):
        for weight in get_direct_weights(module):
            owners[id(weight)] = owner
    return owners


def get_direct_weights(module: Module) -> list[Any]:
    """Returns the weights that a tf.Module references directly, trainable first, or all of a Keras layer."""
    if is_keras_layer(module):
        is_unbuilt_model = hasattr(module, "train_step") and not module.built
        if is_unbuilt_model and get_keras_module_name(module) == "tf_keras":  # whose `weights` would raise
            return []
        return list(filter(is_variable, module.weights))  # tf-keras also lists an adapted lookup table
    variables = deduplicate_variables(filter(is_variable, iter_attribute_values(module)))
    return sorted(variables, key=lambda variable: not variable.trainable)


@contextlib.contextmanager
def patch_attributes(target: object, **replacements: object) -> Iterator[None]:
    """Replaces attributes of `target` inside the context, bypassing `__setattr__` and attribute tracking."""
    originals = {name: vars(target)[name] for name in replacements if name in vars(target)}
    vars(target).update(replacements)
    try:
        yield
    finally:
        for name in replacements.keys() - originals.keys():
            del vars(target)[name]
        vars(target).update(originals)


@contextlib.contextmanager
def build_in_init_scope(root: object) -> Iterator[None]:
    """Makes the unbuilt Keras 3 layers and optimizers under `root` build in `tf.init_scope`.

    Otherwise they build in the first trace that calls them, which loses what `build` computes or assigns.
    """
    candidates_by_id = {id(value): value for value in (*iter_leaves(root), *iter_modules(root))}
    with contextlib.ExitStack() as patches:
        for value in candidates_by_id.values():
            if isinstance(value, keras.Optimizer | keras.Layer) and not value.built:
                patches.enter_context(patch_attributes(value, build=tf.init_scope()(value.build)))
        yield


def _iter_modules_with_owners(root: object, into_keras: bool) -> Iterator[tuple[Any, Any]]:
    """Yields each module with the layer that can freeze it: itself, the enclosing layer, or None."""
    visited_ids: set[int] = set()
    stack = [(value, None) for value in iter_leaves(root) if is_module(value)]
    stack.reverse()
    while stack:
        module, owner = stack.pop()
        if id(module) in visited_ids:
            continue
        visited_ids.add(id(module))
        if hasattr(module, "trainable"):
            owner = module
        yield module, owner
        if into_keras or not is_keras_layer(module):
            stack.extend((submodule, owner) for submodule in reversed(get_submodules(module)))
