"""Feeds receivers at a pace that they can take, and checks what came out of either end."""

import collections
import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

import pytest

from gpunetio.eth import Receiver
from gpunetio_conformance.eth.frames import Frame
from gpunetio_conformance.eth.launches import Log, kernels
from gpunetio_conformance.eth.wires import Heard, Wire
from gpunetio_conformance.link import QUIET
from gpunetio_conformance.script import eventually

SMALL_RING = 64
LARGEST_BATCH = 64  # fits a socket's default buffer


class Feed:
    """A device, and the frames that are to reach it. A file has them all from the start."""

    def __init__(self, wire: Wire, frames: Sequence[Frame], **keywords: Any) -> None:
        self.wire = wire
        self.frames = frames
        self.dev = wire.open(frames, **keywords)
        self.kernels = kernels(self.dev)
        self._unsent = collections.deque(frames)
        self._filters: dict[Receiver, dict[str, Any]] = {}
        self._due: collections.Counter[Receiver] = collections.Counter()

    def receiver(self, wanted: dict[str, Any] | None = None, **options: Any) -> Receiver:
        """Its filter is the wire's first port, unless another is `wanted`."""
        wanted = {"udp_port": self.wire.ports[0]} if wanted is None else wanted
        rx = self.dev.receiver(**wanted, **options, everything=not wanted)
        self._filters[rx] = wanted
        return rx

    def log(self, first_index: int = 0) -> Log:
        longest = max((len(frame.data) for frame in self.frames), default=0)
        return Log(self.dev, len(self.frames), longest, first_index)

    def send(self, count: int | None = None, *, keeping_up: Sequence[Receiver] = ()) -> None:
        """Sends the next frames, and returns once each is in a ring or counted. Receivers that are `keeping_up` have a
        kernel, and are given time to make room."""
        left = len(self._unsent) if count is None else count
        step, rest = min([LARGEST_BATCH, *(rx.depth // 4 for rx in keeping_up)]), QUIET
        while self.wire.live and left:
            batch = [self._unsent.popleft() for _ in range(min(step, left))]
            left -= len(batch)
            for rx in keeping_up:
                self._await_room(rx)
            lost = sum(map(dropped, keeping_up))
            with _on_one_core():
                for frame in batch:
                    self.wire.put(frame)
            for rx, wanted in self._filters.items():
                self._due[rx] += sum(frame.matches(wanted) for frame in batch)
                self._await_counts(rx)
            # Nothing shows when a slot is free again, so a thread that is held up can still cost a batch.
            if sum(map(dropped, keeping_up)) > lost:
                time.sleep(rest := min(2 * rest, 2))

    def finish(self, *keeping_up: Receiver) -> None:
        """Sends the rest, and ends a live source as a file ends."""
        self.send(keeping_up=keeping_up)
        if self.wire.live:
            for rx in self._filters:
                rx.stop()

    def check(self, rx: Receiver, log: Log, *, ordered: bool = True) -> None:
        """Each matching frame was taken once and intact. A live ring that they outnumber may count some instead."""
        __tracebackhide__ = True
        sent = [self.wire.content(frame.data) for frame in self.frames if frame.matches(self._filters[rx])]
        taken, stats = [self.wire.content(packet.frame) for packet in log.packets()], rx.stats()
        assert (stats.received, stats.waiting, stats.too_long) == (len(taken), 0, 0), stats
        if self.wire.live and len(sent) > rx.depth and dropped(rx):
            assert len(taken) + dropped(rx) == len(sent), stats
            assert len(taken) > rx.depth, f"The ring never took a second lap: {stats}"
            remaining = iter(sent)
            assert all(frame in remaining for frame in taken), "A frame came changed, twice or out of order."
        else:
            assert not dropped(rx), stats
            assert_frames(taken, sent, ordered=ordered)

    def _await_room(self, rx: Receiver) -> None:
        eventually(lambda: rx.stats().waiting <= rx.depth // 4, "the kernel to take what is waiting")

    def _await_counts(self, rx: Receiver) -> None:
        try:
            eventually(lambda: rx.closed or counted(rx) >= self._due[rx], f"stats() to count {self._due[rx]} packets")
        except pytest.fail.Exception as failure:
            failure.add_note(f"It has {rx.stats()}, and the error {rx.error}.")
            raise


def dropped(rx: Receiver) -> int:
    stats = rx.stats()
    return stats.ring_full + stats.nic_dropped


def counted(rx: Receiver) -> int:
    return sum(vars(rx.stats()).values())


def expect(wire: Wire, frames: Sequence[Frame], *, ordered: bool = True, by: Wire | None = None) -> list[Heard]:
    """Checks that the far end has heard these and no more. A socket holds only a few hundred small ones.

    Frames that came `by` another wire are compared in what that one carries too."""
    __tracebackhide__ = True
    heard = list(wire.hear())
    if wire.live:

        def all_came() -> bool:
            heard.extend(wire.hear())
            return len(heard) >= len(frames)

        with contextlib.suppress(pytest.fail.Exception):  # the comparison says more
            eventually(all_came, "the frames")
        time.sleep(QUIET)
        heard.extend(wire.hear())
    actual, expected = [one.content for one in heard], [wire.content(frame.data) for frame in frames]
    if by and "headers" in wire.traits:
        actual, expected = list(map(by.content, actual)), list(map(by.content, expected))
    assert_frames(actual, expected, ordered=ordered)
    return heard


def assert_frames(actual: list[bytes], expected: list[bytes], *, ordered: bool = True) -> None:
    __tracebackhide__ = True
    got, wanted = collections.Counter(actual), collections.Counter(expected)
    if got != wanted:
        lines = [f"Expected {len(expected)} frames, and got {len(actual)}."]
        for words, frames in ("missing", wanted - got), ("unexpected", got - wanted):
            lines += [f"{frames.total()} {words}, such as:"] if frames else []
            lines += [f"  {len(frame)} bytes: {frame[:96].hex()}" for frame in list(frames)[:4]]
        pytest.fail("\n".join(lines))
    if ordered and actual != expected:
        pytest.fail(f"The frames came out of order: {[expected.index(frame) for frame in actual[:300]]}")


@contextlib.contextmanager
def _on_one_core() -> Iterator[None]:
    """Linux queues arrivals by core, so a sender that moves can overtake itself."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)
