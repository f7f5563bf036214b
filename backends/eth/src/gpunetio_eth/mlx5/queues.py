"""What the driver asks of whoever makes its queues: devx_queues.py, or verbs_queues.py."""

import contextlib
from collections.abc import Callable
from typing import Protocol

from gpunetio.backend import eth
from gpunetio_eth.mlx5.rings import Rings

Matched = Callable[[], int]
"""Counts the packets that a queue's rules have matched, whether or not its ring had room for them."""


class SendQueue(Protocol):
    number: int
    register: int  # its doorbell's address for the CPU

    def may_have_failed(self) -> bool:
        """False only if it is known to work. It makes no CUDA call."""


class Queues(Protocol):
    """Each queue is ready for use, and lasts until `undo` runs. Its events fail the gpunetio_report at `report`, and
    its CQEs' `stamps` are in one of the formats that are offered."""

    offered_stamps: set[str]

    def sending(self, rings: Rings, stamps: str, report: int, undo: contextlib.ExitStack) -> SendQueue: ...

    def receiving(
        self, rings: Rings, stamps: str, report: int, wanted: eth.Filter, undo: contextlib.ExitStack
    ) -> Matched:
        """Its WQEs must be written already. It posts them all."""
