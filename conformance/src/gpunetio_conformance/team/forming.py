"""How the tests' teams are laid out and started. In every layout, the backend under test joins some of the ranks."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pytest

from gpunetio_conformance import planning
from gpunetio_conformance.hosts.remote import OtherHost
from gpunetio_conformance.hosts.remote_ranks import RemoteHost
from gpunetio_conformance.ranks import orders
from gpunetio_conformance.ranks.host import AnyHost, Host
from gpunetio_conformance.script import PATIENCE
from gpunetio_conformance.team.group import Group, Ranks

# Seconds, for tests that sit one out. Half of it must outlast a first use of the queues on a busy machine.
SHORT_DEADLINE = 3.0


@dataclass(frozen=True)
class Layout:
    name: str
    size: int
    far: tuple[int, ...]  # the ranks that are on the other host, if there is one
    groups: tuple[tuple[int, ...], ...] = ()  # that use p2p. Without any, the backend joins every pair
    sum_order: Literal["rank", "host"] = "rank"

    def __str__(self) -> str:
        return self.name


NETWORK = Layout("network", 3, far=(1,))
GROUPS = Layout("groups", 4, far=(2, 3), groups=((0, 1), (2, 3)))
P2P = Layout("p2p", 3, far=(1,), groups=((0, 1, 2),))  # a team on one host has algorithms of its own
LAYOUTS = NETWORK, GROUPS, P2P
SCATTERED = Layout("scattered", 5, far=(1, 3, 4), groups=((0, 2), (1, 4), (3,)))

MakeGroup = Callable[..., Group]
SharedGroup = Callable[[Layout], Group]
each_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=str)


@contextlib.contextmanager
def form(
    test: pytest.Item,
    layout: Layout,
    other_host: OtherHost | None = None,
    *,
    timeout: float = PATIENCE,
    apart: Sequence[int] = (),
) -> Iterator[Group]:
    """`apart` are far ranks that get a process of their own."""
    assert set(apart) <= set(layout.far)
    config = test.config
    if len(layout.groups) == 1 and config.stash[planning.BACKEND] != "dma":
        planning.does_not_apply(test, reason := "p2p would carry all of the traffic: it runs with --backend dma")
        pytest.skip(reason)
    far = list(layout.far) if other_host else []
    near = [rank for rank in range(layout.size) if rank not in far]
    groups = [list(group) for group in layout.groups]
    common: dict[str, Any] = {"size": layout.size, "groups": groups, "sum_order": layout.sum_order, "timeout": timeout}
    there = other_host and RemoteHost(other_host, orders.Plan(here=far, apart=list(apart), **common))
    plan = orders.Plan(here=near, apart=[] if there else list(apart), **common)
    backend, executor = config.getoption("gpunetio_backend"), config.stash.get(planning.EXECUTOR, None)
    with contextlib.closing(Host(plan, backend, executor, there.store if there else None)) as here:
        # The near ranks come first: they need the relay for the store, and waiting for a far one holds it.
        hosts: dict[int, AnyHost] = dict.fromkeys(near, here)
        if there:
            hosts |= dict.fromkeys(far, there)
        group = Group(Ranks(hosts), range(layout.size), layout.groups if layout.sum_order == "host" else ())
        group.tell_all(orders.Join())
        yield group
