"""A device on capture files: receivers that each read the source, and senders that share the sink."""

import contextlib
import time

import gpunetio.eth
from gpunetio import Unavailable, UsageError
from gpunetio.backend import Executor, HostThread, Poller, QueueRequest, eth
from gpunetio_eth._native import ffi, lib
from gpunetio_eth.host.device import CLOCK, MAX_DEPTH, HostDevice
from gpunetio_eth.host.native import address_of, function
from gpunetio_eth.host.ring import HostRing
from gpunetio_eth.host.sender import HostSender
from gpunetio_eth.pcap.config import PcapConfig
from gpunetio_eth.pcap.sink import Sink
from gpunetio_eth.pcap.source import Source
from gpunetio_eth.sources import Files

MAX_MTU: int = lib.GPUNETIO_ETH_PCAP_SNAP_BYTES
USUAL_MTU, JUMBO_MTU = 1500, 9216
LOOK_SECONDS = 0.005


class Device(HostDevice):
    replays = True

    def __init__(self, files: Files, executor: Executor, config: PcapConfig) -> None:
        super().__init__(executor)
        self._config = config
        self.limits = {"max_depth": MAX_DEPTH, "max_mtu": MAX_MTU}
        self.details = details = {"clock": CLOCK}
        self._source: Source | None = None
        self._sink: Sink | None = None
        with contextlib.ExitStack() as undo:
            if files.source:
                self._source = undo.enter_context(contextlib.closing(Source(files.source, config.passes != 1)))
                details.update(source=str(files.source), link_type=self._source.link_type)
            if files.sink:
                self._sink = Sink(files.sink, self._source, config)
                details.update(sink=str(files.sink))
            self.at_close.push(undo.pop_all())

    def receiver(self, request: QueueRequest, wanted: eth.Filter, mtu: int | None) -> eth.Receiver:
        if not self._source:
            raise UsageError("This device only writes. To receive, open it with source= too.")
        return Receiver(request, self.receiving_thread, self._source, wanted, mtu, self._config)

    def sender(self, request: QueueRequest, mtu: int | None) -> eth.Sender:
        if not self._sink:
            raise UsageError("A capture that is read cannot be sent on. To write one, open the device with sink= too.")
        return HostSender(
            request,
            self.sending_thread,  # one thread for all, so their records never mix
            mtu or JUMBO_MTU,
            transmit="gpunetio_eth_pcap_write",
            context=self._sink.writer(self.sending_thread),
            describe=self._sink.describe,
            keeps_time=False,
        )

    def close(self) -> None:
        with contextlib.closing(self.at_close):
            if self._sink:
                self._sink.close()  # while its thread lives


class Receiver(eth.Receiver):
    def __init__(
        self,
        request: QueueRequest,
        thread: HostThread,
        source: Source,
        wanted: eth.Filter,
        mtu: int | None,
        config: PcapConfig,
    ) -> None:
        self.mtu = mtu or MAX_MTU
        self.may_pause = source.is_pipe
        self._source, self._config = source, config
        # Room for `depth` frames of the size expected, and for the longest even where the arena wraps.
        arena_bytes = request.depth * _room(min(mtu or USUAL_MTU, JUMBO_MTU)) + 2 * _room(self.mtu)
        self._ring = HostRing(request, request.allocate(arena_bytes, "host").address)
        with contextlib.ExitStack() as undo:
            self._reader = undo.enter_context(source.reader())
            reader, self._progress = self._reader.native, self._reader.progress
            self._filter = ffi.new("gpunetio_eth_filter*", wanted.fields())
            reading = {
                "filter": self._filter,
                "arena_bytes": arena_bytes,
                "longest": self.mtu + eth.FRAME_OVERHEAD,
                "reassembles": config.reassemble,
                "passes": config.passes,
                "most_packets": config.most_packets,
                "most_ns": round(config.most_seconds * 1e9),
            }
            lib.gpunetio_eth_pcap_attach(reader, self._ring.native, ffi.new("gpunetio_eth_pcap_reading*", reading))
            poll = address_of(function("gpunetio_eth_pcap_poll"))
            undo.callback(Poller(thread, context=address_of(reader), poll=poll).close)
            self._close = undo.pop_all().close

    def state(self) -> bytes:
        return self._ring.state()

    def counts(self) -> eth.ReceiveCounts:
        read = self._progress
        return eth.ReceiveCounts(
            arrived=read.arrived, too_long=read.too_long, incomplete=read.incomplete, nic_dropped=read.foreign
        )

    def describe(self, code: int) -> str:
        return self._source.why_ended(self._reader)

    def close(self) -> None:
        self._close()

    def expected_packets(self) -> int:
        if self._source.is_fed or self._config.passes != 1:
            return 0
        share_read = min(self._progress.offset / self._source.identity.st_size, 1)
        return round(self._progress.arrived / share_read) if share_read else 0

    def await_first_packet(self) -> None:
        while not (self._progress.packets or self._progress.has_ended):
            time.sleep(LOOK_SECONDS)
        if self._progress.failure and not self._progress.packets:
            raise Unavailable(f"{self._source.why_ended(self._reader)}.")


def expected_packets(receiver: gpunetio.eth.Receiver) -> int | None:
    """For a progress bar: how many it will get in all, if the rest of its file is like the start. None if unknown."""
    driver = receiver._driver
    return (driver.expected_packets() or None) if isinstance(driver, Receiver) else None


def reads_a_pipe(receiver: gpunetio.eth.Receiver) -> bool:
    return isinstance(receiver._driver, Receiver) and receiver._driver.may_pause


def await_first_packet(receiver: gpunetio.eth.Receiver) -> None:
    """Checks a pipe as `open` does a file, so that no sink is emptied for one that gives nothing."""
    if isinstance(receiver._driver, Receiver):
        receiver._driver.await_first_packet()


def _room(mtu: int) -> int:
    return mtu + eth.FRAME_OVERHEAD + int(lib.GPUNETIO_ETH_PCAP_FRAME_SLACK)
