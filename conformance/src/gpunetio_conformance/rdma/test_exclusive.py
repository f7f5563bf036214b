"""Posts by a thread or warp that has a queue to itself. A backend need do nothing for them."""

import pytest

import gpunetio
from gpunetio_conformance.fixtures import MakeLink
from gpunetio_conformance.link import Link, promptly
from gpunetio_conformance.script import PATIENCE, STATUSES, kernels

MESSAGE, ROUNDS = 16, 120


@pytest.mark.guarantee(2, 3)
@pytest.mark.parametrize("fetches", [False, pytest.param(True, marks=pytest.mark.requires("get"))], ids=["put", "get"])
@pytest.mark.parametrize("threads", [1, 7, 32])
def test_an_owners_posts_all_arrive_between_ordinary_ones(make_link: MakeLink, threads: int, fetches: bool) -> None:
    link = make_link(depth=64)
    near, far, nbytes = link.near, link.far, ROUNDS * threads * MESSAGE
    statuses = near.dev.alloc(threads)
    handles = near.queue, near.peer_memory, near.memory, near.peer_signals
    kernels("exclusive", near.dev).move(1, threads, (*handles, ROUNDS, fetches, statuses)).wait(3 * PATIENCE)
    assert {STATUSES[code] for code in statuses.read()} == {"ok"}
    source, target = (far, near) if fetches else (near, far)
    target.expect((0, source.before[:nbytes]))
    source.expect()
    far.expect_signals(0, 0 if fetches else threads * sum(bool(round % 3) for round in range(1, ROUNDS - 1)))


@pytest.mark.guarantee(3)
@pytest.mark.parametrize("starts_idle", [True, False], ids=["idle", "busy"])
def test_an_owners_source_is_free_once_its_wait_ends(make_link: MakeLink, starts_idle: bool) -> None:
    link = make_link(depth=64)
    near, handles = link.near, (link.near.queue, link.near.peer_memory, link.near.memory)
    kernels("exclusive", near.dev).one_by_one(1, 1, (*handles, 200, starts_idle)).wait(3 * PATIENCE)
    link.far.expect((0, near.before[: 200 * MESSAGE]))
    near.expect(*((at, ~near.before[at : at + 1]) for at in range(MESSAGE, 200 * MESSAGE, MESSAGE)))


@pytest.mark.guarantee(6)
def test_one_lanes_bad_post_fails_the_queue_and_later_ones_do_nothing(link: Link) -> None:
    near, statuses = link.near, link.near.dev.alloc(32)
    launch = kernels("exclusive", near.dev).overrun(1, 32, (near.queue, near.peer_memory, near.memory, statuses))
    with promptly(), pytest.raises(gpunetio.QueueError, match="remote"):
        launch.wait(PATIENCE)
    assert {STATUSES[code] for code in statuses.read()} == {"error"}
    link.far.expect((0, near.before[: 32 * MESSAGE]))


@pytest.mark.guarantee(6)
@pytest.mark.parametrize("how", range(3), ids=["post", "flush", "second owner"])
def test_using_a_queue_beside_its_owner_works_or_fails_at_once_with_that_cause(link: Link, how: int) -> None:
    near = link.near
    launch = kernels("exclusive", near.dev).intrude(1, 1, (near.queue, near.peer_memory, near.memory, how))
    with promptly():
        try:
            launch.wait(PATIENCE)
        except gpunetio.QueueError as error:
            cause = str(error)
        else:
            cause = ""
            link.far.expect((0, near.before[: MESSAGE if how == 1 else 2 * MESSAGE]))
    assert not cause or "exclusively()" in cause
