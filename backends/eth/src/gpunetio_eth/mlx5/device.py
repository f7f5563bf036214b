"""An interface's port on a ConnectX. The CPU makes queues and rules, and then kernels need it only to keep time."""

import contextlib

from gpunetio import Unavailable
from gpunetio.backend import Access, BaseBuffer, Executor, Memory, MemoryKind, QueueRequest, eth
from gpunetio_eth import interfaces
from gpunetio_eth._native import lib
from gpunetio_eth.host.device import SEND_PRECISION_NS
from gpunetio_eth.mlx5.clock import Clock
from gpunetio_eth.mlx5.config import Mlx5Config
from gpunetio_eth.mlx5.context import Mlx5Context
from gpunetio_eth.mlx5.devx_queues import DevxQueues
from gpunetio_eth.mlx5.receiver import Mlx5Receiver
from gpunetio_eth.mlx5.sender import Mlx5Sender
from gpunetio_eth.mlx5.timing import find_wait_condition
from gpunetio_eth.mlx5.verbs_queues import VerbsQueues
from gpunetio_eth.sources import Interface
from gpunetio_verbs_open.mlx5 import formats, library, objects, ports

TRIAL_ETHERTYPE = 0xFFFF  # reserved, so a trial's rule takes nobody's traffic


class CopiedBuffer(BaseBuffer):
    """GPU memory that the NIC cannot reach. Kernels copy its frames, as they do unregistered ones."""

    key = 2**64 - 1

    def close(self) -> None:
        """Nothing was registered."""


class Mlx5Device(Mlx5Context, eth.Device):
    wants_devx = diverts = True

    def __init__(self, interface: Interface, port: ports.Port, config: Mlx5Config, executor: Executor) -> None:
        _check_port(interface, port)
        self.interface, self.config = interface, config
        self.nic_keeps_time = config.timing == "card"
        wqes = min(formats.MAX_DEPTH, 1 << port.max_depth.bit_length() - 1)
        self.limits = {
            "max_depth": wqes >> self.nic_keeps_time,
            "max_mtu": interfaces.facts(interface).mtu,
            "send_precision_ns": lib.GPUNETIO_ETH_MLX5_NIC_PRECISION_NS if self.nic_keeps_time else SEND_PRECISION_NS,
        }
        choices = {
            "port": port.name,
            "firmware": port.firmware,
            "timing": "card" if self.nic_keeps_time else "host",
        }
        super().__init__(port, executor, {"network", "timed_send", "filter_sets"}, choices)

    def prepare(self) -> None:
        self.send_memory = "gpu" if "gpu_memory" in self.capabilities else "host"
        self.receive_memory = self._choose_receive_memory()
        shortfalls = self._take_first_plan_that_works()
        if self.nic_keeps_time:
            self.wait_condition = find_wait_condition(self)
        self.fallback = " Also, ".join(filter(None, [*shortfalls, self.clock.shortfall]))
        self.choices |= {"clock": self.clock.name, "doorbell": "regular" if self._kernels_ring else "cpu"}
        apart = (self.rings, self.receive_memory) == ("gpu", "host")
        self.choices["rings"] = "gpu for senders; a receiver's lie with its packets" if apart else self.rings
        if self._kernels_ring:
            self.capabilities.add("gpu_doorbell")
        if self.clock.stamps != "none":
            self.capabilities.add("hw_timestamps")

    def register(self, memory: Memory, access: Access) -> BaseBuffer:
        """No peer has a use for a key, so none may use one."""
        return CopiedBuffer() if memory.kind == "gpu" and self.send_memory == "host" else self.reg_mr(memory)

    def receiver(self, request: QueueRequest, wanted: eth.Filter, mtu: int | None) -> Mlx5Receiver:
        """A NIC cannot drop frames by length, so every `mtu` is rounded up to the interface's."""
        return Mlx5Receiver(self, request, wanted)

    def sender(self, request: QueueRequest, mtu: int | None) -> Mlx5Sender:
        return Mlx5Sender(self, request, mtu, self._kernels_ring)

    def now(self) -> int:
        return self.clock.now()

    def _plans(self) -> list[tuple[str, MemoryKind]]:
        """Who makes the queues, and where their rings lie. The best is first."""
        makers = ("devx", "verbs") if self.config.queues == "auto" else (self.config.queues,)
        best: tuple[MemoryKind, ...] = tuple(dict.fromkeys((self.executor.own_memory, "host")))
        kinds = best if self.config.rings == "auto" else (self.config.rings,)
        plans = [(maker, kind) for maker in makers for kind in kinds if (maker, kind) != ("verbs", "gpu")]
        if not plans:
            raise Unavailable("Rings in GPU memory need DEVX. Set queues or rings to 'auto'.")
        return plans

    def _take_first_plan_that_works(self) -> list[str]:
        """Says how it falls short of the best."""
        plans, reasons = self._plans(), list[str]()
        for maker, self.rings in plans:
            try:
                with contextlib.ExitStack() as undo:
                    self.queues = DevxQueues(self, undo) if maker == "devx" else VerbsQueues(self)
                    self.clock = Clock(self, self.interface, self.queues.offered_stamps, undo)
                    with QueueRequest.for_trial(self.executor, formats.MIN_DEPTH) as request:
                        Mlx5Receiver(self, request, eth.Filter(ethertype=TRIAL_ETHERTYPE)).close()
                    doorbell = self._choose_doorbell()
                    self.at_close.push(undo.pop_all())
            except Unavailable as error:
                reasons.append(str(error))
                self.choices[f"not by {maker} with {self.rings} rings"] = str(error)
                continue
            self.choices["queues"] = maker
            if self.rings == plans[0][1]:
                return [doorbell]
            return [doorbell, f"its queues lie in host memory, which makes them slower. {reasons[0]}"]
        raise Unavailable(" ".join(dict.fromkeys(reasons)))

    def _choose_doorbell(self) -> str:
        """Proves it on a sender, and says why it is not the best, if it is not."""
        shortfall, self._kernels_ring = "", self.config.doorbell != "cpu"
        if self._kernels_ring:
            try:
                self._try_sender()
            except Unavailable as error:
                if self.config.doorbell == "regular":
                    raise
                shortfall, self._kernels_ring = f"kernels cannot ring the NIC, so a host thread will. {error}", False
        if not self._kernels_ring:
            self._try_sender()
        return shortfall

    def _try_sender(self) -> None:
        with QueueRequest.for_trial(self.executor, formats.MIN_DEPTH) as request:
            self.sender(request, None).close()

    def _choose_receive_memory(self) -> MemoryKind:
        why_not = ""
        if self.executor.own_memory != "gpu":
            why_not = "the executor has no GPU"
        elif self.needs_flush:
            why_not = self.why_flush
        elif "gpu_memory" not in self.capabilities:
            why_not = "the NIC cannot reach GPU memory"
        if why_not and self.config.buffers == "gpu":
            raise Unavailable(f"Packets cannot land in GPU memory: {why_not}. Set buffers to 'auto'.")
        kind: MemoryKind = "host" if why_not or self.config.buffers == "host" else "gpu"
        if kind == "host" and self.config.rings == "gpu":
            why = why_not or "buffers is 'host'"
            raise Unavailable(f"A receiver's rings lie with its packets, in host memory: {why}. Set rings to 'auto'.")
        self.choices["buffers"] = f"{kind}: {why_not}" if why_not else kind
        return kind


def _check_port(interface: Interface, port: ports.Port) -> None:
    library.load("mlx5")
    objects.check_environment()
    if not port.is_ethernet:
        raise Unavailable(f"{port.name} has an InfiniBand link. Make it Ethernet with mlxconfig's LINK_TYPE setting.")
    if not port.state.startswith("active"):
        raise Unavailable(f"{port.name} is {port.state}. Check its cable, and run: ip link set {interface.name} up")
