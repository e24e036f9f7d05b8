"""Traverses the objects that a value references: attributes, items, and the variables that its code reads.

The trace cache uses the traversal to detect mutations, `save` to store them, and checkpoints to compare runs.
Models and checkpoints store the paths, so the keys and the traversal order are part of the file format.

A *setting* is a child that two equally configured copies of an object have in common, unlike a generated
name or a cache.
"""

import argparse
import collections
import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from fusetape.kernels.activations.registry import NamedActivation
from fusetape.kernels.fusion import FusedOp
from fusetape.kernels.native.op import NativeOp
from fusetape.layers.introspection import code_analysis, tracking
from fusetape.layers.introspection.code_origin import has_fusetape_code, is_framework, is_local, is_user_code
from fusetape.layers.introspection.keras_versions import is_keras_builtin, is_keras_layer

SCALAR_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes})
SEQUENCE_TYPES = (list, tuple, collections.deque)

_CODE_TYPES = (FunctionType, MethodType, type, ModuleType)
_NAMESPACE_TYPES = (SimpleNamespace, argparse.Namespace)
_DATA_TYPES = (*SCALAR_TYPES, *SEQUENCE_TYPES, *_NAMESPACE_TYPES, dict, np.ndarray)
# The framework classes whose attributes are traversed, besides those with a `get_config` method.
_TRAVERSED_FRAMEWORK_TYPES = (
    *_NAMESPACE_TYPES,
    collections.ChainMap,
    collections.UserDict,
    collections.UserList,
    np.poly1d,
    *np.polynomial.Polynomial.__bases__,
    tf.Module,
    keras.Variable,
    NamedActivation,
)
# For each type that wraps functions, the attributes that reference them.
_WRAPPER_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    FusedOp: ("_forward", "_backward"),
    NativeOp: ("_forward", "_output_specs", "_backward"),
}
# Attributes that Keras overwrites during use, and that no step depends on.
_KERAS_BOOKKEEPING_ATTRIBUTES = frozenset(
    """_called _eval_data_handler _eval_epoch_iterator _fusetape_loops _inbound_nodes _inbound_nodes_value
    _loss_ids _losses _losses_override _outbound_nodes _outbound_nodes_value _parent_path _path build history
    predict_function stop_evaluating stop_predicting stop_training test_function train_function
    train_tf_function""".split()  # noqa: SIM905
)
# Public attributes of Keras objects that differ between two copies of one model.
_KERAS_NON_SETTINGS = frozenset(
    """built compiled compiled_loss compiled_metrics input_names input_spec inputs loss name optimizer
    output_names outputs seed_generator states steps_per_execution""".split()  # noqa: SIM905
)
# Private attributes of the frameworks that store a user's setting.
_PRIVATE_SETTINGS = frozenset(
    """_activity_regularizer _compute_dtype_object _constraint _dtype_policy _fn _fn_kwargs _hyper _kernel
    _learning_rate _regularizer _trainable""".split()  # noqa: SIM905
)

_SHAPE_ACCESSORS = frozenset({"get_shape", "int_shape", "shape"})
# Special methods, which code calls without referencing their names.
_OPERATOR_METHODS = frozenset({"__call__", "__getattr__", "__getitem__", "__iter__"})

ObjectPath = tuple[Any, ...]


class Node(NamedTuple):
    """One reference in the object graph.

    Attributes:
        path: The keys that lead from the roots to `value`.
        parent: The object that references `value` under the key `path[-1]`.
        value: The referenced object.
    """

    path: ObjectPath
    parent: Any
    value: Any


def walk_object_graph(roots: Mapping[str, Any], settings_only: bool = False) -> Iterator[Node]:
    """Yields each reference under `roots` in breadth-first order, those reachable without code first.

    An object is yielded once per reference, but its children only once.

    Code can reach much that it never reads, such as the replay buffer of an agent whose method is the step.
    So if an object is reachable only through code, only the attributes that some code names are traversed.

    Args:
        roots: The objects to start from, by the first key of their paths.
        settings_only: Whether to traverse only settings.
    """
    data_queue = collections.deque(Node((key,), roots, value) for key, value in roots.items())
    code_queue: collections.deque[Node] = collections.deque()
    # By attribute name, the nodes that are traversed only once some code references that name.
    deferred_nodes: dict[str, list[Node]] = collections.defaultdict(list)
    referenced_names = {"__class__", *_OPERATOR_METHODS}
    visited: dict[int, object] = {}  # keeps each object alive, so that its id is not reused
    while queue := data_queue or code_queue:
        node = queue.popleft()
        yield node
        if type(node.value) in SCALAR_TYPES:
            continue
        value = unwrap_container(node.value)
        if id(value) in visited:
            continue
        visited[id(value)] = value
        if isinstance(value, FunctionType) and is_user_code(value.__module__):
            names = code_analysis.get_referenced_names(value.__code__)
            referenced_names |= names
            for name in sorted(names):
                code_queue.extend(deferred_nodes.pop(name, ()))
        is_data = queue is data_queue and not isinstance(value, _CODE_TYPES)
        is_library = isinstance(value, ModuleType) and not is_user_code(value.__name__)
        for key, child in get_children(value, settings_only).items():
            if is_library and not _is_traversed_library_global(child):
                continue
            child_node = Node((*node.path, key), value, child)
            if is_data:
                data_queue.append(child_node)
            elif key in referenced_names or not _requires_name_reference(value, key):
                code_queue.append(child_node)
            else:
                deferred_nodes[key].append(child_node)


def get_children(value: Any, settings_only: bool = False) -> Mapping[Any, Any]:
    """Returns the objects that `value` references directly, by key, or only those that are settings."""
    value = unwrap_container(value)
    if isinstance(value, dict):
        return value
    if isinstance(value, SEQUENCE_TYPES):
        if settings_only and has_only_scalars(value):  # the sequence's fingerprint covers its items
            return {}
        return dict(enumerate(value))
    if names := _WRAPPER_ATTRIBUTES.get(type(value)):
        return {name: getattr(value, name) for name in names}
    if isinstance(value, MethodType):
        if not is_user_code(value.__module__):
            return {}
        return {"__func__": value.__func__, "__self__": value.__self__}
    if isinstance(value, FunctionType):
        return _get_function_variables(value, settings_only)
    if isinstance(value, tf.types.experimental.PolymorphicFunction):
        return {"python_function": value.python_function}
    if isinstance(value, ModuleType):
        if is_user_code(value.__name__) or not (settings_only or is_framework(value.__name__)):
            return vars(value)
        return {}
    if isinstance(value, type):
        return _get_class_members(value)
    if _is_opaque_framework_object(value):
        # The result of a decorator, such as tf.custom_gradient, references the user's function.
        return {
            name: child for name, child in getattr(value, "__dict__", {}).items() if name == "__wrapped__"
        }
    return _get_instance_attributes(value, settings_only)


def set_child(parent: Any, key: Any, value: Any) -> None:
    """Assigns the item, attribute, closure variable or global that `get_children(parent)[key]` reads."""
    if isinstance(parent, dict | list | collections.deque):
        parent[key] = value
    elif not isinstance(parent, FunctionType):
        setattr(parent, key, value)
    elif key in parent.__code__.co_freevars:
        cells = parent.__closure__ or ()
        cells[parent.__code__.co_freevars.index(key)].cell_contents = value
    else:
        parent.__globals__[key] = value


def unwrap_container(value: Any) -> Any:
    """Returns a container without the slow tracking wrapper that a tf.Module adds, or else `value`."""
    if isinstance(value, list):
        return getattr(value, "_storage", value)
    if isinstance(value, dict | tuple):
        return getattr(value, "__wrapped__", value)
    return value


def stores_children_in_dict(value: Any) -> bool:
    """Returns whether every change to the children of `value` is visible in `vars(value)`."""
    is_code = isinstance(value, (*_WRAPPER_ATTRIBUTES, *_CODE_TYPES))
    return hasattr(value, "__dict__") and not (is_code or _get_slot_names(value.__class__))


def has_only_scalars(items: Iterable[object]) -> bool:
    """Returns whether the type of each item is in `SCALAR_TYPES`."""
    return SCALAR_TYPES.issuperset(map(type, items))


def is_traced_output(value: Any) -> bool:
    """Returns whether `value` contains symbolic tensors, such as attention weights that `call` stored."""
    return any(map(tf.is_symbolic_tensor, tracking.iter_leaves(value)))


def may_read_shapes(roots: Mapping[str, object]) -> bool:
    """Returns whether any non-framework code under `roots` might read a tensor's static shape."""
    for _, _, value in walk_object_graph(roots):
        is_function = isinstance(value, FunctionType)
        module_name = value.__module__ if is_function else type(value).__module__
        if is_local(module_name):
            if is_function and _SHAPE_ACCESSORS & code_analysis.get_referenced_names(value.__code__):
                return True
        elif callable(value) and not is_framework(module_name):  # installed code is not always traversed
            return True
    return False


def format_path(path: ObjectPath) -> str:
    """Returns a path in Python syntax, such as `model.layers[1].rate`."""
    accessors = (f".{key}" if isinstance(key, str) else f"[{key!r}]" for key in path)
    return "".join(accessors).removeprefix(".")


def _is_opaque_framework_object(value: object) -> bool:
    cls = type(value)
    if not is_framework(cls.__module__):
        return False
    return not (isinstance(value, _TRAVERSED_FRAMEWORK_TYPES) or hasattr(cls, "get_config"))


def _get_class_members(cls: type) -> dict[str, Any]:
    """Returns the members that user code defines on `cls` and on its bases."""
    user_classes = [base for base in reversed(cls.__mro__) if is_user_code(base.__module__)]
    members = {}
    for base in user_classes:
        for name, member in vars(base).items():
            if not name.startswith("__") or name in _OPERATOR_METHODS:
                members[name] = member
    if len(user_classes) > 1:  # `super()` reaches overridden members
        members["__bases__"] = cls.__bases__
    return members


def _get_instance_attributes(instance: Any, settings_only: bool) -> dict[str, Any]:
    cls: type = type(instance)
    instance_dict = getattr(instance, "__dict__", {})
    # TensorFlow's tracking state has the prefix "_self_".
    attributes = {name: value for name, value in instance_dict.items() if not name.startswith("_self_")}
    for name in _get_slot_names(cls):
        if hasattr(instance, name):
            attributes[name] = getattr(instance, name)
    is_keras_object = _inherits_from_keras(cls)
    if is_keras_object:
        attributes = {
            name: value for name, value in attributes.items() if name not in _KERAS_BOOKKEEPING_ATTRIBUTES
        }
    if settings_only and (is_keras_object or isinstance(instance, tf.Module)):
        attributes = _select_settings(cls, attributes)
    if is_keras_layer(instance):  # which may store its sublayers in private lists
        sublayers = instance._flatten_layers(include_self=False, recursive=False)
        for index, sublayer in enumerate(getattr(instance, "layers", None) or sublayers):
            attributes[f"layers[{index}]"] = sublayer
    if is_user_code(cls.__module__):
        attributes["__class__"] = cls
    return attributes


def _select_settings(cls: type, attributes: dict[str, Any]) -> dict[str, Any]:
    """Returns those attributes of a Keras object or tf.Module that are settings."""
    user_names = code_analysis.get_names_in_methods(cls)
    non_settings = {"built"}
    if _inherits_from_keras(cls):
        non_settings |= _KERAS_NON_SETTINGS
        if cls.__module__.endswith("initializers"):  # Keras generates a seed if the user passes none
            non_settings.add("seed")
    # An attribute that the user's methods read is a setting, except for the generated name.
    non_settings -= user_names - {"name"}
    settings = {}
    for name, value in attributes.items():
        is_internal = name.startswith("_") and name not in _PRIVATE_SETTINGS and name not in user_names
        if not is_internal and name not in non_settings:
            settings[name] = value
    return settings


def _get_function_variables(function: FunctionType, settings_only: bool) -> dict[str, Any]:
    """Returns the default arguments, closure variables and globals of a non-framework function."""
    if is_framework(function.__module__):
        return {}
    variables = {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the cell is still empty
            variables[name] = cell.cell_contents
    is_user_function = is_user_code(function.__module__)
    if settings_only and (has_fusetape_code(function) or not is_user_function):
        return variables
    namespace = function.__globals__
    for name in code_analysis.get_global_names(function.__code__):
        # A library function contributes only its scalar globals, which have no children.
        if name in namespace and (is_user_function or type(namespace[name]) in SCALAR_TYPES):
            variables[name] = namespace[name]
    return variables


def _is_traversed_library_global(value: object) -> bool:
    """Returns whether a library's global is plain data or can lead to some. Other globals are internal."""
    cls = type(value)  # `isinstance` would make a lazy proxy import its target
    is_data = cls in _DATA_TYPES or dataclasses.is_dataclass(cls)
    return is_data or cls is FunctionType or issubclass(cls, ModuleType)


def _requires_name_reference(parent: Any, key: Any) -> bool:
    """Returns whether only code that names `key` can read that child of `parent`."""
    if isinstance(parent, type):  # a framework may read any member that its base classes define
        return not any(hasattr(base, key) for base in parent.__mro__ if not is_user_code(base.__module__))
    return isinstance(parent, (*_NAMESPACE_TYPES, ModuleType)) or _has_only_local_methods(parent.__class__)


@functools.lru_cache(maxsize=1024)
def _has_only_local_methods(cls: type) -> bool:
    """Returns whether the program itself defines all methods of `cls`, so that their reads are known.

    An installed class is excluded: configuration libraries read their attributes through `vars`.
    """
    return all(is_local(base.__module__) or base.__module__ in ("abc", "typing") for base in cls.__mro__[:-1])


@functools.lru_cache(maxsize=1024)
def _inherits_from_keras(cls: type) -> bool:
    return any(map(is_keras_builtin, cls.__mro__))


@functools.lru_cache(maxsize=1024)
def _get_slot_names(cls: type) -> list[str]:
    """Returns the names of the slots that non-framework classes define for `cls`."""
    names: list[str] = []
    for base in cls.__mro__:
        if not is_framework(base.__module__):
            names.extend(name for name, member in vars(base).items() if inspect.ismemberdescriptor(member))
    return names
