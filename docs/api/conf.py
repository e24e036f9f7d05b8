"""Sphinx configuration of the API reference, which `make docs` builds from the docstrings."""

import importlib.metadata

project = "fusetape"
release = importlib.metadata.version("fusetape")
extensions = ["sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx.ext.viewcode"]
default_role = "code"
autodoc_default_options = {"members": True, "special-members": "__call__"}
autodoc_inherit_docstrings = False
autodoc_typehints = "none"  # the aliases of nests and tensors expand to unreadable unions
napoleon_use_ivar = True
