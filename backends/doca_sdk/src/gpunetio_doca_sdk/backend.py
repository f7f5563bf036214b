"""Imports the rest only once an SDK has been found: most machines have none."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

from gpunetio.backend import Backend, Candidate, Device, DeviceCode, Finding, Request, Tier
from gpunetio_doca_sdk.config import OWN_CAPABILITIES, Config
from gpunetio_doca_sdk.sdk.errors import NoSdk
from gpunetio_doca_sdk.sdk.locate import locate
from gpunetio_verbs_open.mlx5 import INCLUDE as MLX5_INCLUDE
from gpunetio_verbs_open.mlx5 import NicConfig, announce

INCLUDE = Path(__file__).parent / "include"


def _inheriting(request: Request) -> Request:
    """What verbs_open was told of the fabric is still true once the SDK is installed."""
    if (theirs := request.configs.get("verbs_open")) is None:
        return request
    keys = (theirs.model_fields_set - request.config.model_fields_set) & NicConfig.model_fields.keys()
    return replace(request, config=request.config.model_copy(update={key: getattr(theirs, key) for key in keys}))


def _only_verbs_open(request: Request) -> str:
    """The setting that the SDK cannot follow, if there is one."""
    if request.config.doorbell == "blueflame":
        return "the doorbell 'blueflame'"
    if request.config.atomics == "never":
        return "atomics = 'never'"
    queues = getattr(request.configs.get("verbs_open"), "queues", "auto")
    return "" if queues == "auto" else f"queues = '{queues}'"


class DocaSdk(Backend):
    name = "doca_sdk"
    contract = 1
    priority = 30
    config_model = Config
    own_capabilities = OWN_CAPABILITIES
    families = MappingProxyType(
        {"rdma": DeviceCode("gpunetio_doca_sdk/rdma.cuh", "gpunetio::doca_sdk::Queue", (INCLUDE, MLX5_INCLUDE))}
    )

    def probe(self, request: Request) -> Iterable[Candidate]:
        blank = Candidate("mlx5", Tier.DIRECT)
        try:
            place = locate(request.config.path)
        except NoSdk as error:
            return [blank.unavailable(error.reason, error.remedy)]
        request = _inheriting(request)
        if setting := _only_verbs_open(request):
            return [blank.unavailable(f"the config names {setting}, which only verbs_open has")]
        from gpunetio_doca_sdk import probe

        return probe.candidates(blank, place, request)

    def open(self, candidate: Candidate, request: Request) -> Device:
        from gpunetio_doca_sdk import probe

        return announce(probe.open_nic(candidate, _inheriting(request)), candidate)

    def diagnose(self, request: Request) -> Iterable[Finding]:
        from gpunetio_doca_sdk import doctor

        return doctor.findings(request)
