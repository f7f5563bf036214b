"""Channel: whole messages, in order, between kernels and Python."""

import collections
import concurrent.futures
import json
import random
import signal
import subprocess
import sys

import pytest
from gpunetio_core.tests.link.test_link_peers import soon

import gpunetio
from gpunetio import QueueError, UsageError, WaitTimeout, WireError

SOURCE = r"""
#include <gpunetio/channel.cuh>
using namespace gpunetio;

// Each thread, or the block as one, sends back `count` messages.
extern "C" __global__ void echo(Channel channel, Buffer room, size_t skew, Scope scope, int count) {
    const Buffer mine = room + skew + (scope == Scope::thread ? threadIdx.x * channel.max_message() : 0);
    for (int i = 0; i < count; ++i) {
        const rdma::Received received = channel.recv(scope, mine);
        if (received.status != Status::ok) return;
        channel.send(scope, mine, received.bytes);
    }
}
extern "C" __global__ void take(Channel channel, Buffer room, size_t* result) {
    const rdma::Received received = channel.recv(room);
    result[0] = size_t(received.status), result[1] = received.bytes;
}
extern "C" __global__ void give(Channel channel, Buffer room, size_t bytes) { channel.send(room, bytes); }
"""
THREAD, BLOCK, ERROR = 0, 2, 3

PEER = """
import sys, gpunetio
with gpunetio.open("rdma", also=["dma"], executor="cpu") as dev:
    channel = gpunetio.Channel(dev)
    print(channel.address.decode(), flush=True)
    channel.connect(input().encode())
    for word in (b"one", b"two"):
        channel.send(word)
        assert channel.recv() == word
    channel.send(b"last")
    channel.send(b"words")
"""

each_backend = pytest.mark.parametrize("backend", [None, "dma"], ids=["own", "p2p"])


@pytest.fixture
def dev():
    with gpunetio.open("rdma", also=["dma"]) as device:
        yield device


def pair(dev, **options):
    one, other = gpunetio.Channel(dev, **options), gpunetio.Channel(dev, **options)
    one.connect(other.address)
    other.connect(one.address)
    return one, other


@each_backend
@pytest.mark.parametrize("seed", range(3))
def test_random_calls_match_a_bounded_queue(dev, backend, seed):
    draw = random.Random(seed)
    largest, depth = draw.choice([1, 100, 5000]), draw.randint(1, 4)
    ends, module = pair(dev, max_message=largest, depth=depth, backend=backend), gpunetio.compile(SOURCE, dev)
    unread = [collections.deque(), collections.deque()]  # at each end
    room, result = dev.alloc(largest), dev.alloc(2, "uint64")
    for _ in range(120):
        me, by_kernel = draw.randrange(2), draw.random() < 0.5
        if draw.random() < 0.55:
            message = draw.randbytes(draw.choice([0, largest, draw.randint(0, largest)]))
            if len(unread[1 - me]) == depth:
                with pytest.raises(WaitTimeout, match="nothing was sent"):
                    ends[me].send(message, timeout=0)
                continue
            unread[1 - me].append(message)
            if by_kernel:
                room.write(message.ljust(largest))
                module.give(1, 1, (ends[me], room, len(message))).wait()
            else:
                ends[me].send(message)
        elif not unread[me]:
            with pytest.raises(WaitTimeout):
                ends[me].recv(timeout=0)
        elif by_kernel:
            room.write(b"." * largest)
            module.take(1, 1, (ends[me], room, result)).wait()
            assert result.read().tolist() == [0, len(unread[me][0])]
            assert room.read().tobytes() == unread[me].popleft().ljust(largest, b".")
        else:
            assert ends[me].recv() == unread[me].popleft()


@each_backend
@pytest.mark.parametrize(("scope", "skew"), [(BLOCK, 0), (BLOCK, 3), (THREAD, 0)])
def test_python_talks_to_a_waiting_kernel_whose_threads_share_the_channel(dev, backend, scope, skew):
    (server, client), draw = pair(dev, max_message=3000, depth=3, backend=backend), random.Random(scope)
    messages = [draw.randbytes(draw.randint(0, 3000)) for _ in range(40)]
    arguments = (server, dev.alloc(40 * 3000), skew, scope, 40 if scope == BLOCK else 1)
    serving = gpunetio.compile(SOURCE, dev).echo(1, 40, arguments)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        replies = pool.submit(lambda: [client.recv() for _ in messages])
        for message in messages:
            client.send(message)
    serving.wait()
    order = list if scope == BLOCK else sorted
    assert order(replies.result()) == order(messages)


def test_a_message_that_does_not_fit_changes_no_byte_and_is_not_lost(dev):
    (one, other), module = pair(dev, max_message=8), gpunetio.compile(SOURCE, dev)
    small, large, result = dev.alloc(4), dev.alloc(16), dev.alloc(2, "uint64")
    with pytest.raises(UsageError, match="limit of 8"):
        one.send(bytes(9))
    with pytest.raises(QueueError, match="takes up to 8"):
        module.give(1, 1, (one, large, 9)).wait()
    with pytest.raises(QueueError, match="has only 4"):
        module.give(1, 1, (one, small, 5)).wait()
    one.send(b"hello")
    with pytest.raises(QueueError, match="4 bytes is too small"):
        module.take(1, 1, (other, small, result)).wait()
    assert result.read().tolist() == [ERROR, 5]
    assert not small.read().any()
    assert other.recv() == b"hello"
    dev.check()


def test_a_wrong_length_from_the_peer_is_refused(dev):
    one, other = pair(dev, max_message=8)
    one.send(b"hello")
    other._slots.write(255)
    with pytest.raises(QueueError, match="The peer wrote a length"):
        other.recv()


def test_bad_addresses_and_sizes_are_refused(dev):
    channel, other = gpunetio.Channel(dev), gpunetio.Channel(dev)
    fields = json.loads(other.address)
    for address, words in [
        (gpunetio.Channel(dev, max_message=9).address, "max_message=9"),
        (gpunetio.Channel(dev, depth=2).address, "depth=2"),
        (dev.queue().address, r"goes to queue\.connect"),
        (other.address[:-9], "truncated"),
        (json.dumps(fields | {"version": 2}).encode(), "newer"),
        (json.dumps(fields | {"slots": fields["counters"]}).encode(), "damaged"),
    ]:
        with pytest.raises(WireError, match=words):
            channel.connect(address)
    with pytest.raises(WireError, match=r"goes to channel\.connect"):
        dev.queue().connect(channel.address)
    with pytest.raises(UsageError, match="depth 1 to"):
        gpunetio.Channel(dev, depth=0)
    with pytest.raises(UsageError, match="not connected"):
        channel.recv()
    channel.connect(json.dumps(fields | {"added later": 1}).encode())
    other.connect(channel.address)
    channel.send(b"still works")
    assert other.recv() == b"still works"


def test_closing_ends_waits(dev):
    channel, _ = pair(dev)
    waiting = gpunetio.compile(SOURCE, dev).take(1, 1, (channel, dev.alloc(8), dev.alloc(2, "uint64")))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        receiving = pool.submit(channel.recv)
        channel.close()
    assert "aborted" in str(receiving.exception()) or "closed" in str(receiving.exception())
    with pytest.raises(QueueError, match="closed"):
        waiting.wait()


def test_a_peer_that_exits_leaves_its_messages_and_ends_waits_by_the_deadline():
    command = [sys.executable, "-c", PEER]
    with (
        gpunetio.open("rdma", also=["dma"], timeout=2) as dev,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as peer,
    ):
        channel, module, room = gpunetio.Channel(dev), gpunetio.compile(SOURCE, dev), dev.alloc(65536)
        channel.connect(peer.stdout.readline().strip())
        peer.stdin.write(channel.address + b"\n")
        peer.stdin.flush()
        module.echo(1, 1, (channel, room, 0, THREAD, 2)).wait()
        assert peer.wait(60) == 0
        assert soon(lambda: not channel.alive)
        assert [channel.recv(), channel.recv()] == [b"last", b"words"]
        dev.check()
        with pytest.raises(QueueError):
            module.echo(1, 1, (channel, room, 0, THREAD, 1)).wait()
        for call in (channel.recv, lambda: channel.send(b"")):
            with pytest.raises(QueueError):
                call()


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_an_idle_channel_learns_that_its_peer_is_gone(blow):
    with (
        gpunetio.open("rdma", also=["dma"], timeout=1.5) as dev,
        subprocess.Popen([sys.executable, "-c", PEER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as peer,
    ):
        try:
            channel = gpunetio.Channel(dev)
            assert not channel.alive
            channel.connect(peer.stdout.readline().strip())
            peer.stdin.write(channel.address + b"\n")
            peer.stdin.flush()
            assert channel.recv(timeout=30) == b"one"
            assert channel.alive
            peer.send_signal(blow)
            with pytest.raises(QueueError):
                channel.recv(timeout=30)
            assert not channel.alive
        finally:
            peer.kill()
