"""The candidates of a machine that has the SDK. Listing them opens no NIC: the core tries the best first."""

from collections.abc import Iterator
from dataclasses import replace

from gpunetio import Unavailable
from gpunetio.backend import Candidate, Request
from gpunetio_doca_sdk.device import SdkDevice
from gpunetio_doca_sdk.sdk import loader
from gpunetio_doca_sdk.sdk.errors import Refusal
from gpunetio_doca_sdk.sdk.locate import Place
from gpunetio_verbs_open.mlx5 import ports, ruled_out, sysfs, topology


def candidates(blank: Candidate, place: Place, request: Request) -> Iterator[Candidate]:
    """An SDK that is there and goes unused always warns, as hardware does."""
    try:
        sdk = loader.load(place)
        if not (names := list(filter(sysfs.is_mlx5, sysfs.rdma_devices()))):
            raise Refusal(
                f"DOCA SDK {sdk.version} is in {sdk.file.parent}, but Linux shows no ConnectX or BlueField",
                "If there is one, load mlx5_ib; a container needs /dev/infiniband too.",
            )
    except Unavailable as error:
        yield _out(blank, error)
        return
    for name in names:
        for one in topology.on_ports(replace(blank, hardware_present=True), name):
            yield replace(one, data=(place, *one.data))


def open_nic(candidate: Candidate, request: Request) -> SdkDevice:
    place, name, number = candidate.data  # not the loaded SDK: candidates travel in errors, which must pickle
    return SdkDevice(loader.load(place), ports.ports_of(name)[number - 1], request.config, request.executor)


def _out(candidate: Candidate, error: Unavailable) -> Candidate:
    if isinstance(error, Refusal):
        return replace(candidate.unavailable(error.reason, error.remedy), hardware_present=True)
    return ruled_out(candidate, error, hardware_present=True)
