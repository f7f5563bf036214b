"""What a run is to test, as its arguments name it."""

from dataclasses import dataclass, field, fields

import gpunetio
from gpunetio_conformance.eth import wires


@dataclass(frozen=True)
class Found:
    info: gpunetio.DeviceInfo
    peer: gpunetio.DeviceInfo | None = None
    lacks: dict[str, str] = field(default_factory=dict)  # the traits that an eth source has not, each in words


@dataclass(frozen=True, kw_only=True)
class Subject:
    family: str
    backend: str | None
    peer_backend: str | None
    source: str | None
    peer: str | None

    def examine(self) -> Found:
        """Opens it once, and raises if it cannot be tested."""
        return self._eth() if self.family == "eth" else self._rdma()

    def _rdma(self) -> Found:
        if self.source or self.peer:
            raise gpunetio.UsageError("--source and --peer belong to the eth family. Add --family eth.")
        return Found(_info(self.backend), _info(self.peer_backend) if self.peer_backend else None)

    def _eth(self) -> Found:
        if self.peer_backend:
            raise gpunetio.UsageError("--peer-backend belongs to the rdma family. In eth, Linux is the far end.")
        with wires.connect(self.source, self.peer, backend=self.backend) as wire:
            lacks = {name: words for name, words in wires.TRAITS.items() if name not in wire.traits}
            return Found(wire.open().info, lacks=lacks)


OPTIONS = tuple(option.name for option in fields(Subject))


def _info(backend: str | None) -> gpunetio.DeviceInfo:
    with gpunetio.open("rdma", backend=backend) as dev:
        return dev.info
