"""What the host tells the race checker of csrc/cpu/check."""

import itertools
from collections.abc import Callable

from gpunetio._native import ffi, lib
from gpunetio._runtime.cpu import faults
from gpunetio._runtime.executor import Memory

MACRO = "GPUNETIO_CHECK"  # has the compiler instrument a module
GUARD_BYTES = 4096  # after an allocation, so that an overrun meets no other memory
REPORT_BYTES = 8192

_devices, _buffers = itertools.count(), itertools.count()


class Checker:
    """One device's part."""

    def __init__(self, device_id: int) -> None:
        self._id = device_id
        self.name(f"device {next(_devices)}")

    def name(self, name: str) -> None:
        lib.gpunetio_check_name_device(self._id, name.encode())

    def close(self) -> None:
        lib.gpunetio_check_name_device(self._id, ffi.NULL)

    def watch(self, memory: Memory, name: str) -> Callable[[], object]:
        """Until the result is called."""
        place = next(_buffers), memory.address, memory.nbytes
        lib.gpunetio_check_add_buffer(*place, memory.guard_bytes, self._id, name.encode())
        return lambda: lib.gpunetio_check_remove_buffer(*place)

    def retire(self, state: Memory) -> None:
        """That queue's earlier posts move no more bytes."""
        lib.gpunetio_check_retire_queue(state.address)

    def saw_signal(self, word: int, value: int) -> None:
        lib.gpunetio_check_host_signalled(word, min(max(value, 0), 2**64 - 1))

    def before_write(self, address: int, nbytes: int) -> None:
        """Raises if a post may be moving those bytes."""
        text = ffi.new("char[]", REPORT_BYTES)
        if length := lib.gpunetio_check_host_write(address, nbytes, text, REPORT_BYTES):
            raise faults.error("write()", ffi.buffer(text, length)[:].decode(errors="replace"))
