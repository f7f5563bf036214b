"""A receiver's ring in host memory. csrc/host/ring_writer.hpp fills it, and host/queues.cuh reads it."""

from gpunetio.backend import QueueRequest
from gpunetio_eth._native import ffi

LINE = 256  # words with different writers stay this far apart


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
