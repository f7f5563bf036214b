"""The mlx5 and proxy drivers' candidates. Listing them opens no NIC: the core tries the best first."""

from collections.abc import Iterator

from gpunetio.backend import Candidate, Request, Tier
from gpunetio_verbs_open import sysfs, topology
from gpunetio_verbs_open.mlx5.device import Mlx5Device
from gpunetio_verbs_open.proxy.device import ProxyDevice
from gpunetio_verbs_open.verbs import ports
from gpunetio_verbs_open.verbs.device import RcDevice

DRIVERS: dict[str, tuple[Tier, type[RcDevice]]] = {
    "mlx5": (Tier.DIRECT, Mlx5Device),
    "proxy": (Tier.PROXY, ProxyDevice),
}


def nic_candidates(request: Request) -> Iterator[Candidate]:
    names, not_proxy = sysfs.rdma_devices(), request.config.why_only_mlx5()
    for driver, (tier, _) in DRIVERS.items():
        if not names:
            remedy = "If there is one, load its kernel driver; a container needs /dev/infiniband too."
            yield Candidate(driver, tier, reason="Linux shows no RDMA device", remedy=remedy)
        for name in names:
            if driver == "proxy" and not_proxy:
                blank = Candidate(driver, tier, reason=not_proxy, remedy="Set it to 'auto'.")
            else:  # another vendor's NIC is no mlx5 gone unused; it warns as a proxy, if that fails too
                could_serve = driver == "proxy" or (sysfs.is_mlx5(name) and request.config.atomics != "never")
                blank = Candidate(driver, tier, hardware_present=could_serve)
            yield from topology.on_ports(blank, name)


def open_nic(candidate: Candidate, request: Request) -> RcDevice:
    name, number = candidate.data
    return DRIVERS[candidate.driver][1](ports.ports_of(name)[number - 1], request.config, request.executor)
