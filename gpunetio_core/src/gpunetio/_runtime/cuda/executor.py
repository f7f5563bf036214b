"""Memory, modules and launches on one GPU."""

import ctypes
import functools
import time
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy
from cuda.bindings import driver

from gpunetio._errors import CompileError, Unavailable
from gpunetio._native import ffi, lib
from gpunetio._runtime import connections
from gpunetio._runtime.activity import ACTIVITY, Running
from gpunetio._runtime.arrays import ArrayView
from gpunetio._runtime.cuda import gpudirect, graphs, modules, pinning, streams
from gpunetio._runtime.cuda.context import LIBRARY, Context, CudaError, call, resolve_gpu
from gpunetio._runtime.cuda.gpu_memory import GpuMemory, MappedSlab
from gpunetio._runtime.cuda.host_memory import HostMemory
from gpunetio._runtime.cuda.nvrtc import Nvrtc
from gpunetio._runtime.cuda.slabs import Slab, Slabs
from gpunetio._runtime.executor import CUDA_REMEDY, Copier, Executor, Exported, Memory, MemoryKind, Stream
from gpunetio._runtime.lifetimes import CONTROL, when_dropped
from gpunetio._runtime.program import Compiler, Function, Signature
from gpunetio._runtime.waiting import wait_for

STAGING_BYTES = 4 << 20
OUTCOMES = 1 << 16  # CUDA itself queues about a thousand launches on a stream
LOAD_SECONDS = 2.0  # that a load waits for the next of the running kernels to end, before it refuses
IDLE_SECONDS = 0.0005  # in which an idle GPU passes an event

_slab_of: "weakref.WeakKeyDictionary[Memory, Slab]" = weakref.WeakKeyDictionary()


def executor_for(gpu: int | None) -> Executor:
    try:
        with CONTROL:
            return _executor(resolve_gpu(gpu))
    except CudaError as error:
        raise Unavailable(f"The GPU cannot be used: {error} Check nvidia-smi, or use executor='cpu'.") from None


class CudaExecutor(Executor):
    name = "cuda"
    own_memory = "gpu"

    def __init__(self, gpu: int) -> None:
        try:
            import cupy
        except ImportError as error:
            raise Unavailable(f"The cuda executor needs CuPy: {error}. {CUDA_REMEDY}") from None
        self.xp = cupy
        self.gpu = gpu
        self.context = Context(gpu)
        self.hardware = self.context.name
        self.architecture = self.context.architecture
        place = (self.context.attribute(f"PCI_{part}_ID") for part in ("DOMAIN", "BUS", "DEVICE"))
        self.pci_address = "{:04x}:{:02x}:{:02x}.0".format(*place)
        self.multiprocessors = self.context.attribute("MULTIPROCESSOR_COUNT")
        self.orders_nic_writes = gpudirect.orders_writes(self.context)
        self.has_c2c = gpudirect.has_c2c(self.context)
        self._compiler = Nvrtc(f"sm_{self.context.architecture}")
        self._streams = streams.Streams(self.context)
        self._transfers = self._streams.take_handle()
        self._idle_event = self.context.call(driver.cuEventCreate, driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        self._gpu_memory = GpuMemory(self.context, gpu, self.put_off)
        self._slabs = {
            "gpu": Slabs(self._gpu_memory.create),
            "host": Slabs(HostMemory(self.context, self.put_off).create),
        }
        self.caller_streams = streams.current_streams(cupy, gpu)  # type: ignore[method-assign]
        outcomes = self.allocate(OUTCOMES * ffi.sizeof("gpunetio_outcome"), "host")
        super().__init__(LIBRARY, int(self.context.handle), outcomes)

    def allocate(self, nbytes: int, kind: MemoryKind) -> Memory:
        try:
            with CONTROL:
                slab, offset, release = self._slabs[kind].take(nbytes)
                memory = Memory(self, slab.address + offset, nbytes, kind, release, blocks=False)
                _slab_of[memory] = slab
        except (CudaError, OverflowError) as error:
            raise Unavailable(f"{nbytes} bytes of {kind} memory cannot be had: {error} Ask for less.") from None
        if kind == "host":
            ctypes.memset(memory.address, 0, nbytes)
        else:
            self._zero(memory.address, nbytes)
        return memory

    def _zero(self, address: int, nbytes: int) -> None:
        if nbytes > STAGING_BYTES and not self.may_be_waiting():
            self.context.call(driver.cuMemsetD8Async, address, 0, nbytes, self._transfers)
            self.context.call(driver.cuStreamSynchronize, self._transfers)
            return
        # A large memset needs multiprocessors, which waiting kernels may hold. A copy does not.
        zeros = numpy.zeros(min(nbytes, STAGING_BYTES), numpy.uint8)
        for done in range(0, nbytes, STAGING_BYTES):
            self.copy(address + done, zeros.ctypes.data, min(zeros.size, nbytes - done))

    def export(self, memory: Memory) -> Exported | None:
        if not isinstance(slab := _slab_of.get(memory), MappedSlab) or not self._gpu_memory.can_export:
            return None
        try:
            return Exported(slab.name, self._gpu_memory.export(slab), slab.size, memory.address - slab.address)
        except CudaError as error:
            raise Unavailable(f"The GPU memory cannot be shared: {error} Check ulimit -n.") from None

    def import_memory(self, fd: int, size: int, gpu: int | None) -> Memory:
        try:
            with CONTROL:
                slab = self._gpu_memory.map_exported(fd, size)
                return Memory(self, slab.address, size, "gpu", slab.destroy, gpu=gpu, blocks=False)
        except (CudaError, OverflowError) as error:
            raise Unavailable(f"The peer's GPU memory cannot be mapped: {error}") from None

    def grant(self, memory: Memory) -> None:
        if memory.executor is not self and isinstance(slab := _slab_of.get(memory), MappedSlab):
            try:
                self._gpu_memory.grant(slab.address, slab.size)
            except CudaError as error:
                raise Unavailable(f"GPU {self.gpu} cannot reach memory of GPU {memory.gpu}: {error}") from None

    def adopt(self, array: ArrayView) -> Memory:
        if array.gpu is not None:
            if array.gpu != self.gpu:
                raise Unavailable(f"The array is on GPU {array.gpu}. Open a device with gpu={array.gpu} for it.")
            return Memory(self, array.address, array.nbytes, "gpu", lambda: array, array.readonly, blocks=False)
        if not self.context.attribute("CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM"):
            raise Unavailable("This GPU cannot use a host array at its own address. Copy it into dev.alloc's memory.")
        unpin = pinning.pin(self.context, array, self.put_off)
        return Memory(self, array.address, array.nbytes, "host", lambda: (unpin(), array), array.readonly)

    def check_reachable(self, array: ArrayView) -> None:
        if array.gpu is None and array.nbytes and not pinning.is_pinned(self.context, array.address):
            raise TypeError("it is in host memory that the GPU cannot reach; pass dev.register(it) or a dev.xp array")
        if array.gpu not in (None, self.gpu):
            raise TypeError(f"it is on GPU {array.gpu}, and the kernel runs on GPU {self.gpu}")

    def view(self, memory: Memory, shape: tuple[int, ...], dtype: numpy.dtype[Any], offset: int = 0) -> Any:
        gpu = self.gpu if memory.gpu is None else memory.gpu
        owner = _Export()
        when_dropped(owner, functools.partial(self._keep_for_caller, memory))
        unowned = self.xp.cuda.UnownedMemory(memory.address, memory.nbytes, owner, gpu)
        return self.xp.ndarray(shape, dtype, self.xp.cuda.MemoryPointer(unowned, offset))

    def _keep_for_caller(self, memory: Memory) -> None:
        """An exported array has gone, but kernels that took it may still be queued, or in a graph."""
        with self.context:
            in_use = [s for s in self.each_caller_stream() if self.launcher.is_busy(s) or graphs.is_capturing(s)]
        for stream in in_use:
            self.launcher.mark(stream, [], memory)

    def order_xp_after_caller(self, deadline: float) -> None:
        own, stream = self.xp.cuda.get_current_stream(self.gpu).ptr, self.each_caller_stream()[-1]
        if stream != own and self.launcher.is_busy(stream):
            self.launcher.mark(stream, [], None)._join(own)

    def copy(self, dst: int, src: int, nbytes: int) -> None:
        with self.context:
            call(driver.cuMemcpyAsync, dst, src, nbytes, self._transfers)
            call(driver.cuStreamSynchronize, self._transfers)

    def copier(self) -> Copier:
        staging, stream = self.allocate(STAGING_BYTES, "host"), self._streams.take(self)
        native = ffi.new("gpunetio_cuda_copier*")
        lib.gpunetio_cuda_copier_init(native)
        library = ctypes.CDLL(LIBRARY)
        addresses = {
            "set_context": ctypes.cast(library.cuCtxSetCurrent, ctypes.c_void_p).value,
            "copy_async": ctypes.cast(library.cuMemcpyAsync, ctypes.c_void_p).value,
            "synchronize": ctypes.cast(library.cuStreamSynchronize, ctypes.c_void_p).value,
            "context": int(self.context.handle),
            "stream": stream.ptr,
        }
        for field, address in addresses.items():
            setattr(native, field, ffi.cast(ffi.typeof(getattr(native, field)), address))
        native.copier.staging = ffi.cast("uint8_t*", staging.address)
        native.copier.staging_bytes = staging.nbytes
        return Copier(int(ffi.cast("uintptr_t", native)), (native, staging, stream))

    def map_registers(self, address: int, nbytes: int) -> tuple[int, Callable[[], object]]:
        return gpudirect.map_registers(self.context, address, nbytes)

    def export_dmabuf(self, memory: Memory) -> tuple[int, int]:
        return gpudirect.export_dmabuf(self.context, memory.address, memory.nbytes)

    def export_pcie_dmabuf(self, memory: Memory) -> tuple[int, int]:
        by_pcie = driver.CUmemRangeFlags.CU_MEM_RANGE_FLAG_DMA_BUF_MAPPING_TYPE_PCIE
        return gpudirect.export_dmabuf(self.context, memory.address, memory.nbytes, int(by_pcie))

    def share_with_nic(self, memory: Memory) -> None:
        if memory.kind == "gpu" and memory.nbytes:
            gpudirect.sync_memops(self.context, memory.address)

    def current(self) -> Context:
        return self.context

    def caller_streams(self) -> int | tuple[int, int]:
        return streams.current_streams(self.xp, self.gpu or 0)()

    def await_gpu(self, gpu: int | None, deadline: float) -> None:
        if gpu not in (None, self.gpu):
            executor_for(gpu).await_caller(deadline)

    def stall_advice(self) -> str:
        return "" if connections.is_enough(self._streams.taken) else connections.advice()

    def may_be_waiting(self) -> bool:
        return super().may_be_waiting() or ACTIVITY.replay_is_waiting()

    def is_idle(self) -> bool:
        """Other libraries' kernels count too."""
        if self.launcher.poll() or self._caller_is_capturing():
            return False
        with self.context:
            try:
                if (
                    driver.cuEventQuery(self._idle_event)[0]
                    or driver.cuCtxRecordEvent(self.context.handle, self._idle_event)[0]
                ):
                    return False
            except RuntimeError:  # the driver is older than that call
                return not ACTIVITY.has_graphs() and not any(map(self.launcher.is_busy, self.each_caller_stream()))
            end = time.perf_counter() + IDLE_SECONDS
            while (status := driver.cuEventQuery(self._idle_event)[0]) and time.perf_counter() < end:
                pass
        return not status

    def _caller_is_capturing(self) -> bool:
        with self.context:
            return any(graphs.is_capturing(stream) is not False for stream in self.each_caller_stream())

    def compiler(self) -> Compiler:
        return self._compiler

    def await_chance_to_load(self, remedy: str) -> None:
        """Loading a module freezes the process until every kernel has ended."""
        if self._caller_is_capturing():
            raise CompileError("No module can load while a graph is being captured. Compile everything before.")
        ended = None
        while ended != self.launcher.ended:
            ended = self.launcher.ended
            if wait_for(self.kernels(), LOAD_SECONDS):
                break
        if self.may_be_waiting():
            raise CompileError(
                "A kernel is still running, and CUDA would freeze this process until it ends before loading "
                f"another module. {remedy}"
            )

    def load(self, binary: Path, signatures: Mapping[str, Signature]) -> dict[str, Function]:
        self.await_chance_to_load("Compile everything before you launch a kernel that waits.")
        try:
            with self.context:
                return modules.load(binary, signatures, self._transfers)
        except CudaError as error:
            raise CompileError(f"The module does not load: {error} Is the driver older than NVRTC?") from None

    def stream(self) -> Stream:
        return self._streams.take(self)

    def resident_blocks(self, function: int, threads: int, shared_mem: int) -> int:
        each = self.context.call(driver.cuOccupancyMaxActiveBlocksPerMultiprocessor, function, threads, shared_mem)
        return int(each) * self.context.attribute("MULTIPROCESSOR_COUNT")

    def foreign_stream(self, stream: object) -> int:
        return streams.foreign_stream(stream)

    def is_capturing(self, stream: object) -> bool:
        if stream is None or isinstance(stream, Stream):  # ours join the caller's capture
            return self._caller_is_capturing()
        with self.context:
            return graphs.is_capturing(self.foreign_stream(stream)) is not False

    def ignore_captures(self) -> None:
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self.context.call(driver.cuThreadExchangeStreamCaptureMode, relaxed)

    def add_to_graph(self, launch: Running) -> None:
        """The launcher has captured it."""
        sources = self.outcomes.host_bytes().view(numpy.uint32)[:: ffi.sizeof("gpunetio_outcome") // 4]
        with CONTROL, self.context:
            graphs.graph_of(launch._stream, sources).add(launch)


class _Export:
    """What an exported array holds."""


_executor = functools.cache(CudaExecutor)
