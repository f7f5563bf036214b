"""gpunetio info."""

import argparse
from typing import Any

import gpunetio
from gpunetio.backend import Candidate
from gpunetio.cli import output
from gpunetio.config import Settings
from gpunetio.executors import choice
from gpunetio.selection import registry
from gpunetio.selection.opening import NoCandidate
from gpunetio.selection.survey import Survey


def add_command(commands: output.Commands) -> None:
    about = "list every backend, what it can do or why it is out, and the choice"
    parser = commands.add_parser("info", help=about, description=about)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    try:
        with gpunetio.open("rdma") as device:
            info: gpunetio.DeviceInfo | None = device.info
            candidates = list(device.info.candidates)
    except NoCandidate as error:
        info, candidates = None, list(error.candidates)
    candidates += _left_out_by_config()

    if arguments.json:
        chosen = info and vars(info) | {
            "capabilities": sorted(info.capabilities),
            "limits": dict(info.limits),
            "details": dict(info.details),
            "also": [_as_json(candidate) for candidate in info.also],
        }
        if chosen:
            del chosen["candidates"]
        output.print_json({"rdma": {"chosen": chosen, "candidates": [_as_json(one) for one in candidates]}})
    else:
        _print(info, candidates)
    return 0 if info else 1


def _left_out_by_config() -> list[Candidate]:
    settings = Settings()
    named = settings.family("rdma").backend
    others = [name for name in registry.names() if name not in named]
    if named == ("auto",) or not others:
        return []
    survey = Survey("rdma", settings, choice.choose(settings)[0], others)
    reason = f"the config names {', '.join(named)}"
    return [candidate.unavailable(reason) if candidate.available else candidate for candidate in survey.candidates]


def _as_json(candidate: Candidate) -> dict[str, Any]:
    fields = {
        key: getattr(candidate, key) for key in ("backend", "driver", "tier", "nic", "available", "reason", "remedy")
    }
    return fields | {"capabilities": sorted(candidate.capabilities)}


def _print(info: gpunetio.DeviceInfo | None, candidates: list[Candidate]) -> None:
    if info:
        lines = [("rdma", output.backend_line(info)), ("executor", output.executor_line(info))]
        if info.executor_reason:
            lines.append(("not cuda", info.executor_reason))
        lines += [(key, f"{value:,}") for key, value in info.limits.items()]
        output.print_table(("", ""), [*lines, *info.details.items()])
    else:
        print("rdma: no device can be opened")
    print()
    chosen = next((candidate for candidate in candidates if candidate.available), None)
    rows = []
    for candidate in candidates:
        state = "chosen" if candidate is chosen else "available" if candidate.available else "out"
        about = (
            f"{candidate.reason}. {candidate.remedy}" if candidate.reason else ", ".join(sorted(candidate.capabilities))
        )
        rows.append((candidate.label, candidate.tier if candidate.driver else "", state, about))
    output.print_table(("Candidate", "Tier", "State", "Capabilities, or why it is out"), rows)
