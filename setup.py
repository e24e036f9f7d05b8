"""Maps the four source directories into one namespace package, fusetape."""

from pathlib import Path

from setuptools import setup

DIRECTORIES = ["kernels", "layers", "loops", "scripts"]
PACKAGES = [
    ".".join(file.parent.parts) for directory in DIRECTORIES for file in Path(directory).rglob("__init__.py")
]

setup(
    packages=[f"fusetape.{package}" for package in PACKAGES],
    package_dir={f"fusetape.{directory}": directory for directory in DIRECTORIES},
    package_data={"": ["py.typed"], "fusetape.scripts.data": ["*.npz", "*.md"]},
)
