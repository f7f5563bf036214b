"""Probes backends and puts their candidates in order, with a reason for each that will not do."""

import collections
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gpunetio import hooks
from gpunetio._config import Settings
from gpunetio._core.families import FAMILIES
from gpunetio._core.selection import opening, registry
from gpunetio._errors import ConfigError, Error
from gpunetio._runtime.executor import Executor
from gpunetio.backend import Backend, Candidate, NicLink, NicRanking, Request, Section, Tier, rank_nics


def check_names(family: str, settings: Settings) -> None:
    """Finds misspelt names. Backends are imported only for a capability that the family does not have."""
    installed, section = registry.names(), settings.family(family)
    if section.backend != ("auto",):
        listed = installed if len(section.backend) > 1 else [*installed, "auto"]
        settings.check_names((family, "backend"), section.backend, listed, "installed backend")
    settings.check_names((family, "also"), settings.also(family), installed, "installed backend")
    capabilities = set(FAMILIES[family].capabilities)
    if not capabilities.issuperset(section.require):
        capabilities.update(*(backend.own_capabilities for backend in registry.load()[0].values()))
    settings.check_names((family, "require"), section.require, capabilities, "capability")
    for name in settings.config.backends:
        settings.check_names(("backends", name), [name], installed, "installed backend")


def network_remedy() -> str:
    """For an error about reaching other hosts."""
    settings = 'rdma.backend = "libfabric" and backends.libfabric.interface on each host'
    if "libfabric" in registry.names():
        return f"To reach other hosts with no RDMA NIC, set {settings}. `gpunetio info` lists the interfaces."
    return (
        "To reach other hosts with no RDMA NIC, install the package gpunetio-libfabric, which runs over TCP and is on "
        "no index: run `sudo apt install libfabric-dev g++`, and `pip install ./backends/libfabric` at the top of "
        f"gpunetio's checkout. Then set {settings}."
    )


@dataclass(frozen=True)
class Ranking:
    candidates: list[Candidate]  # in the order to try
    backends: dict[str, Backend]  # those that were probed, by name
    requests: dict[str, Request]
    constraints: "Constraints"
    nics: Mapping[tuple[str, str], NicRanking]  # by backend and driver
    needs_network: bool  # for rdma queues

    def shown(self) -> tuple[Candidate, ...]:
        """Users get these, and may pickle them. A probe's own data stays with the backend."""
        return tuple(replace(candidate, data=None) for candidate in self.candidates)


def rank_candidates(
    family: str,
    settings: Settings,
    executor: Executor,
    names: Sequence[str] | None,
    *,
    nic: str | None = None,
    extra: bool = False,
    try_all: bool = False,
) -> Ranking:
    """`names` is None for every installed backend. `nic` stands in for the first that the config names. Neither that
    nor `require` binds an `extra` backend, from also=. `try_all` leaves none untried that the config allows."""
    section, tables = settings.family(family), settings.config.backends
    nic = nic or getattr(section, "nic", ("auto",))[0]
    nic = None if extra or nic in ("auto", "several") else nic
    places = section.model_dump(include={"source", "sink"})

    loaded, failures = registry.load(None if names is None else {*names, *tables})
    failures = {name: message for name, message in failures.items() if names is None or name in names}
    found = [
        _absent(name, f"it did not load: {message}", "Reinstall or uninstall its package.")
        for name, message in failures.items()
    ]
    # A backend that did not load has no model to ask, but a driver that the user named must still never fall back.
    written = {name: str(tables.get(name, {}).get("driver", "auto")).lower() for name in failures}
    drivers = {name: driver for name, driver in written.items() if driver != "auto"}
    configs, unconfigured = _validate_configs(family, settings, loaded, by_name=names is not None)
    found += unconfigured

    backends, requests = {}, {}
    for name in configs if names is None else filter(names.__contains__, configs):
        if family in loaded[name].families:
            backends[name] = loaded[name]
            requests[name] = Request(
                family=family, executor=executor, config=configs[name], nic=nic, configs=configs, **places
            )
            driver, probed = _probe(name, loaded[name], requests[name])
            drivers |= {name: driver} if driver else {}
            found += probed
        elif names is not None:
            found.append(_absent(name, f"it does not serve the {family} family", "Name another backend."))

    nics = _rank_links(executor.pci_address, found)

    def order(one: Candidate) -> tuple[int, ...]:
        priority = backends[one.backend].priority if one.backend in backends else 0
        listed = names.index(one.backend) if names else 0
        among_equals = nics[one.backend, one.driver].order.index(one.link) if one.link else 0
        return listed, not one.driver, list(Tier).index(one.tier), -priority, one.distance, among_equals

    # A backend from also= is opened by name anyway, so its driver does not bind the main choice.
    exclusive = [name for name in drivers if names is None and name not in settings.also(family)]
    constraints = Constraints(drivers, exclusive, nic, frozenset(() if extra else section.require))
    found = sorted(map(constraints.apply, found), key=order)
    if try_all or hooks.manager().hook.gpunetio_rank_candidates.get_hookimpls():  # an add-on may go by capabilities
        for place, one in enumerate(found):
            if one.available and one.untried:
                found[place] = constraints.apply(opening.tried(backends[one.backend], one, requests[one.backend]))
    needs_network = family == "rdma" and "network" in constraints.required
    return Ranking(_consult_add_ons(family, found), backends, requests, constraints, nics, needs_network)


def _rank_links(gpu: str | None, found: Sequence[Candidate]) -> dict[tuple[str, str], NicRanking]:
    links = collections.defaultdict[tuple[str, str], dict[NicLink, None]](dict)
    for one in found:
        if one.link:
            links[one.backend, one.driver][one.link] = None
    once = functools.cache(rank_nics)  # most drivers have the same NICs
    return {driver: once(gpu, tuple(theirs)) for driver, theirs in links.items()}


def _validate_configs(
    family: str, settings: Settings, loaded: Mapping[str, Backend], *, by_name: bool
) -> tuple[dict[str, Section], list[Candidate]]:
    """Each backend's table, and a stand-in for each that needs one and was not asked for."""
    configs, unconfigured, tables = {}, [], settings.config.backends
    for name, backend in loaded.items():
        asked_for = by_name or name in tables
        if asked_for or family in backend.families:
            try:
                configs[name] = settings.validate(backend.config_model, tables.get(name, {}), ("backends", name))
            except ConfigError as error:
                if asked_for:
                    raise
                unconfigured.append(_absent(name, f"it is not configured ({error})", f"Add a [backends.{name}] table."))
    return configs, unconfigured


def _probe(name: str, backend: Backend, request: Request) -> tuple[str | None, list[Candidate]]:
    """The driver that the config names, if any, and the backend's candidates."""
    driver = None
    try:
        driver = backend.named_driver(request.config)
        found = []
        for one in backend.probe(request):
            distance = one.link.path_from(request.executor.pci_address) if one.link else one.distance
            found.append(replace(one, backend=name, tier=Tier(one.tier), distance=int(distance)))
    except ConfigError:
        raise
    except (Exception, SystemExit) as error:  # whatever a third party's code raises
        found = [_absent(name, f"its probe raised {type(error).__name__}: {error}", "Report this to its authors.")]
    return driver, found or [_absent(name, "its probe found nothing", "")]


@dataclass(frozen=True)
class Constraints:
    """What the config demands of a candidate."""

    drivers: Mapping[str, str]  # by backend, where one is named
    exclusive: Sequence[str]  # if there are any, only these backends may be chosen
    nic: str | None
    required: frozenset[str]

    def apply(self, candidate: Candidate) -> Candidate:
        """Hardware that the config itself rules out causes no warning."""
        if not candidate.driver and not candidate.available:
            return candidate
        unwanted = replace(candidate, hardware_present=False)
        if self.drivers.get(candidate.backend, candidate.driver) != candidate.driver:
            return unwanted.unavailable(f"the config names the driver '{self.drivers[candidate.backend]}'")
        if self.exclusive and candidate.backend not in self.exclusive:
            return unwanted.unavailable(f"the config names a driver of {', '.join(self.exclusive)}")
        if not candidate.available:
            return candidate
        if self.nic and not (candidate.nic and self.nic in (candidate.nic, candidate.nic.partition(":")[0])):
            return unwanted.unavailable(
                f"it is not the NIC named, '{self.nic}'", "Name one that `gpunetio info` lists."
            )
        if not candidate.untried and (missing := sorted(self.required - set(candidate.capabilities))):
            return unwanted.unavailable(f"it lacks the required {', '.join(missing)}", "Require less, or add hardware.")
        return candidate


def _consult_add_ons(family: str, found: list[Candidate]) -> list[Candidate]:
    ranked = list(found)
    try:
        hooks.manager().hook.gpunetio_rank_candidates(family=family, candidates=ranked)
    except (Exception, SystemExit) as error:  # it may be there to veto, so going on without it is not safe
        raise Error(f"An add-on raised {error!r} while ranking candidates. Mend or uninstall it.") from error
    # An add-on can reorder and veto, but can neither invent a candidate nor revive one.
    kept, left = [], list(found)
    for one in ranked:
        alike = [original for original in left if isinstance(one, Candidate) and original.label == one.label]
        if alike:
            original = left.pop(left.index(one if one in alike else alike[0]))
            kept.append(original.unavailable(one.reason, one.remedy) if original.available else original)
    return kept + [one.unavailable("an add-on vetoed it") if one.available else one for one in left]


def _absent(backend: str, reason: str, remedy: str) -> Candidate:
    """Stands for a backend that offered no candidate of its own."""
    return Candidate("", Tier.HOST_ONLY, backend=backend, reason=reason, remedy=remedy)
