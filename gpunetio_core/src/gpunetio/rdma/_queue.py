"""One end of a reliable, ordered connection."""

import contextlib
import logging
import sys
from typing import Self

from gpunetio import backend
from gpunetio._core import wire
from gpunetio._core.checks import whole_number
from gpunetio._core.kernels.calls import THREADS, CallingDevice
from gpunetio._core.outcomes import Failure
from gpunetio._core.recorder import QueueStats
from gpunetio._core.selection.ranking import network_remedy
from gpunetio._core.wording import name_device
from gpunetio._errors import Error, UsageError, WireError, suggest
from gpunetio._native import ffi, lib
from gpunetio._runtime.lifetimes import CONTROL
from gpunetio.rdma._calls import Calls

LOG = logging.getLogger("gpunetio.queue")
DEFAULT_DEPTH = 1024


class Queue(Calls):
    """From `dev.queue`. Kernels take it as `rdma::Queue`."""

    _kernel_type = "@rdma::Queue"
    _after_deadline = "Check that the peer's queue is connected, and has a receive posted for each send"
    _driver: backend.Queue
    _has_peer = True
    _scratch: backend.Memory | None = None  # a gpunetio_scratch, which stands in for a missing put_value

    @property
    def connected(self) -> bool:
        """Whether `connect` has been called, since it was made or reset."""
        return bool(self._peer) and not self._closed

    @property
    def address(self) -> bytes:
        """For the peer's `connect`. A `reset()` may change it."""
        with CONTROL:
            self._check_open()
            address = wire.Address(
                gpunetio="address",
                version=wire.VERSION,
                device=f"{self.device._id:016x}",
                protocol=self._port.protocol,
                queue=self._driver.address().model_dump(mode="json"),
            )
        return wire.encode(address)

    def stats(self) -> QueueStats:
        """Since it was made. Kernels may be running, and it waits for none."""
        return self._stats()

    def connect(self, address: bytes) -> None:
        """Both ends connect, in either order. Posts wait for the other end, until their deadline."""
        peer = wire.decode(address, wire.Address)
        driver = self._port.driver
        if peer.protocol != self._port.protocol:
            if peer.protocol.partition(".nic")[0] == driver.protocol:
                raise WireError(
                    f"The address is of a queue with another nic= than this one's, {self._port.nic_index}. A device's "
                    "NIC meets the peer's at the same place in dev.info.nics, so give both queues the same."
                )
            raise WireError(
                f"The address is foreign: the peer speaks the wire protocol '{peer.protocol}', and this queue, on "
                f"{self._port.candidate.label}, speaks '{driver.protocol}'. Name the same driver at both ends."
            )
        fields = wire.decode_fields(peer.queue, driver.address_model, "address")
        with CONTROL:
            self._check_open()
            if self._peer or self._look():
                state = "is already connected" if self._peer else "has failed"
                raise UsageError(f"{self._name} {state}. Call reset() first.")
            try:
                self._driver.connect(fields)
            except Error as error:
                if "another host" in str(error) and "network" not in self._port.candidate.capabilities:
                    error.args = (f"{error} {network_remedy()}",)  # the driver does not know what else is installed
                raise
            self._peer = int(peer.device, 16)
            self._link = sys.intern(f"{self.device._id} {self._port.slot} {self._peer}")
            self._write_state(self._peer)
        LOG.debug("Connected %s of %s to %s.", self._name, self.device._name, name_device(self._peer))

    @classmethod
    def _make(
        cls, device: CallingDevice, backend: str, depth: int | None = None, first_index: int = 0, nic: int = 0
    ) -> Self:
        if not (ports := [port for port in device._ports if port.candidate.backend == backend]):
            opened = {port.candidate.backend for port in device._ports}
            raise UsageError(f"The device was not opened with also=['{backend}']. {suggest(str(backend), opened)}")
        if not 0 <= (nic := whole_number(nic, "nic")) < len(ports):
            raise UsageError(
                f"nic is a place in dev.info.nics, and {backend} has only 0 to {len(ports) - 1} here, not {nic}. "
                "Open the device with a list of NICs."
            )
        ring = ports[nic].check_ring(depth, DEFAULT_DEPTH, first_index, 2**63)
        return device._new_queue(lambda: cls(device, ports[nic], *ring))

    def _start(self, request: backend.QueueRequest, undo: contextlib.ExitStack) -> None:
        driver: backend.Device = self._port.driver
        self._driver = undo.enter_context(contextlib.closing(driver.queue(request)))
        self.depth = self._driver.depth
        self._threads = THREADS[self.device.info.executor] if self._driver.kernels_copy else 1
        if not driver.has_put_value:
            words = request.allocate(8 * lib.GPUNETIO_SCRATCH_WORDS, "host")
            key = undo.enter_context(contextlib.closing(driver.register(words, "none"))).key
            self._unused_scratch = bytes(ffi.buffer(ffi.new("gpunetio_scratch*", {"words": words.address, "key": key})))
            self._scratch = request.allocate(len(self._unused_scratch))
            self._scratch.write(self._unused_scratch)

    def _restart(self) -> None:
        self._driver.reset()
        if self._scratch:
            self._scratch.write(self._unused_scratch)
        self._peer, self._link = 0, ""

    def _family_state(self) -> bytes:
        return self._driver.state()

    def _header_fields(self) -> dict[str, int]:
        longest = self._port.driver.limits.get("max_send_bytes", 0)
        return {"max_send_bytes": longest, "scratch": self._scratch.address if self._scratch else 0}


class QuietQueue(Queue):
    """One of the core's own. Whatever uses it says what went wrong, so nothing raises its failure."""

    def _keep(self, failure: Failure) -> None:
        pass

    def _raise_kept(self) -> None:
        pass
