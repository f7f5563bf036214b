"""Where pages lie in an array, and what a transfer between two such arrays moves."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy

from gpunetio._core.buffer import Buffer
from gpunetio._core.checks import whole_number
from gpunetio._errors import UsageError
from gpunetio._runtime import arrays, tensors

MOST_PAGES = 2**31  # in an array or a file


@dataclass(frozen=True)
class Layout:
    pages: int
    page_bytes: int
    stride: int  # bytes from one page to the next
    dtype: str | None  # None in a file
    address: int = 0  # in this process, if it is known

    @classmethod
    def of(cls, name: str, buffer: Buffer) -> "Layout":
        if not buffer.shape:
            raise UsageError(f"{name} has no axis. Its pages are the rows along the first.")
        page_bytes = math.prod(buffer.shape[1:]) * buffer.dtype.itemsize
        return cls(buffer.shape[0], page_bytes, page_bytes, buffer._type_name, buffer._address)

    @property
    def nbytes(self) -> int:
        return self.pages and (self.pages - 1) * self.stride + self.page_bytes


def without_gaps(name: str, array: Any) -> tuple[Any, tuple[int, int, int] | None]:
    """A contiguous array that covers this one. If they differ, also its pages, and their size and stride in bytes."""
    if tensors.is_tensor(array):
        tensors.address_of(array)  # raises for one that has no plain strides
        if array.is_contiguous():
            return array, None
        width, is_page_whole = array.element_size(), array[0].is_contiguous()
        stride = array.stride(0) * width
    elif (isinstance(array, numpy.ndarray) or arrays.is_cupy(array)) and not array.flags.c_contiguous:
        width, is_page_whole, stride = array.itemsize, array[:1].flags.c_contiguous, array.strides[0]
    else:
        return array, None
    pages, page_bytes = array.shape[0], math.prod(array.shape[1:]) * width
    if not is_page_whole or stride < page_bytes or stride % width:
        raise UsageError(
            f"The pages of {name} must each be contiguous, in rising order, and apart. Only the first axis may have "
            "gaps: give a cache of shape [2, pages, ...] as two arrays."
        )
    count = ((pages - 1) * stride + page_bytes) // width
    if tensors.is_tensor(array):
        flat = array.detach().as_strided((count,), (1,))
    elif isinstance(array, numpy.ndarray):
        flat = numpy.lib.stride_tricks.as_strided(array.view(f"V{width}"), (count,), (width,)).view(array.dtype)
    else:
        flat = type(array)((count,), array.dtype, array.data)
    return flat, (pages, page_bytes, stride)


@dataclass(frozen=True)
class Span:
    """What moves of each page of one array. gpunetio/pages/abi.h has its packed form."""

    array: int
    dst: Layout
    src: Layout
    dst_offset: int
    src_offset: int
    nbytes: int

    @classmethod
    def between(cls, name: str, array: int, dst: Layout, src: Layout, part: tuple[Any, Any, Any]) -> "Span":
        """`part` is the caller's nbytes, dst_offset and src_offset."""
        dst_offset, src_offset = whole_number(part[1], "dst_offset"), whole_number(part[2], "src_offset")
        if dst.dtype and src.dtype and dst.dtype != src.dtype:
            raise UsageError(f"The types of {name} differ: {src.dtype} at the source, {dst.dtype} at the destination.")
        if part[0] is None and (dst_offset or src_offset):
            raise UsageError("An offset within each page needs nbytes, the length of that range.")
        if part[0] is None and dst.page_bytes != src.page_bytes:
            raise UsageError(
                f"The page sizes of {name} differ: {src.page_bytes} bytes at the source, {dst.page_bytes} at the "
                "destination. Make them alike, or move a range of each with nbytes, dst_offset and src_offset."
            )
        nbytes = src.page_bytes if part[0] is None else whole_number(part[0], "nbytes")
        for end, layout, offset in (("dst", dst, dst_offset), ("src", src, src_offset)):
            if not 0 <= offset <= offset + nbytes <= layout.page_bytes:
                raise UsageError(
                    f"{nbytes} bytes at {end}_offset {offset} are out of range of a page of {name}, which has "
                    f"{layout.page_bytes}. Both count bytes within a page."
                )
        return cls(array, dst, src, dst_offset, src_offset, nbytes)

    def packed(self) -> bytes:
        strides = self.dst.stride, self.src.stride
        return struct.pack("6Q", self.array, self.dst_offset, self.src_offset, *strides, self.nbytes)


def shift_between(spans: Sequence[Span]) -> int | None:
    """If the ends share memory: what to add to a destination's index, to get that page's index at the source."""
    shifts = {shift for span in spans if (shift := _shift(span)) is not None}
    if len(shifts) > 1:
        raise UsageError("The arrays at the two ends overlap, each by a different distance. Move them one at a time.")
    return shifts.pop() if shifts else None


def _shift(span: Span) -> int | None:
    dst, src = span.dst, span.src
    if not (dst.address and src.address and span.nbytes and -dst.nbytes < dst.address - src.address < src.nbytes):
        return None
    shift, rest = divmod(dst.address + span.dst_offset - src.address - span.src_offset, src.stride)
    if dst.stride == src.stride and span.nbytes <= rest <= src.stride - span.nbytes:
        return None  # they interleave
    if dst.stride != src.stride or rest:
        raise UsageError("The source and the destination overlap, and their pages do not line up. Use another array.")
    return shift
