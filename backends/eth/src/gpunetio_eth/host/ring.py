"""A receiver's ring in host memory. csrc/host/ring_writer.hpp fills it, and host/queues.cuh reads it."""

from gpunetio.backend import QueueRequest, eth
from gpunetio_eth._native import ffi, lib

LINE = 256  # words with different writers stay this far apart
CACHE_LINE = 64
FRAME_OFFSET: int = lib.GPUNETIO_ETH_FRAME_OFFSET


class HostRing:
    """`frames` is the address from which entries count their offsets. A driver whose `entries` and `produced` word
    are already somewhere, as an AF_XDP socket's are, gives their addresses too."""

    def __init__(self, request: QueueRequest, frames: int, *, entries: int = 0, produced: int = 0) -> None:
        words = request.allocate(2 * LINE, "host")
        for offset in (0, LINE):
            words.write((request.first_index % 2**32).to_bytes(4, "little"), offset)
        entries = entries or request.allocate(request.depth * ffi.sizeof("gpunetio_eth_arrival"), "host").address
        fields = {
            "depth": request.depth,
            "produced": produced or words.address,
            "ended": words.address + 4,
            "released": words.address + LINE,
            "entries": entries,
            "frames": frames,
        }
        self.native = ffi.new("gpunetio_eth_host_receiver*", fields)

    def state(self) -> bytes:
        return bytes(ffi.buffer(self.native))


def slotted_ring(request: QueueRequest, mtu: int) -> tuple[HostRing, int]:
    """One with a slot for each frame, and the size of a slot."""
    # An odd number of lines, so that the slots' headers spread over the cache.
    slot_bytes = (-(-(mtu + eth.FRAME_OVERHEAD + lib.GPUNETIO_ETH_SLOT_SLACK) // CACHE_LINE) | 1) * CACHE_LINE
    return HostRing(request, request.allocate(request.depth * slot_bytes, "host").address), slot_bytes
