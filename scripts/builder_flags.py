"""Turns a parameter of the function that --model names into a flag with alternatives to search over."""

import ast
import collections.abc
import csv
import inspect
import io
import types
import typing
from collections.abc import Callable
from typing import Any

from absl import flags

_SCALAR_PARSERS: dict[object, Callable[[str], object]] = {
    bool: flags.BooleanParser().parse,
    int: int,
    float: float,
    str: str,
}
_SEQUENCE_TYPES = (tuple, list, collections.abc.Sequence)


class BuilderFlag(flags.Flag):  # type: ignore[type-arg]
    """A flag whose value is a list of alternatives, each a scalar or a tuple of scalars.

    Commas separate scalar alternatives, as in CSV. Slashes separate alternatives that are sequences.

    Args:
        parameter: A parameter for which `can_be_flag` is True.
        help: The flag's description.
    """

    def __init__(self, parameter: inspect.Parameter, help: str) -> None:
        parser = _AlternativesParser(parameter)
        self._serialize_alternatives = parser.serialize
        default = None
        if parameter.default is not parameter.empty:
            default = [tuple(parameter.default) if isinstance(parameter.default, list) else parameter.default]
        super().__init__(parser, parser, parameter.name, default, help, boolean=parser.is_boolean)

    def serialize(self) -> str:
        """Returns --name=value. For a boolean, absl would write --name whatever the list holds."""
        if self.value is None:  # a required flag before parsing, which absl also omits
            return ""
        return f"--{self.name}={self._serialize_alternatives(self.value)}"


def list_builder_flags(flag_values: flags.FlagValues) -> list[str]:
    """Returns the names of the flags that are arguments of --model, in the order of its parameters."""
    return [name for name in flag_values if isinstance(flag_values[name], BuilderFlag)]


def can_be_flag(parameter: inspect.Parameter) -> bool:
    """Returns whether `parameter` is named, and has no default or one that a flag can express."""
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        return False
    values = parameter.default if type(parameter.default) in _SEQUENCE_TYPES else [parameter.default]
    return all(
        value is None or value is parameter.empty or type(value) in _SCALAR_PARSERS for value in values
    )


class _AlternativesParser(flags.ArgumentParser, flags.ArgumentSerializer):  # type: ignore[type-arg]
    """Parses values by the parameter's annotation, or else by the type of its default."""

    def __init__(self, parameter: inspect.Parameter) -> None:
        annotations = [parameter.annotation]
        if typing.get_origin(parameter.annotation) in (typing.Union, types.UnionType):
            annotations = list(typing.get_args(parameter.annotation))
        self._is_optional = parameter.default is None or types.NoneType in annotations
        annotations = [annotation for annotation in annotations if annotation is not types.NoneType]

        value_type: Any = annotations[0] if len(annotations) == 1 else None
        item_types = typing.get_args(value_type)
        value_type = typing.get_origin(value_type) or value_type
        self._parse_scalar = _SCALAR_PARSERS.get(value_type, _parse_literal)
        if value_type not in (*_SCALAR_PARSERS, *_SEQUENCE_TYPES):
            value_type = type(parameter.default)
            # An unannotated default of 0 may stand for a float.
            self._parse_scalar = (_SCALAR_PARSERS | {int: _parse_number}).get(value_type, _parse_literal)
        elif len(set(item_types) - {...}) == 1:
            self._parse_scalar = _SCALAR_PARSERS.get(item_types[0], _parse_literal)
        self._is_sequence = value_type in _SEQUENCE_TYPES
        self.is_boolean = value_type is bool

    def parse(self, argument: str | list[object]) -> list[object]:
        if isinstance(argument, list):  # the default
            return argument
        texts = argument.split("/") if self._is_sequence else _split_csv(argument) or [""]
        return [self._parse_alternative(text) for text in texts]

    def serialize(self, value: list[Any]) -> str:
        if self._is_sequence:
            return "/".join(_join_csv(items if isinstance(items, tuple) else [items]) for items in value)
        return _join_csv(value)

    def _parse_alternative(self, text: str) -> object:
        if self._is_optional and text == "None":
            return None
        if self._is_sequence:
            return tuple(map(self._parse_scalar, _split_csv(text)))
        return self._parse_scalar(text)


def _split_csv(text: str) -> list[str]:
    return next(csv.reader([text]))


def _join_csv(values: collections.abc.Iterable[object]) -> str:
    stream = io.StringIO()
    csv.writer(stream, lineterminator="").writerow(map(str, values))
    return stream.getvalue()


def _parse_number(text: str) -> float:
    try:
        return int(text)
    except ValueError:
        return float(text)


def _parse_literal(text: str) -> object:
    """Returns the number, boolean or None that `text` spells, or else `text`."""
    try:
        value = ast.literal_eval(text.capitalize() if text in ("true", "false") else text)
    except (ValueError, SyntaxError):
        return text
    return value if value is None or isinstance(value, int | float) else text
