"""The native thread that drains rings for a card that kernels cannot reach. See gpunetio/host.h."""

import os

from gpunetio._native import ffi, lib
from gpunetio.backend.device import QueueRequest
from gpunetio.backend.ring import Doorbell
from gpunetio.errors import Unavailable


class HostThread:
    """One thread serves any number of drains. Native code gets at it as a `gpunetio_thread*`, by `address`."""

    def __init__(self) -> None:
        self._native = lib.gpunetio_thread_start()
        if not self._native:
            raise Unavailable(
                f"A host thread could not start: {os.strerror(ffi.errno)}. "
                "Raise the limits on processes and open files (ulimit -u, ulimit -n)."
            )
        self._process = os.getpid()
        self.address = int(ffi.cast("uintptr_t", self._native))

    @property
    def running(self) -> bool:
        return bool(self._native) and self._process == os.getpid()  # a fork leaves the thread behind

    def close(self) -> None:
        if self.running:
            lib.gpunetio_thread_stop(self._native)
        self._native = None


class Drain:
    """Has `thread` call a queue's native `post` and `poll` functions, which are given by address."""

    def __init__(
        self, thread: HostThread, request: QueueRequest, doorbell: Doorbell, *, context: int, post: int, poll: int = 0
    ) -> None:
        self._thread = thread
        self._native = ffi.new(
            "gpunetio_drain*",
            {
                "context": ffi.cast("void*", context),
                "post": ffi.cast("uint64_t (*)(void*, uint64_t, uint64_t)", post),
                "poll": ffi.cast("int (*)(void*)", poll),
                "doorbell": ffi.cast("uint32_t*", doorbell.host_address),
                "report": ffi.cast("gpunetio_report*", request.report),
                "taken": request.first_index,
                "wake_fd": -1,
            },
        )
        if error := lib.gpunetio_thread_add(thread._native, self._native):
            raise Unavailable(f"A queue could not join its host thread: {os.strerror(error)}.")

    def close(self) -> None:
        """Neither function is running, or runs again, once this returns."""
        if self._thread.running:
            lib.gpunetio_thread_remove(self._thread._native, self._native)
