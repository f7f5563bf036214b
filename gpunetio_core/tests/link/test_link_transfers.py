"""What a link's transfers move, and what they refuse."""

import asyncio
import contextlib
import gc
import json
import os
import select
import threading

import ml_dtypes
import numpy
import pytest
from gpunetio_core.tests.link.test_link_peers import soon

import gpunetio
from gpunetio import QueueError, UsageError, WireError

SOFT = {"backend": "verbs_open", "backends": {"verbs_open": {"driver": "soft"}}}
each_route = pytest.mark.parametrize("p2p", [True, False], ids=["p2p", "soft"])
each_place = pytest.mark.parametrize("place", ["host", "device"])


@pytest.fixture(scope="module")
def devices():
    with gpunetio.open("rdma", **SOFT) as near, gpunetio.open("rdma", **SOFT) as far:
        yield near, far


@pytest.fixture
def join(devices):
    links = []

    def join(near, far, p2p=True):
        ends = [gpunetio.Link(dev, pages, p2p=p2p) for dev, pages in zip(devices, (near, far), strict=True)]
        links.extend(ends)
        ends[0].connect(ends[1].address)
        ends[1].connect(ends[0].address)
        assert ends[0].backend == ends[1].backend == ("dma" if p2p else "verbs_open")
        return ends

    yield join
    for link in links:
        link.close()


def filled(dev, shape, seed, dtype="int32"):
    buffer = dev.alloc(shape, dtype, memory="gpu" if dev.info.gpu is not None and seed % 3 else "host")
    buffer.write(numpy.random.default_rng(seed).integers(1, 100, shape))
    return buffer


def placed(dev, place, indices, dtype="int64"):
    if place == "host":
        return indices
    buffer = dev.alloc(len(indices), dtype)
    buffer.write(numpy.array(indices, dtype))
    return buffer.array if dev.info.executor == "cuda" and dtype == "int64" else buffer


@each_route
@pytest.mark.parametrize("seed", range(4))
def test_random_transfers_match_numpy(devices, join, p2p, seed):
    random = numpy.random.default_rng(seed)
    sizes = {"a": int(random.integers(1, 40)), "b": 1024, "c": 9001}
    near = {name: filled(devices[0], (90, size), seed) for name, size in sizes.items()}
    far = {name: filled(devices[1], (120, size), seed + 9) for name, size in reversed(sizes.items())}
    link, _ = join(near, far, p2p)
    model = [{name: buffer.read() for name, buffer in end.items()} for end in (near, far)]
    for _ in range(12):
        is_put, count = random.integers(2), random.integers(91)
        dst, src = model[::-1] if is_put else model
        dst_index = (
            numpy.roll(numpy.arange(90), count)[:count] if random.integers(2) else random.permutation(90)[:count]
        )
        src_index = numpy.sort(random.integers(90, size=count))
        names = [None, ["c"], ["b", "a"]][random.integers(3)]
        lists = [
            placed(devices[0], random.choice(["host", "device"]), each, random.choice(["int32", "int64"]))
            for each in (dst_index, src_index)
        ]
        last = (link.put_pages if is_put else link.get_pages)(*lists, names=names, background=random.integers(2))
        for name in names or sizes:
            dst[name][dst_index] = src[name][src_index]
    last.wait()
    for end, expected in zip((near, far), model, strict=True):
        assert all((end[name].read() == expected[name]).all() for name in sizes)


@each_route
@pytest.mark.parametrize("library", ["xp", "torch"])
def test_pages_may_have_gaps_between_them(devices, join, p2p, library):
    xp = devices[0].xp
    both, plain = xp.arange(6 * 2 * 8, dtype="int16").reshape(6, 2, 8), xp.zeros((2, 4, 8), "int16")
    given = pytest.importorskip("torch").from_dlpack(both) if library == "torch" else both
    link, _ = join({"k": given[:, 0], "v": given[:, 1]}, {"k": plain[0], "v": plain[1]}, p2p)
    link.put_pages([0, 1, 2], [3, 4, 5]).wait()
    assert (plain[:, :3] == both[3:].transpose(1, 0, 2)).all()
    expected = both.copy()
    expected[:2, 1] = plain[1, :2]
    link.get_pages([0, 1], [0, 1], names=["v"]).wait()
    assert (both == expected).all()


@each_route
def test_a_range_of_each_page_moves_between_pages_of_unlike_size(devices, join, p2p):
    whole, half = filled(devices[0], (5, 8, 16), 1), filled(devices[1], (7, 4, 16), 2)
    link, _ = join({"k": whole}, {"k": half}, p2p)
    expected = half.read()
    expected[[1, 2]] = whole.read()[[3, 4], 4:]
    link.put_pages([1, 2], [3, 4], nbytes=256, src_offset=256).wait()
    assert (half.read() == expected).all()
    with pytest.raises(UsageError, match="page sizes of 'k' differ: 512 bytes at the source, 256"):
        link.put_pages([1], [1])
    with pytest.raises(UsageError, match="out of range of a page"):
        link.put_pages([1], [1], nbytes=256, dst_offset=4)


def test_neighbouring_pages_go_in_one_post(devices, join):
    near, far = filled(devices[0], (1000, 16), 1), filled(devices[1], (1000, 16), 2)
    link, _ = join({"k": near}, {"k": far}, p2p=False)
    link._route.queue.inject(error="remote_access", after=2)
    link.put_pages([*range(500, 1000), *range(500)], range(1000)).wait()
    assert (far.read() == numpy.roll(near.read(), 500, 0)).all()
    with pytest.raises(QueueError):
        link.put_pages([0], [0]).wait()


@each_route
@each_place
@pytest.mark.parametrize(
    ("dst", "src", "words"),
    [
        ([*range(2999), 3000], [0] * 3000, "Destination page 3000 is out of range: there are 3000"),
        ([0, 1], [0, 20], "Source page 20 is out of range: there are 20"),
        ([0, -1], [0, 1], "page -1 .* negative"),
        ([0, 2**32], [0, 1], "page 4294967296 is out of range"),
        ([*range(2999), 7], [0] * 3000, "page 7 is repeated"),
        ([0, 1], [0], "unequal length: 2 destinations and 1 sources"),
    ],
)
def test_a_bad_list_writes_no_page_and_gives_no_notice(devices, join, p2p, place, dst, src, words):
    near, far = filled(devices[0], (20, 4), 1), devices[1].alloc((3000, 4), "int32")
    link, other = join({"k": near}, {"k": far}, p2p)
    with pytest.raises(UsageError, match=f"{words}.*No page was written"):
        link.put_pages(placed(devices[0], place, dst), placed(devices[0], place, src), notice=b"bad").wait()
    assert not far.read().any()
    link.put_pages(placed(devices[0], place, list(range(3000))), [0] * 3000, notice=b"good").wait()
    assert other.notices() == [b"good"]
    assert (far.read() == near.read()[0]).all()


def test_a_failure_that_nobody_waited_for_is_raised_by_the_next_call(devices, join):
    link, _ = join({"k": filled(devices[0], (4, 4), 1)}, {"k": filled(devices[1], (4, 4), 2)})
    launch = link.put_pages(placed(devices[0], "device", [9]), [0])
    while not launch.done():
        pass
    with pytest.raises(UsageError, match="page 9"):
        link.notify(b"")
    link.notify(b"").wait()


def test_bad_arguments_are_named(devices, join):
    near = {"k": filled(devices[0], (4, 4), 1), "only_here": filled(devices[0], (4, 4), 1)}
    link, other = join(near, {"k": filled(devices[1], (4, 4), 2)})
    for keywords, kind, words in [
        ({"names": ["kk"]}, UsageError, "'kk' is unknown to this link"),
        ({}, UsageError, "'only_here' is unknown to the other end"),
        ({"names": "k", "notice": "text"}, TypeError, "bytes"),
        ({"names": "k", "notice": bytes(40_000)}, UsageError, "at most 32768"),
        ({"names": "k", "timeout": -1}, UsageError, "timeout"),
        ({"names": "k", "src_offset": 4}, UsageError, "needs nbytes"),
    ]:
        with pytest.raises(kind, match=words):
            link.put_pages([0], [0], **keywords)
    for indices in [0.5], [True], [[0]], 3, "0", [[0], [1, 2]], [2**70]:
        with pytest.raises(TypeError, match="whole numbers"):
            link.put_pages(indices, [0], names=["k"])
    with pytest.raises(UsageError, match="must each be contiguous"):
        gpunetio.Link(devices[0], {"k": devices[0].xp.zeros((4, 4, 4))[:, :, :2]})
    link.put_pages([], [], names=["k"], notice=b"").wait()
    assert other.notices() == [b""]


def test_a_bad_address_is_named_and_leaves_the_link_usable(devices):
    def make(dev, name="k", dtype="float16"):
        return gpunetio.Link(dev, {name: dev.alloc((4, 4), dtype)})

    with make(devices[0]) as link, make(devices[1]) as good:
        changed = json.loads(good.address)
        changed["arrays"][0] |= {"pages": 2, "page_bytes": 16, "stride": 16}
        with make(devices[1], dtype=ml_dtypes.bfloat16) as other_type, make(devices[1], "x") as other_name:
            for address, words in [
                (good.address[:-9], "truncated"),
                (json.dumps(changed).encode(), "damaged: its checksum"),
                (b"hello", "foreign"),
                (devices[1].signals().descriptor, "dev.attach"),
                (other_type.address, "types of 'k' differ: float16 here, and bfloat16"),
                (other_name.address, "no name in common"),
            ]:
                with pytest.raises(WireError, match=words):
                    link.connect(address)
        with pytest.raises(UsageError, match="not connected"):
            link.notify(b"")
        link.connect(good.address)
        link.notify(b"early").wait()
        assert good.notices() == [b"early"]


@each_place
def test_a_page_may_not_be_both_read_and_written(devices, join, place):
    cache = devices[0].xp.arange(32, dtype="int32").reshape(8, 4)
    link, _ = join({"k": cache}, {"k": cache[2:]})
    with pytest.raises(UsageError, match="page 1 is also among the sources"):
        link.put_pages(placed(devices[0], place, [0, 1]), [3, 7]).wait()
    link.put_pages(placed(devices[0], place, [0, 1]), [0, 1]).wait()
    assert cache[:4, 0].tolist() == [0, 4, 0, 4]


@each_route
def test_the_descriptor_is_readable_just_while_there_is_a_notice(join, p2p):
    link, other = join({}, {}, p2p)
    for number in range(20):
        assert not select.select([other], [], [], 0)[0]
        link.notify(b"%d" % number)
        assert select.select([other], [], [], 10)[0]
        assert other.notices() == [b"%d" % number]
    assert other.notices(0.01) == []


@each_route
def test_asyncio_gets_each_notice_until_the_link_ends(join, p2p):
    link, other = join({}, {}, p2p)

    async def send():
        for number in range(50):
            await link.notify(b"%d" % number, background=True)
        link.close()

    async def main():
        sending = asyncio.create_task(send())
        received = [notice async for notice in other]
        await sending
        return received

    assert asyncio.run(asyncio.wait_for(main(), 30)) == [b"%d" % number for number in range(50)]
    with pytest.raises(QueueError, match="link"):
        other.notices(None)


def test_each_thread_s_notices_keep_their_order(devices, join):
    link, other = join({}, {})

    def send(thread):
        stream = devices[0].stream()
        [link.notify(bytes([thread, number]), stream=stream) for number in range(200)][-1].wait()

    threads = [threading.Thread(target=send, args=(thread,)) for thread in range(3)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    received = other.notices()
    assert all([notice[1] for notice in received if notice[0] == t] == list(range(200)) for t in range(3))


@each_route
def test_a_notice_that_finds_no_room_fails_and_the_rest_arrive(p2p):
    with gpunetio.open("rdma", **SOFT, timeout=1.5) as dev:
        link, other = gpunetio.Link(dev, {}, p2p=p2p), gpunetio.Link(dev, {}, p2p=p2p)
        link.connect(other.address), other.connect(link.address)
        with pytest.raises(QueueError, match=r"notice was not sent.*calls notices"):
            [link.notify(bytes([number]) * 32000) for number in range(5)][-1].wait()
        assert [notice[0] for notice in other.notices()] == [0, 1, 2, 3]
        link.notify(bytes(32000)).wait()
        assert other.notices() == [bytes(32000)]


def test_links_share_one_registration_and_leave_nothing_behind(devices):
    caches = [dev.xp.zeros((8, 2, 64), "int8") for dev in devices]

    def connect():
        ends = [gpunetio.Link(dev, {"k": cache[:, 0]}) for dev, cache in zip(devices, caches, strict=True)]
        ends[0].connect(ends[1].address), ends[1].connect(ends[0].address)
        ends[0].put_pages([0], [1], notice=b"", background=True, timeout=30).wait()
        assert ends[1].notices() == [b""]
        assert ends[1].fileno() > 0
        return ends

    def held():
        gc.collect()
        return len(os.listdir("/proc/self/fd")), *(len(dev._scope._releases) for dev in devices)

    kept = connect()
    [end.close() for end in connect()]
    before, many = held(), [connect() for _ in range(40)]
    assert len({json.loads(ends[0].address)["arrays"][0]["descriptor"] for ends in [kept, *many]}) == 1
    [end.close() for ends in many for end in ends]
    del many
    after = held()
    assert all(now <= then for now, then in zip(after[1:], before[1:], strict=True))
    assert after[0] <= before[0] + 8
    [end.close() for end in kept]


def test_an_address_serves_one_peer(devices):
    links = [gpunetio.Link(dev, {}) for dev in (*devices, devices[0], devices[0])]
    first, popular, second, third = links
    first.connect(popular.address)
    with pytest.raises(WireError, match="already has a peer"):
        second.connect(popular.address)
    with pytest.raises(WireError, match="Another peer has already connected"):
        popular.connect(third.address)
    popular.connect(first.address)
    first.notify(b"unharmed").wait()
    assert popular.notices() == [b"unharmed"]
    [link.close() for link in links]


@each_route
@pytest.mark.parametrize("seed", range(2))
def test_transfers_keep_their_order_in_any_mix_of_streams(devices, join, p2p, seed):
    random, source, target = numpy.random.default_rng(seed), filled(devices[0], (64, 64), 1), filled(devices[1], 64, 2)
    (link, other), stream = join({"k": source}, {"k": target}, p2p), devices[0].stream()
    expected, values, launches = target.read(), source.read(), []
    for number in range(200):
        dst, src = random.permutation(64)[:8], random.integers(64, size=8)
        expected[dst] = values[src, 0]
        how = {"background": random.random() < 0.9, "stream": stream if random.random() < 0.3 else None}
        launches.append(link.put_pages(dst, src, nbytes=4, notice=b"%d" % number, **how))
        if random.random() < 0.05:
            launches[random.integers(len(launches))].join(stream)
    notices = []
    while len(notices) < 200:  # and nobody waits for a launch
        notices += other.notices(30) or pytest.fail("A transfer never started.")
    assert notices == [b"%d" % number for number in range(200)]
    [launch.wait() for launch in launches]
    assert (target.read() == expected).all()


def test_a_held_transfer_comes_after_its_caller_s_stream_and_ends_with_its_link(devices, join):
    dev, source, target = devices[0], filled(devices[0], (4, 4), 1), filled(devices[1], (4, 4), 2)
    (link, other), before = join({"k": source}, {"k": target}, False), target.read()
    stream, go, loop = dev.stream(), dev.signals(1), dev.queue()
    loop.connect(loop.address)
    far_go, raising = dev.attach(go.descriptor), dev.stream()
    dev.preload()

    async def await_all(launches):
        for launch in launches:
            await launch

    for round_, ends_well in enumerate((True, False), 1):
        go.wait(0, round_, stream=stream)
        launches = [link.put_pages([page], [page], notice=b"", stream=stream, background=True) for page in range(4)]
        with pytest.raises(gpunetio.WaitTimeout):
            launches[-1].wait(0.05)
        assert other.notices() == []
        if not ends_well:
            link.close()
            assert all(launch.done() for launch in launches[1:])
        assert (target.read() == (before if ends_well else source.read())).all()
        loop.signal(far_go, stream=raising).wait()
        with contextlib.nullcontext() if ends_well else pytest.raises(QueueError, match="closed under a transfer"):
            asyncio.run(await_all(launches[::-1]))
        assert len(other.notices()) == 4 * ends_well


def test_an_error_that_the_peer_keeps_does_not_keep_pages_from_release(devices, join):
    link, other = join({"k": devices[0].alloc((4, 4))}, {"k": devices[1].alloc((4, 4))})
    with pytest.raises(UsageError) as kept:
        other.put_pages([9], [0])
    link.close()
    assert soon(lambda: link.released)
    assert kept.tb
