"""A short put_signal takes a short cut, which must refuse all that the usual way does."""

import contextlib

import pytest

from gpunetio import QueueError
from gpunetio_dma import keys

from .p2p_sides import BYTES, P2P, SENT, UNTOUCHED, Side, join


class Post:
    """Sound, until a test changes a part."""

    def __init__(self, near, far):
        self.near, self.far, self.name = near, far, far.offer()
        self.queue, self.source, self.signals = near.queues[0], near.source, near.peer_signals
        self.target = near.attach(self.name)
        self.target_at = self.source_at = self.index = 0
        self.nbytes = 64

    def arguments(self):
        """Tables, which a launch does not look into, and which hold handles that are closed later."""
        handles = (self.queue, self.target, self.source, self.signals)
        tables = [self.near.dev.table([handle]) for handle in handles]
        return *tables, self.target_at, self.source_at, self.nbytes, self.index, False

    def run(self, arguments=None):
        self.near.kernels.put_short(1, 1, arguments or self.arguments()).wait()


@pytest.fixture
def post(monkeypatch):
    # The short cut is for memory in a GPU, so the cpu executor's must pass for that.
    monkeypatch.setattr(keys, "place", lambda memory, gpu: 0)
    with contextlib.closing(Side(**P2P)) as near, contextlib.closing(Side(**P2P)) as far:
        yield Post(*join(near, far))


@pytest.mark.parametrize(("nbytes", "at"), [(0, 0), (16, 32), (48, 0), (64, BYTES - 64), (80, 0), (64, 8), (24, 0)])
def test_it_moves_exactly_its_bytes(post, nbytes, at):
    post.nbytes, post.target_at, post.source_at, post.index = nbytes, at, 16, 1
    post.run()
    assert post.far.read(post.name) == UNTOUCHED[:at] + SENT[16 : 16 + nbytes] + UNTOUCHED[at + nbytes :]
    assert post.far.signals.read()[:3].tolist() == [0, 1, 0]


def refused(post, words, arguments=None):
    with pytest.raises(QueueError, match=words):
        post.run(arguments)
    assert post.name not in post.far.buffers or post.far.read(post.name) == UNTOUCHED
    assert post.far.signals._registration.closed or not post.far.signals.read().any()


@pytest.mark.parametrize(
    ("part", "value", "words"),
    [("target_at", BYTES - 48, "remote"), ("source_at", BYTES - 48, "local|buffer"), ("index", 32, "signal 32")],
)
def test_it_stays_in_bounds(post, part, value, words):
    setattr(post, part, value)
    refused(post, words)


@pytest.mark.parametrize("part", ["target", "signals"])
def test_it_reaches_only_its_queues_peer(post, part):
    own = post.near.dev.alloc(BYTES) if part == "target" else post.near.signals
    setattr(post, part, post.near.dev.attach(own.descriptor))
    refused(post, "peer")
    assert not own.read().any()


@pytest.mark.parametrize(
    ("part", "words"),
    [
        ("source", "a buffer of the post was closed"),
        ("target", "closed by its owner"),
        ("signals", "closed by its owner"),
        ("peer", "peer's queue was closed"),
    ],
)
def test_it_needs_everything_open(post, part, words):
    arguments, far = post.arguments(), post.far
    {"source": post.source, "target": far.buffers[post.name], "signals": far.signals, "peer": far.queues[0]}[
        part
    ].close()
    if part == "target":
        far.buffers.pop(post.name)
    refused(post, words, arguments)


def test_it_needs_the_right_to_write(post):
    post.name = post.far.offer(access="read")
    post.target = post.near.attach(post.name)
    refused(post, "does not allow")


def test_it_does_nothing_on_a_queue_that_has_failed(post):
    refused(post, "signal", (*post.arguments()[:-1], True))
