"""Imports and calls the function that --model names. Only the user's arguments lead here, never a run."""

import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from absl import flags

from fusetape.scripts.builder_flags import BuilderFlag, can_be_flag
from fusetape.scripts.flag_format import format_flag

_INPUT_SHAPE_PARAMETER = "input_shape"
_OUTPUT_SIZE_PARAMETER = "output_size"


class ModelBuilder:
    """A user's function that returns a model.

    Its first parameter receives the output size, and one named `input_shape` the shape of an example. The
    other parameters are flags.

    Args:
        spec: The value of --model.
        function: The function or class that `spec` names.

    Raises:
        ValueError: `function` has no parameter for the output size.
    """

    def __init__(self, spec: str, function: Callable[..., Any]) -> None:
        self.spec = spec
        self._function = function
        try:
            self._signature = inspect.signature(function, eval_str=True)
        except NameError:  # an annotation whose name is imported only for type checkers
            self._signature = inspect.signature(function)
        parameters = {
            name: parameter
            for name, parameter in self._signature.parameters.items()
            if name != _INPUT_SHAPE_PARAMETER and (name == _OUTPUT_SIZE_PARAMETER or can_be_flag(parameter))
        }
        if not parameters:
            raise ValueError(f"The function of {self} must accept the output size as its first parameter.")
        self._output_size_name = next(iter(parameters))
        if _OUTPUT_SIZE_PARAMETER in parameters:
            self._output_size_name = _OUTPUT_SIZE_PARAMETER
        del parameters[self._output_size_name]
        self._flag_parameters = parameters

    def __str__(self) -> str:
        return format_flag("model", self.spec)

    def define_flags(self, flag_values: flags.FlagValues) -> None:
        """Adds a flag for each argument. Raises `ValueError` if `flag_values` has a flag of that name."""
        for name, parameter in self._flag_parameters.items():
            if name in flag_values or name in ("flagfile", "help", "undefok"):
                raise ValueError(
                    f"The parameter {name!r} of {self} has the name of a flag of fusetape train. Rename it."
                )
            flag = BuilderFlag(parameter, f"An argument of {self.spec}.")
            flags.DEFINE_flag(flag, flag_values, required=parameter.default is parameter.empty)

    def build_model(
        self, output_size: int, input_shape: tuple[int, ...], arguments: Mapping[str, Any]
    ) -> Any:
        """Calls the function with `arguments`, which flags gave or a run stored.

        Raises:
            ValueError: The function lacks a parameter for one of `arguments`, or requires another argument.
        """
        values = {self._output_size_name: output_size}
        for name, value in arguments.items():
            if isinstance(value, list | tuple):  # JSON stores a list, and a trial a tuple
                is_list = name in self._flag_parameters and type(self._flag_parameters[name].default) is list
                value = list(value) if is_list else tuple(value)
            values[name] = value
        input_arguments = {}
        if _INPUT_SHAPE_PARAMETER in self._signature.parameters:
            input_arguments[_INPUT_SHAPE_PARAMETER] = input_shape
        try:
            self._signature.bind(**values, **input_arguments)
        except TypeError as error:
            raise ValueError(
                f"The function of {self} does not accept the run's arguments: {error}."
            ) from None
        return self._function(**values, **input_arguments)


def import_builder(spec: str) -> ModelBuilder:
    """Imports `file.py:function` or `package.module:function`.

    Raises:
        ValueError: `spec` has another form, or its file, module or function does not exist.
    """
    flag = format_flag("model", spec)
    location, _, function_name = spec.rpartition(":")
    is_file = location.endswith(".py")
    if not function_name.isidentifier() or not (is_file or all(map(str.isidentifier, location.split(".")))):
        raise ValueError(f"Write --model as file.py:function or package.module:function. Received: {flag}.")
    module = _import_file(Path(location).expanduser(), flag) if is_file else _import_module(location, flag)
    function = getattr(module, function_name, None)
    if not callable(function):
        raise ValueError(f"{location} defines no function {function_name!r}. Received: {flag}.")
    return ModelBuilder(spec, function)


def _import_file(path: Path, flag: str) -> ModuleType:
    """Executes `path` as a module that can import the files next to it, as `python path` can."""
    if not path.is_file():
        raise ValueError(f"The file {path} does not exist. Received: {flag}.")
    path = path.resolve()
    name = path.stem
    # A file named keras.py, for example, must not replace the module that other code imports by that name.
    other_spec = None
    if name.isidentifier() and name not in sys.modules:
        other_spec = importlib.util.find_spec(name)
    other_path = other_spec.origin if other_spec else getattr(sys.modules.get(name), "__file__", None)
    if (other_spec or name in sys.modules) and not (other_path and Path(other_path).resolve() == path):
        name = f"_fusetape_model_{name}"
    _add_import_directory(str(path.parent))
    module_spec = importlib.util.spec_from_file_location(name, path)
    assert module_spec is not None and module_spec.loader is not None  # the suffix is .py
    module = importlib.util.module_from_spec(module_spec)
    sys.modules[name] = module
    module_spec.loader.exec_module(module)
    return module


def _import_module(name: str, flag: str) -> ModuleType:
    """Imports the module `name`, which may be in the working directory, as with `python -m`."""
    _add_import_directory(os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # the module exists, but one of its imports does not
            raise
        raise ValueError(f"The module {error.name} does not exist. Received: {flag}.") from None


def _add_import_directory(directory: str) -> None:
    if directory not in sys.path:
        sys.path.append(directory)  # last, so that the user's files shadow no module that fusetape imports
