"""Doorbell pages."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

SHARED_UARS = 8  # a NIC has few, and each must be mapped into the GPU

Page = TypeVar("Page")


@dataclass(frozen=True)
class Uar:
    id: int
    register: int  # its address for the CPU


class SharedUars(Generic[Page]):
    """Queues take them in turn. They serve doorbells of 8 bytes, which cannot interleave."""

    def __init__(self) -> None:
        self._pages: list[Page] = []
        self._turns = itertools.cycle(range(SHARED_UARS))

    def take(self, allocate: Callable[[], Page]) -> Page:
        if len(self._pages) < SHARED_UARS:
            self._pages.append(allocate())
        return self._pages[next(self._turns)]
