"""put, put_signal and get by a whole warp or block."""

import math

import numpy
import pytest

import gpunetio
from gpunetio_conformance.fixtures import MakeLink
from gpunetio_conformance.link import Link, assert_same, promptly, random_bytes
from gpunetio_conformance.script import PATIENCE, STATUSES, kernels
from gpunetio_conformance.steps import Call

FORMS = ("put", "put_signal", "get")
BLOCKS, ADD = 2, 3

each_form = pytest.mark.parametrize("form", [*FORMS[:2], pytest.param("get", marks=pytest.mark.requires("get"))])
each_scope = pytest.mark.parametrize("scope", ["warp", "block"])


class Groups:
    """One launch of kernels/groups.cu from a link's near end."""

    def __init__(
        self, link: Link, form: str, scope: str, block: tuple[int, ...], nbytes: int, local: int = 0, remote: int = 0
    ) -> None:
        dev, threads = link.near.dev, math.prod(block)
        self.link, self.form, self.nbytes = link, form, nbytes
        self.count = BLOCKS * (1 if scope == "block" else math.ceil(threads / 32))
        stride = (nbytes // 16 + 2) * 16  # keeps the alignment, and leaves gaps that must not change
        self.local, self.remote = ([at + stride * group for group in range(self.count)] for at in (local, remote))
        self.fresh = random_bytes(self.count * nbytes, 3).reshape(self.count, nbytes)
        self._plain, self._statuses = dev.alloc(self.fresh.shape), dev.alloc(BLOCKS * threads)
        self._plain.write(self.fresh)
        self._kernel, self._block = kernels("groups", dev).together, block
        self._arguments = FORMS.index(form), scope == "block", remote, local, nbytes, stride

    def run(self) -> None:
        near = self.link.near
        handles = near.queue, near.peer_memory, near.memory, near.peer_signals
        self._kernel(BLOCKS, self._block, (*handles, *self._arguments, self._plain, self._statuses)).wait(3 * PATIENCE)

    def statuses(self) -> list[str]:
        return [STATUSES[code] for code in self._statuses.read()]

    def check(self) -> None:
        near, far = self.link.near, self.link.far
        assert set(self.statuses()) == {"ok"}
        if self.form == "get":
            fetched = [far.before[at : at + self.nbytes] for at in self.remote]
            assert_same(self._plain.read(), fetched, "What members read after their own waits")
            near.expect(*zip(self.local, fetched, strict=True))
            far.expect()
        else:
            far.expect(*zip(self.remote, self.fresh, strict=True))
            near.expect(*((at, numpy.zeros(self.nbytes, numpy.uint8)) for at in self.local))
        far.expect_signals(0, ADD * self.count if self.form == "put_signal" else 0)


@pytest.mark.guarantee(2, 3)
@each_form
@each_scope
def test_a_group_of_any_shape_posts_once_and_each_members_ticket_serves(
    make_link: MakeLink, form: str, scope: str
) -> None:
    for block in (1,), (33,), (128,), (5, 3, 5):
        groups = Groups(make_link(), form, scope, block, 4099, local=1, remote=6)
        groups.run()
        groups.check()


@each_form
@each_scope
def test_a_group_moves_exactly_its_bytes(make_link: MakeLink, form: str, scope: str) -> None:
    for nbytes, local, remote in (0, 0, 0), (1, 15, 2), (31, 3, 3), (512, 0, 16), (2056, 8, 0), (70001, 13, 4):
        groups = Groups(make_link(nbytes=4 * nbytes + 4096), form, scope, (40,), nbytes, local, remote)
        groups.run()
        groups.check()


@pytest.mark.guarantee(2)
@each_scope
def test_who_sees_a_groups_signal_sees_what_every_member_wrote(link: Link, scope: str) -> None:
    groups = Groups(link, "put_signal", scope, (72,), 512)
    load = Call.load(local=numpy.add.outer(groups.remote, 8 * numpy.arange(64)))
    reader = link.far.start(Call.mark(), Call.wait_signal(index=1, value=ADD * groups.count), load, threads=64)
    reader.await_mark()
    groups.run()
    assert_same(reader.succeeds().values(load), groups.fresh.view(numpy.uint64), "What the waiting kernel read")


@pytest.mark.guarantee(4, 6)
@each_form
@each_scope
@pytest.mark.parametrize("fault", ["out of range", "closed", "aborted"])
def test_a_refused_group_gets_past_its_barriers_and_changes_nothing(
    link: Link, form: str, scope: str, fault: str
) -> None:
    remote = link.far.memory.nbytes - 8 if fault == "out of range" else 0
    groups, target = Groups(link, form, scope, (70,), 64, remote=remote), link.far.memory.array
    if fault == "closed":
        link.far.memory.close()
    elif fault == "aborted":
        link.near.dev.abort()
    with promptly(), pytest.raises(gpunetio.QueueError):
        groups.run()
    assert set(groups.statuses()) == {"aborted" if fault == "aborted" else "error"}
    assert_same(target.tolist(), link.far.before, "The far end's memory")
    link.far.expect_signals()
    if form == "get":
        link.near.expect()


@pytest.mark.guarantee(4)
@each_scope
def test_a_failure_while_other_groups_post_strands_none_of_their_members(link: Link, scope: str) -> None:
    last = Groups(link, "put_signal", scope, (96,), 4096).remote[-1]
    groups = Groups(link, "put_signal", scope, (96,), 4096, remote=link.far.memory.nbytes - last - 8)
    with promptly(), pytest.raises(gpunetio.QueueError, match="out of range"):
        groups.run()
    assert set(groups.statuses()[-32:]) == {"error"}
    assert set(groups.statuses()) <= {"ok", "error"}
