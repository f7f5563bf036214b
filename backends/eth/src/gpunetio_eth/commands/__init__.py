"""Adds `gpunetio capture` and `gpunetio replay`. Every command imports this, so the rest waits until one runs."""

from __future__ import annotations

import argparse
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from gpunetio.hooks import hookimpl

if TYPE_CHECKING:
    from gpunetio.cli.output import Commands

PLACES = "a URL such as udp://239.1.2.3:4991, an interface, or a capture file"


@hookimpl
def gpunetio_add_commands(commands: Commands) -> None:
    about = "take packets through a kernel into a pcap file, until --count, the source's end or Ctrl-C"
    parser = commands.add_parser("capture", help=about, description=about)
    parser.add_argument("source", metavar="SOURCE", help=PLACES)
    parser.add_argument("-o", "--output", required=True, metavar="F", help="the file to write; it is replaced")
    parser.add_argument("-c", "--count", type=_count, metavar="N", help="write the first N packets, and end")
    parser.add_argument("--mtu", type=_number, metavar="BYTES", help="longer packets are counted, and left out")
    parser.add_argument("--depth", type=_number, metavar="N", help="how many packets can wait for the kernel (4096)")
    filters = parser.add_argument_group("filters", "A packet must match all that are given.")
    filters.add_argument("--udp-port", type=_number, metavar="P", help="its destination port")
    filters.add_argument("--group", metavar="ADDRESS", help="its multicast group, which is joined")
    filters.add_argument("--vlan", type=_number, metavar="ID", help="its outermost tag")
    filters.add_argument("--ethertype", type=_hex, metavar="TYPE", help="its type after any tags, such as 0x88f7")
    parser.set_defaults(run=_run("capture"))

    about = "send a capture's packets from a kernel, with the file's timing"
    parser = commands.add_parser("replay", help=about, description=about)
    parser.add_argument("file", metavar="F", help="a pcap or pcapng file")
    parser.add_argument("target", metavar="TARGET", help=f"{PLACES} that is new")
    parser.add_argument("--flat-out", action="store_true", help="ignore the timing, and send as fast as possible")
    parser.set_defaults(run=_run("replay"))


def _run(module: str) -> Callable[[argparse.Namespace], int]:
    return lambda arguments: int(importlib.import_module(f"{__name__}.{module}").run(arguments))


def _number(text: str) -> int:
    try:
        return int(text, 16 if text.strip().lower().startswith("0x") else 10)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number, such as 4991 or 0x88f7") from None


def _hex(text: str) -> int:
    """Types are known by their hex digits, so 8847 read as decimal would match nothing, and say nothing."""
    if not text.strip().lower().startswith("0x"):
        raise argparse.ArgumentTypeError(f"{text!r} should be in hex, after 0x, such as 0x0800 or 0x88f7")
    return _number(text)


def _count(text: str) -> int:
    if not 1 <= (count := _number(text)) < 2**63:
        raise argparse.ArgumentTypeError(f"{text} is out of range: give 1 or more, or leave it out for no limit")
    return count
