"""An open port, as both the mlx5 and the proxy driver have it."""

import contextlib
import functools
from abc import abstractmethod
from typing import Any

from gpunetio import Unavailable
from gpunetio.backend import Access, Device, Executor, HostThread, Memory, Route
from gpunetio_verbs_open._native import lib
from gpunetio_verbs_open.config import CardConfig
from gpunetio_verbs_open.verbs import fabric, library, ports, wire
from gpunetio_verbs_open.verbs.events import Events
from gpunetio_verbs_open.verbs.memory import Region

FIRST_ORDERED_GPU = 90  # from sm_90, a running kernel sees a card's writes in the order they were made


class RcDevice(Device):
    protocol = "rc"
    address_model = wire.Address
    descriptor_model = wire.Descriptor
    has_put_value = True
    fallback = ""  # an automatic choice that the user should be warned of

    def __init__(self, port: ports.Port, config: CardConfig, executor: Executor) -> None:
        if not port.has_atomics:
            raise Unavailable("The card has no atomics, which signals need. Enable them in its firmware, if it can.")
        if port.max_message < lib.GPUNETIO_MLX5_MIN_PAYLOAD_LIMIT or port.max_depth < lib.GPUNETIO_MLX5_MIN_DEPTH:
            raise Unavailable("The card's largest message or queue is too small to be of use.")
        self.config = config
        self.executor = executor
        self.fabric = fabric.choose(port, config)
        self.capabilities = {"network", "get", "atomics", "send"}
        self.choices = self.fabric.details()
        self.details = self.choices
        self.limits = {
            "max_depth": min(lib.GPUNETIO_MLX5_MAX_DEPTH, 1 << port.max_depth.bit_length() - 1),
            "max_send_bytes": min(lib.GPUNETIO_MLX5_MAX_ENTRY_PAYLOAD, port.max_message),
        }
        self.unordered_gpu = (executor.architecture or FIRST_ORDERED_GPU) < FIRST_ORDERED_GPU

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
        """The card's ibv_context, and the ibv_pd of all that this device makes."""
        verbs = library.load("verbs")
        context = ports.open_context(self.fabric.port.device)
        self.after_kernels.callback(verbs.ibv_close_device, context)
        domain = library.made(verbs.ibv_alloc_pd(context), "Allocating a protection domain")
        self.at_close.callback(verbs.ibv_dealloc_pd, domain)
        return context, domain

    @abstractmethod
    def prepare(self) -> None:
        """Makes the driver's own choices, and proves them on a queue."""

    @functools.cached_property
    def thread(self) -> HostThread:
        return self.at_close.enter_context(contextlib.closing(HostThread()))

    def register(self, memory: Memory, access: Access) -> Region:
        return Region(self.domain, memory, access, self.export_dmabuf)

    def export_dmabuf(self, memory: Memory) -> tuple[int, int]:
        return self.executor.export_dmabuf(memory)

    def attach(self, descriptor: wire.Descriptor, nbytes: int) -> Route:
        return Route(descriptor.address, descriptor.key)

    def close(self) -> None:
        try:
            self.at_close.close()
        finally:
            self.executor.after_kernels(self.after_kernels.close)

    def _try_gpu_memory(self) -> None:
        if self.executor.own_memory != "gpu":
            return
        memory = self.executor.allocate(4096, "gpu")
        try:
            with contextlib.closing(self.register(memory, "write")) as region:
                self.choices["gpu_memory"] = region.route
                self.capabilities.add("gpu_memory")
        except Unavailable as error:
            self.choices["gpu_memory"] = f"none. {error}"
