"""Turns two lists of pages into a launch: its grid, and the plan that gpunetio/pages/moving.cuh follows."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpunetio._core.handle import pack
from gpunetio._core.pages import lists
from gpunetio._core.pages.blocks import Blocks
from gpunetio._core.pages.layout import MOST_PAGES, Span, shift_between
from gpunetio._errors import UsageError
from gpunetio._native import ffi, lib
from gpunetio._runtime._launch import Argument
from gpunetio._runtime.executor import Executor

WARP = 32
PIECE_BYTES = {"cuda": 16 << 10, "cpu": 1 << 20}
MOST_PAGES_IN_A_POST = 1024  # the thread that posts a run reads all of its indices
FEWEST_SLOTS = 32  # so that blocks of one size always have the same table
SCRATCH_BYTES = ffi.sizeof("gpunetio_page_scratch")
_LISTS = struct.Struct("5Q2I3Q")  # a gpunetio_page_plan, after its shape


class Grid(NamedTuple):
    """The most that a transfer takes. It also leaves two thirds of the SMs free."""

    blocks: int
    threads: int
    piece_bytes: int | None = None  # if not the executor's
    shared_mem: int = 0


WITHIN_GPUS = Grid(48, 512)
OVER_THE_BUS = Grid(4, 1024)  # as many loads at once as fill PCIe
BULK_BYTES = lib.GPUNETIO_PAGES_BULK_BYTES
IN_BULK = Grid(2, 16 * WARP, BULK_BYTES, 16 * lib.GPUNETIO_PAGES_BULK_LANES * BULK_BYTES)
POSTING = Grid(4, 256)
ON_THE_CPU = Grid(4, 1)


class Shape:
    """What transfers between the same arrays have in common."""

    def __init__(
        self, executor: Executor, spans: Sequence[Span], serial: int, grid: Grid, longest_post: int | None
    ) -> None:
        """`serial` names whoever explains a fault. Kernels copy the bytes themselves if `longest_post` is None."""
        self.dst_pages = min([MOST_PAGES, *(span.dst.pages for span in spans)])
        self.src_pages = min([MOST_PAGES, *(span.src.pages for span in spans)])
        self.shift = shift_between(spans)
        spans = [span for span in spans if span.nbytes]
        longest, piece_bytes = (
            max([1, *(span.nbytes for span in spans)]),
            grid.piece_bytes or PIECE_BYTES[executor.name],
        )
        pieces = 1 if longest_post else -(-longest // piece_bytes)
        self.items = pieces * len(spans)  # for each page
        if executor.name == "cuda":
            self.grid = grid._replace(blocks=min(grid.blocks, max(executor.multiprocessors // 3, 1)))
        else:
            self.grid = Grid(1 if longest_post else ON_THE_CPU.blocks, 1)
        self.is_by_warps = longest_post is None and executor.name == "cuda"
        self.fewest_in_a_block = 1 if executor.name == "cuda" else max(piece_bytes // longest, 1)
        packed_spans = b"".join(span.packed() for span in spans)
        self.memory = executor.allocate(len(packed_spans), executor.own_memory)
        self.memory.write(packed_spans)
        self.packed = pack(
            "gpunetio_page_shape",
            spans=self.memory.address,
            span_count=len(spans),
            pieces=pieces,
            piece_bytes=min(piece_bytes, longest),
            longest_run=max(min((longest_post or 0) // longest, MOST_PAGES_IN_A_POST), 1),
            shares_memory=self.shift is not None,
            shift=self.shift or 0,
            serial=serial,
            outcomes=executor.outcomes.address,
        )

    def divide(self, count: int) -> tuple[int, int, int]:
        """Blocks, threads in each, and the pieces that a warp takes at once."""
        most, threads, items = self.grid.blocks, self.grid.threads, count * self.items
        workers = threads // WARP if self.is_by_warps else threads
        blocks = max(min(most, -(-items // (workers * self.fewest_in_a_block))), 1)
        if not self.is_by_warps:
            return blocks, threads, 1
        # Whole rounds of equal batches, so that all warps end together.
        rounds = max(-(-items // (blocks * workers * WARP)), 1)
        return blocks, threads, max(-(-items // (blocks * workers * rounds)), 1)


class Plan(NamedTuple):
    blocks: int
    threads: int
    packed: bytes
    kept: object
    reads_callers_arrays: bool
    extra: int  # the address of the caller's further bytes

    def argument(self, more: bytes = b"", *, is_after_caller: bool = False) -> Argument:
        return Argument(self.packed + more, self.kept, follows_caller=self.reads_callers_arrays and not is_after_caller)


class Planner:
    """A kernel that was stopped in mid-run leaves its scratch unusable, so an abort needs a new planner."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._staging, self._scratch = Blocks(executor, "host"), Blocks(executor, executor.own_memory)

    def plan(
        self, shape: Shape, dst_index: Any, src_index: Any, extra: bytes = b"", src_pages: int | None = None
    ) -> Plan:
        """`extra` goes where the kernel can read it. `src_pages` replaces the shape's."""
        dst = lists.take("The destinations' indices", dst_index, self._executor)
        src = lists.take("The sources' indices", src_index, self._executor)
        src_pages = shape.src_pages if src_pages is None else src_pages
        if (count := dst.size) != src.size:
            raise UsageError(
                f"The lists are of unequal length: {count} destinations and {src.size} sources. Give one "
                "destination for each source. No page was written."
            )
        if count > lists.LONGEST:
            raise UsageError(f"A transfer takes at most {lists.LONGEST:,} pages, not {count:,}. Split it.")
        staging = self._staging.take(len(extra) + 8 * count)
        if extra:
            ffi.memmove(ffi.cast("char*", staging.address), extra, len(extra))
        dst_list, src_list = staging.address + len(extra), staging.address + len(extra) + 4 * count
        dst_width = src_width = 4
        on_device = []
        if isinstance(dst, lists.OnDevice):
            dst_list, dst_width, _, _ = dst
            on_device.append(dst)
        else:
            lists.check_once_each(lists.stage(dst, dst_list, shape.dst_pages, lib.GPUNETIO_PAGES_DST_RANGE), count)
        if isinstance(src, lists.OnDevice):
            src_list, src_width, _, _ = src
            on_device.append(src)
        else:
            lists.stage(src, src_list, src_pages, lib.GPUNETIO_PAGES_SRC_RANGE)
            if shape.shift is not None and not isinstance(dst, lists.OnDevice):
                lists.check_apart(dst, src, shape.shift)

        # The table stays at most half full.
        entries = count * (1 if shape.shift is None else 2)
        slots = max(2 << (entries - 1).bit_length(), FEWEST_SLOTS) if on_device and count else 0
        scratch = self._scratch.take(SCRATCH_BYTES + 8 * slots)
        blocks, threads, batch = shape.divide(count)
        packed = shape.packed + _LISTS.pack(
            shape.dst_pages, src_pages, dst_list, src_list, count, dst_width, src_width, batch, scratch.address, slots
        )
        kept = shape.memory, staging, scratch, on_device
        return Plan(blocks, threads, packed, kept, bool(on_device), staging.address)
