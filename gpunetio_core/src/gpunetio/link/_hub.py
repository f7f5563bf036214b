"""What all of a device's links share."""

import contextlib
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from gpunetio import rdma
from gpunetio._core.buffer import Buffer
from gpunetio._core.kernels.compile import compile
from gpunetio._core.kernels.module import Module
from gpunetio._core.pages.layout import Layout, without_gaps
from gpunetio._core.pages.planning import Planner
from gpunetio._errors import Unavailable
from gpunetio._native import ffi, lib
from gpunetio._runtime import arrays
from gpunetio._runtime.lifetimes import CONTROL
from gpunetio.link._scheduler import Scheduler
from gpunetio.rdma._liveness import Monitor

KERNELS = Path(__file__).with_name("kernels.cu")
NEARBY = "dma"  # the backend for peers whose memory can be mapped


class Hub:
    def __init__(self, device: rdma.Device, monitor: Monitor) -> None:
        self.device, self.monitor = device, monitor
        self.planner = Planner(device._executor)
        self.kernels: dict[bool, Module] = {}  # by whether they copy the bytes themselves
        self._compiled_for = 0  # backends
        self.scheduler = Scheduler(device)
        self._registered: weakref.WeakValueDictionary[object, Buffer] = weakref.WeakValueDictionary()
        self._notifier: Any = None

    @classmethod
    def of(cls, device: rdma.Device, *, p2p: bool) -> "Hub":
        if p2p:
            with contextlib.suppress(Unavailable):  # an add-on may have vetoed it
                device.add_backend(NEARBY)
        monitor, hub = Monitor.of(device), device._links
        if not isinstance(hub, cls) or hub.monitor is not monitor:
            hub = device._links = cls(device, monitor)
        hub._load_kernels()
        return hub

    def register(self, name: str, array: Any) -> tuple[Buffer, Layout]:
        """Links that are given the same array share one registration, which closes with the last of them."""
        if isinstance(array, Buffer):
            self.device._check_own(name, array, Buffer, "dev.alloc or dev.register")
            return array, Layout.of(name, array)
        flat, strided = without_gaps(name, array)
        view = arrays.inspect(flat, self.device._executor.stream_of)
        key = view.address, view.shape, view.dtype, view.foreign_type, view.gpu, view.readonly
        if (buffer := self._registered.get(key)) is None or buffer.closed:
            buffer = self._registered[key] = self.device.register(flat)
        return buffer, Layout(*strided, buffer._type_name, buffer._address) if strided else Layout.of(name, buffer)

    @property
    def notifier(self) -> Any:
        with CONTROL:
            if self._notifier is None:
                self.device._check_open()
                if not (notifier := lib.gpunetio_notifier_start()):
                    raise Unavailable(f"The links' thread could not start: {os.strerror(ffi.errno)}. Raise ulimit -u.")
                self.device._scope.add(lambda: lib.gpunetio_notifier_stop(notifier))
                self._notifier = notifier
            return self._notifier

    def _load_kernels(self) -> None:
        """Both kinds now, since no module loads beside a kernel that waits."""
        if self._compiled_for == (count := len(self.device._ports)):
            return

        def build(copies: bool) -> Module:
            return compile(KERNELS, self.device, defines={"KERNELS_COPY": copies})

        with ThreadPoolExecutor() as pool:
            self.kernels = dict(zip((False, True), pool.map(build, (False, True)), strict=True))
        self._compiled_for = count
