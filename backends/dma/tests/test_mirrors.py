"""Mirrors of peers' key tables. They are forced on, since these peers share a GPU or have none."""

import contextlib
import json

import pytest

from gpunetio import QueueError, WireError
from gpunetio.backend import KeyTable
from gpunetio_dma.p2p import mirrors

from .p2p_sides import CALLS, P2P, SENT, UNTOUCHED, Elsewhere, Side, join


def keywords(when="always", **more):
    return P2P | {"backends": {"dma": {"mirror_keys": when}}} | more


@pytest.fixture
def make():
    with contextlib.ExitStack() as undo:

        def make_side(place="here", **more):
            if place == "here":
                return undo.enter_context(contextlib.closing(Side(**keywords(**more))))
            undo.callback((side := Elsewhere()).kill)
            side.open(**keywords(**more))
            return side

        yield make_side


@pytest.fixture(params=["here", "elsewhere"])
def sides(request, make):
    return make(), make(request.param)


def table_of(side):
    return side.dev._ports[0].driver._endpoint.table


@contextlib.contextmanager
def emptied(table):
    """Behind its owner's back, so that only a mirror can allow a post."""
    saved = table.memory.read()
    table.memory.write(bytes(KeyTable.BYTES))
    try:
        yield
    finally:
        table.memory.write(saved)


@pytest.mark.parametrize("first", ["poster", "owner"])
@pytest.mark.parametrize("when", ["always", "never"])
def test_a_post_loads_nothing_from_the_owners_table(make, first, when):
    """With no mirror, the same posts end their process."""
    poster, owner = make("elsewhere", executor="cpu", when=when), make(executor="cpu")
    earlier = owner.offer()
    join(*((poster, owner) if first == "poster" else (owner, poster)))
    poster.keep(target := earlier if first == "poster" else owner.offer())
    poster.hide_peers_table()
    with contextlib.nullcontext() if when == "always" else pytest.raises(AssertionError, match="ended in post"):
        for call in CALLS:
            poster.post(call)
    assert (owner.read(target)[:80], owner.signalled()) == (
        (SENT[:80], [4]) if when == "always" else (UNTOUCHED[:80], [0])
    )


def test_the_mirror_alone_allows_a_post_in_the_owners_process(make):
    poster, owner = join(make(), make())
    poster.keep(target := owner.offer())
    with emptied(table_of(owner)):
        for call in CALLS:
            poster.post(call)
    assert (owner.read(target)[:80], owner.signalled()) == (SENT[:80], [4])


@pytest.mark.parametrize("call", CALLS)
def test_until_the_owner_connects_its_table_decides(make, call):
    poster, owner = make(), make()
    poster.meet(owner.introduction())
    poster.keep(owner.offer())
    poster.post(call)
    with emptied(table_of(owner)), pytest.raises(QueueError, match="peer's queue was closed"):
        poster.post(call)


@pytest.mark.parametrize("call", ["put", "short put_signal", "get"])
def test_closing_a_buffer_cuts_the_peer_off_at_once(sides, call):
    poster, owner = join(*sides)
    poster.keep(target := owner.offer())
    poster.post(call)
    signalled = owner.signalled()
    owner.withdraw(target)
    heir = owner.offer()
    with pytest.raises(QueueError, match="closed by its owner"):
        poster.post(call)
    assert (owner.read(heir), owner.signalled()) == (UNTOUCHED, signalled)


def test_a_mirror_grants_no_more_than_the_table(sides):
    poster, owner = join(*sides)
    poster.keep(target := owner.offer(access="read"))
    poster.post("get")
    with pytest.raises(QueueError, match="does not allow"):
        poster.post("short put_signal")
    assert owner.read(target) == UNTOUCHED


def test_closing_the_owners_device_cuts_the_peer_off_at_once(sides):
    poster, owner = join(*sides)
    poster.keep(owner.offer())
    owner.close()
    with pytest.raises(QueueError, match="peer's queue was closed"):
        poster.post("short put_signal")


def test_a_mirror_lasts_until_the_last_queue_to_that_peer_closes_and_is_then_empty(make):
    poster, owner = make(), make()
    poster.meet(owner.introduction())
    poster.keep(target := owner.offer())
    others = [owner.dev.queue() for _ in range(2)]
    for queue in others:
        queue.connect(poster.dev.queue().address)
    others[0].close()
    with emptied(table_of(owner)):
        poster.post("put")
    others[1].close()
    poster.post("put")
    owner.withdraw(target)
    with pytest.raises(QueueError, match="closed by its owner"):
        poster.post("put")


def test_each_peer_has_a_mirror_of_its_own_until_the_pool_is_full(make, monkeypatch):
    monkeypatch.setattr(mirrors, "_pools", {})
    monkeypatch.setattr(mirrors, "PLACES", 2)
    poster, owners = make(), [make() for _ in range(3)]
    for number, owner in enumerate(owners):
        poster.queues = [poster.dev.queue()]
        join(poster, owner)
        poster.keep(target := owner.offer())
        poster.post("put")
        assert owner.read(target)[:64] == SENT[:64]
        with emptied(table_of(owner)), pytest.raises(QueueError) if number == 2 else contextlib.nullcontext():
            poster.post("put")


def test_a_pool_of_the_wrong_size_is_refused(sides):
    near, far = sides
    address = json.loads(far.introduction()[1])
    address["queue"]["pool"]["memory"]["nbytes"] -= 1
    with pytest.raises(WireError, match="damaged"):
        near.queues[0].connect(json.dumps(address).encode())
    join(near, far)
    near.put(target := far.offer())
    assert far.read(target) == SENT
