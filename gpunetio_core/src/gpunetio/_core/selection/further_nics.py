"""Opens a device's NICs after the first. All have the first one's driver, and at least its capabilities."""

from collections.abc import Iterator
from dataclasses import replace

from gpunetio._config import Settings
from gpunetio._core.open_backend import OpenBackend
from gpunetio._core.selection.backends import NoCandidate, explain, open_at
from gpunetio._core.selection.ranking import Ranking, rank_candidates
from gpunetio._native import lib
from gpunetio._runtime.executor import Executor
from gpunetio.backend import Candidate


def open_further_nics(
    first: OpenBackend, ranking: Ranking, settings: Settings, executor: Executor
) -> Iterator[OpenBackend]:
    """The caller closes each. The ranking gains what became of them."""
    wanted, taken = settings.config.rdma.nic, [first.candidate.nic]
    if wanted == ("several",):
        others = {*settings.also("rdma"), "dma"} - {first.candidate.backend}  # a team adds that one
        for place in _share_of(first.candidate, ranking):
            if len(taken) + len(others) < lib.GPUNETIO_MAX_BACKENDS and (port := _open(first, ranking, place, taken)):
                yield port
    for name in wanted[1:]:
        named = rank_candidates("rdma", settings, executor, [first.candidate.backend], nic=name)
        alike = [place for place, one in enumerate(named.candidates) if one.driver == first.candidate.driver]
        if not (port := next(filter(None, (_open(first, named, place, taken) for place in alike)), None)):
            found = [named.candidates[place] for place in alike]
            found = [one for one in found if one.nic and name in (one.nic, one.nic.partition(":")[0])] or found
            reasons = "".join(f"\n  {explain(one)}" for one in found)
            raise NoCandidate(
                f"The NIC named '{name}' cannot be opened beside {first.candidate.label}.{reasons}\n"
                "Mend it, or take it out of the setting nic.",
                named.shown(),
            )
        opened = port.candidate
        ranking.candidates[:] = [opened if one.label == opened.label else one for one in ranking.candidates]
        yield port


def missed_nics(opened: list[OpenBackend], ranking: Ranking, settings: Settings) -> list[Candidate]:
    """Those that `several` would have taken, if that left the device with one."""
    if settings.config.rdma.nic != ("several",) or len(opened) > 1:
        return []
    share = (ranking.candidates[place] for place in _share_of(opened[0].candidate, ranking))
    return [one for one in share if not one.available]


def _share_of(first: Candidate, ranking: Ranking) -> list[int]:
    """The places of this GPU's other NICs."""
    share = ranking.nics[first.backend, first.driver].share if first.link else ()
    return [
        place
        for place, one in enumerate(ranking.candidates)
        if (one.backend, one.driver) == (first.backend, first.driver) and one.link in share and one.nic != first.nic
    ]


def _open(first: OpenBackend, ranking: Ranking, place: int, taken: list[str | None]) -> OpenBackend | None:
    if (candidate := ranking.candidates[place]).available and candidate.nic in taken:
        ranking.candidates[place] = candidate.unavailable("the device has it already")
    alike = replace(ranking, constraints=replace(ranking.constraints, required=frozenset(first.candidate.capabilities)))
    if not (port := open_at("rdma", alike, place, len(taken))):
        return None
    taken.append(port.candidate.nic)
    return replace(port, nic_index=port.slot)
