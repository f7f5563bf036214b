"""Opens one candidate, and checks its driver against the contract."""

from dataclasses import replace

from gpunetio import backend as contract
from gpunetio._core.selection import unfinished
from gpunetio._errors import ConfigError, Unavailable
from gpunetio.backend import Backend, BaseDevice, Candidate, Request

# By family: the base class of a driver's device, its required attributes, and its required limits.
_CONTRACTS: dict[str, tuple[type[BaseDevice], tuple[str, ...], tuple[str, ...]]] = {
    "rdma": (contract.Device, ("protocol", "address_model", "descriptor_model"), ("max_depth",)),
    "eth": (contract.eth.Device, (), ("max_depth", "max_mtu")),
    "dma": (contract.dma.Device, (), ("max_depth",)),
}


def attempt(backend: Backend, candidate: Candidate, request: Request) -> tuple[Candidate, BaseDevice | None]:
    """What the candidate turns out to be, and its driver if it opens."""
    try:
        driver = _checked(request.family, backend.open(candidate, request))
    except ConfigError:
        raise
    except (Exception, SystemExit) as error:  # whatever a third party's code raises
        if candidate.untried and isinstance(error, Unavailable):
            reason, _, remedy = str(error).partition(". ")
            return replace(candidate, untried=False).unavailable(reason.rstrip(".") or "it did not open", remedy), None
        cause = str(error) if isinstance(error, Unavailable) else f"{type(error).__name__}: {error}"
        failed = candidate.unavailable(f"it did not open: {cause.rstrip('.')}")
        return replace(failed, untried=False, hardware_present=candidate.hardware_present or bool(candidate.nic)), None
    if candidate.untried:
        candidate = replace(candidate, untried=False, capabilities=candidate.capabilities.union(driver.capabilities))
    return candidate, driver


def tried(backend: Backend, candidate: Candidate, request: Request) -> Candidate:
    """The same, with nothing left open."""
    candidate, driver = attempt(backend, candidate, request)
    if driver:
        driver.close()
    return candidate


def _checked(family: str, driver: object) -> BaseDevice:
    kind, attributes, limits = _CONTRACTS[family]
    if not isinstance(driver, kind):
        name = "gpunetio.backend.Device" if family == "rdma" else f"gpunetio.backend.{family}.Device"
        raise Unavailable(f"its open() returned {driver!r}, which is no {name}")
    missing = [name for name in attributes if not hasattr(driver, name)]
    missing += [f"limits['{name}']" for name in limits if name not in getattr(driver, "limits", ())]
    if missing:
        driver.close()
        raise Unavailable(f"{type(driver).__name__} has no {' and no '.join(missing)}")
    if words := unfinished.in_package_of(type(driver).__module__):
        driver.close()
        raise Unavailable(words)
    return driver
