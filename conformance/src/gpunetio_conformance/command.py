"""Adds `gpunetio conformance`."""

from __future__ import annotations

import argparse
from pathlib import Path

from gpunetio.hooks import hookimpl

HELP = "Check a backend against every guarantee and verb. Further arguments go to pytest."


@hookimpl
def gpunetio_add_commands(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    add_arguments(commands.add_parser("conformance", help=HELP, description=HELP, allow_abbrev=False))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--family", choices=("rdma", "eth", "dma"), default="rdma", help="whose tests to run; rdma by default"
    )
    parser.add_argument("--backend", metavar="NAME", help="the backend to test; by default, the config's choice")
    parser.add_argument("--peer-backend", metavar="NAME", help="another backend, for the far end of each link")
    parser.add_argument(
        "--source", help="for eth: udp://ADDRESS of this host, or an interface; by default, the suite's own captures"
    )
    parser.add_argument("--peer", metavar="IFACE", help="for eth: the interface at the other end of the source's cable")
    parser.add_argument(
        "--strict",
        action="store_true",
        help="also fail if software stood in for a card, or a test of a claimed capability was skipped",
    )
    parser.add_argument("--report", metavar="F", type=Path, help="write the results to F: .json, or .xml for JUnit")
    parser.set_defaults(run=run, extra=[])


def run(arguments: argparse.Namespace) -> int:
    # Every command imports this module, and only this one needs these.
    import pytest

    from gpunetio_conformance import report
    from gpunetio_conformance.subject import OPTIONS, Subject

    # What cannot work is refused here, in a sentence, before pytest starts.
    if arguments.report:
        report.check_path(arguments.report)
    chosen = {name: getattr(arguments, name) for name in OPTIONS}
    Subject(**chosen).examine()

    package = Path(__file__).parent
    options = ["-p", "gpunetio_conformance.plugin", "--noconftest"]
    options += ["-p", "no:cacheprovider", "-p", "no:benchmark"]  # each leaves a folder in the working directory
    options += ["-c", str(package / "pytest.ini"), f"--rootdir={package}", "--pyargs", "gpunetio_conformance"]
    options += [f"--gpunetio-{name.replace('_', '-')}={value}" for name, value in chosen.items() if value]
    if arguments.strict:
        options.append("--gpunetio-strict")
    if arguments.report:
        options.append(f"--gpunetio-report={arguments.report}")
    status = pytest.main([*options, *(argument for argument in arguments.extra if argument != "--")])
    return 0 if status == pytest.ExitCode.OK else 2 if status == pytest.ExitCode.USAGE_ERROR else 1
