from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gpunetio._native import ffi

if TYPE_CHECKING:
    from gpunetio.handles.device import Device
    from gpunetio.handles.queue import Queue


class Handle(ABC):
    """Something that a kernel can take as an argument."""

    device: Device
    _kernel_type: str  # as gpunetio/core/signature.cuh spells it

    @property
    @abstractmethod
    def handle(self) -> bytes:
        """The kernel's argument, for launchers of your own. Its layout is private."""

    def _queues(self) -> Sequence[Queue]:
        """Those whose failures a launch with this argument raises."""
        return ()

    def _resources(self) -> object:
        """What must stay allocated while a kernel can see the handle, even if the handle is closed."""
        return None


def pack(struct: str, **fields: Any) -> bytes:
    """A struct of gpunetio/core/abi.h."""
    return bytes(ffi.buffer(ffi.new(f"{struct}*", fields)))


def whole_number(value: Any, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}.")
    return int(value.__index__())
