"""Every public name has a docstring, since the API reference is generated from them."""

import ast
import functools
import importlib
import inspect
import itertools
import re
from pathlib import Path

import pytest

import gpunetio

REFERENCE = Path(__file__).parents[2] / "docs/reference"
MODULES = sorted(re.findall(r"automodule:: (\S+)", "".join(page.read_text() for page in REFERENCE.glob("*.rst"))))
PACKAGE = Path(gpunetio.__file__).parent
LAUNCH_PATH = "gpunetio._runtime._launch"  # native, so its classes have no source


@functools.cache
def documented_values():
    """Constants and type aliases keep no docstring at run time: theirs is the string after the assignment."""
    return {
        target.id
        for path in PACKAGE.rglob("*.py")
        for first, second in itertools.pairwise(ast.parse(path.read_text()).body)
        if isinstance(first, ast.Assign) and isinstance(second, ast.Expr) and isinstance(second.value, ast.Constant)
        for target in first.targets
        if isinstance(target, ast.Name)
    }


def fields(cls):
    """Says for each field in a class's body whether it has a `#:` comment or a string after it."""
    source = inspect.getsource(cls)
    body = ast.parse(source).body[0].body
    return {
        (first.target if isinstance(first, ast.AnnAssign) else first.targets[0]).id: isinstance(second, ast.Expr)
        or "#:" in source.splitlines()[first.end_lineno - 1]
        for first, second in itertools.pairwise([*body, None])
        if isinstance(first, ast.AnnAssign | ast.Assign)
    }


def is_ours(value):
    return getattr(value, "__module__", "").startswith("gpunetio")


def undocumented(name, value):
    if inspect.isclass(value):
        if not value.__doc__ or value.__doc__.startswith(f"{value.__name__}("):  # a dataclass makes that up
            yield name
        bases = list(filter(is_ours, value.__mro__))
        if not issubclass(value, Exception):
            found = [field for base in bases if base.__module__ != LAUNCH_PATH for field in fields(base).items()]
            bare = {field for field, _ in found} - {field for field, is_documented in found if is_documented}
            bare -= {"model_config", *dict(inspect.getmembers(value, inspect.isfunction))}  # methods come below
            yield from (f"{name}.{field}" for field in bare if not field.startswith("_"))
        for base in bases:
            for member, kind in vars(base).items():
                is_call = inspect.isroutine(kind) or isinstance(kind, property)
                if is_call and not member.startswith("_") and not inspect.getdoc(getattr(value, member)):
                    yield f"{name}.{member}"
    elif not (value.__doc__ if inspect.isroutine(value) or inspect.ismodule(value) else name in documented_values()):
        yield name


@pytest.mark.parametrize("module_name", MODULES)
def test_every_public_name_has_a_docstring(module_name):
    if module_name == "gpunetio.numba":
        pytest.importorskip("numba.cuda.core")  # which only numba-cuda has
    if module_name.startswith("gpunetio.torch"):
        pytest.importorskip("torchft" if module_name.endswith(".ft") else "torch")
    module = importlib.import_module(module_name)
    own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module_name]
    names = [name for name in getattr(module, "__all__", own) if not name.startswith("_")]
    assert names
    assert module.__doc__
    assert [missing for name in names for missing in undocumented(name, getattr(module, name))] == []


def test_the_reference_has_every_public_module():
    paths = [path.relative_to(PACKAGE.parent).with_suffix("") for path in PACKAGE.rglob("*.py")]
    names = {".".join(path.parts).removesuffix(".__init__") for path in paths}
    # The first has no names of its own, and those of the others are all in gpunetio.
    left_out = {"gpunetio.cli", "gpunetio.team", "gpunetio.link"}
    assert {name for name in names if "._" not in name} - left_out == set(MODULES)
