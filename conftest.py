"""Shared by every tests/ folder."""

import functools
import os
import signal

import pytest

import gpunetio

pytest_plugins = ["pytester"]

# These tests leave a machine's own cards alone; each lab sets a tree of its own. `gpunetio conformance` tests a card.
os.environ.setdefault("SYSFS_PATH", os.devnull)

# A shell's background job inherits Ctrl-C ignored, and so would the programs that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Likewise under nohup. A handler that does nothing still keeps this run alive, and children do not inherit it.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


@functools.cache
def gpu_missing():
    try:
        gpunetio.open("rdma", executor="cuda").close()
    except gpunetio.Unavailable as error:
        return str(error)
    return None


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("thorough"):
            item.add_marker("slow")
    items.sort(key=lambda item: item.path.name != "test_guest.py")  # the longest by far: other workers go on meanwhile


def pytest_runtest_setup(item):
    if item.get_closest_marker("thorough") and os.environ.get("WHOLE_SUITE") != "1":
        pytest.skip("runs with WHOLE_SUITE=1")
    if item.get_closest_marker("gpu") and (reason := gpu_missing()):
        pytest.skip(reason)


@pytest.fixture
def missing_tool():
    """Skips for want of a program or package, and says what to install. In CI that is a failure."""

    def missing(remedy):
        if os.environ.get("CI"):
            pytest.fail(remedy)
        pytest.skip(remedy)

    return missing
