"""gpunetio.Link: its transfers and notices."""

import functools
import math
import os
import select
import struct
import time
from collections.abc import AsyncIterator, Iterable
from typing import Any

import numpy

from gpunetio._core.kernels.launch import Launch
from gpunetio._errors import UsageError
from gpunetio._runtime.waiting import SLICE, Vigil
from gpunetio.link._connection import Connection
from gpunetio.link._inbox import record_of

SPIN_SECONDS = 200e-6  # before a wait for a notice sleeps
_NO_PAGES = numpy.empty(0, numpy.int32)
_WHOLE = None, 0, 0
_REQUEST = struct.Struct("3Q")  # what follows the plan, as in kernels.cu


class Link(Connection):
    """One end of a connection that moves pages between two processes' arrays, and tells the other end of them.

    `pages` names arrays or buffers, in which a page is a row along the first axis. Both ends may put and get. With
    `p2p=False` it uses the device's own backend even for a peer on this host. Any thread may make any call."""

    def __repr__(self) -> str:
        state = "closed" if self._closed else "ended" if self._loss else self.backend and f"on {self.backend}"
        return f"<gpunetio.Link, {state or 'not connected'}>"

    def put_pages(
        self,
        dst_index: Any,
        src_index: Any,
        *,
        names: Iterable[str] | None = None,
        notice: bytes | None = None,
        nbytes: int | None = None,
        dst_offset: int = 0,
        src_offset: int = 0,
        stream: object = None,
        timeout: float | None = None,
        background: bool = False,
    ) -> Launch:
        """Writes this end's page `src_index[i]` to the peer's page `dst_index[i]`, in every array or in those of
        `names`, and then gives the peer the `notice`. `nbytes` and the offsets choose a range of each page.

        With `background`, it starts after the work on the stream, and later work there does not wait for it. If it has
        not ended `timeout` seconds after this call, it fails, and so does the link."""
        part = nbytes, dst_offset, src_offset
        return self._transfer(True, dst_index, src_index, names, notice, part, stream, timeout, background)

    def get_pages(
        self,
        dst_index: Any,
        src_index: Any,
        *,
        names: Iterable[str] | None = None,
        notice: bytes | None = None,
        nbytes: int | None = None,
        dst_offset: int = 0,
        src_offset: int = 0,
        stream: object = None,
        timeout: float | None = None,
        background: bool = False,
    ) -> Launch:
        """As `put_pages`, from the peer's page `src_index[i]` to this end's page `dst_index[i]`. The notice tells the
        peer that its pages have been read."""
        part = nbytes, dst_offset, src_offset
        return self._transfer(False, dst_index, src_index, names, notice, part, stream, timeout, background)

    def notify(
        self, notice: bytes, *, stream: object = None, timeout: float | None = None, background: bool = False
    ) -> Launch:
        """A transfer of no pages. Its notice comes after this end's earlier transfers."""
        if notice is None:
            raise TypeError("A notice is bytes, not None.")
        return self._transfer(True, _NO_PAGES, _NO_PAGES, (), notice, _WHOLE, stream, timeout, background)

    def notices(self, timeout: float | None = 0) -> list[bytes]:
        """Those that have come since the last call, in order. It waits up to `timeout` seconds for the first, or with
        None for as long as the link lives. A call that would wait on a link that has ended raises the reason."""
        if (notices := self._inbox.take()) or timeout == 0:
            return notices
        start, vigil = time.monotonic(), Vigil()
        limit = math.inf if timeout is None else self.device._timeout(timeout)
        while True:
            has_ended = self._is_cut_off or self.device.closed  # first: what had arrived by then can still be read
            if (notices := self._inbox.take()) or ((waited := time.monotonic() - start) >= limit and not has_ended):
                return notices
            if has_ended:
                self._check_working()
            if waited > SPIN_SECONDS:
                poller = select.poll()
                poller.register(self.fileno(), select.POLLIN)
                poller.poll(1000 * min(limit - waited, SLICE))
                vigil.look()

    def fileno(self) -> int:
        """A descriptor that is readable while there is a notice, and for good once the link has ended. Do not read it,
        and stop watching it before `close()`."""
        return self._inbox.fileno()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        """`async for notice in link` gives each notice, and ends with the link."""
        import asyncio  # it is slow to import, and whoever awaits has done so

        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        fd = None if self._is_cut_off else os.dup(self.fileno())  # another task may close the link
        try:
            while True:
                has_ended = self._is_cut_off
                if notices := self._inbox.take(1):
                    yield notices[0]
                elif has_ended or fd is None:
                    return
                else:
                    readable.clear()
                    loop.add_reader(fd, readable.set)
                    try:
                        await readable.wait()
                    finally:
                        loop.remove_reader(fd)
        finally:
            if fd is not None:
                os.close(fd)

    def _transfer(
        self,
        is_put: bool,
        dst_index: Any,
        src_index: Any,
        names: Any,
        notice: Any,
        part: tuple[Any, Any, Any],
        stream: object,
        timeout: float | None,
        background: bool,
    ) -> Launch:
        device, route, transfers = self.device, self._route, self._transfers
        if self._loss or route is None or device._closed:
            self._check_working()
            raise UsageError("The link is not connected. Call connect() with the other end's address first.")
        if transfers.last:
            transfers.last._ends_within(0)  # which brings its failure to light
        device._raise_failure_of(self)
        if device._executor.is_capturing(stream):
            raise UsageError("A link's transfers cannot be captured in a graph. Start them before or after its replay.")
        patience = int(min(device._timeout(timeout), 1e9) * 1e9)
        record = b"" if notice is None else record_of(notice)
        plan = self._hub.planner.plan(route.shape(is_put, names, part), dst_index, src_index, record)
        request = plan.argument(_REQUEST.pack(plan.extra, len(record), patience), is_after_caller=background)
        kernel = route.kernels.put_pages if is_put else route.kernels.get_pages
        start = functools.partial(kernel, plan.blocks, plan.threads, (route, request))
        begin = transfers.start_in_background if background else transfers.start
        try:
            launch = begin(start, stream, route.may_wait(len(record)))
        except UsageError:
            self._check_working()  # it may have ended just now
            raise
        if timeout is not None:
            self._time_limit(launch, timeout)
        return launch
