from collections.abc import Iterator
from dataclasses import replace

from gpunetio import Unavailable
from gpunetio.backend import Candidate, Finding, Request
from gpunetio_eth.sources import Url
from gpunetio_eth.udp import sockets
from gpunetio_eth.udp.device import UdpDevice
from gpunetio_eth.udp.place import Place, interface_index

CAPABILITIES = frozenset({"network", "timed_send", "seeded_indices", "filter_sets"})
AMPLE_BUFFER = 4 << 20  # a few milliseconds at 10 Gbit/s


def probe(blank: Candidate, source: Url | None, request: Request) -> Candidate:
    try:
        sockets.buffer_bytes(request.config.udp)
        place = source and Place.resolve(source, request.config.udp.interface)
    except Unavailable as error:
        return blank.unavailable(str(error).rstrip("."))
    return replace(blank, capabilities=CAPABILITIES, data=place, software=True)


def open(source: Place, request: Request) -> UdpDevice:
    return UdpDevice(request.executor, source, request.config.udp)


def diagnose(request: Request) -> Iterator[Finding]:
    config = request.config.udp
    try:
        interface_index(config.interface)
        size = sockets.buffer_bytes(config)
    except Unavailable as error:
        yield Finding("eth udp", "failure", str(error))
        return
    detail = f"each receiver's socket buffers {size >> 10} KiB"
    if size < AMPLE_BUFFER and not config.socket_buffer:
        detail += f"; for fast streams, run sysctl -w net.core.rmem_max={sockets.PRIVILEGED_BUFFER}"
    yield Finding("eth udp", "ok", detail)
