"""A caller's list of pages: checked here if the host can read it, and otherwise by the kernel."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy
from numpy.typing import NDArray

from gpunetio._core.buffer import Buffer
from gpunetio._errors import UsageError
from gpunetio._native import ffi, lib
from gpunetio._runtime import arrays, tensors
from gpunetio._runtime.executor import Executor

LONGEST = 2**24  # pages in one list
_READ_AS_THEY_ARE = (numpy.dtype("int32"), numpy.dtype("int64"))

_FAULTS = {
    lib.GPUNETIO_PAGES_DST_RANGE: "Destination page {0} is out of range: there are {1}, counted from 0.",
    lib.GPUNETIO_PAGES_SRC_RANGE: "Source page {0} is out of range: there are {1}, counted from 0.",
    lib.GPUNETIO_PAGES_REPEATED: "Destination page {0} is repeated. Name each destination once.",
    lib.GPUNETIO_PAGES_READ_AND_WRITTEN: "Destination page {0} is also among the sources. Move them in two calls.",
}


def explain(fault: int, details: Sequence[int]) -> UsageError:
    index = (details[0] + 2**63) % 2**64 - 2**63
    words = _FAULTS.get(fault, "A stray store overwrote the transfer's report.").format(index, *details[1:])
    return UsageError(f"{words}{' An index may not be negative.' * (index < 0)} No page was written.")


class OnDevice(NamedTuple):
    """A list that the kernel reads where it is, when its turn in the stream has come."""

    address: int
    width: int
    size: int
    kept: object


PageList = NDArray[Any] | OnDevice


def take(name: str, given: Any, executor: Executor) -> PageList:
    if type(given) is numpy.ndarray and given.dtype in _READ_AS_THEY_ARE and given.ndim == 1:
        return numpy.ascontiguousarray(given)
    if isinstance(given, Buffer):
        return _on_device(name, given._view(), executor)
    if isinstance(given, range):
        return numpy.arange(given.start, given.stop, given.step, dtype=numpy.int64)
    if arrays.is_array(given) and not isinstance(given, numpy.ndarray):
        if tensors.is_tensor(given) and not given.is_cuda:
            given = given.contiguous()
        if (view := arrays.inspect(given, executor.stream_of)).gpu is not None:
            return _on_device(name, view, executor)
        given = numpy.empty(view.shape, view.dtype)
        executor.fetch(view, given)
    return _on_host(name, given)


def _on_host(name: str, given: Any) -> NDArray[Any]:
    try:
        array = numpy.asarray(given)
    except ValueError:  # ragged
        array = numpy.empty((0, 0))
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"{name} must be a flat list or array of whole numbers of up to 64 bits, not {given!r:.60}.")
    return array.astype(numpy.int64)


def _on_device(name: str, view: arrays.ArrayView, executor: Executor) -> OnDevice:
    if len(view.shape) != 1 or (view.nbytes and (view.dtype.kind not in "iu" or view.dtype.itemsize < 4)):
        raise TypeError(f"{name} must be flat, with integers of 32 or 64 bits, not {view.shape} of {view.dtype}.")
    try:
        executor.check_reachable(view)
    except TypeError as error:
        raise TypeError(f"{name} cannot be read: {error}.") from None
    return OnDevice(view.address, view.dtype.itemsize, view.shape[0], view)


def stage(pages: NDArray[Any], address: int, limit: int, fault: int) -> Any:
    """Copies the list to that address as 32-bit words, and gives a pointer to them."""
    words = ffi.cast("uint32_t*", address)
    if (place := lib.gpunetio_copy_page_list(words, ffi.from_buffer(pages), pages.itemsize, pages.size, limit)) >= 0:
        raise explain(fault, (int(pages[place]), limit))
    return words


def check_once_each(words: Any, count: int) -> None:
    if (page := lib.gpunetio_find_repeated_page(words, count)) >= 0:
        raise explain(lib.GPUNETIO_PAGES_REPEATED, (page,))
    if page < -1:
        raise MemoryError


def check_apart(dst: NDArray[Any], src: NDArray[Any], shift: int) -> None:
    if (both := dst[numpy.isin(dst.astype(numpy.int64) + shift, src)]).size:
        raise explain(lib.GPUNETIO_PAGES_READ_AND_WRITTEN, (int(both[0]),))
