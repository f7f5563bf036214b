from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Literal

from gpunetio.backend import Backend, Candidate, Device, DeviceCode, Request, Section, Tier
from gpunetio_verbs_open import sysfs
from gpunetio_verbs_open.soft.device import SoftDevice

if TYPE_CHECKING:
    from gpunetio.bench import Benchmark

INCLUDE = Path(__file__).parent / "include"


class Config(Section):
    driver: Literal["auto", "mlx5", "proxy", "soft"] = "auto"
    doorbell: Literal["auto", "regular", "blueflame", "cpu"] = "auto"


class VerbsOpen(Backend):
    name = "verbs_open"
    contract = 1
    priority = 20
    config_model = Config
    families = MappingProxyType(
        {"rdma": DeviceCode("gpunetio_verbs_open/rdma.cuh", "gpunetio::verbs_open::Queue", (INCLUDE,))}
    )

    def probe(self, request: Request) -> Iterable[Candidate]:
        cards = sysfs.rdma_devices()
        for driver, tier in (("mlx5", Tier.DIRECT), ("proxy", Tier.PROXY)):
            found = f"it cannot use {', '.join(cards)}" if cards else "no RDMA card was found either"
            yield Candidate(
                driver,
                tier,
                reason=f"this version of gpunetio has no {driver} driver, and {found}",
                remedy="Use the soft driver, which joins queues on this host.",
                hardware_present=bool(cards),
            )
        soft = Candidate("soft", Tier.HOST_ONLY, capabilities=SoftDevice.CAPABILITIES)
        if request.config.doorbell not in ("auto", "cpu"):
            reason = f"the config names the doorbell '{request.config.doorbell}', which only a card has"
            soft = soft.unavailable(reason, "Set doorbell to 'auto'.")
        yield soft

    def open(self, candidate: Candidate, request: Request) -> Device:
        return SoftDevice(request.executor)

    def benchmarks(self) -> Iterable[Benchmark]:
        from gpunetio_verbs_open.bench.posting import POSTING

        return [POSTING]
