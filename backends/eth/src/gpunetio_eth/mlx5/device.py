"""An interface's port on a ConnectX. The CPU makes queues and rules, and then kernels need it only to keep time."""

from gpunetio import Unavailable
from gpunetio.backend import Access, BaseBuffer, Executor, Memory, MemoryKind, QueueRequest, eth
from gpunetio_eth import interfaces
from gpunetio_eth._native import lib
from gpunetio_eth.host.device import SEND_PRECISION_NS
from gpunetio_eth.mlx5.clock import Clock
from gpunetio_eth.mlx5.config import Mlx5Config
from gpunetio_eth.mlx5.context import Mlx5Context
from gpunetio_eth.mlx5.qp import stamp_formats
from gpunetio_eth.mlx5.receiver import Mlx5Receiver
from gpunetio_eth.mlx5.sender import Mlx5Sender
from gpunetio_eth.mlx5.timing import find_wait_condition
from gpunetio_eth.sources import Interface
from gpunetio_verbs_open.mlx5 import formats, library, objects, ports

TRIAL_ETHERTYPE = 0xFFFF  # reserved, so a trial's rule takes nobody's traffic


class CopiedBuffer(BaseBuffer):
    """GPU memory that the NIC cannot reach. Kernels copy its frames, as they do unregistered ones."""

    key = 2**64 - 1

    def close(self) -> None:
        """Nothing was registered."""


class Mlx5Device(Mlx5Context, eth.Device):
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
        super().__init__(port, executor, {"network", "timed_send"}, choices)

    def prepare(self) -> None:
        self.send_memory = "gpu" if "gpu_memory" in self.capabilities else "host"
        self.receive_memory = self._choose_receive_memory()
        self._start_clock()
        with QueueRequest.for_trial(self.executor, formats.MIN_DEPTH) as request:
            Mlx5Receiver(self, request, eth.Filter(ethertype=TRIAL_ETHERTYPE)).close()
        if self.nic_keeps_time:
            self.wait_condition = find_wait_condition(self)
        self._kernels_ring = self.config.doorbell != "cpu" and self._can_map_doorbell()
        if self._kernels_ring:
            self.capabilities.add("gpu_doorbell")
        else:
            self._try_sender(kernels_ring=False)
        self.choices["doorbell"] = "regular" if self._kernels_ring else "cpu"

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

    def _warn(self, words: str) -> None:
        self.fallback = f"{self.fallback} Also, {words}" if self.fallback else words

    def _start_clock(self) -> None:
        self.clock = Clock(self, self.interface, stamp_formats(self), self.at_close)
        self.choices["clock"] = self.clock.name
        if self.clock.stamps != "none":
            self.capabilities.add("hw_timestamps")
        if self.clock.shortfall:
            self._warn(self.clock.shortfall)

    def _try_sender(self, kernels_ring: bool) -> None:
        with QueueRequest.for_trial(self.executor, formats.MIN_DEPTH) as request:
            Mlx5Sender(self, request, None, kernels_ring).close()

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
        self.choices["buffers"] = f"{kind}: {why_not}" if why_not else kind
        return kind

    def _can_map_doorbell(self) -> bool:
        try:
            self._try_sender(kernels_ring=True)
        except Unavailable as error:
            if self.config.doorbell == "regular":
                raise
            self._warn(f"kernels cannot ring the NIC, so a host thread will. {error}")
            return False
        return True


def _check_port(interface: Interface, port: ports.Port) -> None:
    library.load("mlx5")
    objects.check_environment()
    if not port.is_ethernet:
        raise Unavailable(f"{port.name} has an InfiniBand link. Make it Ethernet with mlxconfig's LINK_TYPE setting.")
    if not port.state.startswith("active"):
        raise Unavailable(f"{port.name} is {port.state}. Check its cable, and run: ip link set {interface.name} up")
