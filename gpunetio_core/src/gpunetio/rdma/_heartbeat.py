"""The word by which a process shows its peers that it is running."""

import os

from gpunetio._errors import Unavailable
from gpunetio._native import ffi, lib
from gpunetio._runtime.lifetimes import CONTROL
from gpunetio.rdma._device import Device

LEFT = 1 << lib.GPUNETIO_TEAM_LEFT_BIT


class Heartbeat:
    """A native thread keeps it going, whatever Python is doing."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.buffer = device.alloc(1, "uint64", memory="host", access="read")
        self.memory = memory = self.buffer._memory
        self._word = ffi.cast("uint64_t*", memory.address)
        with CONTROL:
            if not (thread := lib.gpunetio_heartbeat_start(self._word, lib.GPUNETIO_TEAM_HEARTBEAT_NS)):
                raise Unavailable(f"The heartbeat's thread could not start: {os.strerror(ffi.errno)}. Raise ulimit -u.")
            self._stop = device._scope.add(lambda: (lib.gpunetio_heartbeat_stop(thread), memory))
            device._abort_hooks[self.leave] = None

    @property
    def has_left(self) -> bool:
        return bool(self._word[0] & LEFT)

    def leave(self) -> None:
        """Peers count this end as dead from their next look on."""
        self._word[0] |= LEFT

    def close(self) -> None:
        self._device._abort_hooks.pop(self.leave, None)
        self._stop()
        self.buffer.close()
