"""A link's peer in another process, which is killed, or stopped and woken."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time

import numpy
import pytest

import gpunetio
from gpunetio import QueueError

SOFT = {"backend": "verbs_open", "backends": {"verbs_open": {"driver": "soft"}}, "also": ["dma"]}
each_route = pytest.mark.parametrize("p2p", [True, False], ids=["p2p", "soft"])
SHAPE = 256, 1 << 16

PEER = f"""
import sys, numpy, gpunetio
with gpunetio.open("rdma", **{SOFT}) as dev:
    memory = "host" if dev.info.gpu is None else "gpu"
    pages = numpy.zeros({SHAPE}, "uint8") if sys.argv[1] == "private" else dev.alloc({SHAPE}, memory=memory)
    link = gpunetio.Link(dev, {{"k": pages}})
    print(link.address.decode(), flush=True)
    link.connect(input().encode())
    link.notify(link.backend.encode()).wait()
    for line in sys.stdin:
        try:
            while line == "flood\\n":
                pages.write(1)
                [link.put_pages(range(256), range(256)) for _ in range(8)][-1].wait()
            link.get_pages(range(256), range(256), notice=b"read").wait()
        except gpunetio.QueueError as error:
            print("refused", flush=True)
"""


def own_pages(dev):
    return dev.alloc(SHAPE, memory="host" if dev.info.gpu is None else "gpu")


def soon(condition):
    end = time.monotonic() + 20
    while not (held := condition()) and time.monotonic() < end:
        time.sleep(0.002)
    return held


@pytest.fixture
def meet():
    with contextlib.ExitStack() as stack:

        def meet(dev, pages, p2p=True, memory="shared"):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
            peer = stack.enter_context(subprocess.Popen([sys.executable, "-c", PEER, memory], **pipes))
            stack.callback(peer.kill)
            link = gpunetio.Link(dev, {"k": pages}, p2p=p2p)
            address = peer.stdout.readline().encode()
            print(link.address.decode(), file=peer.stdin)
            link.connect(address)
            peer.backend = link.notices(30)[0].decode()
            return link, peer

        yield meet


def stop(peer):
    peer.send_signal(signal.SIGSTOP)
    os.waitpid(peer.pid, os.WUNTRACED)


@each_route
def test_an_idle_link_notices_a_killed_peer_and_is_released(meet, p2p):
    with gpunetio.open("rdma", **SOFT) as dev:
        link, peer = meet(dev, own_pages(dev), p2p)
        assert link.backend == peer.backend == ("dma" if p2p else "verbs_open")
        assert link.alive
        assert not link.released
        assert not select.select([link], [], [], 0.1)[0]
        peer.kill()
        assert select.select([link], [], [], 20)[0]
        assert not link.alive
        assert link.notices() == []
        assert soon(lambda: link.released)
        with pytest.raises(QueueError, match="Make a new link"):
            link.put_pages([0], [0])


@each_route
def test_an_idle_link_outlasts_the_deadline_until_its_peer_is_stopped(meet, p2p):
    with gpunetio.open("rdma", **SOFT, timeout=1.5) as dev:
        link, peer = meet(dev, own_pages(dev), p2p)
        assert not select.select([link], [], [], 2)[0]
        stop(peer)
        with pytest.raises(QueueError, match="no sign of life"):
            link.notices(20)
        link.close()
        assert link.released == (not p2p)


def test_pages_are_not_released_while_a_peer_is_stopped_in_mid_copy(meet):
    with gpunetio.open("rdma", **SOFT) as dev:
        pages = own_pages(dev)
        link, peer = meet(dev, pages)
        print("flood", file=peer.stdin)
        assert soon(lambda: pages[:1].read().any())
        stop(peer)
        link.close()
        time.sleep(0.3)
        assert not link.released
        peer.send_signal(signal.SIGCONT)
        assert soon(lambda: link.released)
        pages.write(0)
        assert peer.stdout.readline() == "refused\n"
        print("get", file=peer.stdin)
        assert peer.stdout.readline() == "refused\n"
        assert not pages.read().any()


def test_a_stopped_peer_times_a_transfer_out_and_holds_up_no_other_link(meet):
    with gpunetio.open("rdma", **SOFT) as dev:
        pages = own_pages(dev)
        (stuck, stopped), (link, _) = meet(dev, pages, p2p=False), meet(dev, pages, p2p=False)
        stop(stopped)
        waiting = stuck.put_pages(range(256), range(256), background=True)
        link.put_pages(range(256), range(256), background=True, timeout=20).wait()
        assert not waiting.done()
        with pytest.raises(QueueError, match=r"timed out after 0\.05 s") as raised:
            stuck.notify(b"", background=True, timeout=0.05).wait()
        assert raised.value.status == "timeout"
        with pytest.raises(QueueError, match="timed out"):
            waiting.wait()
        assert soon(lambda: stuck.released)
        assert link.alive


def test_each_end_takes_p2p_if_it_can_map_the_other_s_pages(meet):
    with gpunetio.open("rdma", **SOFT) as dev:
        pages = own_pages(dev)
        pages.write(7)
        link, peer = meet(dev, pages, memory="private")
        assert (link.backend, peer.backend) == ("verbs_open", "dma")
        print("get", file=peer.stdin)
        assert link.notices(20) == [b"read"]
        pages.write(0)
        link.get_pages([1], [5]).wait()
        assert numpy.flatnonzero(pages.read().all(1)).tolist() == [1]
        link.close()
        assert soon(lambda: link.released)


def test_transfers_queued_for_a_stopped_peer_hold_up_none_of_many_links(meet):
    with gpunetio.open("rdma", **SOFT) as dev:
        pages, links = own_pages(dev), [gpunetio.Link(dev, {}) for _ in range(40)]
        for link in links:
            link.connect(link.address)
        stuck, stopped = meet(dev, pages, p2p=False)
        stop(stopped)
        waiting = [stuck.put_pages(range(256), range(256), background=True) for _ in range(3)]
        launches = [link.notify(b"free", background=True) for link in links]
        assert soon(lambda: all(launch.done() for launch in launches)), [launch.done() for launch in launches]
        assert not any(launch.done() for launch in waiting)
        stopped.send_signal(signal.SIGCONT)
        [launch.wait() for launch in waiting]
