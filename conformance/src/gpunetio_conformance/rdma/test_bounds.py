"""Guarantee 6: a call outside a buffer, or with a stale or foreign handle, is an error and changes no byte."""

import time
from typing import Any

import pytest

from gpunetio_conformance.fixtures import OpenDevice
from gpunetio_conformance.link import QUIET, Link, assert_same, connect
from gpunetio_conformance.steps import NEEDS, Call, Step

pytestmark = pytest.mark.guarantee(6)

SIZE = 1 << 16  # of each end's memory


def case(step: Step, name: str = "") -> Any:
    marks = [pytest.mark.requires(NEEDS[step.call])] if step.call in NEEDS else []
    return pytest.param(step, id=f"{step.call.name} {name}".strip(), marks=marks)


def refused(link: Link, step: Step, match: str | None = None, **instead: Any) -> None:
    run = link.near.start(step, Call.wait_receipt() if step.call == Call.recv else Call.flush(), **instead)
    run.fails("error", match)
    assert run.answers()[-1] in ("error", ("error", 0))
    link.near.expect()
    link.far.expect()
    link.far.expect_signals()


@pytest.mark.parametrize(
    "step",
    [
        case(Call.put(remote=SIZE - 7, bytes=8), "one byte past the target"),
        case(Call.put(local=SIZE - 7, bytes=8), "one byte past the source"),
        case(Call.put(remote=SIZE + 1), "empty, past the end"),
        case(Call.put(remote=2**32, bytes=8), "at an offset whose low 32 bits fit"),
        case(Call.put(bytes=2**32 + 8), "of a length whose low 32 bits fit"),
        case(Call.put(remote=2**64 - 8, bytes=16), "at a negative offset"),
        case(Call.put(remote=8, local=8, bytes=2**64 - 4), "of a negative length"),
        case(Call.put_signal(remote=SIZE, bytes=1), "with a good signal"),
        case(Call.put_signal(bytes=8, index=8), "with good data"),
        case(Call.signal(index=8)),
        case(Call.signal(index=2**61), "at an index whose offset wraps"),
        case(Call.put_value(remote=SIZE - 7)),
        case(Call.read_signal(index=8)),
        case(Call.wait_signal(index=8)),
        case(Call.get(remote=SIZE - 7, bytes=8), "past the source"),
        case(Call.get(local=SIZE - 7, bytes=8), "past the target"),
        case(Call.fetch_add(remote=SIZE), "past the word"),
        case(Call.fetch_add(local=SIZE - 4), "past the result"),
        case(Call.compare_swap(remote=SIZE)),
        case(Call.send(local=1, bytes=SIZE)),
        case(Call.recv(local=1, bytes=SIZE)),
    ],
)
def test_out_of_range(link: Link, step: Step) -> None:
    refused(link, step, "out of range")


@pytest.mark.parametrize("step", [case(Call.fetch_add(remote=4)), case(Call.compare_swap(remote=1))])
def test_a_misaligned_atomic(link: Link, step: Step) -> None:
    refused(link, step, "aligned")


@pytest.mark.guarantee(4)
@pytest.mark.parametrize(
    "step", [case(Call.put(bytes=8)), case(Call.put_value()), case(Call.get(bytes=8)), case(Call.fetch_add())]
)
@pytest.mark.any_near_end
def test_a_closed_buffer_s_descriptor_never_reports_ok(link: Link, step: Step) -> None:
    array = link.far.before.copy()
    with link.far.dev.register(array) as closed:
        stale = link.near.dev.attach(closed.descriptor)
    # The same memory under a new registration must not revive the old descriptor.
    with link.far.dev.register(array):
        refused(link, step, peer_memory=stale)
    assert_same(array, link.far.before, "The closed buffer")


@pytest.mark.any_near_end
def test_closed_signals_descriptor(link: Link) -> None:
    signals = link.far.dev.signals(1)
    stale = link.near.dev.attach(signals.descriptor)
    signals.close()
    refused(link, Call.signal(), peer_signals=stale)


@pytest.mark.parametrize("step", [case(Call.put(bytes=8)), case(Call.put_value()), case(Call.fetch_add())])
@pytest.mark.any_near_end
def test_a_write_to_a_read_only_buffer(link: Link, step: Step) -> None:
    target = link.far.dev.alloc(64, access="read")
    refused(link, step, peer_memory=link.near.dev.attach(target.descriptor))
    assert_same(target.read(), [0] * 64, "The read-only buffer")


@pytest.mark.requires("get")
@pytest.mark.any_near_end
def test_a_read_of_a_private_buffer(link: Link) -> None:
    private = link.far.dev.alloc(64, access="none")
    refused(link, Call.get(bytes=8), peer_memory=link.near.dev.attach(private.descriptor))


@pytest.mark.one_host
def test_another_device_s_buffer(link: Link) -> None:
    refused(link, Call.put(remote=8, bytes=8), "another device", memory=link.far.memory)


@pytest.mark.one_host
def test_another_device_s_signals(link: Link) -> None:
    refused(link, Call.wait_signal(), "another device", signals=link.far.signals)


def test_memory_that_another_device_attached(link: Link, open_device: OpenDevice) -> None:
    refused(link, Call.put(bytes=8), "another device", peer_memory=open_device().attach(link.far.memory.descriptor))


def test_memory_of_a_device_that_is_not_the_queue_s_peer(link: Link, open_device: OpenDevice) -> None:
    third = open_device()
    target = third.alloc(64)
    connect(link.near.dev.queue(), third.queue())
    refused(link, Call.put(bytes=8), peer_memory=link.near.dev.attach(target.descriptor))
    time.sleep(QUIET)
    assert_same(target.read(), [0] * 64, "The third device's buffer")
