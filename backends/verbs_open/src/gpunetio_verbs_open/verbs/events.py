"""A NIC's asynchronous events: the only word of a failure that has no CQE, such as a peer's bad request."""

import contextlib
import itertools
import os
from typing import Any

from gpunetio import Unavailable
from gpunetio_verbs_open._native import ffi, lib
from gpunetio_verbs_open.verbs import library

DEVX_QP_ERRORS = 0x05, 0x10, 0x11  # a catastrophic one, an invalid request, and an access violation


class Events:
    """csrc/events.cpp reads them. A forked child has no such thread, and leaves its lock alone."""

    def __init__(self, context: Any) -> None:
        verbs = library.load("verbs")
        os.set_blocking(context.async_fd, False)
        self._process, self._context = os.getpid(), context
        self._channel: Any = None
        self._cookies = itertools.count(1, 2)  # odd, so that none is an ibv_qp's address
        pointers = context, verbs.ibv_get_async_event, verbs.ibv_ack_async_event
        self._native = lib.gpunetio_events_start(*map(library.address_of, pointers))
        if not self._native:
            raise Unavailable(
                f"The thread for the NIC's events could not start: {os.strerror(ffi.errno)}. "
                "Raise the limits on processes and open files (ulimit -u, ulimit -n)."
            )

    def watch(self, qp: Any, report: int) -> None:
        """Its events fail the queue whose gpunetio_report is at that address."""
        if lib.gpunetio_events_watch(self._native, library.address_of(qp), report):
            raise Unavailable("There is no memory for another queue.")

    def watch_devx(self, qp: Any, report: int, undo: contextlib.ExitStack) -> None:
        """The same for a QP that firmware commands made, until `undo` runs."""
        ffi, mlx5 = library.declarations(), library.load("mlx5")
        if not self._channel:
            made = mlx5.mlx5dv_devx_create_event_channel(self._context, 0)
            self._channel = library.made(made, "Opening a channel for the NIC's events")
            os.set_blocking(made.fd, False)
            lib.gpunetio_events_add_channel(self._native, made.fd)
        # Never reused, since an event may be read after its QP has gone.
        cookie, kinds = next(self._cookies), ffi.new("uint16_t[]", DEVX_QP_ERRORS)
        self.watch(cookie, report)
        undo.callback(self.forget, cookie)
        error = mlx5.mlx5dv_devx_subscribe_devx_event(self._channel, qp, ffi.sizeof(kinds), kinds, cookie)
        library.check(error, "Asking for a QP's events")

    def forget(self, qp: Any) -> None:
        if self._is_running():
            lib.gpunetio_events_watch(self._native, library.address_of(qp), 0)

    def close(self) -> None:
        if self._is_running():
            native, self._native = self._native, None
            lib.gpunetio_events_stop(native)
            if self._channel:
                library.load("mlx5").mlx5dv_devx_destroy_event_channel(self._channel)

    def _is_running(self) -> bool:
        return bool(self._native) and self._process == os.getpid()
