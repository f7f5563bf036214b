"""Opens the best candidate that works, and checks its driver against the contract."""

from collections.abc import Sequence
from dataclasses import replace

from gpunetio import backend as contract
from gpunetio._config import Settings
from gpunetio._core.open_backend import OpenBackend
from gpunetio._core.selection import unfinished
from gpunetio._core.selection.ranking import Ranking, network_remedy, rank_candidates
from gpunetio._core.selection.registry import backend_tag
from gpunetio._errors import ConfigError, Unavailable
from gpunetio._native import lib
from gpunetio._runtime.executor import Executor
from gpunetio.backend import BaseDevice, Candidate

# By family: the base class of a driver's device, its required attributes, and its required limits.
_CONTRACTS: dict[str, tuple[type[BaseDevice], tuple[str, ...], tuple[str, ...]]] = {
    "rdma": (contract.Device, ("protocol", "address_model", "descriptor_model"), ("max_depth",)),
    "eth": (contract.eth.Device, (), ("max_depth", "max_mtu")),
    "dma": (contract.dma.Device, (), ("max_depth",)),
}


class NoCandidate(Unavailable):
    def __init__(self, message: str, candidates: Sequence[Candidate] = ()) -> None:
        super().__init__(message)
        self.candidates = tuple(candidates)


def open_beside(
    opened: Sequence[OpenBackend], name: str, family: str, settings: Settings, executor: Executor
) -> OpenBackend:
    """One more backend for a device that has these."""
    check_room(len(opened), family, settings)
    added, _ = open_best(family, rank_candidates(family, settings, executor, [name], extra=True), len(opened))
    if any(added.protocol == other.protocol for other in opened):
        added.driver.close()
        raise settings.error((family, "also"), f"adds a second backend that speaks '{added.protocol}'.")
    return added


def check_room(extras: int, family: str, settings: Settings) -> None:
    if extras >= lib.GPUNETIO_MAX_BACKENDS:
        raise settings.error((family, "also"), f"can add at most {lib.GPUNETIO_MAX_BACKENDS - 1} backends.")


def open_best(family: str, ranking: Ranking, slot: int) -> tuple[OpenBackend, list[Candidate]]:
    """The first candidate that opens, and all of them with the reason for each that was passed over."""
    # Users get these, and may pickle them. A probe's own data stays with the backend.
    candidates = [replace(candidate, data=None) for candidate in ranking.candidates]
    for place, candidate in enumerate(ranking.candidates):
        if not candidate.available:
            continue
        backend = ranking.backends[candidate.backend]
        try:
            driver = _checked(family, backend.open(candidate, ranking.requests[candidate.backend]))
        except ConfigError:
            raise
        except (Exception, SystemExit) as error:  # whatever a third party's code raises
            cause = str(error) if isinstance(error, Unavailable) else f"{type(error).__name__}: {error}"
            failed = candidates[place].unavailable(f"it did not open: {cause.rstrip('.')}")
            candidates[place] = replace(failed, hardware_present=candidate.hardware_present or bool(candidate.nic))
        else:
            code, tag = backend.families[family], backend_tag(backend.name)
            return OpenBackend(candidates[place], driver, code, tag, slot), candidates
    reasons = "".join(f"\n  {explain(candidate)}" for candidate in candidates)
    if ranking.needs_network:
        reasons += f"\n{network_remedy()}"
    raise NoCandidate(
        f"No {family} device can be opened.{reasons or ' No backend serves it: reinstall gpunetio.'}", candidates
    )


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


def explain(candidate: Candidate) -> str:
    return f"{candidate.label}: {candidate.reason.rstrip('.')}. {candidate.remedy}".rstrip()
