"""The notices that a link receives: a ring in host memory, which the peer's kernels fill and Python reads."""

import collections
import contextlib
import hashlib
import os
import threading
from typing import Any

from gpunetio._errors import QueueError, UsageError
from gpunetio._native import ffi, lib
from gpunetio._runtime.lifetimes import CONTROL
from gpunetio.link._hub import Hub

WORD = 8
LONGEST_NOTICE = 32 << 10
LONGEST_RECORD = WORD + LONGEST_NOTICE  # its length, then the notice, padded to whole words
RING_BYTES = 128 << 10
OWNER_AT = RING_BYTES + LONGEST_RECORD  # a record runs on past the ring's end, and never wraps
INBOX_BYTES = OWNER_AT + WORD
TAKEN, IS_CLOSED = 0, 1  # the words of the status, which the peer reads
STATUS_BYTES = 2 * WORD


def record_of(notice: Any) -> bytes:
    try:
        data = notice if type(notice) is bytes else memoryview(notice).tobytes()
    except TypeError:
        raise TypeError(f"A notice is bytes, not {type(notice).__name__}. For text, pass text.encode().") from None
    if len(data) > LONGEST_NOTICE:
        raise UsageError(f"A notice has at most {LONGEST_NOTICE} bytes, not {len(data)}. Split it, or use a Channel.")
    return len(data).to_bytes(WORD, "little") + data + bytes(-len(data) % WORD)


def claim(inbox: int, lease: bytes) -> bool:
    """Reserves the inbox at that address for the link with that lease, since p2p's queues take posts from anyone."""
    owner = int.from_bytes(hashlib.blake2b(lease, digest_size=WORD).digest(), "little") | 1
    return bool(lib.gpunetio_claim(ffi.cast("uint64_t*", inbox + OWNER_AT), owner))


class Inbox:
    def __init__(self, hub: Hub) -> None:
        device, self._hub = hub.device, hub
        self.ring = device.alloc(INBOX_BYTES, memory="host")
        self.arrived = device.signals(1, memory="host")  # counts bytes
        self.status = device.alloc(STATUS_BYTES, memory="host", access="read")
        self._memory: object = self.ring._memory, self.arrived._resources(), self.status._memory
        self._bytes = ffi.buffer(ffi.cast("char*", self.ring._address), INBOX_BYTES)
        self._arrived = ffi.cast("uint64_t*", self.arrived._registration.memory.address)
        self._status = ffi.cast("uint64_t*", self.status._address)
        self._lock = threading.RLock()
        self._last: collections.deque[bytes] = collections.deque()  # read from the ring as it closed
        self._fd: int | None = None
        self._is_closed = False

    def take(self, most: int = -1) -> list[bytes]:
        notices: list[bytes] = []
        with self._lock:
            if not self._memory:
                while self._last and len(notices) != most:
                    notices.append(self._last.popleft())
                return notices
            taken, arrived = self._status[TAKEN], lib.gpunetio_load_acquire(self._arrived)
            if checker := self._hub.device._checker:
                checker.saw_signal(int(ffi.cast("uintptr_t", self._arrived)), arrived)
            while taken != arrived and len(notices) != most:
                at = taken % RING_BYTES + WORD
                length = int.from_bytes(self._bytes[at - WORD : at], "little")
                if length > LONGEST_NOTICE or not WORD + length <= arrived - taken <= RING_BYTES or arrived % WORD:
                    if notices:
                        break
                    raise QueueError("The peer wrote something other than a notice to the link. Make a new link.")
                notices.append(self._bytes[at : at + length])
                taken += WORD + length + -length % WORD
            if notices:
                lib.gpunetio_fence()  # the records are read before the peer may refill their place
                self._status[TAKEN] = taken
                if self._fd is not None:
                    lib.gpunetio_notifier_watch(self._hub._notifier, self._fd, self._arrived, taken)
        return notices

    def fileno(self) -> int:
        with CONTROL, self._lock:
            if self._is_closed:
                raise UsageError("The link or its device is closed. Make a new one.")
            if self._fd is None:
                notifier = self._hub.notifier
                self._fd = os.eventfd(not self._memory, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
                if self._memory:
                    lib.gpunetio_notifier_watch(notifier, self._fd, self._arrived, self._status[TAKEN])
            return self._fd

    def cut_off(self) -> None:
        """What has arrived can still be taken, and the descriptor stays readable. Called under CONTROL."""
        with self._lock:
            if not self._memory:
                return
            self._status[IS_CLOSED] = 1
            for part in (self.ring, self.arrived, self.status):
                part._registration.close()
            with contextlib.suppress(QueueError):
                self._last.extend(self.take())
            if self._fd is not None:
                lib.gpunetio_notifier_forget(self._hub._notifier, self._fd)
                os.eventfd_write(self._fd, 1)
            self._memory = None

    def close(self) -> None:
        with self._lock:
            self.cut_off()
            fd, self._fd, self._is_closed = self._fd, None, True
            if fd is not None:
                os.close(fd)
