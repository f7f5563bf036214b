"""What a run is to test, as its arguments name it."""

from dataclasses import dataclass, field

import gpunetio
from gpunetio_conformance.eth import wires
from gpunetio_conformance.ranks.host import make_room_for_streams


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
        return {"rdma": self._rdma, "eth": self._eth, "dma": self._dma, "team": self._team}[self.family]()

    def _rdma(self) -> Found:
        self._refuse_a_wire()
        return Found(_info(self.backend), _info(self.peer_backend) if self.peer_backend else None)

    def _eth(self) -> Found:
        if self.peer_backend:
            raise gpunetio.UsageError("--peer-backend belongs to the rdma family. In eth, Linux is the far end.")
        with wires.connect(self.source, self.peer, backend=self.backend) as wire:
            lacks = {name: words for name, words in wires.TRAITS.items() if name not in wire.traits}
            return Found(wire.open().info, lacks=lacks)

    def _dma(self) -> Found:
        self._refuse_a_wire()
        if self.peer_backend:
            raise gpunetio.UsageError("--peer-backend belongs to the rdma family. A dma queue has no far end.")
        with gpunetio.open("dma", backend=self.backend) as dev:
            return Found(dev.info)

    def _team(self) -> Found:
        self._refuse_a_wire()
        if self.peer_backend:
            raise gpunetio.UsageError(
                "--peer-backend belongs to the rdma family. To mix backends in a team, run between two hosts."
            )
        make_room_for_streams()
        return Found(_info(self.backend))

    def _refuse_a_wire(self) -> None:
        if self.source or self.peer:
            raise gpunetio.UsageError("--source and --peer belong to the eth family. Add --family eth.")


def _info(backend: str | None) -> gpunetio.DeviceInfo:
    with gpunetio.open("rdma", backend=backend) as dev:
        return dev.info
