"""Adds `gpunetio capture` and `gpunetio replay`. Every command imports this, so the rest waits until one runs."""

from __future__ import annotations

import argparse
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gpunetio.hooks import hookimpl
from gpunetio_eth.commands import values

if TYPE_CHECKING:
    from gpunetio.cli.output import Commands

PLACES = "a URL such as udp://239.1.2.3:4991, an interface, a capture file, or - for a pipe"
FILTERS: dict[str, tuple[Callable[[str], list[Any]], str, str]] = {
    "udp_port": (values.numbers, "P", "its destination port, such as 7502 or 7502-7509"),
    "group": (values.words, "ADDRESS", "its multicast group, such as 239.1.2.3 or 239.1.2.0/26"),
    "source": (values.words, "ADDRESS", "its source address, such as 10.0.0.7 or 10.0.0.0/24"),
    "mac": (values.words, "MAC", "its destination MAC address"),
    "source_mac": (values.words, "MAC", "its source MAC address"),
    "vlan": (values.numbers, "ID", "its outermost tag"),
    "ethertype": (values.ethertypes, "TYPE", "its type after any tags, such as 0x88f7"),
}


@hookimpl
def gpunetio_add_commands(commands: Commands) -> None:
    about = "take packets through a kernel into a capture, until --count, --duration, the source's end or Ctrl-C"
    parser = commands.add_parser("capture", help=about, description=about)
    add = _once(parser)
    parser.add_argument("place", metavar="SOURCE", help=PLACES)
    formats = "F.pcap or F.pcapng, and then .gz or .zst to compress; or - for standard output"
    add("-o", "--output", required=True, metavar="F", help=f"the file to write, which is replaced: {formats}")
    add("-c", "--count", type=values.count, metavar="N", help="write the first N packets, and end")
    add("--duration", type=values.seconds, metavar="TIME", help="end after so long, such as 30, 5m or 2h")
    add("--rotate-size", type=values.size, metavar="BYTES", help="write numbered files of at most this size, as 500M")
    add("--rotate-time", type=values.seconds, metavar="TIME", help="or that each span at most this time")
    add("--keep", type=values.count, metavar="N", help="remove all but the newest N of those files")
    add("--mtu", type=values.number, metavar="BYTES", help="longer packets are counted, and left out")
    add("--depth", type=values.number, metavar="N", help="how many packets can wait for the kernel (4096)")
    everything = "with no filter, take all of an interface's packets away from Linux, ARP and ssh included"
    _add_filters(parser).add_argument("--everything", action="store_true", help=everything)
    parser.set_defaults(run=_run("capture"))

    about = "send a capture's packets from a kernel, with the file's timing"
    parser = commands.add_parser("replay", help=about, description=about)
    parser.add_argument("file", metavar="F", help="a pcap or pcapng file, plain or compressed; - for standard input")
    parser.add_argument("target", metavar="TARGET", help=f"{PLACES}; a file must be new")
    loop = "send the file N times; with no N, until Ctrl-C"
    _once(parser)("--loop", nargs="?", const=0, type=values.passes, metavar="N", help=loop)
    timing = parser.add_mutually_exclusive_group()
    timing.add_argument("--flat-out", action="store_true", help="ignore the timing, and send as fast as possible")
    rates = "as 10Gbps, 100MB/s, 5000pps, or 2x for twice the file's; a bare number is bytes a second"
    _once(timing)("--rate", type=values.rate, metavar="R", help=f"send at this rate, {rates}")
    _add_filters(parser)
    parser.set_defaults(run=_run("replay"))


def filters_in(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in FILTERS}


def _add_filters(parser: argparse.ArgumentParser) -> Any:
    about = "A packet must match each that is given. Repeat one, or use commas, for any of several values."
    filters = parser.add_argument_group("filters", about)
    for name, (read, metavar, words) in FILTERS.items():
        filters.add_argument(f"--{name.replace('_', '-')}", type=read, action="extend", metavar=metavar, help=words)
    return filters


class _Once(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, option: str | None = None) -> None:
        if getattr(namespace, self.dest) is not None:
            parser.error(f"{option} takes one value, and was given twice")
        setattr(namespace, self.dest, value)


def _once(parser: Any) -> Callable[..., object]:
    return lambda *names, **keywords: parser.add_argument(*names, action=_Once, **keywords)


def _run(module: str) -> Callable[[argparse.Namespace], int]:
    return lambda arguments: int(importlib.import_module(f"{__name__}.{module}").run(arguments))
