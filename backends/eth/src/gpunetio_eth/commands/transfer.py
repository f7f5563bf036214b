"""What both commands do: run a kernel from a receiver to a sender, show its progress, and sum it up."""

import contextlib
import enum
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import gpunetio
from gpunetio import eth
from gpunetio.cli import output
from gpunetio_eth.commands.values import Rate
from gpunetio_eth.pcap import device as pcap
from gpunetio_eth.sources import STANDARD_STREAM

KERNELS = Path(__file__).with_name("kernels.cu")
GPU_THREADS, CPU_THREADS = 128, 8
SEND_DEPTH, SEND_BYTES = 1024, 32 << 20  # a sender has room for a longest frame in each of its slots
LOOK_SECONDS = 0.05
NO_LIMIT = 2**64 - 1


class Target(enum.IntEnum):
    FILE = 0
    INTERFACE = 1
    UDP_PORT = 2
    UDP_HOST = 3  # a URL with no port, so each datagram keeps its own
    FILE_OF_PORTS = 4  # a NIC chooses by port, and so passes only a datagram's first fragment


# After the bytes carried, in the order of the kernels' tally.
SKIPS = (
    "shorter than an Ethernet header",
    "too long for the target",
    "with no whole UDP datagram (--udp-port leaves those out)",
    "whose later fragments the NIC cannot match by port (filter by --source or --group)",
)


class Transfer:
    """Making one compiles. Nothing is received, sent or written before the queues are made."""

    def __init__(self, source: eth.Device, target: eth.Device, kind: Target) -> None:
        self._source, self._target, self._kind = source, target, kind
        on_gpu = source.info.executor == "cuda"
        self._threads = GPU_THREADS if on_gpu else CPU_THREADS
        self._module = gpunetio.compile(KERNELS, source, target)
        self._tally = source.alloc(1 + len(SKIPS), "uint64", memory="gpu" if on_gpu else "host")
        self._stream = source.stream()

    def sender(self, mtu: int | None) -> eth.Sender:
        depth = SEND_DEPTH
        while mtu and depth * mtu > SEND_BYTES and depth > GPU_THREADS:
            depth //= 2
        return self._target.sender(depth, mtu=mtu)

    def forward(self, rx: eth.Receiver, tx: eth.Sender, with_times: bool, count: int | None = None) -> gpunetio.Launch:
        arguments = rx, tx, int(self._kind), tx.mtu, with_times, count or NO_LIMIT, self._tally
        return self._module.forward(1, self._threads, arguments, self._stream)

    def pace(self, rx: eth.Receiver, tx: eth.Sender, rate: Rate, lead_ns: int) -> gpunetio.Launch:
        arguments = rx, tx, int(self._kind), tx.mtu, *map(float, rate), lead_ns, self._tally
        return self._module.pace(1, self._threads, arguments, self._stream)

    def summary(self, tx: eth.Sender, verb: str, where: object) -> dict[str, str]:
        nbytes = int(self._tally.read()[0])
        size = "" if tx.error else f" ({nbytes:,} bytes)"  # some that were counted never left
        return {
            verb: f"{packets(tx.stats().sent)}{size} to {where}",
            "Skipped": breakdown(self.skips()),
        }

    def skips(self) -> dict[str, int]:
        return dict(zip(SKIPS, self._tally.read()[1:].tolist(), strict=True))


def unread(rx: eth.Receiver) -> dict[str, int]:
    """What a capture's reader has left out."""
    stats = rx.stats()
    return {
        "of a link type that cannot be made into Ethernet": stats.nic_dropped,
        "that are fragments of incomplete datagrams": stats.incomplete,
    }


def fail_for(missing: dict[str, int]) -> None:
    if total := sum(missing.values()):
        raise gpunetio.Error(
            f"{packets(total)} that you asked for {'is' if total == 1 else 'are'} missing: {breakdown(missing)}."
        )


def watch(launch: gpunetio.Launch, rx: eth.Receiver, tx: eth.Sender, verb: str, count: int | None = None) -> None:
    """Waits for the kernel, however long it takes. The queues keep their failures, for the caller to weigh."""
    with output.progress() as progress:
        task = progress.add_task(verb, total=count)
        while not _ends_soon(launch):
            stats, sent = rx.stats(), tx.stats().sent
            if tx.error or (count and stats.received >= count):
                rx.stop()
            dropped = stats.ring_full + stats.nic_dropped + stats.too_long
            words = f"{verb}: {packets(sent)}" + (f", {dropped:,} dropped" if dropped else "")
            progress.update(task, description=words, completed=sent, total=count or pcap.expected_packets(rx))


@contextlib.contextmanager
def on_interrupt(action: Callable[[], None]) -> Iterator[threading.Event]:
    """The first Ctrl-C, SIGTERM or hang-up calls `action`, and sets the event. A second does what it did before."""
    interrupted = threading.Event()
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    before = {number: signal.getsignal(number) for number in numbers}

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def handle(*_: object) -> None:
        action()
        interrupted.set()
        restore()

    for number in numbers:
        signal.signal(number, handle)
    try:
        yield interrupted
    finally:
        restore()


def announce(words: str) -> None:
    print(words, file=sys.stderr, flush=True)


def print_summary(device: eth.Device, lines: dict[str, str], written: Path | None) -> None:
    what_ran = {"Backend": output.backend_line(device.info), "Executor": output.executor_line(device.info)}
    for label, text in (what_ran | lines).items():
        print(f"{label:<10}{text}", file=sys.stderr if written == STANDARD_STREAM else sys.stdout, flush=True)


def packets(count: int) -> str:
    return f"{count:,} packet{'s' * (count != 1)}"


def breakdown(counts: dict[str, int]) -> str:
    parts = ", ".join(f"{count:,} {reason}" for reason, count in counts.items() if count)
    return parts or "0"


def _ends_soon(launch: gpunetio.Launch) -> bool:
    try:
        launch.wait(LOOK_SECONDS)
    except gpunetio.WaitTimeout:
        return False
    except gpunetio.QueueError:
        pass
    return True
