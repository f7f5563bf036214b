"""Sphinx's settings for `make docs`. The source folder is the repository, so that links work in both places."""

import inspect

import gpunetio

project = "gpunetio"
release = gpunetio.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc"]
root_doc = "docs/index"
include_patterns = ["*.md", "docs/*.md", "docs/*.rst", "docs/reference/*.rst", "*/*/README.md"]
exclude_patterns = [".*", "build"]

myst_heading_anchors = 3
default_role = "code"  # docstrings put code between single backticks, as Markdown does
autodoc_member_order = "bysource"
autoclass_content = "both"
autodoc_default_options = {
    "members": True,
    "undoc-members": True,
    "show-inheritance": True,
    "exclude-members": "model_config",
}
add_module_names = False
# The reference needs none of these.
autodoc_mock_imports = ["cuda", "cupy", "llvmlite", "numba", "numba_cuda", "torch", "torchft"]

html_theme = "furo"
html_show_copyright = False


def constructor(app, kind, name, value, options, signature, returns):
    """Shows a handle's arguments only if users make it themselves, which its `__init__` then documents."""
    if kind != "class" or not signature or name.startswith("gpunetio.backend") or value is gpunetio.eth.Flow:
        return None
    if not value.__init__.__doc__ or not inspect.isfunction(value.__init__):
        return "", None
    _, *arguments = inspect.signature(value.__init__).parameters.values()
    return str(inspect.Signature([one.replace(annotation=one.empty) for one in arguments])), None


def setup(app):
    app.connect("autodoc-process-signature", constructor)
