"""Mutations of state in installed packages invalidate a trace, and libraries stay cheap to traverse."""

import importlib
import sys

import pandas as pd
import pytest
import scipy.stats
import sklearn.preprocessing

from fusetape import loops
from fusetape.layers.introspection import object_graph

SOURCE = """
from . import config

OFFSET = 1.0

class Scaler:
    factor = 1.0

    def apply(self, x):
        return x * self.factor * config.OPTIONS["gain"]

def add_offset(x):
    return x + OFFSET

def run_step(x):
    return Scaler().apply(add_offset(x))
"""


@pytest.fixture
def install_package(tmp_path, monkeypatch):
    """Returns a function that writes a package into a site-packages directory, and imports it."""
    module_names = []

    def write_and_import(name, extra_file_count, header=""):
        directory = tmp_path / "site-packages" / name
        directory.mkdir(parents=True)
        (directory / "__init__.py").write_text(header + SOURCE)
        (directory / "config.py").write_text("OPTIONS = {'gain': 1.0}")
        for index in range(extra_file_count):
            (directory / f"module_{index}.py").touch()
        monkeypatch.syspath_prepend(directory.parent)
        module_names.extend([name, f"{name}.config"])
        return importlib.import_module(name)

    yield write_and_import
    for name in module_names:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("name", "extra_file_count", "header"),
    [("small_project", 0, ""), ("large_project", 200, "from fusetape import layers")],
)
def test_mutation_in_an_installed_project_is_traced(name, extra_file_count, header, install_package):
    package = install_package(name, extra_file_count, header)
    loop = loops.Loop(package.run_step, jit_compile=False)
    assert loop.run_step(1.0) == 2
    package.OFFSET = 2.0
    assert loop.run_step(1.0) == 3
    package.Scaler.factor = 10.0
    assert loop.run_step(1.0) == 30
    package.config.OPTIONS["gain"] = 2.0
    assert loop.run_step(1.0) == 60


def test_mutation_of_a_library_value_that_the_step_names_is_traced(install_package):
    library = install_package("large_library", 200)
    loop = loops.Loop(lambda x: library.add_offset(x) * library.config.OPTIONS["gain"], jit_compile=False)
    assert loop.run_step(1.0) == 2
    library.OFFSET = 2.0
    assert loop.run_step(1.0) == 3
    library.config.OPTIONS["gain"] = 2.0
    assert loop.run_step(1.0) == 6


def test_walk_does_not_enter_the_code_of_large_libraries():
    def run_step(x):
        return sklearn.preprocessing.scale(pd.concat([pd.DataFrame(x)])) * scipy.stats.zscore(x)

    assert len(list(object_graph.walk_object_graph({"step": run_step}))) < 200
