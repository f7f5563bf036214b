"""gpunetio info."""

import argparse
from dataclasses import replace
from typing import Any

import gpunetio
from gpunetio._config import Settings
from gpunetio._core.families import FAMILIES
from gpunetio._core.selection import registry
from gpunetio._core.selection.backends import NoCandidate
from gpunetio._core.selection.ranking import check_names, rank_candidates
from gpunetio._open import open_family
from gpunetio._runtime import choice
from gpunetio.backend import Candidate
from gpunetio.cli import _setup, output


def add_command(commands: output.Commands) -> None:
    about = "list every backend, what it can do or why it is out, and the choice"
    parser = commands.add_parser("info", help=about, description=about)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    settings = Settings()
    found = {family: _look_at(family, settings) for family in FAMILIES}
    if arguments.json:
        output.print_json(_setup.as_json(settings) | {family: _family_as_json(*seen) for family, seen in found.items()})
    else:
        print(_setup.heading(settings))
        for family, (info, candidates) in found.items():
            print()
            _print(family, info, candidates, settings.can_open(family))
    return 0 if all(info or not settings.can_open(family) for family, (info, _) in found.items()) else 1


def _look_at(family: str, settings: Settings) -> tuple[gpunetio.DeviceInfo | None, list[Candidate]]:
    named = settings.family(family).backend
    info = None
    if settings.can_open(family):
        try:
            with open_family(family, settings, try_all=True) as device:
                info, candidates = device.info, list(device.info.candidates)
        except NoCandidate as error:
            candidates = list(error.candidates)
    else:
        check_names(family, settings)
        candidates = rank_candidates(
            family, settings, choice.choose(settings)[0], None if named == ("auto",) else named, try_all=True
        ).candidates
    if named != ("auto",):
        loaded, failures = registry.load()
        serving = [name for name, backend in loaded.items() if family in backend.families]
        if others := [name for name in (*serving, *failures) if name not in named]:
            left_out = rank_candidates(family, settings, choice.choose(settings)[0], others, try_all=True).candidates
            reason = f"the config names {', '.join(named)}"
            candidates += [one.unavailable(reason) if one.available else one for one in left_out]
    return info, candidates


def _family_as_json(info: gpunetio.DeviceInfo | None, candidates: list[Candidate]) -> dict[str, Any]:
    chosen = info and vars(info) | {
        "capabilities": sorted(info.capabilities),
        "limits": dict(info.limits),
        "details": dict(info.details),
        "known_failures": dict(info.known_failures),
        "also": [_as_json(candidate) for candidate in info.also],
    }
    if chosen:
        del chosen["candidates"]
    return {"chosen": chosen, "candidates": [_as_json(one) for one in candidates]}


def _as_json(candidate: Candidate) -> dict[str, Any]:
    fields = {
        key: getattr(candidate, key) for key in ("backend", "driver", "tier", "nic", "available", "reason", "remedy")
    }
    return fields | {"capabilities": sorted(candidate.capabilities)}


def _print(family: str, info: gpunetio.DeviceInfo | None, candidates: list[Candidate], tried: bool) -> None:
    if info:
        lines = [(family, output.backend_line(info)), ("executor", output.executor_line(info))]
        if info.executor_reason:
            lines.append(("not cuda", info.executor_reason))
        lines += [(key, f"{value:,}") for key, value in info.limits.items()]
        output.print_table(("", ""), [*lines, *info.details.items()])
    else:
        print(
            f"{family}: no device can be opened" if tried else f"{family}: the source that you open decides the driver"
        )
    print()
    best = next((candidate for candidate in candidates if candidate.available and info), None)
    further = [replace(best, nic=nic).label for nic in info.nics[1:]] if info and best else []
    rows = []
    for candidate in candidates:
        is_chosen = candidate is best or candidate.label in further
        state = "chosen" if is_chosen else "available" if candidate.available else "out"
        about = (
            f"{candidate.reason}. {candidate.remedy}" if candidate.reason else ", ".join(sorted(candidate.capabilities))
        )
        rows.append((candidate.label, candidate.tier if candidate.driver else "", state, about))
    output.print_table(("Candidate", "Tier", "State", "Capabilities, or why it is out"), rows)
