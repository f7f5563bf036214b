"""The kinds of work that the core has an interface for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    name: str
    capabilities: tuple[str, ...]


FAMILIES = {
    "rdma": Family(
        "rdma",
        (
            "get",
            "atomics",
            "send",
            "network",
            "gpu_memory",
            "gpu_doorbell",
            "timed_send",
            "hw_timestamps",
            "fault_injection",
            "seeded_indices",
        ),
    ),
    "eth": Family(
        "eth", ("network", "gpu_memory", "gpu_doorbell", "timed_send", "hw_timestamps", "seeded_indices", "filter_sets")
    ),
    "dma": Family("dma", ("files", "gpu_memory", "seeded_indices")),
}
