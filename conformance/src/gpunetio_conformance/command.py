"""Adds `gpunetio conformance` and `gpunetio certify`."""

from __future__ import annotations

import argparse
from pathlib import Path

from gpunetio.hooks import hookimpl
from gpunetio_conformance.certify import command as certify
from gpunetio_conformance.options import SUBJECT, random_seed, repeating_command, seconds, seed

HELP = "Check a backend against every guarantee and verb. Further arguments go to pytest."


@hookimpl
def gpunetio_add_commands(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    add_arguments(commands.add_parser("conformance", help=HELP, description=HELP, allow_abbrev=False))
    certify.add_command(commands)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--family", choices=("rdma", "eth", "dma", "team"), default="rdma", help="whose tests to run; rdma by default"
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
        help="also fail if software stood in for a NIC, or a test of a claimed capability did not run",
    )
    parser.add_argument(
        "--report", metavar="F", type=Path, help="write the results to F: .json, .html, or .xml for JUnit"
    )
    parser.add_argument("--soak", metavar="SECONDS", type=seconds, help="run random operations in place of the tests")
    parser.add_argument("--seed", metavar="N", type=seed, help="for the soak's operations; random by default")
    parser.add_argument("--test", metavar="NAME", help="run only this test, named as in a report")

    hosts = parser.add_argument_group("two hosts", "The rdma or team suite across a link, in both directions.")
    role = hosts.add_mutually_exclusive_group()
    role.add_argument("--listen", metavar="HOST:PORT", help="serve one peer at this address, then exit")
    role.add_argument("--connect", metavar="HOST:PORT", help="test with the host that listens there")
    hosts.add_argument("--pyverbs", metavar="NIC", help="with --listen: be a plain verbs peer on NIC, as in mlx5_0:1")
    hosts.add_argument(
        "--gid-index", metavar="N", type=int, help="for --pyverbs; by default, the first for RoCE v2 over IPv4, or 0"
    )
    parser.set_defaults(run=run, extra=[])


def run(arguments: argparse.Namespace) -> int:
    # Every command imports this module, and only this one needs these.
    from gpunetio_conformance import doctor, reports
    from gpunetio_conformance.supervisor import Supervisor, signals_interrupt
    from gpunetio_conformance.verdict import Verdict

    if arguments.report:
        reports.check_path(arguments.report)
    extra = [argument for argument in arguments.extra if argument != "--"]
    if any(getattr(arguments, name) is not None for name in ("listen", "connect", "pyverbs", "gid_index")):
        from gpunetio_conformance.hosts import start

        return start.run(arguments, extra)
    if arguments.seed is None:
        arguments.seed = random_seed()
    verdict = Verdict(family=arguments.family, strict=arguments.strict, seed=arguments.seed, soak=arguments.soak)
    verdict.command = repeating_command(vars(arguments), extra)
    chosen = {name: getattr(arguments, name) for name in (*SUBJECT, "test")}
    options = [f"--gpunetio-{name.replace('_', '-')}={value}" for name, value in chosen.items() if value]
    try:
        with signals_interrupt():
            if not Supervisor(verdict).run([*options, *extra]):
                return 0
            if arguments.report:
                doctor.add_findings(verdict)
    except KeyboardInterrupt:
        reports.print_verdict(verdict, arguments.report)
        raise
    return reports.print_verdict(verdict, arguments.report)
