"""The guides' links and code, and the docstrings of the public API."""

import ast
import doctest
import importlib
import inspect
import pkgutil
import re
import runpy
import textwrap
from pathlib import Path
from typing import NoReturn

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PUBLIC_MODULES = ["kernels", "layers", "loops", "loops.keras", "loops.sklearn", "scripts"]


def list_exported_objects():
    for module_name in PUBLIC_MODULES:
        module = importlib.import_module(f"fusetape.{module_name}")
        for name in module.__all__:
            value = getattr(module, name)
            if callable(value):
                yield pytest.param(value, id=f"{module_name}.{name}")


def get_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    text = re.sub(r"```.*?```|`.*?`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in get_anchors(target), f"{path}#{anchor}"


@pytest.mark.fast_cases("kernels.md", "layers.md", "development.md")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    code_blocks = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.py").write_text("\n".join(code_blocks), "utf-8")
    runpy.run_path("page.py")


@pytest.mark.fast_cases("kernels")
@pytest.mark.parametrize("package_name", ["kernels", "layers", "loops"])
def test_docstring_examples_pass(package_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    package = importlib.import_module(f"fusetape.{package_name}")
    module_infos = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    results = [doctest.testmod(importlib.import_module(info.name)) for info in module_infos]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


@pytest.mark.parametrize("exported", list(list_exported_objects()))
def test_exported_docstring_has_args_returns_and_raises(exported):
    docstring = inspect.getdoc(exported)
    assert docstring
    if inspect.isclass(exported) and issubclass(exported, Exception):
        return
    function = exported.__init__ if inspect.isclass(exported) else inspect.unwrap(exported)
    forwards_arguments = (
        inspect.isclass(exported) and "**kwargs:" in docstring and "__init__" not in vars(exported)
    )
    for name in [] if forwards_arguments else inspect.signature(function).parameters.keys() - {"self"}:
        assert re.search(rf"^ +\**{name}:", docstring, re.MULTILINE), f"Args lacks {name}"
    if not inspect.isfunction(function):
        return
    if inspect.signature(function).return_annotation not in (None, NoReturn):
        assert "Returns:" in docstring
    if function.__code__.co_filename.endswith(".py"):
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
        assert "Raises:" in docstring or not any(isinstance(node, ast.Raise) for node in ast.walk(tree))
