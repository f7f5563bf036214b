"""Guarantees 2 and 3: what a signal and a ticket say about earlier posts."""

import numpy
import pytest
from numpy.typing import NDArray

from gpunetio_conformance.fixtures import MakeLink
from gpunetio_conformance.link import Link, Memory, assert_same
from gpunetio_conformance.steps import Call, Step

ROUNDS = 25
MEMORIES = ["host", pytest.param("gpu", marks=pytest.mark.gpu)]
COMPLETIONS = [pytest.param(call(), id=call.name) for call in (Call.wait, Call.poll, Call.flush)]


def stamps(threads: int) -> NDArray[numpy.uint64]:
    """Another word for each round and thread."""
    return numpy.arange(1, ROUNDS * threads + 1, dtype=numpy.uint64).reshape(ROUNDS, threads)


@pytest.mark.guarantee(2, 3)
@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize("watch", [Call.wait_signal, Call.poll_signal], ids=lambda call: call.name)
@pytest.mark.parametrize("putter", ["each thread", "one thread"])
@pytest.mark.any_near_end
def test_a_signal_after_a_barrier_shows_a_running_reader_the_whole_block_s_data(
    make_link: MakeLink, memory: Memory, watch: Call, putter: str
) -> None:
    link, thread = make_link(memory=(memory, memory)), numpy.arange(96)
    last, load = thread == 95, Call.load(local=8 * thread)
    if putter == "each thread":
        publish = [Call.put(remote=8 * thread, local=8 * thread, bytes=8), Call.barrier(), Call.signal().only(last)]
    else:
        publish = [Call.barrier(), Call.put_signal(bytes=8 * 96).only(last)]
    writer, reader = [], [load, Call.barrier()]  # the reader has the old bytes in its cache
    for done, values in enumerate(stamps(96), 1):
        writer += [Call.wait_signal(value=done), Call.store(local=8 * thread, value=values), *publish]
        reader += [Call.signal().only(last), watch(value=done), load, Call.barrier()]
    reading = link.far.start(*reader, threads=96)
    link.near.run(*writer, Call.flush(), threads=96)
    expected = numpy.concatenate([link.far.words[None, :96], stamps(96)])
    assert_same(reading.succeeds().values(load), expected, "The words read after each signal")


@pytest.mark.guarantee(2)
@pytest.mark.parametrize("memory", MEMORIES)
def test_a_post_releases_its_own_thread_s_writes(make_link: MakeLink, memory: Memory) -> None:
    link, values = make_link(memory=(memory, "auto")), stamps(256)
    steps = []
    for row, at in zip(values, 8 * (values - 1), strict=True):
        steps += [Call.store(local=at, value=row), Call.put(remote=at, local=at, bytes=8)]
    link.near.run(*steps, Call.flush(), blocks=4, threads=64)
    link.far.expect((0, values))


@pytest.mark.guarantee(2)
@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize("fused", [False, True], ids=["put, then signal", "put_signal"])
@pytest.mark.any_near_end
def test_a_signal_does_not_overtake_a_long_put(make_link: MakeLink, memory: Memory, fused: bool) -> None:
    size, count = 1 << 20, 8
    link, probes = (
        make_link(nbytes=size * count, memory=("auto", memory)),
        numpy.linspace(0, size // 8 - 1, 32, dtype=int),
    )
    writer, reader, loads = [], [], []
    for n in range(count):
        where = {"remote": n * size, "local": n * size, "bytes": size}
        writer += [Call.put_signal(**where)] if fused else [Call.put(**where), Call.signal()]
        loads.append(Call.load(local=n * size + 8 * probes))
        reader += [Call.wait_signal(value=n + 1), loads[-1]]
    reading = link.far.start(Call.mark(), *reader, threads=32).await_mark()
    link.near.run(*writer, Call.flush())
    reading.succeeds()
    expected = link.near.words.reshape(count, -1)[:, probes]
    assert_same([reading.values(load) for load in loads], expected, "The words read after each signal")


@pytest.mark.guarantee(2)
@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.any_near_end
def test_the_host_that_sees_a_signal_sees_the_data(make_link: MakeLink, memory: Memory) -> None:
    link = make_link(nbytes=4 << 20, memory=("auto", memory))
    run = link.near.start(Call.put(bytes=4 << 20), Call.signal(index=1, value=3), Call.hold())
    assert link.far.signals.wait(1, 2) == 3
    link.far.expect((0, link.near.before))
    run.release().succeeds()


@pytest.mark.guarantee(3)
@pytest.mark.parametrize("complete", COMPLETIONS)
def test_a_source_may_be_reused_once_its_ticket_is_complete(link: Link, complete: Step) -> None:
    thread, values, steps = numpy.arange(64), stamps(64), []
    for row in values:
        put = Call.put(remote=8 * (row - 1), local=8 * thread, bytes=8)
        steps += [Call.store(local=8 * thread, value=row), put, complete]
    link.near.run(*steps, blocks=2, threads=32)
    link.far.expect((0, values))


@pytest.mark.guarantee(3)
@pytest.mark.parametrize("complete", COMPLETIONS)
def test_a_ticket_covers_the_earlier_posts_of_other_threads(make_link: MakeLink, complete: Step) -> None:
    link, thread = make_link(nbytes=64 << 16), numpy.arange(64)
    at, first = thread << 16, thread == 0
    posts = [Call.put(remote=at, local=at, bytes=1 << 16), Call.barrier(), Call.put().only(first)]
    overwrite = Call.store(local=at + (1 << 16) - 8)
    link.near.run(*posts, complete.only(first), Call.barrier(), overwrite, threads=64)
    link.far.expect((0, link.near.before))


@pytest.mark.guarantee(3)
@pytest.mark.requires("get")
@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize("complete", COMPLETIONS)
def test_fetched_data_replaces_what_the_kernel_had_read(make_link: MakeLink, memory: Memory, complete: Step) -> None:
    link, at = make_link(memory=(memory, "auto")), 8 * numpy.arange(128)
    load = Call.load(local=at)
    steps = [load]
    for done in range(ROUNDS):
        # The ticket is that of a later post, which covers the get.
        steps += [Call.get(local=at, remote=1024 * done + at, bytes=8), Call.put(), complete, load]
    run = link.near.run(*steps, blocks=2, threads=64)
    expected = numpy.concatenate([link.near.words[:128], link.far.words[: 128 * ROUNDS]])
    assert_same(run.values(load), expected, "The words read after each get")


@pytest.mark.guarantee(3)
def test_a_ticket_stays_complete_after_its_slot_is_reused(make_link: MakeLink) -> None:
    link = make_link(depth=1)
    laps = Call.put(remote=8 + numpy.arange(3 * link.near.queue.depth)[:, None], bytes=1)
    run = link.near.run(Call.put(bytes=8), laps, Call.flush(), Call.test(of=0), Call.wait(of=0, timeout=0))
    assert run.answers() == ["ok", True, "ok"]


def test_an_idle_queue_has_nothing_to_wait_for(link: Link) -> None:
    steps = Call.ring(), Call.flush(timeout=0), Call.status(), Call.read_signal(), Call.wait_signal(value=0, timeout=0)
    assert link.near.run(*steps).answers() == ["ok", "ok", 0, "ok"]
