"""The command line of `gpunetio certify`."""

from __future__ import annotations

import argparse
from pathlib import Path

from gpunetio_conformance.options import seconds

HELP = "Run the suite in every setting that this machine's NIC has, and answer each open question in one report."


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser("certify", help=HELP, description=HELP, allow_abbrev=False)
    parser.add_argument(
        "--report", metavar="F", type=Path, default=Path("certify.html"), help=".html or .json; certify.html by default"
    )
    parser.add_argument("--nic", help="the RDMA port, as in mlx5_0:1; by default, the config's choice")
    parser.add_argument("--second-nic", metavar="NIC", help="also test teams that stripe over --nic and this port")
    parser.add_argument("--source", metavar="IFACE", help="also test Ethernet, on this interface, which it takes over")
    parser.add_argument("--peer", metavar="IFACE", help="the interface at the other end of the source's cable")
    parser.add_argument(
        "--connect", metavar="HOST:PORT", help="also test with a host that runs `gpunetio conformance --listen`"
    )
    parser.add_argument("--stage", metavar="NAME", action="append", help="run only this stage; may be repeated")
    parser.add_argument("--quick", action="store_true", help="run a few tests of each stage, which confirms nothing")
    parser.add_argument(
        "--limit", metavar="SECONDS", type=seconds, default=1800.0, help="for each stage's tests; 1800 by default"
    )
    parser.add_argument("--list", action="store_true", help="print the stages and the questions, and run nothing")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    # Every command imports this module, and only this one needs these.
    from gpunetio_conformance.certify import listing, session

    if arguments.list:
        print(listing.as_markdown())
        return 0
    return session.run(arguments)
