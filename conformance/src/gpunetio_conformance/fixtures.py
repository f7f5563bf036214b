"""Devices, links and child processes, all on the backend under test and all closed after each test."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, cast

import pytest

import gpunetio
from gpunetio.rdma import Device
from gpunetio_conformance import planning
from gpunetio_conformance.dma.rig import MakeRig, Rig
from gpunetio_conformance.eth.wires import Wire, connect
from gpunetio_conformance.hosts.remote import OtherHost, RemoteDevice
from gpunetio_conformance.launcher import close_after_test
from gpunetio_conformance.link import Link
from gpunetio_conformance.processes import Child, Spawn
from gpunetio_conformance.script import PATIENCE
from gpunetio_conformance.team.forming import LAYOUTS, Layout, MakeGroup, SharedGroup, form
from gpunetio_conformance.team.group import Group

OpenDevice = Callable[..., Device]
MakeLink = Callable[..., Link]


@pytest.fixture
def open_device(pytestconfig: pytest.Config) -> Iterator[OpenDevice]:
    """Takes the keywords of `gpunetio.open`."""
    defaults = {"backend": pytestconfig.getoption("gpunetio_backend"), "timeout": PATIENCE}
    with contextlib.ExitStack() as opened:

        def open_one(**keywords: Any) -> Device:
            dev: Device = gpunetio.open("rdma", **(defaults | keywords))
            opened.callback(close_after_test, dev)
            return dev

        yield open_one


@pytest.fixture
def dev(open_device: OpenDevice) -> Device:
    return open_device()


@pytest.fixture
def other_host(request: pytest.FixtureRequest) -> Iterator[OtherHost | None]:
    if turn := request.node.stash.get(planning.CROSSING, None):
        on_lack = functools.partial(planning.does_not_apply, request.node)
        with contextlib.closing(OtherHost(turn.socket, on_lack)) as host:
            yield host
    else:
        yield None


@pytest.fixture
def make_link(open_device: OpenDevice, other_host: OtherHost | None, request: pytest.FixtureRequest) -> MakeLink:
    """Takes the keywords of `Link`, and a `timeout` and `seed` for its two devices."""
    peer = _backend_for("peer", request.config)

    def make(timeout: float = PATIENCE, seed: int | None = None, **keywords: Any) -> Link:
        here = open_device(timeout=timeout, seed=seed)
        if not other_host:
            return Link(here, open_device(timeout=timeout, seed=seed, backend=peer), **keywords)
        there = cast(Device, RemoteDevice(other_host, timeout, seed))
        if request.node.stash[planning.CROSSING].far_is_here:
            return Link(there, here, **keywords)
        return Link(here, there, **keywords)

    return make


@pytest.fixture
def link(make_link: MakeLink) -> Link:
    return make_link()


@pytest.fixture
def wire_options(pytestconfig: pytest.Config) -> dict[str, Any]:
    return {name: pytestconfig.getoption(f"gpunetio_{name}") for name in ("source", "peer", "backend")}


@pytest.fixture
def wire(wire_options: dict[str, Any]) -> Iterator[Wire]:
    """The eth family's way to open devices, and to be at their far end."""
    with connect(**wire_options) as connected:
        yield connected


@pytest.fixture
def make_rig(pytestconfig: pytest.Config) -> Iterator[MakeRig]:
    """Takes the arguments of the dma family's `Rig`, and a `seed` for its device."""
    backend = pytestconfig.getoption("gpunetio_backend")
    with contextlib.ExitStack() as opened:

        def make(*arguments: Any, seed: int | None = None, **keywords: Any) -> Rig:
            dev = opened.enter_context(gpunetio.open("dma", backend=backend, timeout=PATIENCE, seed=seed))
            return Rig(dev, *arguments, **keywords)

        yield make


@pytest.fixture
def make_group(request: pytest.FixtureRequest, other_host: OtherHost | None) -> Iterator[MakeGroup]:
    """A team of the test's own. Takes a layout, and the keywords of `form`."""
    with contextlib.ExitStack() as opened:
        yield lambda layout, **keywords: opened.enter_context(form(request.node, layout, other_host, **keywords))


@pytest.fixture(scope="session")
def kept_groups() -> Iterator[dict[Layout, tuple[Group, contextlib.ExitStack]]]:
    kept: dict[Layout, tuple[Group, contextlib.ExitStack]] = {}
    yield kept
    for _, closing in kept.values():
        closing.close()


@pytest.fixture
def shared_group(
    request: pytest.FixtureRequest,
    make_group: MakeGroup,
    kept_groups: dict[Layout, tuple[Group, contextlib.ExitStack]],
) -> Iterator[SharedGroup]:
    """For a test that leaves its team sound. On one host the next test gets the same team, unless this one fails."""
    if planning.CROSSING in request.node.stash:  # the other host forgets everything after each test
        yield make_group
        return
    taken: dict[Layout, tuple[Group, contextlib.ExitStack]] = {}

    def take(layout: Layout) -> Group:
        if not (entry := kept_groups.pop(layout, None)):
            closing = contextlib.ExitStack()
            entry = closing.enter_context(form(request.node, layout)), closing
        return taken.setdefault(layout, entry)[0]

    yield take
    for layout, (group, closing) in taken.items():
        with closing:
            if planning.FAILED not in request.node.stash:
                group.tidy()
                kept_groups[layout] = group, closing.pop_all()


@pytest.fixture(params=LAYOUTS, ids=str)
def group(request: pytest.FixtureRequest, shared_group: SharedGroup) -> Group:
    return shared_group(request.param)


@pytest.fixture
def spawn(pytestconfig: pytest.Config) -> Iterator[Spawn]:
    """Starts a role of the family's `child` module."""
    family = pytestconfig.getoption("gpunetio_family")
    module = "gpunetio_conformance.child" if family == "rdma" else f"gpunetio_conformance.{family}.child"
    with contextlib.ExitStack() as children:

        def start(role: str, *arguments: str, **variables: str) -> Child:
            environment = dict(os.environ)
            if executor := pytestconfig.stash.get(planning.EXECUTOR, None):
                environment["GPUNETIO_EXECUTOR"] = executor  # left to choose, a child could pass on the CPU unseen
            if family == "rdma" and (backend := _backend_for(role, pytestconfig)):
                environment["GPUNETIO_RDMA__BACKEND"] = backend
            return children.enter_context(Child(module, role, *arguments, env=environment | variables))

        yield start


def _backend_for(role: str, config: pytest.Config) -> str | None:
    peer: str | None = config.getoption("gpunetio_peer_backend") if role == "peer" else None
    return peer or config.getoption("gpunetio_backend")
