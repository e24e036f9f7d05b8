"""Reads bytecode to find the attribute and global names that a function can access."""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType

from fusetape.layers.introspection.code_origin import is_framework


def iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yields `code`, and the code objects of the functions and comprehensions nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iter_code_objects(constant)


@functools.lru_cache(maxsize=4096)
def get_referenced_names(code: CodeType) -> frozenset[str]:
    """Returns the names in `code`, including string constants, as in `getattr(self, "name")`."""
    names: set[str] = set()
    for code_object in iter_code_objects(code):
        names.update(code_object.co_names)
        names.update(constant for constant in code_object.co_consts if isinstance(constant, str))
    return frozenset(names)


@functools.lru_cache(maxsize=1024)
def get_names_in_methods(cls: type) -> frozenset[str]:
    """Returns the names referenced by those methods and properties of `cls` that no framework defines."""
    names: set[str] = set()
    for base in cls.__mro__:
        if is_framework(base.__module__):
            continue
        for member in vars(base).values():
            function = inspect.unwrap(getattr(member, "fget", member))
            if isinstance(function, FunctionType):
                names |= get_referenced_names(function.__code__)
    return frozenset(names)


@functools.lru_cache(maxsize=4096)
def get_global_names(code: CodeType) -> list[str]:
    """Returns the sorted names of the globals and builtins that `code` loads."""
    names = set()
    for code_object in iter_code_objects(code):
        for instruction in dis.get_instructions(code_object):
            if instruction.opname == "LOAD_GLOBAL":
                names.add(instruction.argval)
    return sorted(names)
