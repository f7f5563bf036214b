"""A link's life: connecting, losing its peer, and closing."""

import collections
import contextlib
import math
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from gpunetio import rdma
from gpunetio._core import outcomes, wire
from gpunetio._core.kernels.launch import Launch
from gpunetio._core.outcomes import Closing, Failure
from gpunetio._core.pages import lists
from gpunetio._core.selection.ranking import network_remedy
from gpunetio._errors import Error, QueueError, QueueStatus, Unavailable, UsageError, WireError
from gpunetio._native import ffi, lib
from gpunetio._runtime.lifetimes import CONTROL
from gpunetio.link import _address
from gpunetio.link._hub import NEARBY, Hub
from gpunetio.link._inbox import IS_CLOSED, Inbox, claim
from gpunetio.link._route import Route
from gpunetio.link._scheduler import Transfers
from gpunetio.rdma._liveness import PeerWatch
from gpunetio.rdma._queue import QuietQueue

MOST_ARRAYS = 2048
LONGEST_NAME = 256
PROBES_DEPTH = 16
ONE_PEER = "Make a link for each peer, and give its address to that one alone."
AFTER_A_LOSS = "Make a new link, and reuse this one's pages once it is `released`."


class LinkQueue(QuietQueue):
    """Its link says what went wrong."""

    link: "Connection"

    def _failure_for(self, code: int, details: Sequence[int]) -> Failure:
        return self.link._failure_for(0, details)


class Connection(Closing):
    """The part of `Link` that has no transfers."""

    device: rdma.Device
    """The device that it was made on."""
    backend: str | None = None
    """The one that carries this end's transfers, once it is connected. p2p's is `"dma"`."""

    def __init__(self, dev: rdma.Device, pages: Mapping[str, Any], *, p2p: bool = True) -> None:
        if not isinstance(dev, rdma.Device):
            raise TypeError(f'A link needs a device from gpunetio.open("rdma"), not {dev!r:.60}.')
        if not isinstance(pages, Mapping) or not all(isinstance(name, str) for name in pages):
            raise TypeError('A link takes its arrays by name, as in {"k": k_pages, "v": v_pages}.')
        if len(pages) > MOST_ARRAYS or any(len(name) > LONGEST_NAME for name in pages):
            raise UsageError(f"A link takes up to {MOST_ARRAYS} arrays, with names of up to {LONGEST_NAME} characters.")
        if "get" not in dev.info.capabilities:
            raise Unavailable(f"{dev._ports[0].candidate.label} cannot serve a link. Open with require=['get'].")
        self.device, self._hub = dev, Hub.of(dev, p2p=p2p)
        dev._await_caller()  # nothing queued earlier may overwrite what the peer puts
        self._arrays = {name: self._hub.register(repr(name), array) for name, array in pages.items()}
        self._serial = outcomes.enrol(self)
        self._closed = self._is_cut_off = False
        self._loss: tuple[str, QueueStatus] | None = None
        self._failure: Failure | None = None  # of every transfer that the loss has spoilt
        self._route: Route | None = None
        self._peer: PeerWatch | None = None
        self._transfers = Transfers(self._hub.scheduler, self._failure_of_held)
        self._deadlines: collections.deque[tuple[float, float, Launch]] = collections.deque()  # with the timeouts
        with CONTROL, contextlib.ExitStack() as undo:
            self._inbox = Inbox(self._hub)
            undo.callback(self._inbox.close)
            self._lease = dev.alloc(1, memory="host", access="read")
            self._leased_memory = weakref.ref(self._lease._memory)  # p2p keeps it while a peer has it attached
            has_nearby = (p2p or dev.info.backend == NEARBY) and any(p.candidate.backend == NEARBY for p in dev._ports)
            self._nearby = self._make_queue(NEARBY, None, undo) if has_nearby else None
            depths = () if dev.info.backend == NEARBY else (None, PROBES_DEPTH)
            self._network = [self._make_queue(dev.info.backend, depth, undo) for depth in depths]
            self._may_be_mapped = has_nearby
            undo.pop_all()
            dev._watchers[self] = None  # which also keeps it alive, as its peer needs

    @property
    def closed(self) -> bool:
        """Whether it or its device was closed."""
        return self._closed

    @property
    def alive(self) -> bool:
        """Whether it is connected, and has not lost its peer, timed out or been closed. A link that ends stays so."""
        self._look()
        return self._route is not None and self._loss is None and not self._closed

    @property
    def released(self) -> bool:
        """Whether the link has ended, and neither end can touch this end's pages through it any more.

        On a network that is so at `close()`. On p2p the peer's own threads copy, so it must have noticed, or exited."""
        if not self._is_cut_off or not self._may_be_mapped:
            return self._is_cut_off
        self._lease._registration.close()
        return ((last := self._transfers.last) is None or last.done()) and self._leased_memory() is None

    @property
    def address(self) -> bytes:
        """For the other end's `connect`. It describes the arrays too."""
        with CONTROL:
            self._check_working()
            arrays = [
                wire.LinkArray(
                    name=name,
                    descriptor=buffer.descriptor.decode(),
                    pages=layout.pages,
                    page_bytes=layout.page_bytes,
                    stride=layout.stride,
                    dtype=str(layout.dtype),
                )
                for name, (buffer, layout) in self._arrays.items()
            ]
            return _address.encode(
                nearby=self._nearby.address.decode() if self._nearby else None,
                network=tuple(queue.address.decode() for queue in self._network) or None,
                heartbeat=self._hub.monitor.heartbeat.buffer.descriptor.decode(),
                status=self._inbox.status.descriptor.decode(),
                inbox=self._inbox.ring.descriptor.decode(),
                arrived=self._inbox.arrived.descriptor.decode(),
                lease=self._lease.descriptor.decode(),
                arrays=tuple(arrays),
            )

    def connect(self, address: bytes) -> None:
        """Both ends connect, in either order and within the deadline of each other, and only once."""
        peer = _address.decode(address)
        with CONTROL:
            self._check_working()
            if self._route:
                raise UsageError(f"The link is already connected. {ONE_PEER}")
            far = _address.FarEnd.attach(self.device, peer, {name: each[1] for name, each in self._arrays.items()})
            is_on_host = bool(self._nearby and peer.nearby) and NEARBY in far.lease.backends
            is_near = is_on_host and all(NEARBY in remote.backends for remote in far.remotes)
            has_network = bool(self._network and peer.network)
            if not is_near and not (has_network and self.device.info.backend in far.lease.backends):
                raise WireError(f"The ends have no backend in common that reaches both. {network_remedy()}")
            if is_on_host and far.inbox._mapped and not claim(far.inbox._mapped, self._lease.descriptor):
                raise WireError(f"The address is that of a link that already has a peer. {ONE_PEER}")
            if not claim(self._inbox.ring._address, peer.lease.encode()):
                raise WireError(f"Another peer has already connected to this link's address. {ONE_PEER}")
            queue = self._nearby if self._nearby and is_near else self._network[0]
            route = Route(self._hub, queue, self._arrays, far, self._serial)
            watch = PeerWatch(self._hub.monitor, far.heartbeat, None if is_near else self._network[1])
            try:
                self._connect_queues(peer, is_on_host=is_on_host, is_near=is_near, has_network=has_network)
            except Error as error:  # some may be connected, and a reset would change the address
                self._lose(f"The link could not connect: {error}")
                self._cut_off()
                raise
            self._route, self._peer, self.backend, self._may_be_mapped = route, watch, queue.backend, is_on_host
            self._hub.monitor.watch(self._watch)

    def close(self) -> None:
        """Cuts the peer off, ends this end's transfers, and raises a failure that nobody collected. Notices that had
        arrived can still be read."""
        self._shut()
        self.device._executor.tidy()
        if error := self.device._take_failure(lambda failure: failure.source is self, every=True):
            raise error

    def _make_queue(self, backend: str, depth: int | None, undo: contextlib.ExitStack) -> LinkQueue:
        queue = LinkQueue._make(self.device, backend, depth)
        queue.link = self
        undo.callback(queue._shut)
        return queue

    def _connect_queues(self, peer: wire.LinkAddress, *, is_on_host: bool, is_near: bool, has_network: bool) -> None:
        """Each end chooses for its own transfers, and the peer may be unable to map what this end can."""
        if self._nearby and peer.nearby and is_on_host:
            self._nearby.connect(peer.nearby.encode())
        with contextlib.suppress(*[WireError] * is_near):  # its other backend may be unlike ours
            for queue, address in zip(self._network, peer.network or (), strict=has_network):
                queue.connect(address.encode())

    def _watch(self, now: float) -> float:
        """The monitor's look."""
        self._look()
        if (peer := self._peer) and not self._loss and (why := peer.why_lost(now)):
            self._lose(f"The link has lost its peer: {why}.")
        deadlines = self._deadlines
        while deadlines and deadlines[0][2].done():
            deadlines.popleft()
        due, timeout, launch = min(deadlines.copy(), key=lambda each: each[0], default=(math.inf, 0, None))
        if launch and due <= now and not launch.done():
            self._lose(f"A transfer timed out after {timeout:g} s, so its link has ended.", "timeout")
        if self._loss:
            self._cut_off()
            return math.inf
        return due

    def _look(self) -> None:
        if self._loss or (route := self._route) is None:
            return
        if self.backend == NEARBY and ffi.cast("uint64_t*", route.far_status._mapped)[IS_CLOSED]:
            self._lose("The link has lost its peer: the other end was closed, or has given this one up.")
        for queue in [route.queue] if self.backend == NEARBY else self._network:
            if failure := queue._look():
                self._lose(f"The link has ended. {failure.error}", getattr(failure.error, "status", "error"))

    def _lose(self, words: str, status: QueueStatus = "error") -> None:
        """Ends the link's kernels. It may be called while launches are being retired, so the monitor does the rest."""
        with CONTROL:
            if self._loss is None:
                self._loss = f"{words} {AFTER_A_LOSS}", status
                for queue in self._queues():
                    queue._fail(lib.GPUNETIO_CAUSE_CLOSED)
                    self.device._note_failed(queue)
                self._hub.monitor.wake()

    def _cut_off(self) -> None:
        for queue in self._queues():
            queue._shut()
        with CONTROL:
            if self._route:
                self._route.close()
            self._route, self._peer, self._arrays = None, None, {}
            self._hub.monitor.forget(self._watch)
            self._lease._registration.close()
            self._is_cut_off = True
            self._inbox.cut_off()

    def _shut(self) -> None:
        with CONTROL:
            if self._closed:
                return
            self._look()
            self._closed = True
            self._lose("The link was closed under a transfer.", "aborted")
            self.device._watchers.pop(self, None)
        self._cut_off()
        with CONTROL:
            self._inbox.close()

    def _queues(self) -> list[LinkQueue]:
        return [*filter(None, [self._nearby]), *self._network]

    def _failure_for(self, code: int, details: Sequence[int]) -> Failure:
        if code == lib.GPUNETIO_PAGES_NO_ROOM:
            error: Error = QueueError(
                f"The pages have moved, but their notice was not sent: the peer's {details[1] >> 10} KiB of unread "
                f"notices left it no room for {details[0] / 1e9:g} s. Check that the other end calls notices().",
                "timeout",
            )
        elif code:
            error = lists.explain(code, details)
        else:
            self._look()
            self._lose("The link has ended: a queue of its has failed.")
            self._failure = self._failure or Failure(self, self._loss_error)
            self.device._uncollected.add(self._failure)
            return self._failure
        self.device._uncollected.add(failure := Failure(self, lambda: error))
        return failure

    def _failure_of_held(self, error: Error | None) -> Failure | None:
        if self._loss:
            with CONTROL:
                return self._failure_for(0, ())
        if error is None:
            return None
        self.device._uncollected.add(failure := Failure(self, lambda: error))
        return failure

    def _loss_error(self) -> QueueError:
        return QueueError(*self._loss or ("The link has ended.", "error"))

    def _check_working(self) -> None:
        if self._closed or self.device.closed:
            raise UsageError("The link or its device is closed. Make a new one.")
        if self._loss:
            self._failure = self._failure or Failure(self, self._loss_error)
            raise self._failure.collect()

    def _time_limit(self, launch: Launch, timeout: float) -> None:
        self._deadlines.append((time.monotonic() + timeout, timeout, launch))
        if timeout < 2 * self._hub.monitor.round:
            self._hub.monitor.wake()
