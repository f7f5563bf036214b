"""An open NIC, whatever its queues carry: its context, its memory and its doorbell pages."""

import contextlib
import functools
import mmap
from abc import abstractmethod
from typing import Any

from gpunetio import Unavailable
from gpunetio.backend import Access, BaseDevice, Executor, HostThread, Memory
from gpunetio_verbs_open import topology
from gpunetio_verbs_open.verbs import library, ports
from gpunetio_verbs_open.verbs import memory as mrs
from gpunetio_verbs_open.verbs.events import Events
from gpunetio_verbs_open.verbs.memory import Mr


class Nic(BaseDevice):
    capabilities: set[str]
    uses_data_direct = False
    wants_devx = False  # a subclass sets it, to have the context opened for firmware commands where that is allowed
    why_no_devx = "The driver did not ask for it."  # empty if the context has DEVX

    def __init__(self, port: ports.Port, executor: Executor, capabilities: set[str], choices: dict[str, str]) -> None:
        self.port = port
        self.executor = executor
        self.capabilities = capabilities
        self.details = self.choices = choices
        self._pages: dict[int, int] = {}

        # Kernels may store to the context's doorbell pages until they end, so it goes later than the rest.
        self.after_kernels, self.at_close = contextlib.ExitStack(), contextlib.ExitStack()
        try:
            self.context, self.domain = self.open_domain()
            self.events = self.at_close.enter_context(contextlib.closing(Events(self.context)))
            self._try_gpu_memory()
            self.prepare()
        except BaseException:
            self.close()
            raise

    def open_domain(self) -> tuple[Any, Any]:
        """The NIC's ibv_context, and the ibv_pd of all that this device makes."""
        verbs = library.load("verbs")
        context = self._open_context()
        self.after_kernels.callback(verbs.ibv_close_device, context)
        domain = library.made(verbs.ibv_alloc_pd(context), "Allocating a protection domain")
        self.at_close.callback(verbs.ibv_dealloc_pd, domain)
        return context, domain

    @abstractmethod
    def prepare(self) -> None:
        """Makes the driver's own choices, and proves them on a queue."""

    @property
    def needs_flush(self) -> bool:
        """Whether a running kernel may see a CQE or signal before the data that the NIC wrote to GPU memory first."""
        return bool(self.why_flush)

    @functools.cached_property
    def why_flush(self) -> str:
        if self.uses_data_direct:
            return "with Data Direct, the NIC reaches GPU memory and host memory by different links"
        if not self.executor.orders_nic_writes:
            return "CUDA says that this GPU does not order a NIC's writes for a running kernel"
        if self.executor.has_c2c:
            path = topology.path(self.executor.pci_address, self.port.device)
            if path < topology.Path.HOST_BRIDGE or path is topology.Path.UNKNOWN:
                return "the NIC may reach GPU memory by PCIe, while the GPU reads host memory by C2C"
        return ""

    @functools.cached_property
    def thread(self) -> HostThread:
        return self.at_close.enter_context(contextlib.closing(HostThread()))

    def reg_mr(self, memory: Memory, access: Access = "none", *, relaxed: bool = False) -> Mr:
        """Only data may be `relaxed`: never signals, CQEs or anything else that says that data has come."""
        self.executor.share_with_nic(memory)
        rights = mrs.rights_for(memory, access, atomics="atomics" in self.capabilities, relaxed=relaxed)
        return Mr(memory, rights, self._register)

    def export_dmabuf(self, memory: Memory) -> tuple[int, int]:
        return self.executor.export_dmabuf(memory)

    def map_register(self, register: int) -> int:
        """Where kernels find it. Queues share pages, and libmlx5 keeps each until the context closes."""
        offset = register % mmap.PAGESIZE
        page = register - offset
        if page not in self._pages:
            self._pages[page], unmap = self.executor.map_registers(page, mmap.PAGESIZE)
            self.after_kernels.callback(unmap)
        return self._pages[page] + offset

    def close(self) -> None:
        try:
            self.at_close.close()
        finally:
            self.executor.after_kernels(self.after_kernels.close)

    def _register(self, memory: Memory, rights: int) -> tuple[Any, str]:
        return mrs.register(self.domain, memory, rights, self.export_dmabuf)

    def _open_context(self) -> Any:
        if self.wants_devx:
            try:
                context = ports.open_devx_context(self.port.device)
            except Unavailable as error:
                self.why_no_devx = str(error)
            else:
                self.why_no_devx = ""
                return context
        return ports.open_context(self.port.device)

    def _try_gpu_memory(self) -> None:
        if self.executor.own_memory != "gpu":
            return
        memory = self.executor.allocate(mmap.PAGESIZE, "gpu")
        try:
            with contextlib.closing(self.reg_mr(memory, "write")) as mr:
                self.choices["gpu_memory"] = mr.route
                self.capabilities.add("gpu_memory")
        except Unavailable as error:
            self.choices["gpu_memory"] = f"none. {error}"
