from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from types import MappingProxyType

from gpunetio.backend import Backend, BaseDevice, Candidate, DeviceCode, Finding, Request, Tier
from gpunetio_dma.config import Config

INCLUDE = Path(__file__).parent / "include"


class Dma(Backend):
    name = "dma"
    contract = 1
    priority = 10
    config_model = Config
    families = MappingProxyType(
        {
            "dma": DeviceCode("gpunetio_dma/dma.cuh", "gpunetio::dma::local::Queue", (INCLUDE,)),
            "rdma": DeviceCode("gpunetio_dma/p2p.cuh", "gpunetio::p2p::Queue", (INCLUDE,)),
        }
    )

    def probe(self, request: Request) -> Iterable[Candidate]:
        memory = {"gpu_memory"} if request.executor.name == "cuda" else set()
        if request.family == "rdma":
            yield Candidate("p2p", Tier.HOST_ONLY, capabilities=frozenset({"get", "atomics", *memory}))
        else:
            yield Candidate("local", Tier.HOST_ONLY, capabilities=frozenset({"files", "seeded_indices", *memory}))

    def open(self, candidate: Candidate, request: Request) -> BaseDevice:
        # Every rdma program probes this backend, and few open it.
        if request.family == "rdma":
            from gpunetio_dma.p2p.device import P2pDevice

            return P2pDevice(request.executor, request.config)
        from gpunetio_dma.local.device import LocalDevice

        return LocalDevice(request.executor, request.config)

    def diagnose(self, request: Request) -> Iterable[Finding]:
        if request.family != "dma":  # the doctor asks once for each family
            return ()
        from gpunetio_dma import doctor

        return doctor.findings(request)
