from gpunetio.errors import UsageError, suggest
from gpunetio.handles import device, wire
from gpunetio.handles.base import whole_number
from gpunetio.handles.signals import WORD, Signals
from gpunetio.rdma.queue import Queue
from gpunetio.rdma.remote import Remote, RemoteSignals

DEFAULT_DEPTH = 1024


class Device(device.Device):
    """From `gpunetio.open("rdma")`."""

    def queue(self, depth: int | None = None, *, backend: str | None = None, first_index: int = 0) -> Queue:
        """A queue with room for at least `depth` posts, and as many receives.

        `backend` picks one from `also=`. `first_index` starts its counters there, to test their wraps; it
        needs the capability "seeded_indices".
        """
        ports = {port.candidate.backend: port for port in self._ports}
        port = ports.get(backend or self.info.backend)
        if port is None:
            raise UsageError(f"The device was not opened with also=['{backend}']. {suggest(str(backend), ports)}")
        depth, first_index = port.check_ring(depth, DEFAULT_DEPTH, first_index, 2**63)
        return self._new_queue(lambda: Queue(self, port, depth, first_index))

    def signals(self, n: int = 1, *, memory: device.MemoryChoice = "auto") -> Signals:
        if (count := whole_number(n, "n")) < 1:
            raise UsageError(f"signals() needs a count of 1 or more, not {count}.")
        return Signals(self, self._allocate(count * WORD, memory))

    def attach(self, descriptor: bytes) -> Remote:
        """A peer's buffer or signals. It serves every queue that is connected to that peer's device."""
        decoded = wire.decode(descriptor, wire.Descriptor)
        with self._open():
            return (RemoteSignals if decoded.gpunetio == "signals" else Remote)(self, decoded)
