"""The guarantees at the sizes where a driver splits a transfer or takes another path, up to its advertised limits."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy
import pytest
from numpy.typing import NDArray

from gpunetio_conformance.fixtures import MakeLink
from gpunetio_conformance.link import GIB, Link, assert_same, need_memory
from gpunetio_conformance.script import kernels
from gpunetio_conformance.steps import Call, Step

PROBES = 64
LONGEST = 60_000  # milliseconds for a transfer that shows its receiver no progress
# A put has no limit, so the greater is more than one WQE carries. A fault above some size shows at any greater one.
each_size = pytest.mark.parametrize(
    "nbytes", [pytest.param(9 << 20, id="9 MiB"), pytest.param(GIB + (9 << 20), id="1 GiB", marks=pytest.mark.large)]
)


class Long:
    """The two ends' memory for one long transfer, of which kernels look at a word in each part and at the last."""

    def __init__(self, link: Link, nbytes: int, closing: contextlib.ExitStack) -> None:
        need_memory(2 * nbytes)
        self.at = 8 * numpy.linspace(0, nbytes // 8 - 1, PROBES, dtype=int)
        self.load, self.last = Call.load(local=self.at), numpy.arange(PROBES) == PROBES - 1
        # Pages that no kernel has written take no memory, until a NIC pins them.
        near, far = (
            closing.enter_context(end.dev.register(numpy.zeros(nbytes, numpy.uint8))) for end in (link.near, link.far)
        )
        self.near: dict[str, Any] = {
            "memory": near,
            "peer_memory": link.near.dev.attach(far.descriptor),
            "threads": PROBES,
        }
        self.far: dict[str, Any] = {"memory": far, "threads": PROBES}

    def fill(self, values: NDArray[Any] | int) -> list[Step]:
        return [Call.store(local=self.at, value=values), Call.barrier()]

    def by_one(self, *steps: Step) -> list[Step]:
        return [*(step.only(self.last) for step in steps), Call.barrier()]


@contextlib.contextmanager
def long_transfer(link: Link, nbytes: int) -> Iterator[Long]:
    with contextlib.ExitStack() as closing:
        yield Long(link, nbytes, closing)


def stamps(attempt: int) -> NDArray[numpy.uint64]:
    return numpy.arange(1, PROBES + 1, dtype=numpy.uint64) + 1000 * attempt


def attempts(nbytes: int) -> range:
    """A reader on a busy host may look too late to see a fault."""
    return range(4 if nbytes < 64 << 20 else 1)


@pytest.mark.guarantee(2)
@each_size
@pytest.mark.parametrize("fused", [False, True], ids=["put, then signal", "put_signal"])
def test_a_signal_does_not_overtake_any_part_of_a_put_of(link: Link, nbytes: int, fused: bool) -> None:
    with long_transfer(link, nbytes) as long:
        posts = [Call.put_signal(bytes=nbytes)] if fused else [Call.put(bytes=nbytes), Call.signal()]
        for n in attempts(nbytes):
            reader = link.far.start(Call.mark(), Call.wait_signal(value=n + 1, timeout=LONGEST), long.load, **long.far)
            reader.await_mark()
            link.near.run(*long.fill(stamps(n)), *long.by_one(*posts, Call.wait()), **long.near)
            assert_same(reader.succeeds().values(long.load), stamps(n), "The words read after the signal")


@pytest.mark.guarantee(3)
@each_size
def test_a_ticket_covers_every_part_of_a_put_of(link: Link, nbytes: int) -> None:
    with long_transfer(link, nbytes) as long:
        for n in attempts(nbytes):
            put = long.by_one(Call.put(bytes=nbytes), Call.wait())
            link.near.run(
                *long.fill(stamps(n)), *put, *long.fill(0), *long.by_one(Call.signal(), Call.wait()), **long.near
            )
            seen = link.far.run(Call.wait_signal(value=n + 1), long.load, **long.far).values(long.load)
            assert_same(seen, stamps(n), "The words whose source was reused after the wait")


@pytest.mark.guarantee(3)
@pytest.mark.requires("get")
@each_size
def test_a_ticket_covers_every_part_of_a_get_of(link: Link, nbytes: int) -> None:
    with long_transfer(link, nbytes) as long:
        for n in attempts(nbytes):
            link.far.run(*long.fill(stamps(n)), **long.far)
            run = link.near.run(*long.by_one(Call.get(bytes=nbytes), Call.wait()), long.load, **long.near)
            assert_same(run.values(long.load), stamps(n), "The words read after the wait")


@pytest.mark.guarantee(3)
@pytest.mark.requires("send")
@each_size
def test_a_ticket_and_a_receipt_cover_every_part_of_a_send_of_up_to(link: Link, nbytes: int) -> None:
    nbytes = min(nbytes, *(end.dev.info.limits["max_send_bytes"] for end in (link.near, link.far)))
    with long_transfer(link, nbytes) as long:
        for n in attempts(nbytes):
            receive = long.by_one(Call.recv(bytes=nbytes), Call.wait_receipt(timeout=LONGEST))
            receiver = link.far.start(*receive, long.load, **long.far)
            send = long.by_one(Call.send(bytes=nbytes), Call.wait())
            link.near.run(*long.fill(stamps(n)), *send, *long.fill(0), **long.near)
            assert_same(receiver.succeeds().values(long.load), stamps(n), "The words read after the receipt")


@pytest.mark.guarantee(3)
@pytest.mark.parametrize(
    "call", [Call.put, pytest.param(Call.get, marks=pytest.mark.requires("get"))], ids=["put", "get"]
)
def test_no_byte_is_lost_or_added_around_any_power_of_two(make_link: MakeLink, call: Call) -> None:
    """Each transfer's length, or its last address, is one past a segment or a page."""
    sizes = numpy.array([2**bits + more for bits in range(3, 21) for more in (-1, 0, 1)] + [2**22 + 1])
    places = numpy.concatenate([[0], numpy.cumsum((sizes // 4096 + 2) * 4096)])
    link, at = make_link(nbytes=int(places[-1])), places[:-1]
    link.near.run(call(local=at[:, None], remote=at[:, None], bytes=sizes[:, None]), Call.wait())
    source, target = (link.near, link.far) if call == Call.put else (link.far, link.near)
    target.expect(*((start, source.before[start : start + size]) for start, size in zip(at, sizes, strict=True)))


@pytest.mark.large
@pytest.mark.guarantee(1, 3)
def test_the_deepest_ring_fills_while_its_posts_are_held_back_and_then_loses_none(make_link: MakeLink) -> None:
    deepest = min(make_link().near.dev.info.limits["max_depth"], 1 << 20)
    threads = min(deepest, 128)
    rounds = deepest // threads
    link = make_link(nbytes=8 * 3 * rounds * threads)
    near, held, far = link.near, link.near.dev.queue(deepest), link.far.dev.queue(deepest)
    held.connect(far.address)
    at = 8 * numpy.arange(rounds * threads).reshape(rounds, threads)
    flush = Call.flush(timeout=50)
    filling = near.start(Call.put(remote=at, local=at, bytes=8), Call.barrier(), flush, threads=threads, queues=[held])
    if "ok" in filling.wait().statuses(flush):  # a driver need not wait for the peer, if the bytes land without it
        link.far.expect((0, near.words[: at.size]))
    far.connect(held.address)
    near.run(Call.flush(), queues=[held])
    link.far.expect((0, near.words[: at.size]))
    kernels("direct", near.dev).flood(1, threads, (held, near.peer_memory, near.memory, 3 * rounds, True)).wait()
    link.far.expect((0, near.before))
