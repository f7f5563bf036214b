"""gpunetio.open."""

import contextlib
import logging
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, TypedDict, Unpack, overload

from gpunetio import _diagnostics, dma, eth, rdma
from gpunetio._config import Settings
from gpunetio._core.device import Device
from gpunetio._core.device_state import DeviceInfo
from gpunetio._core.families import FAMILIES
from gpunetio._core.open_backend import OpenBackend
from gpunetio._core.selection.backends import NoCandidate as NoCandidate
from gpunetio._core.selection.backends import check_room, explain, open_beside, open_best
from gpunetio._core.selection.further_nics import missed_nics, open_further_nics
from gpunetio._core.selection.ranking import check_names, rank_candidates
from gpunetio._errors import ConfigError, FallbackWarning, suggest
from gpunetio._runtime import choice
from gpunetio._runtime.lifetimes import CONTROL
from gpunetio.backend import Candidate, PciPath


class Keywords(TypedDict, total=False):
    """Those of every family."""

    backend: str | Sequence[str] | None
    require: str | Sequence[str] | None
    timeout: float | None
    executor: Literal["auto", "cuda", "cpu"] | None
    gpu: int | None
    backends: Mapping[str, Mapping[str, Any]] | None
    seed: int | None
    check: bool | None
    recorder: bool | None
    dump_dir: str | os.PathLike[str] | None


Place = str | os.PathLike[str] | None

LOG = logging.getLogger("gpunetio.device")
_DEVICES: dict[str, type[Device]] = {"rdma": rdma.Device, "eth": eth.Device, "dma": dma.Device}


@overload
def open(
    family: Literal["rdma"],
    *,
    nic: str | Sequence[str] | None = ...,
    also: str | Sequence[str] | None = ...,
    **more: Unpack[Keywords],
) -> rdma.Device: ...


@overload
def open(family: Literal["eth"], *, source: Place = ..., sink: Place = ..., **more: Unpack[Keywords]) -> eth.Device: ...


@overload
def open(family: Literal["dma"], **more: Unpack[Keywords]) -> dma.Device: ...


def open(
    family: str,
    *,
    backend: str | Sequence[str] | None = None,
    require: str | Sequence[str] | None = None,
    timeout: float | None = None,
    executor: Literal["auto", "cuda", "cpu"] | None = None,
    gpu: int | None = None,
    nic: str | Sequence[str] | None = None,
    backends: Mapping[str, Mapping[str, Any]] | None = None,
    also: str | Sequence[str] | None = None,
    seed: int | None = None,
    check: bool | None = None,
    recorder: bool | None = None,
    dump_dir: Place = None,
    source: Place = None,
    sink: Place = None,
) -> Device:
    """Opens the best device of a family. Keywords override the config, which docs/config.md describes.

    Every family takes `backend`, `require`, `timeout`, `executor`, `gpu`, `backends`, `seed`, `check`, `recorder` and
    `dump_dir`. "rdma" also takes `nic` and `also`, and "eth" needs a `source` or a `sink`.
    """
    if family not in FAMILIES:
        raise ConfigError(f"There is no family {family!r}. {suggest(str(family), FAMILIES)}")
    section = {"backend": backend, "require": require, "nic": nic, "also": also, "source": source, "sink": sink}
    keywords = {
        "timeout": timeout,
        "executor": executor,
        "gpu": gpu,
        "seed": seed,
        "backends": backends,
        "check": check,
        "recorder": recorder,
        "dump_dir": dump_dir,
    }
    return open_family(family, Settings(keywords | {family: section}))


def open_family(family: str, settings: Settings, *, try_all: bool = False) -> Device:
    """`try_all` also finds out about the candidates behind the chosen one."""
    if not settings.can_open(family):
        raise ConfigError(
            "The eth family needs a source: a capture file, a URL such as udp://239.1.2.3:4991, or an interface. "
            "Pass source=, or sink= for a capture to write."
        )
    if settings.config.dump_dir and not settings.config.recorder:
        raise settings.error(("dump_dir",), "needs the recorder, which is set to false. Leave one of the two out.")
    check_names(family, settings)
    chosen_executor, executor_reason = choice.choose(settings)
    section = settings.family(family)

    with CONTROL, contextlib.ExitStack() as undo:
        names = None if section.backend == ("auto",) else section.backend
        ranking = rank_candidates(family, settings, chosen_executor, names, try_all=try_all)
        first = open_best(family, ranking, 0)
        undo.callback(first.driver.close)
        ports, missed = [first], []
        extras = [name for name in dict.fromkeys(settings.also(family)) if name != first.candidate.backend]
        check_room(len(getattr(section, "nic", ())[1:]) + len(extras), family, settings)
        if family == "rdma":
            for port in open_further_nics(first, ranking, settings, chosen_executor):
                undo.callback(port.driver.close)
                ports.append(port)
            missed = missed_nics(ports, ranking, settings)
        nics = [port.candidate.nic for port in ports]
        for name in extras:
            ports.append(open_beside(ports, name, family, settings, chosen_executor))
            undo.callback(ports[-1].driver.close)

        info = DeviceInfo(
            family=family,
            backend=first.candidate.backend,
            driver=first.candidate.driver,
            tier=first.candidate.tier,
            software=first.candidate.software,
            nic=first.candidate.nic,
            nics=tuple(filter(None, nics)),
            protocol=first.protocol,
            capabilities=frozenset(first.candidate.capabilities),
            limits=MappingProxyType(dict(first.driver.limits)),
            details=MappingProxyType(first.driver.details),  # a driver may make a choice only when it must
            known_failures=MappingProxyType(dict(first.driver.known_failures)),
            executor=chosen_executor.name,
            executor_reason=executor_reason,
            hardware=chosen_executor.hardware,
            gpu=chosen_executor.gpu,
            candidates=ranking.shown(),
            also=tuple(port.candidate for port in ports[len(nics) :]),
        )
        for words in _cautions(ports, info.candidates, missed):
            warnings.warn(words, FallbackWarning, stacklevel=3)
        device = _DEVICES[family](info, ports, chosen_executor, settings)
        undo.pop_all()
        undo.callback(device.close)
        _diagnostics.observe(device)
        undo.pop_all()
    for one in info.candidates:
        LOG.debug("Candidate %s: %s", one.label, one.reason or "usable")
    LOG.info(
        "Opened %s: %s on %s, %s executor, %s.",
        device._name,
        family,
        first.candidate.label,
        info.executor,
        info.hardware,
    )
    return device


def _cautions(
    ports: Sequence[OpenBackend], candidates: Sequence[Candidate], missed: Sequence[Candidate]
) -> Iterator[str]:
    """What will be slower than it could be."""
    for port in ports:
        name = port.candidate.nic or port.candidate.label
        if port.candidate.link and (path := PciPath(port.candidate.distance)).slow:
            yield f"The path from the GPU to {name} is slow: {path.words}. Use a GPU on that NIC's socket."
        if port.driver.fallback:
            yield f"{name}: {port.driver.fallback}"
    chosen = ports[0].candidate
    if passed_over := [one for one in candidates[: candidates.index(chosen)] if one.hardware_present]:
        reasons = "".join(f"\n  {explain(candidate)}" for candidate in passed_over)
        yield f"Using {chosen.label}, though better hardware is present:{reasons}"
    if reasons := "".join(f"\n  {explain(one)}" for one in missed if one.nic not in {each.nic for each in passed_over}):
        yield f"Using only {chosen.nic}, though the setting nic asks for several:{reasons}"
