"""gpunetio doctor."""

import argparse
import functools
import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import gpunetio
from gpunetio import hooks
from gpunetio._config import Settings
from gpunetio._core.families import FAMILIES
from gpunetio._core.selection import registry
from gpunetio._core.selection.backends import explain
from gpunetio._core.selection.ranking import check_names, network_remedy, rank_candidates
from gpunetio._open import open_family
from gpunetio._runtime import choice
from gpunetio.backend import Candidate, Executor, Finding
from gpunetio.cli import _setup, output
from gpunetio.cli._transfer import Carrier

TRANSFER_BYTES = 1 << 20  # many packets, at any MTU
LONGEST_WAIT = 5.0  # seconds


def add_command(commands: output.Commands) -> None:
    about = "check this machine, then prove the path with a kernel-posted transfer"
    parser = commands.add_parser("doctor", help=about, description=about)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    settings = Settings()
    for family in FAMILIES:
        check_names(family, settings)
    findings = [
        *_guarded("machine", lambda: _machine(settings)),
        *_connections(),
        *_configured(settings),
        *_add_ons(),
        *_guarded("transfer", lambda: [_transfer(min(settings.config.timeout, LONGEST_WAIT))]),
    ]
    healthy = all(finding.level != "failure" for finding in findings)
    if arguments.json:
        verdict = {"healthy": healthy, "findings": [asdict(finding) for finding in findings]}
        output.print_json(_setup.as_json(settings) | verdict)
    else:
        print(_setup.heading(settings), end="\n\n")
        rows = [(one.level, one.check, f"{one.detail} {one.remedy}") for one in findings]
        output.print_table(("Result", "Check", "Finding"), rows)
    return 0 if healthy else 1


def _guarded(check: str, find: Callable[[], Iterable[Finding]]) -> Iterator[Finding]:
    """A check that raises is a failed one, and the rest still run."""
    try:
        for found in find():
            if not isinstance(found, Finding):
                raise TypeError(f"{found!r} is no gpunetio.backend.Finding")
            yield found
    except gpunetio.ConfigError:
        raise
    except gpunetio.Error as error:
        yield Finding(check, "failure", str(error), "`gpunetio info` lists the alternatives.")
    except (Exception, SystemExit) as error:  # whatever a third party's code raises
        yield Finding(check, "failure", f"It raised {error!r}.", "Report this to the authors of the plugin.")


def _add_ons() -> Iterator[Finding]:
    """One at a time, so that one which raises is named and hides no other's findings."""
    for add_on in hooks.manager().hook.gpunetio_doctor_checks.get_hookimpls():
        yield from _guarded(f"add-on {add_on.plugin_name}", functools.partial(_findings_of, add_on.function))


def _findings_of(check: Callable[[], Any]) -> Iterable[Finding]:
    return check() or ()


def _machine(settings: Settings) -> Iterator[Finding]:
    executor, reason = choice.choose(settings)
    if reason:
        yield Finding("executor", "warning", f"Kernels run on the CPU ({executor.hardware}).", reason)
    else:
        yield Finding("executor", "ok", f"{executor.name} ({executor.hardware}).")
    said = set()  # a backend that did not load is out in every family
    for family in FAMILIES:
        ranking = rank_candidates(family, settings, executor, None, try_all=True)
        for one in ranking.candidates:
            if not one.available and (one.hardware_present or not one.driver) and (one.label, one.reason) not in said:
                said.add((one.label, one.reason))
                yield Finding(one.label, "warning", f"Unusable: {one.reason}.", one.remedy)
        for name, backend in ranking.backends.items():
            first = ranking.requests[name]
            further = [replace(first, nic=nic) for nic in getattr(settings.family(family), "nic", ())[1:]]
            each = (_guarded(name, functools.partial(backend.diagnose, request)) for request in (first, *further))
            yield from dict.fromkeys(itertools.chain(*each))
        if family == "rdma" and not any(one.available and "network" in one.capabilities for one in ranking.candidates):
            yield Finding("network", "ok", "No usable rdma driver reaches other hosts.", network_remedy())


def _connections() -> Iterator[Finding]:
    if os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "").strip() == "1":
        yield Finding(
            "CUDA connections",
            "warning",
            "CUDA_DEVICE_MAX_CONNECTIONS is 1, so work on any stream can queue behind a kernel that waits.",
            "Unset it, unless no kernel of yours waits for other work on its own GPU.",
        )


def _configured(settings: Settings) -> Iterator[Finding]:
    """Whatever the config asks for must work, even where an automatic choice would go on without it."""
    try:
        with warnings.catch_warnings(action="ignore", category=gpunetio.FallbackWarning):
            executor, _ = choice.choose(settings)
    except gpunetio.Unavailable:
        return  # the check of the machine has failed for it
    for family in FAMILIES:
        if family != "rdma":  # the transfer opens that one
            yield from _guarded(family, functools.partial(_family, family, settings, executor))
    for name, table in settings.config.backends.items():
        if table:
            check = f"[backends.{name}]"
            yield from _guarded(check, functools.partial(_backend, check, name, settings, executor))


def _family(family: str, settings: Settings, executor: Executor) -> Iterator[Finding]:
    section = settings.family(family)
    if settings.can_open(family):
        with open_family(family, settings) as device:
            if section.model_fields_set:
                yield Finding(family, "ok", f"A device opens on {output.backend_line(device.info)}.")
    elif section.model_fields_set:
        names = None if section.backend == ("auto",) else section.backend
        yield from _none_usable(family, rank_candidates(family, settings, executor, names, try_all=True).candidates)


def _backend(check: str, name: str, settings: Settings, executor: Executor) -> Iterator[Finding]:
    loaded, _ = registry.load([name])
    families = loaded[name].families if loaded else ["rdma"]  # in any family, the reason is that it did not load
    rankings = (rank_candidates(family, settings, executor, [name], extra=True, try_all=True) for family in families)
    yield from _none_usable(check, [one for ranking in rankings for one in ranking.candidates])


def _none_usable(check: str, candidates: Sequence[Candidate]) -> Iterator[Finding]:
    if not any(one.available for one in candidates):
        reasons = " ".join(dict.fromkeys(map(explain, candidates)))
        yield Finding(check, "failure", f"What is configured cannot work. {reasons}", "Or change the config.")


def _transfer(timeout: float) -> Finding:
    with gpunetio.open("rdma", timeout=timeout) as device:
        carrier = Carrier(device, TRANSFER_BYTES)
        path = output.backend_line(device.info)
        remedy = "Try the next driver that `gpunetio info` lists: a proxy asks least of a card."
        try:
            carrier.carry(os.urandom(TRANSFER_BYTES))
        except gpunetio.QueueError as error:
            return Finding("transfer", "failure", str(error), remedy)
    if not carrier.intact:
        return Finding("transfer", "failure", f"The bytes arrived damaged through {path}.", remedy)
    return Finding("transfer", "ok", f"A kernel put {TRANSFER_BYTES:,} bytes intact through {path}.")
