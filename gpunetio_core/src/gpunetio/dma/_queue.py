"""A queue of copies, reads and writes."""

import contextlib
import math
from typing import Any

from gpunetio._core import queue
from gpunetio._core.buffer import Buffer
from gpunetio._core.checks import whole_number
from gpunetio._core.kernels.calls import CallingDevice, check_apart
from gpunetio._core.kernels.launch import Launch
from gpunetio._core.recorder import QueueStats
from gpunetio._errors import UsageError
from gpunetio.backend import QueueRequest, dma
from gpunetio.dma._file import File
from gpunetio.dma._pages import Pages

LARGEST_FILE = 2**63 - 1
WARP = 32
STAGING_WARPS = {"cuda": 128, "cpu": 4}  # enough to fill the bus
SHORTEST_PART, LONGEST_PART = 32 << 10, 256 << 10  # of a file, for one warp at a time
CUFILE_PART = 16 << 20  # cuFile takes one call at a time on a buffer, so each must be long
PAGE = 4096

SLOW_DISK = (
    "Look for a disk that has stopped. With cuFile, or a GPU with no peer access, look too for a call of yours that "
    "blocks other threads' CUDA calls, such as tensor.cpu()"
)
BLOCKED_COPY = (
    "With engine='copy' a host thread makes CUDA calls for the kernel, and a call of yours can block them until the "
    "kernel ends: tensor.cpu() or CuPy's get() behind it, a free, or an operation's first use. Wait for the launch "
    "before such a call, use engine='auto', or look for a disk that has stopped"
)


class Queue(queue.Queue):
    """From `dev.queue`. Kernels take it as `dma::Queue`.

    Each call from Python takes its place in `stream`, as any launch does, and ends when its ticket is complete. Sizes
    and offsets count bytes; `nbytes` defaults to the rest of `src`, or in `read` of `dst`.
    """

    device: CallingDevice
    engine: dma.Engine
    """Who copies: `"sm"`, `"copy"` or `"auto"`."""
    _kernel_type = "@dma::Queue"
    _driver: dma.Queue

    def __init__(self, device: CallingDevice, engine: dma.Engine, depth: int, first_index: int) -> None:
        self.engine = engine
        self._after_deadline = BLOCKED_COPY if engine == "copy" else SLOW_DISK
        super().__init__(device, device._ports[0], depth, first_index)
        self._pages = Pages(self, device)

    def stats(self) -> QueueStats:
        """Since it was made. Kernels may be running, and it waits for none."""
        return self._stats()

    def copy(
        self,
        dst: Buffer,
        src: Buffer,
        nbytes: int | None = None,
        *,
        dst_offset: int = 0,
        src_offset: int = 0,
        stream: object = None,
    ) -> Launch:
        """Copies between ranges that do not overlap."""
        self._check_working()
        nbytes = self.device._check_local("src", src, src_offset, nbytes)
        self.device._check_local("dst", dst, dst_offset, nbytes)
        check_apart(dst._address + int(dst_offset), src._address + int(src_offset), nbytes)
        blocks, threads, part = self._divide_copy(dst, src, nbytes)
        arguments = (self, dst, dst_offset, src, src_offset, nbytes, part)
        return self.device._call("copy_parts")(blocks, threads, arguments, stream)

    def read(
        self,
        dst: Buffer,
        file: File,
        offset: int = 0,
        nbytes: int | None = None,
        *,
        dst_offset: int = 0,
        stream: object = None,
    ) -> Launch:
        """Reads all of those bytes. Where the file ends is known only when it runs, so a short read fails the queue."""
        self._check_working()
        nbytes = self.device._check_local("dst", dst, dst_offset, nbytes)
        self._check_file(file, offset, nbytes, "w")
        blocks, threads, part = self._divide_file(dst, file, nbytes)
        arguments = (self, dst, dst_offset, file, offset, nbytes, part)
        return self.device._call("read_file")(blocks, threads, arguments, stream)

    def write(
        self,
        file: File,
        offset: int,
        src: Buffer,
        nbytes: int | None = None,
        *,
        src_offset: int = 0,
        stream: object = None,
    ) -> Launch:
        """Writes all of those bytes. The file grows as needed."""
        self._check_working()
        nbytes = self.device._check_local("src", src, src_offset, nbytes)
        self._check_file(file, offset, nbytes, "r")
        blocks, threads, part = self._divide_file(src, file, nbytes)
        arguments = (self, file, offset, src, src_offset, nbytes, part)
        return self.device._call("write_file")(blocks, threads, arguments, stream)

    def copy_pages(
        self,
        dst: Buffer,
        src: Buffer,
        dst_index: Any,
        src_index: Any,
        *,
        nbytes: int | None = None,
        dst_offset: int = 0,
        src_offset: int = 0,
        stream: object = None,
    ) -> Launch:
        """Copies row `src_index[i]` of `src` to row `dst_index[i]` of `dst`, in one launch. The indices are lists or
        arrays, on the host or the GPU. `nbytes` and the offsets choose a range of each page."""
        self._check_working()
        self.device._check_local("src", src, 0, 0)
        self.device._check_local("dst", dst, 0, 0)
        within_host = self.device._executor.gpu is not None and dst.memory == src.memory == "host"
        by_kernels = self._kernels_copy(dst) and self._kernels_copy(src) and not (within_host and self.engine == "auto")
        part = nbytes, dst_offset, src_offset
        return self._pages.copy(dst, src, (dst_index, src_index), part, stream, by_kernels=by_kernels)

    def read_pages(self, dst: Buffer, file: File, dst_index: Any, file_index: Any, *, stream: object = None) -> Launch:
        """As `copy_pages`, from a file whose pages have the size of `dst`'s rows."""
        self._check_working()
        self.device._check_local("dst", dst, 0, 0)
        self._check_file(file, 0, 0, "w")
        return self._pages.read(dst, file, (dst_index, file_index), stream)

    def write_pages(self, file: File, src: Buffer, file_index: Any, src_index: Any, *, stream: object = None) -> Launch:
        """As `copy_pages`, to a file whose pages have the size of `src`'s rows. The file grows as needed."""
        self._check_working()
        self.device._check_local("src", src, 0, 0)
        self._check_file(file, 0, 0, "r")
        return self._pages.write(file, src, (file_index, src_index), stream)

    def _kernels_copy(self, buffer: Buffer) -> bool:
        return self._driver.kernels_copy and self.engine != "copy" and buffer._memory.mapped

    def _divide_copy(self, dst: Buffer, src: Buffer, nbytes: int) -> tuple[int, int, int]:
        """Blocks, threads in each, and the bytes of each block's part."""
        by_kernels = self._kernels_copy(dst) and self._kernels_copy(src)
        within_host = self.device._executor.gpu is not None and dst._memory.kind == src._memory.kind == "host"
        if by_kernels and within_host and self.engine == "auto":
            return 1, WARP, nbytes  # the backend leaves to a host thread what is too long for one warp
        return self.device._divide(nbytes, by_kernels)

    def _divide_file(self, buffer: Buffer, file: File, nbytes: int) -> tuple[int, int, int]:
        """The same for a read or write, where each block takes parts in turn."""
        if buffer._memory.kind == "host" or not self._kernels_copy(buffer):
            return 1, 1, nbytes
        most = STAGING_WARPS[self.device.info.executor]
        part = min(max(nbytes // most // PAGE * PAGE, SHORTEST_PART), LONGEST_PART)
        part = CUFILE_PART if file.route == "cufile" else part
        return min(max(math.ceil(nbytes / part), 1), most), WARP, part

    def _check_file(self, file: File, offset: int, nbytes: int, wrong_mode: str) -> None:
        self.device._check_own("file", file, File, "dev.file")
        if file.mode == wrong_mode:
            raise UsageError(f"{file!r} does not allow that. Open it with mode 'r+', which keeps its contents.")
        if not 0 <= whole_number(offset, "offset") <= LARGEST_FILE - nbytes:
            raise UsageError(f"{nbytes} bytes at offset {offset} are out of range of any file.")

    def _start(self, request: QueueRequest, undo: contextlib.ExitStack) -> None:
        self._driver = undo.enter_context(contextlib.closing(self._port.driver.queue(request, self.engine)))
        self.depth = self._driver.depth

    def _restart(self) -> None:
        self._driver.reset()
        self._pages = Pages(self, self.device)

    def _family_state(self) -> bytes:
        return self._driver.state()
