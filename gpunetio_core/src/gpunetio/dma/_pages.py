"""The launches behind a dma queue's calls for pages."""

from collections.abc import Sequence
from typing import Any

from gpunetio._core import outcomes
from gpunetio._core.buffer import Buffer
from gpunetio._core.kernels.calls import CallingDevice
from gpunetio._core.kernels.launch import Launch
from gpunetio._core.outcomes import Failure
from gpunetio._core.pages import lists, planning
from gpunetio._core.pages.layout import MOST_PAGES, Layout, Span
from gpunetio._core.queue import Queue
from gpunetio.dma._file import File

LONGEST_POST = 256 << 10  # bytes of neighbouring pages, so that several of the host's threads share a long run
STAGING = planning.Grid(16, 256)  # each warp copies its own pages between a file's slots and the GPU
MOST_SHAPES = 256

Part = tuple[Any, Any, Any]


class Pages:
    """One queue's, until it is reset."""

    def __init__(self, queue: Queue, device: CallingDevice) -> None:
        self._queue, self._device = queue, device
        self._serial = outcomes.enrol(self)
        self._planner = planning.Planner(device._executor)
        self._shapes: dict[object, planning.Shape] = {}

    def copy(
        self, dst: Buffer, src: Buffer, indices: Sequence[Any], part: Part, stream: object, *, by_kernels: bool
    ) -> Launch:
        span = Span.between("the buffers", 0, Layout.of("dst", dst), Layout.of("src", src), part)
        if not by_kernels:
            return self._start(
                "post_pages", (dst, src), self._shape(span, planning.POSTING, LONGEST_POST), indices, stream
            )
        kernel, grid = "copy_pages", planning.WITHIN_GPUS
        if "host" in (dst.memory, src.memory):
            grid = planning.OVER_THE_BUS
            if self._suits_bulk_copies(span):
                kernel, grid = "copy_pages_in_bulk", planning.IN_BULK
        return self._start(kernel, (dst, src), self._shape(span, grid, None), indices, stream)

    def _suits_bulk_copies(self, span: Span) -> bool:
        """Shorter pages would leave most of each slot empty."""
        kernel = self._device._module().get("copy_pages_in_bulk")  # from sm_90
        if kernel is None or kernel._function.max_shared_mem < planning.IN_BULK.shared_mem:
            return False
        starts = span.dst.address + span.dst_offset, span.src.address + span.src_offset
        is_aligned = not any(each % 16 for each in (*starts, span.dst.stride, span.src.stride, span.nbytes))
        return is_aligned and span.nbytes >= planning.BULK_BYTES

    def read(self, dst: Buffer, file: File, indices: Sequence[Any], stream: object) -> Launch:
        layout, executor = Layout.of("dst", dst), self._device._executor
        shape = self._shape(Span.between("dst", 0, layout, _in_file(layout), (None, 0, 0)), STAGING, LONGEST_POST)
        may_grow = executor.kernels() or executor.is_capturing(stream)  # then its end is known only when this runs
        pages = None if may_grow or not layout.page_bytes else min(file.size // layout.page_bytes, MOST_PAGES)
        return self._start("read_pages", (dst, file), shape, indices, stream, pages)

    def write(self, file: File, src: Buffer, indices: Sequence[Any], stream: object) -> Launch:
        layout = Layout.of("src", src)
        shape = self._shape(Span.between("src", 0, _in_file(layout), layout, (None, 0, 0)), STAGING, LONGEST_POST)
        return self._start("write_pages", (file, src), shape, indices, stream)

    def _shape(self, span: Span, grid: planning.Grid, longest_post: int | None) -> planning.Shape:
        if (shape := self._shapes.get(key := (span, grid, longest_post))) is None:
            if len(self._shapes) >= MOST_SHAPES:
                self._shapes.clear()
            shape = self._shapes[key] = planning.Shape(self._device._executor, [span], self._serial, grid, longest_post)
        return shape

    def _start(
        self,
        kernel: str,
        ends: tuple[object, object],
        shape: planning.Shape,
        indices: Sequence[Any],
        stream: object,
        src_pages: int | None = None,
    ) -> Launch:
        device, queue = self._device, self._queue
        device._raise_failure_of(queue)
        plan = self._planner.plan(shape, indices[0], indices[1], src_pages=src_pages)
        arguments = queue, *ends, plan.argument()
        return device._call(kernel)(plan.blocks, plan.threads, arguments, stream, shared_mem=shape.grid.shared_mem)

    def _failure_for(self, code: int, details: Sequence[int]) -> Failure:
        error = lists.explain(code, details)
        self._device._uncollected.add(failure := Failure(self._queue, lambda: error))
        return failure


def _in_file(layout: Layout) -> Layout:
    return Layout(min(MOST_PAGES, (2**63 - 1) // max(layout.page_bytes, 1)), layout.page_bytes, layout.page_bytes, None)
