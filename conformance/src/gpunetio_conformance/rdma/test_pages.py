"""`gpunetio.Link` over the backend: pages, and the notices that follow them."""

import select

import numpy
import pytest

import gpunetio
from gpunetio.rdma import Device
from gpunetio_conformance.fixtures import OpenDevice
from gpunetio_conformance.link import assert_same, random_bytes
from gpunetio_conformance.script import PATIENCE, eventually

pytestmark = [pytest.mark.requires("get"), pytest.mark.one_host]

PAGE = 1000  # bytes, so that pages have every alignment to 16


class Cache:
    def __init__(self, dev: Device, pages: int, seed: int) -> None:
        self.buffers = {name: dev.alloc((pages, PAGE)) for name in "kv"}
        self.expected = dict(zip("kv", random_bytes(2 * pages * PAGE, seed).reshape(2, pages, PAGE), strict=True))
        for name, buffer in self.buffers.items():
            buffer.write(self.expected[name])
        self.link = gpunetio.Link(dev, self.buffers, p2p=False)

    def check(self) -> None:
        for name, buffer in self.buffers.items():
            assert_same(buffer.read(), self.expected[name], f"The pages of {name}")


@pytest.fixture
def ends(open_device: OpenDevice) -> tuple[Cache, Cache]:
    near, far = Cache(open_device(), 900, 1), Cache(open_device(), 1100, 2)
    near.link.connect(far.link.address)
    far.link.connect(near.link.address)
    return near, far


@pytest.mark.guarantee(1, 2)
@pytest.mark.parametrize("call", ["put_pages", "get_pages"])
def test_a_link_s_notice_comes_after_its_pages(ends: tuple[Cache, Cache], call: str) -> None:
    (near, far), random = ends, numpy.random.default_rng(3)
    dst, src = (far, near) if call == "put_pages" else (near, far)
    for count in 0, 1, 700:
        dst_index, src_index = (numpy.append(random.permutation(800)[:count], range(800, 850)) for _ in range(2))
        launch = getattr(near.link, call)(dst_index, src_index, notice=b"%d" % count, background=True)
        assert far.link.notices(PATIENCE) == [b"%d" % count]
        for name in "kv":
            dst.expected[name][dst_index] = src.expected[name][src_index]
        near.check()
        far.check()
        launch.wait()


@pytest.mark.guarantee(2)
def test_a_link_s_notices_come_in_order_and_once_through_a_full_inbox(ends: tuple[Cache, Cache]) -> None:
    near, far = ends
    sent = [random_bytes(size, size).tobytes() for size in numpy.random.default_rng(4).integers(20_000, size=60)]
    launches = [near.link.notify(notice, background=True) for notice in sent]
    received: list[bytes] = []
    while len(received) < len(sent) and (more := far.link.notices(PATIENCE)):
        received += more
    launches[-1].wait()
    assert received + far.link.notices() == sent


@pytest.mark.guarantee(7)
def test_an_idle_link_learns_that_its_peer_has_closed(ends: tuple[Cache, Cache]) -> None:
    near, far = ends
    far.link.notify(b"last").wait()
    far.link.close()
    eventually(lambda: not near.link.alive, "the loss of the peer")
    assert select.select([near.link], [], [], PATIENCE)[0]
    assert near.link.notices() == [b"last"]
    with pytest.raises(gpunetio.QueueError, match="link"):
        near.link.get_pages([0], [0])
    eventually(lambda: near.link.released and far.link.released, "the release of both ends' pages")
    near.check()
