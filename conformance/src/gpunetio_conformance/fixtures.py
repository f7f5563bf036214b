"""Devices, links and child processes, all on the backend under test and all closed after each test."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

import pytest

import gpunetio
from gpunetio.rdma import Device
from gpunetio_conformance.link import Link
from gpunetio_conformance.script import PATIENCE

OpenDevice = Callable[..., Device]
MakeLink = Callable[..., Link]
Spawn = Callable[..., "subprocess.Popen[bytes]"]


@pytest.fixture
def open_device(pytestconfig: pytest.Config) -> Iterator[OpenDevice]:
    """Takes the keywords of `gpunetio.open`."""
    defaults = {"backend": pytestconfig.getoption("gpunetio_backend"), "timeout": PATIENCE}
    with contextlib.ExitStack() as opened:
        yield lambda **keywords: opened.enter_context(gpunetio.open("rdma", **(defaults | keywords)))


@pytest.fixture
def dev(open_device: OpenDevice) -> Device:
    return open_device()


@pytest.fixture
def make_link(open_device: OpenDevice) -> MakeLink:
    """Takes the keywords of `Link`, and a `timeout` and `seed` for its two devices."""

    def make(timeout: float = PATIENCE, seed: int | None = None, **keywords: Any) -> Link:
        return Link(open_device(timeout=timeout, seed=seed), open_device(timeout=timeout, seed=seed), **keywords)

    return make


@pytest.fixture
def link(make_link: MakeLink) -> Link:
    return make_link()


@pytest.fixture
def spawn(pytestconfig: pytest.Config) -> Iterator[Spawn]:
    """Starts a role of `gpunetio_conformance.child`, with pipes to and from it."""
    backend = pytestconfig.getoption("gpunetio_backend")
    environment = os.environ | ({"GPUNETIO_RDMA__BACKEND": backend} if backend else {})
    with contextlib.ExitStack() as children:

        def start(role: str, **variables: str) -> subprocess.Popen[bytes]:
            command, pipe = [sys.executable, "-m", "gpunetio_conformance.child", role], subprocess.PIPE
            child = children.enter_context(
                subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment | variables)
            )
            children.callback(child.kill)
            return child

        yield start
