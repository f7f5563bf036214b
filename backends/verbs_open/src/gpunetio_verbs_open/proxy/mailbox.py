"""What a queue needs if either end has no atomics: memory for the records of signals, and a second QP for sends."""

import contextlib
import time
from typing import Any

from gpunetio_verbs_open._native import ffi, lib
from gpunetio_verbs_open.proxy import objects
from gpunetio_verbs_open.verbs import library, wire
from gpunetio_verbs_open.verbs.device import RcDevice
from gpunetio_verbs_open.verbs.qp import VerbsQp

NBYTES = 2 * lib.GPUNETIO_PROXY_RECORDS * lib.GPUNETIO_PROXY_RECORD_BYTES
CQES = 2 * lib.GPUNETIO_PROXY_RECORDS + 2 * lib.GPUNETIO_PROXY_MESSAGES  # at most, beside those of the first QP's sends
LINGER_SECONDS = 0.5


class Mailbox:
    """Addresses are exchanged once, so every queue offers one. `discard` frees it if neither end needs it."""

    def __init__(self, device: RcDevice, cq: Any, report: int, undo: contextlib.ExitStack) -> None:
        self._thread = device.thread
        self._objects = own = undo.enter_context(contextlib.ExitStack())
        memory = device.executor.allocate(NBYTES, "host")
        own.callback(lambda: memory)
        self._region = objects.region_of(memory, own.enter_context(contextlib.closing(device.reg_mr(memory, "write"))))
        self._native = objects.create_qp(device, cq, lib.GPUNETIO_PROXY_MESSAGES, own)
        self._qp = VerbsQp(device, self._native, report, own)
        self.address = wire.Mailbox(number=self._qp.number, address=memory.address, key=self._region[3])

    def discard(self) -> None:
        self._objects.close()

    def open(self, relay: Any, peer: wire.Address, theirs: wire.Mailbox, psn: int, undo: contextlib.ExitStack) -> None:
        self._qp.connect(peer.model_copy(update={"number": theirs.number}), psn)
        fields = {
            "messages": library.address_of(self._native),
            "modify_qp": library.address_of(library.load("verbs").ibv_modify_qp),
            "own": self._region,
            "peer": {"address": theirs.address, "remote_key": theirs.key},
        }
        with self._thread.paused():
            lib.gpunetio_proxy_open_mailbox(relay, ffi.new("gpunetio_proxy_mailbox*", fields))
        undo.callback(self._linger, relay)

    def _linger(self, relay: Any) -> None:
        """Our signals that the peer's NIC has taken must rise before the close returns. And a program may close as soon
        as it sees a signal, whose sender still waits for the confirmation."""
        end = time.monotonic() + LINGER_SECONDS
        while self._thread.running and time.monotonic() < end:
            with self._thread.paused():
                if not lib.gpunetio_proxy_close_mailbox(relay, int(LINGER_SECONDS * 1e9)):
                    return
            time.sleep(0.0002)
