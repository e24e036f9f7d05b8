"""The package's import structure and metadata."""

import ast
import graphlib
import importlib
import pkgutil
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = ["kernels", "layers", "loops", "scripts"]
# Each entry may import only from itself and from earlier entries. A module belongs to its longest prefix.
IMPORT_ORDER = [
    "kernels.types",
    "kernels.xla",
    "kernels",
    "layers.introspection",
    "layers",
    "loops.rewrites",
    "loops.sharding",
    "loops.data",
    "loops.engine",
    "loops.checkpoints",
    "loops",
    "loops.trainer",
    "loops.profiling",
    "loops.keras",
    "loops.population",
    "loops.sklearn",
    "scripts.flag_format",
    "scripts.readers",
    "scripts.preprocessing",
    "scripts",
]


def get_module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


def iter_runtime_nodes(node):
    """Yields the syntax nodes outside `if TYPE_CHECKING` blocks."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    yield node
    for child in ast.iter_child_nodes(node):
        yield from iter_runtime_nodes(child)


def read_imports():
    """Returns the fusetape modules that each module imports, by names without the `fusetape.` prefix."""
    paths = {get_module_name(path): path for package in PACKAGES for path in (ROOT / package).rglob("*.py")}
    imports = {name: set() for name in paths}
    for name, path in paths.items():
        for node in iter_runtime_nodes(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{name} has a relative import"
                candidates = [f"{node.module}.{alias.name}" for alias in node.names] + [node.module]
            elif isinstance(node, ast.Import):
                candidates = [alias.name for alias in node.names]
            else:
                continue
            targets = {
                target.removeprefix("fusetape.") for target in candidates if target.startswith("fusetape.")
            }
            imports[name] |= targets & paths.keys()
    return imports


def get_import_rank(module_name):
    prefixes = [prefix for prefix in IMPORT_ORDER if f"{module_name}.".startswith(f"{prefix}.")]
    return IMPORT_ORDER.index(max(prefixes, key=len))


def test_imports_follow_the_order_of_packages_and_subpackages():
    imports = read_imports()
    assert "loops.runner" in imports["loops.loop"]
    del imports["loops.__init__"]  # which exports the clients of the engine
    violations = [
        f"{name} imports {target}"
        for name, targets in imports.items()
        for target in targets
        if get_import_rank(target) > get_import_rank(name)
    ]
    assert violations == []


def test_imports_have_no_cycle():
    imports = read_imports()
    assert set(graphlib.TopologicalSorter(imports).static_order()) == imports.keys()


@pytest.mark.slow
def test_importing_has_no_side_effects(run_python):
    process = run_python("""
        import importlib.util, logging, os, sys
        import tensorflow as tf, keras, tf_keras
        from absl import flags
        initial_state = dict(os.environ), set(flags.FLAGS)
        import fusetape.loops.keras, fusetape.layers.keras, fusetape.layers.tf_keras, fusetape.scripts.main
        assert (dict(os.environ), set(flags.FLAGS)) == initial_state
        assert not logging.getLogger("fusetape").handlers
        tf.config.threading.set_intra_op_parallelism_threads(1)  # raises once the runtime has started
        assert not any(map(importlib.util.find_spec, ["kernels", "layers", "loops", "scripts", "tests"]))
    """)
    assert process.stdout == ""


@pytest.mark.parametrize("package_name", PACKAGES)
def test_no_export_shadows_a_module(package_name):
    package = importlib.import_module(f"fusetape.{package_name}")
    for info in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        parent_name, _, name = info.name.rpartition(".")
        assert importlib.import_module(info.name) is getattr(importlib.import_module(parent_name), name)


@pytest.mark.parametrize("package_name", ["kernels", "layers", "loops"])
def test_version_is_exported(package_name):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert importlib.import_module(f"fusetape.{package_name}").__version__ == project["version"]
