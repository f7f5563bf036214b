"""An open port, as both the mlx5 and the proxy driver have it."""

import contextlib
import mmap
from typing import Any

from gpunetio import Unavailable
from gpunetio.backend import Access, Device, Executor, Memory, Route
from gpunetio_verbs_open._native import lib
from gpunetio_verbs_open.config import NicConfig
from gpunetio_verbs_open.verbs import data_direct, fabric, ports, wire
from gpunetio_verbs_open.verbs.memory import Mr
from gpunetio_verbs_open.verbs.nic import Nic


class RcDevice(Nic, Device):
    protocol = "rc"
    address_model = wire.Address
    descriptor_model = wire.Descriptor
    has_put_value = True
    needs_atomics = True  # for its signals

    def __init__(self, port: ports.Port, config: NicConfig, executor: Executor) -> None:
        has_atomics = port.has_atomics and config.atomics != "never"
        if self.needs_atomics and not has_atomics:
            lack = "The config names atomics = 'never'" if port.has_atomics else "The NIC has no atomics"
            raise Unavailable(f"{lack}, and this driver's signals are atomics. Use verbs_open's proxy driver.")
        if port.max_message < lib.GPUNETIO_MLX5_MIN_PAYLOAD_LIMIT or port.max_depth < lib.GPUNETIO_MLX5_MIN_DEPTH:
            raise Unavailable("The NIC's largest message or queue is too small to be of use.")
        self.config = config
        self.fabric = fabric.choose(port, config)
        self.limits = {
            "max_depth": min(lib.GPUNETIO_MLX5_MAX_DEPTH, 1 << port.max_depth.bit_length() - 1),
            "max_send_bytes": min(lib.GPUNETIO_MLX5_MAX_WQE_PAYLOAD, port.max_message),
        }
        capabilities = {"network", "get", "send", *["atomics"] * has_atomics}
        ordering = "strict" if config.pcie_ordering == "strict" else "relaxed for data"
        super().__init__(port, executor, capabilities, self.fabric.details() | {"pcie_ordering": ordering})

    def register(self, memory: Memory, access: Access) -> Mr:
        return self.reg_mr(memory, access, relaxed=self.config.pcie_ordering != "strict" and not memory.holds_signals)

    def attach(self, descriptor: wire.Descriptor, nbytes: int) -> Route:
        return Route(descriptor.address, descriptor.key)

    def _register(self, memory: Memory, rights: int) -> tuple[Any, str]:
        """A flush covers the ordinary link too, since its CQE takes that one."""
        if self.uses_data_direct and memory.kind == "gpu":
            with contextlib.suppress(Unavailable):
                return self._register_directly(memory, rights)
        return super()._register(memory, rights)

    def _register_directly(self, memory: Memory, rights: int) -> tuple[Any, str]:
        return data_direct.register(self.domain, memory, rights, self.executor), "Data Direct"

    def _try_gpu_memory(self) -> None:
        is_wanted = self.executor.own_memory == "gpu" and self.port.is_mlx5 and self.config.data_direct != "never"
        if is_wanted and (function := data_direct.pci_address(self.context)):
            try:
                data_direct.check_place(function, self.executor.pci_address)
                page = self.executor.allocate(mmap.PAGESIZE, "gpu")
                Mr(page, 0, self._register_directly).close()
            except Unavailable as error:
                self.choices["data_direct"] = f"not used. {error}"
            else:
                self.choices["data_direct"], self.uses_data_direct = function, True
        super()._try_gpu_memory()
