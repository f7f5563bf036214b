"""What a report says of one end of a run."""

import os
import platform
from importlib import metadata
from typing import Literal, Self

from pydantic import BaseModel

import gpunetio
from gpunetio_conformance.cards import why_no_card
from gpunetio_conformance.text import printable

Family = Literal["rdma", "eth", "dma", "team"]


class Finding(BaseModel):
    """One line of `gpunetio doctor`."""

    check: str
    level: Literal["ok", "warning", "failure"]
    detail: str
    remedy: str = ""


class Facts(BaseModel):
    host: str = ""
    versions: dict[str, str] = {}
    backend: str
    driver: str
    tier: str
    software: bool = False
    why_no_card: str = "its host did not show that a NIC is behind it"  # empty for a real one
    nic: str | None = None
    protocol: str = ""
    executor: str
    hardware: str  # what runs the kernels
    gpu: int | None = None
    capabilities: list[str] = []
    limits: dict[str, int] = {}
    details: dict[str, str] = {}  # the driver's own, with firmware and topology if it has a NIC
    known_failures: dict[str, str] = {}
    settings: dict[str, str] = {}
    findings: list[Finding] = []

    @property
    def identity(self) -> str:
        """What every worker of a run must open, for the report to be true of all its tests."""
        return f"{self.backend}/{self.driver} on the {self.executor} executor"

    @classmethod
    def of(cls, info: gpunetio.DeviceInfo) -> Self:
        """For a device of this process. `doctor.findings` gives the rest."""
        versions = {"gpunetio": gpunetio.__version__, "python": platform.python_version(), "linux": platform.release()}
        for entry in metadata.entry_points(group="gpunetio.backends", name=info.backend):
            if entry.dist:
                versions.setdefault(entry.dist.name, entry.dist.version)
        return cls(
            host=platform.node(),
            versions=versions,
            backend=info.backend,
            driver=printable(info.driver),
            tier=info.tier,
            software=info.software,
            why_no_card=printable(why_no_card(info)),
            nic=info.nic and printable(info.nic),
            protocol=info.protocol,
            executor=info.executor,
            hardware=info.hardware,
            gpu=info.gpu,
            capabilities=sorted(info.capabilities),
            limits=dict(info.limits),
            details={printable(str(name)): printable(str(value)) for name, value in info.details.items()},
            known_failures={printable(str(test)): printable(str(why)) for test, why in info.known_failures.items()},
            settings=settings(),
        )


def settings() -> dict[str, str]:
    return {name: printable(value) for name, value in sorted(os.environ.items()) if name.startswith("GPUNETIO_")}
