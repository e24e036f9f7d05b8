"""The installed version of fusetape, which is a namespace package and so has no attributes of its own."""

import importlib.metadata

__version__ = importlib.metadata.version("fusetape")
