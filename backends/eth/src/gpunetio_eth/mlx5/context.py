"""What the receivers and senders of one port share."""

from gpunetio.backend import MemoryKind
from gpunetio_eth import interfaces
from gpunetio_eth.mlx5.clock import Clock
from gpunetio_eth.mlx5.config import Mlx5Config
from gpunetio_eth.mlx5.queues import Queues
from gpunetio_eth.sources import Interface
from gpunetio_verbs_open.mlx5 import Nic


class Mlx5Context(Nic):
    interface: Interface
    config: Mlx5Config
    queues: Queues
    rings: MemoryKind
    clock: Clock
    nic_keeps_time: bool
    wait_condition = 0  # of its WAIT WQEs, if it does
    send_memory: MemoryKind
    receive_memory: MemoryKind

    def interface_mtu(self) -> int:
        """Never less than when the device opened, which its limits promise."""
        return max(interfaces.facts(self.interface).mtu, self.limits["max_mtu"])
