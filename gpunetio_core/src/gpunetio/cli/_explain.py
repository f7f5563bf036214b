"""gpunetio explain and gpunetio merge-trace."""

import argparse
import collections
from pathlib import Path
from typing import Any

from gpunetio._diagnostics.explain.job import Finding, Rank, name_all
from gpunetio._diagnostics.explain.report import Report, explain
from gpunetio._diagnostics.traces import merging
from gpunetio._errors import UsageError
from gpunetio.cli import output

VERSION = 1  # of the JSON
MOST_FINDINGS = MOST_DETAILS = 16
MOST_FILES = 4  # named for each reason


def add_command(commands: output.Commands) -> None:
    about = "read the ranks' dumps, and say which rank failed to do what"
    parser = commands.add_parser("explain", help=about, description=about)
    parser.add_argument("folder", metavar="DIR", type=Path, help="the job's dump_dir")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=run)
    about = "write a trace from all the parts in PATH.parts, as after a crash or from several hosts"
    parser = commands.add_parser("merge-trace", help=about, description=about)
    parser.add_argument("path", metavar="PATH", type=Path, help="as given to gpunetio.trace")
    parser.set_defaults(run=merge)


def run(arguments: argparse.Namespace) -> int:
    report = explain(arguments.folder)
    if arguments.json:
        findings = [vars(one) | _as_json(one.ranks) for one in report.findings]
        fields = {"dumps": report.dumps, "findings": findings, "missing": _as_json(report.missing)}
        output.print_json({"version": VERSION, **fields, "unused": report.unused})
    else:
        for line in _lines(report, arguments.folder):
            print("".join(one if one.isprintable() else repr(one)[1:-1] for one in line))  # dumps hold users' names
    return 0 if report.dumps else 1


def merge(arguments: argparse.Namespace) -> int:
    folder = merging.folder_of(arguments.path.absolute())
    if not (found := merging.read_parts(folder)):
        raise UsageError(f"{folder} has no part of a trace. Copy each process's .npz file there.")
    merging.write_trace(arguments.path, list(found.values()))
    print(f"Wrote {arguments.path}, from {len(found)} part{'s' * (len(found) > 1)}.")
    return 0


def _as_json(ranks: list[Rank]) -> dict[str, Any]:
    numbers = sorted(one.number for one in ranks if one.number is not None)
    return {"ranks": numbers, "devices": sorted(one.device for one in ranks if one.number is None)}


def _sentence(finding: Finding) -> str:
    label = {"waited": "Also", "slow": "Slow"}.get(finding.kind, "Cause")
    return f"{label}: {name_all(finding.ranks)} {finding.summary}."


def _lines(report: Report, folder: Path) -> list[str]:
    lines = []
    for finding in report.findings[:MOST_FINDINGS]:
        lines += [_sentence(finding), *(f"  {detail}" for detail in finding.details[:MOST_DETAILS])]
        lines += ["  And so on."] * (len(finding.details) > MOST_DETAILS)
    if len(report.findings) > MOST_FINDINGS:
        lines.append(f"And {len(report.findings) - MOST_FINDINGS} more, which --json lists.")
    if not report.dumps:
        lines.append(f"{folder} has no usable dump. Set dump_dir on every rank, to one folder.")
    elif not report.findings:
        lines.append("No rank failed, was waiting or was slow.")
    lines += [f"Read {report.dumps} dump{'s' * (report.dumps > 1)}."] * bool(report.dumps)
    lines += [f"There is none from {name_all(report.missing)}."] * bool(report.missing)
    by_reason = collections.defaultdict(list)
    for name, reason in report.unused.items():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        lines += [f"Left out {name}: {reason}." for name in names[:MOST_FILES]]
        lines += [f"Likewise {len(names) - MOST_FILES} more."] * (len(names) > MOST_FILES)
    return lines
