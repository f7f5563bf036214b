"""Streams and events, made ahead and reused: now and then, creating a stream waits for every kernel."""

import functools
import sys
import time
import weakref
from typing import Any

from cuda.bindings import driver

from gpunetio.errors import Unavailable
from gpunetio.executors.activity import ACTIVITY, Running
from gpunetio.executors.base import Executor, Stream
from gpunetio.executors.cuda.context import Context, call, describe

SPARE_STREAMS = 16
SPIN_SECONDS = 0.001  # before a wait starts to sleep
NOT_READY = driver.CUresult.CUDA_ERROR_NOT_READY


class CudaStream(Stream):
    """CuPy and PyTorch can wrap it, by `ptr` or by the `__cuda_stream__` protocol."""

    @property
    def ptr(self) -> int:
        return int(self.native)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.ptr


def gpu_is_busy() -> bool:
    return any(launch.on_gpu for launch in ACTIVITY.running())


class Streams:
    def __init__(self, executor: Executor, context: Context) -> None:
        self._executor = executor
        self._context = context
        self._spare: list[Any] = []
        self._events: list[Any] = []

    def take(self) -> CudaStream:
        with ACTIVITY.lock:
            ACTIVITY.tidy()
            while len(self._spare) <= SPARE_STREAMS and not gpu_is_busy():
                flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
                self._spare.insert(0, self._context.call(driver.cuStreamCreate, flags))
            if not self._spare:
                raise Unavailable(
                    f"All {SPARE_STREAMS} spare streams are taken, and making more beside a running kernel can "
                    "deadlock. Call dev.stream() for all that you need before the first launch."
                )
            stream = CudaStream(self._executor, self._spare.pop())
        weakref.finalize(stream, ACTIVITY.defer, functools.partial(self._spare.append, stream.native)).atexit = False
        return stream

    def mark(self, stream: Any) -> "Mark":
        """Needs the context. The event is untimed: anything else behind a waiting kernel stalls other streams."""
        try:
            event = self._events.pop()
        except IndexError:
            event = call(driver.cuEventCreate, driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        call(driver.cuEventRecord, event, stream)
        return Mark(event, self._events)

    def busy_caller_streams(self) -> list[int]:
        """Needs the context. The calling thread's current CuPy and PyTorch streams, if they have work."""
        streams = {self._executor.xp.cuda.get_current_stream(self._executor.gpu).ptr}
        torch = sys.modules.get("torch")
        if torch is not None and torch.cuda.is_initialized():
            streams.add(torch.cuda.current_stream(self._executor.gpu).cuda_stream)
        return [stream for stream in streams if driver.cuStreamQuery(stream)[0] == NOT_READY]


def foreign_stream(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    for name in ("cuda_stream", "ptr"):  # PyTorch and CuPy from before that protocol
        if isinstance(getattr(stream, name, None), int):
            return int(getattr(stream, name))
    raise TypeError(f"stream= takes a dev.stream(), or a CuPy or PyTorch stream, not {type(stream).__name__}.")


class Mark(Running):
    """A point in a stream. It is polled, because synchronising would hold Ctrl-C back."""

    on_gpu = True

    def __init__(self, event: Any, pool: list[Any]) -> None:
        self.event = event
        self._pool = pool
        self._status = NOT_READY
        self._made = time.perf_counter()

    def __del__(self) -> None:
        self._pool.append(self.event)

    def wait(self, seconds: float) -> bool:
        start = time.perf_counter()
        while self._status == NOT_READY:
            (status,) = driver.cuEventQuery(self.event)
            now = time.perf_counter()
            if status != NOT_READY:
                self._status = status
            elif now - start >= seconds:
                return False
            elif now - self._made > SPIN_SECONDS:
                time.sleep(min((now - self._made) / 64, 0.001))
        return True

    def glance(self) -> bool:
        # In the default mode, this thread's query would break a graph that another thread is capturing.
        _, mode = driver.cuThreadExchangeStreamCaptureMode(driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            return self.wait(0)
        finally:
            driver.cuThreadExchangeStreamCaptureMode(mode)

    def failure(self) -> str | None:
        if not self._status:
            return None
        return f"{describe(self._status)}; CUDA cannot go on in this process. compute-sanitizer finds the line"

    def kill(self) -> None:
        """CUDA has no way to stop a kernel that makes no queue call."""
