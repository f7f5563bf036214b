from gpunetio.errors import Unavailable, UsageError, suggest
from gpunetio.executors.activity import ACTIVITY
from gpunetio.handles import device, wire
from gpunetio.handles.base import whole_number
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
        deepest = port.driver.limits["max_depth"]
        depth = min(DEFAULT_DEPTH, deepest) if depth is None else whole_number(depth, "depth")
        if not 1 <= depth <= deepest:
            raise UsageError(f"depth must be 1 to {deepest} on {port.candidate.label}, not {depth}. A full ring waits.")
        if not 0 <= (first_index := whole_number(first_index, "first_index")) <= 2**63:
            raise UsageError(f"first_index must be 0 to 2**63, not {first_index}.")
        if first_index and "seeded_indices" not in port.candidate.capabilities:
            raise Unavailable(f"{port.candidate.label} cannot seed indices. Open with require=['seeded_indices'].")
        ACTIVITY.tidy()
        with self._open():
            queue = Queue(self, port, depth, first_index)
            self._queues[queue] = None
        return queue

    def attach(self, descriptor: bytes) -> Remote:
        """A peer's buffer or signals. It serves every queue that is connected to that peer's device."""
        decoded = wire.decode(descriptor, wire.Descriptor)
        with self._open():
            return (RemoteSignals if decoded.gpunetio == "signals" else Remote)(self, decoded)
