"""verbs_open's part of `gpunetio doctor`.

These checks only warn, but for firmware that can corrupt data. The core's transfer, which follows them, decides
whether the machine is healthy.
"""

import contextlib
from collections.abc import Iterator, Sequence

from gpunetio import Unavailable
from gpunetio.backend import Finding, NicLink, Request, rank_nics
from gpunetio_verbs_open import probe, sysfs
from gpunetio_verbs_open.doctor import firmware, gpudirect, host, network, pcie
from gpunetio_verbs_open.verbs import library, ports
from gpunetio_verbs_open.verbs.device import RcDevice


def findings(request: Request) -> Iterator[Finding]:
    present = sysfs.rdma_devices()
    if not present:
        yield host.no_nic()
        return
    if request.config.driver == "soft":
        yield Finding("cards", "ok", f"Not checked, since the config names the soft driver: {', '.join(present)}.")
        return
    gpu = request.executor.pci_address
    links = [NicLink.of(f"{name}:{number}") for name in present for number in sysfs.port_numbers(name) or [1]]
    order = {link.name: place for place, link in enumerate(rank_nics(gpu, links).order)}
    best_first = dict.fromkeys(port.partition(":")[0] for port in order)
    nics = [name for name in best_first if (request.nic or name).partition(":")[0] == name]
    if not nics:
        yield Finding("cards", "warning", f"None is named '{request.nic}'.", f"Name one of {', '.join(present)}.")
        return

    yield host.libraries(nics)
    yield from host.permissions(nics)
    yield host.locked_memory()
    found: list[ports.Port] = []
    with contextlib.suppress(Unavailable):  # said above
        library.load("verbs")
        for nic in nics:
            try:
                found += [port for port in ports.ports_of(nic) if request.nic in (None, nic, port.name)]
            except Unavailable as error:
                yield network.refusal("ports", nic, error)
    yield from network.findings(found, request.config)

    nic = nics[0]
    if device := _open_best(sorted(found, key=lambda port: order.get(port.name, len(order))), request):
        with contextlib.closing(device):
            nic = device.fabric.port.device
            choices = [gpudirect.doorbell(device), gpudirect.memory(device)]
        yield from choices
    yield from firmware.write_ordering(list(filter(sysfs.is_mlx5, nics)), nic)
    if gpu:
        yield from (pcie.paths(gpu, present, nic), pcie.bar1(gpu), pcie.iommu(gpu, nic), pcie.acs(gpu, nic))


def _open_best(best_first: Sequence[ports.Port], request: Request) -> RcDevice | None:
    """The core has said why each that fails is unusable."""
    for driver, (_, opened) in probe.DRIVERS.items():
        if request.config.driver in ("auto", driver) and (driver == "mlx5" or not request.config.why_only_mlx5()):
            for port in best_first:
                with contextlib.suppress(Unavailable):
                    return opened(port, request.config, request.executor)
    return None
