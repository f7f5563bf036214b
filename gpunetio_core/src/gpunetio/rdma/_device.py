"""An rdma device."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

from gpunetio._core import wire
from gpunetio._core.checks import check_choice, whole_number
from gpunetio._core.device import MemoryChoice
from gpunetio._core.kernels.calls import CallingDevice
from gpunetio._core.registration import Registration
from gpunetio._core.selection import registry
from gpunetio._core.selection.backends import open_beside
from gpunetio._errors import CompileError, UsageError
from gpunetio._runtime.executor import Memory
from gpunetio._runtime.lifetimes import CONTROL
from gpunetio.rdma._queue import Queue
from gpunetio.rdma._remote import WORD, Remote, RemoteSignals
from gpunetio.rdma._signals import Signals


class _SignalsOnNics(Signals):
    """With a part for each NIC. Peers are told of the first, which the others follow."""

    @property
    def descriptor(self) -> bytes:
        """For a peer's `dev.attach`."""
        return self._registration.descriptor((0, len(self) * WORD))


class Device(CallingDevice):
    """From `gpunetio.open("rdma")`."""

    _calls_source = Path(__file__).with_name("calls.cu")
    _monitor: Any = None  # once it has had a link or a channel
    _links: Any = None  # what its links share

    def queue(
        self, depth: int | None = None, *, backend: str | None = None, nic: int = 0, first_index: int = 0
    ) -> Queue:
        """A queue with room for at least `depth` posts, and as many receives.

        `backend` picks one from `also=`, and `nic` a place in `info.nics`, which must be the same at both ends.
        `first_index` starts its counters there, to test their wraps; it needs the capability "seeded_indices".
        """
        return Queue._make(self, backend or self.info.backend, depth, first_index, nic)

    def signals(self, n: int = 1, *, memory: MemoryChoice = "auto") -> Signals:
        """`n` counters that start at 0."""
        kind = _SignalsOnNics if self._nics > 1 else Signals
        return kind(self, self._allocate_signals(n, memory, self._nics), self._nics)

    def attach(self, descriptor: bytes) -> Remote:
        """A peer's buffer or signals. It serves every queue that is connected to that peer's device, and raises
        `Unavailable` if no backend can reach the memory."""
        decoded = wire.decode(descriptor, wire.Descriptor)
        with CONTROL:
            self._check_open()
            return (RemoteSignals if decoded.gpunetio == "signals" else Remote)(self, decoded)

    def add_backend(self, name: str) -> None:
        """As `also=` does when the device opens. Its buffers gain the backend; modules must be compiled again, and
        peers need descriptors from after this call."""
        with CONTROL:
            self._check_open()
            if any(port.candidate.backend == name for port in self._ports):
                return
            check_choice("name", name, list(registry.names()))
            port = open_beside(self._ports, name, "rdma", self._settings, self._executor)
            self._ports += (port,)
            self.info = dataclasses.replace(self.info, also=(*self.info.also, port.candidate))
            # Tables copy their buffers' keys, so they come last.
            for each in sorted(self._registered, key=lambda each: not isinstance(each, Registration)):
                each._extend(port)
            self._forget_arguments()
            was_loaded, self._calls = self._calls, None
        if was_loaded:  # it stays so, unless a kernel waits: then the next call says what to do
            with contextlib.suppress(CompileError):
                self.preload()

    @property
    def _nics(self) -> int:
        return len(self.info.nics) or 1

    def _allocate_signals(self, n: int, memory: MemoryChoice, parts: int = 1) -> Memory:
        if (count := whole_number(n, "n")) < 1:
            raise UsageError(f"signals() needs a count of 1 or more, not {count}.")
        return self._allocate(count * parts * WORD, memory)
