"""get, fetch_add and compare_swap."""

import numpy
import pytest

from gpunetio_conformance.fixtures import MakeLink
from gpunetio_conformance.link import Link, assert_same, word
from gpunetio_conformance.steps import Call

pytestmark = pytest.mark.any_near_end


@pytest.mark.requires("get")
@pytest.mark.parametrize("nbytes", [0, 1, 7, 64, 4097, (5 << 20) + 3])
@pytest.mark.parametrize(("local", "remote"), [(0, 0), (3, 4093)])
def test_get_fetches_exactly_its_bytes(make_link: MakeLink, nbytes: int, local: int, remote: int) -> None:
    link = make_link(nbytes=nbytes + 8192)
    link.near.run(Call.get(local=local, remote=remote, bytes=nbytes), Call.wait())
    link.near.expect((local, link.far.before[remote : remote + nbytes]))
    link.far.expect()


@pytest.mark.requires("get")
def test_get_returns_what_a_completed_put_wrote(link: Link) -> None:
    link.near.run(Call.put(bytes=100), Call.wait(), Call.get(local=1000, bytes=100), Call.wait())
    link.near.expect((1000, link.near.before[:100]))


@pytest.mark.requires("atomics")
@pytest.mark.parametrize("add", [0, 1, 0x0102030405060708, 2**64 - 1])
def test_fetch_add_returns_the_old_word_and_wraps_at_64_bits(link: Link, add: int) -> None:
    old = int(link.far.words[2])
    link.near.run(Call.fetch_add(local=40, remote=16, value=add), Call.wait())
    link.near.expect((40, word(old)))
    link.far.expect((16, word(old + add)))


@pytest.mark.requires("atomics")
def test_fetch_add_gives_each_thread_of_two_queues_another_number(link: Link) -> None:
    thread, first = numpy.arange(512), link.far.words[0]
    queues = [link.near.queue, link.more_queues()[0]]
    add, old = Call.fetch_add(queue=thread % 2, local=8 * thread), Call.load(local=8 * thread)
    run = link.near.run(add, Call.wait(queue=thread % 2), old, blocks=4, threads=128, queues=queues)
    assert_same(numpy.sort(run.values(old) - first), thread, "The old values, less the first")
    link.far.expect((0, word(int(first) + 512)))


@pytest.mark.requires("atomics")
@pytest.mark.parametrize("difference", [0, 1, 2**63], ids=["equal", "low bit differs", "high bit differs"])
def test_compare_swap_writes_only_when_all_64_bits_match(link: Link, difference: int) -> None:
    old, desired = int(link.far.words[1]), 0x0102030405060708
    link.near.run(Call.compare_swap(local=24, remote=8, expected=old ^ difference, value=desired), Call.wait())
    link.near.expect((24, word(old)))
    link.far.expect((8, word(old if difference else desired)))


@pytest.mark.requires("atomics")
def test_one_thread_wins_a_compare_swap_and_the_rest_see_its_value(link: Link) -> None:
    thread, first = numpy.arange(256), link.far.words[0]
    swap, old = Call.compare_swap(local=8 * thread, expected=first, value=thread), Call.load(local=8 * thread)
    seen = link.near.run(swap, Call.wait(), old, blocks=4, threads=64).values(old)[0]
    winner = int(numpy.argmax(seen == first))
    assert_same(seen, numpy.where(thread == winner, first, numpy.uint64(winner)), "The old values")
    link.far.expect((0, word(winner)))
