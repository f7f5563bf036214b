"""A backend that a device has opened."""

from dataclasses import dataclass
from typing import Any

from gpunetio._core.checks import whole_number
from gpunetio._errors import Unavailable, UsageError
from gpunetio.backend import Candidate, DeviceCode


@dataclass(frozen=True)
class OpenBackend:
    """One opened backend of a device."""

    candidate: Candidate
    driver: Any  # the family's kind of BaseDevice
    code: DeviceCode
    tag: int
    slot: int
    nic_index: int = 0  # among the NICs on which the device has opened this backend

    @property
    def protocol(self) -> str:
        """Empty in a family whose devices have no peers. A further NIC's ends in its index, so that it has a route of
        its own in descriptors, and meets only the peer's NIC of that index."""
        protocol = str(getattr(self.driver, "protocol", ""))
        return f"{protocol}.nic{self.nic_index}" if self.nic_index else protocol

    def check_ring(self, depth: int | None, default_depth: int, first_index: int, last_start: int) -> tuple[int, int]:
        """A new queue's depth and first index, as a user gave them."""
        deepest, label = self.driver.limits["max_depth"], self.candidate.label
        depth = min(default_depth, deepest) if depth is None else whole_number(depth, "depth")
        if not 1 <= depth <= deepest:
            raise UsageError(f"depth must be 1 to {deepest} on {label}, not {depth}.")
        if not 0 <= (first_index := whole_number(first_index, "first_index")) <= last_start:
            raise UsageError(f"first_index must be 0 to 2**{last_start.bit_length() - 1}, not {first_index}.")
        if first_index and "seeded_indices" not in self.candidate.capabilities:
            raise Unavailable(f"{label} cannot seed indices. Open with require=['seeded_indices'].")
        return depth, first_index
