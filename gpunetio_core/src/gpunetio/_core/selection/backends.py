"""Opens the best candidate that works, and further NICs and backends beside it."""

from collections.abc import Sequence
from dataclasses import replace

from gpunetio._config import Settings
from gpunetio._core.open_backend import OpenBackend
from gpunetio._core.selection.opening import attempt
from gpunetio._core.selection.ranking import Ranking, network_remedy, rank_candidates
from gpunetio._core.selection.registry import backend_tag
from gpunetio._errors import Unavailable
from gpunetio._native import lib
from gpunetio._runtime.executor import Executor
from gpunetio.backend import Candidate


class NoCandidate(Unavailable):
    def __init__(self, message: str, candidates: Sequence[Candidate] = ()) -> None:
        super().__init__(message)
        self.candidates = tuple(candidates)


def open_beside(
    opened: Sequence[OpenBackend], name: str, family: str, settings: Settings, executor: Executor
) -> OpenBackend:
    """One more backend for a device that has these."""
    check_room(len(opened), family, settings)
    added = open_best(family, rank_candidates(family, settings, executor, [name], extra=True), len(opened))
    if any(added.protocol == other.protocol for other in opened):
        added.driver.close()
        raise settings.error((family, "also"), f"adds a second backend that speaks '{added.protocol}'.")
    return added


def check_room(extras: int, family: str, settings: Settings) -> None:
    """`extras` counts further NICs and further backends."""
    most = lib.GPUNETIO_MAX_BACKENDS
    if extras >= most and family == "rdma" and len(settings.config.rdma.nic) > 1:
        raise settings.error(
            (family, "nic"),
            f"names too many. A device has room for {most} NICs and further backends in all, and a team takes one "
            "place for p2p unless it is made with p2p=False.",
        )
    if extras >= most:
        raise settings.error((family, "also"), f"can add at most {most - 1} backends, less one for each further NIC.")


def open_best(family: str, ranking: Ranking, slot: int) -> OpenBackend:
    """The first candidate that opens. The ranking gains the reason for each that was passed over."""
    for place in range(len(ranking.candidates)):
        if opened := open_at(family, ranking, place, slot):
            return opened
    reasons = "".join(f"\n  {explain(candidate)}" for candidate in ranking.candidates)
    if ranking.needs_network:
        reasons += f"\n{network_remedy()}"
    raise NoCandidate(
        f"No {family} device can be opened.{reasons or ' No backend serves it: reinstall gpunetio.'}", ranking.shown()
    )


def open_at(family: str, ranking: Ranking, place: int, slot: int) -> OpenBackend | None:
    candidate = ranking.candidates[place]
    if not candidate.available:
        return None
    backend = ranking.backends[candidate.backend]
    candidate, driver = attempt(backend, candidate, ranking.requests[candidate.backend])
    candidate = ranking.candidates[place] = ranking.constraints.apply(candidate) if driver else candidate
    if driver and candidate.available:
        code, tag = backend.families[family], backend_tag(backend.name)
        return OpenBackend(replace(candidate, data=None), driver, code, tag, slot)
    if driver:
        driver.close()
    return None


def explain(candidate: Candidate) -> str:
    return f"{candidate.label}: {candidate.reason.rstrip('.')}. {candidate.remedy}".rstrip()
