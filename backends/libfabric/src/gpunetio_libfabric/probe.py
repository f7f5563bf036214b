"""One candidate for each provider and interface."""

from collections.abc import Iterator
from pathlib import Path

from gpunetio import Unavailable
from gpunetio.backend import Candidate, NicLink, PciPath, Request, Tier
from gpunetio_libfabric import library
from gpunetio_libfabric.config import Config
from gpunetio_libfabric.library import Port

AUTOMATIC = ("efa", "cxi", "tcp")  # any other provider must be named
NICS = frozenset({"efa", "cxi", "verbs", "opx", "psm2", "gni"})  # psm3 may run on sockets
SHARED_MEMORY = frozenset({"shm", "sm2"})  # shm, in 1.17, crashed the conformance suite while queues closed
CAPABILITIES = frozenset({"get", "atomics", "send", "seeded_indices"})


def candidates(request: Request) -> Iterator[Candidate]:
    config: Config = request.config
    providers = AUTOMATIC if config.driver == "auto" else (config.driver,)
    try:
        library.load(config.library)
    except Unavailable as error:
        yield Candidate(providers[-1], Tier.HOST_ONLY, reason=str(error), remedy=library.INSTALL)
        return
    for provider in providers:
        yield from _of_provider(provider, config, request.nic or config.interface)


def _of_provider(provider: str, config: Config, interface: str | None) -> Iterator[Candidate]:
    absent = Candidate(provider, Tier.PROXY if provider in NICS else Tier.HOST_ONLY)
    if provider in SHARED_MEMORY:
        yield absent.unavailable(
            "libfabric's shared-memory providers are not supported",
            "Within one host, use the backend verbs_open or dma, or the driver tcp.",
        )
        return
    if not (ports := library.ports(provider, config)):
        needs = "reliable messages and delivery-complete writes" + " to GPU memory" * config.hmem
        remedy = f"See what `fi_info -p {provider}` lists" + ", or turn hmem off" * config.hmem + "."
        yield absent.unavailable(f"libfabric has no port of this provider with {needs}", remedy)
        return
    wanted = [port for port in ports if interface in (None, port.domain) and config.address in (None, port.ip)]
    if not wanted:
        asked = " with the address ".join(f"'{name}'" for name in (interface, config.address) if name)
        known = ", ".join(dict.fromkeys(f"{port.domain} ({port.ip})" if port.ip else port.domain for port in ports))
        yield absent.unavailable(f"it has no port {asked}", f"Name one that is up and has an address: {known}.")
        return
    best: dict[str, Port] = {}
    for port in sorted(wanted, key=lambda port: (port.ip.version, port.ip.is_link_local) if port.ip else (0, False)):
        best.setdefault(port.domain, port)
    for port in best.values():
        yield _candidate(provider, port, named=bool(interface or config.address))


def _candidate(provider: str, port: Port, named: bool) -> Candidate:
    # Soft-RoCE and siw are verbs devices with no bus behind them.
    is_nic = provider in NICS and "virtual" not in Path("/sys/class/infiniband", port.domain).resolve().parts
    stays_here = bool(port.ip and port.ip.is_loopback)
    candidate = Candidate(
        provider,
        Tier.HOST_ONLY if stays_here else Tier.PROXY,
        capabilities=CAPABILITIES if stays_here else CAPABILITIES | {"network"},
        nic=port.domain,
        distance=PciPath.UNKNOWN + 1,  # behind every NIC, whose link gives its own
        link=NicLink.of(port.domain.removesuffix("-rdm")) if is_nic else None,  # efa adds that to its device's name
        hardware_present=is_nic,
        software=not is_nic,
        data=port,
    )
    if stays_here or is_nic or named:
        return candidate
    return candidate.unavailable(
        "it would listen on the network, which it does only where it is told to",
        f"Set backends.libfabric.interface to '{port.domain}', if you trust that network.",
    )
