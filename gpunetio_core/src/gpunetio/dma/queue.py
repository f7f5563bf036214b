from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from gpunetio.backend import QueueRequest, dma
from gpunetio.handles import queue

if TYPE_CHECKING:
    from gpunetio.dma.device import Device


class Queue(queue.Queue):
    """From `dev.queue`. Kernels take it as `dma::Queue`."""

    _kernel_type = "@dma::Queue"
    _after_deadline = "Look for a slow disk, or a CUDA call of yours that holds up copies, such as a free"
    _driver: dma.Queue

    def __init__(self, device: Device, engine: dma.Engine, depth: int, first_index: int) -> None:
        self.engine = engine
        super().__init__(device, device._ports[0], depth, first_index)

    def _start(self, request: QueueRequest, undo: contextlib.ExitStack) -> None:
        self._driver = undo.enter_context(contextlib.closing(self._port.driver.queue(request, self.engine)))
        self.depth = self._driver.depth

    def _restart(self) -> None:
        self._driver.reset()

    def _family_state(self) -> bytes:
        return self._driver.state()
