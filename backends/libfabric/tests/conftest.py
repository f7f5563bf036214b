import os
from pathlib import Path

import pytest
from backends.libfabric.tests.installed import libfabric_python, succeeds  # noqa: F401


@pytest.fixture(scope="session")
def shim(libfabric_python, tmp_path_factory):  # noqa: F811
    """The path of a libfabric that reorders writes and is strict about registrations and endpoints."""
    library, source = tmp_path_factory.mktemp("shim") / "shim.so", Path(__file__).with_name("shim.cpp")
    succeeds(os.environ.get("CXX", "c++"), "-std=c++17", "-shared", "-fPIC", source, "-o", library, "-ldl")
    return str(library)
