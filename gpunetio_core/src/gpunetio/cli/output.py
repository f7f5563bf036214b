"""How commands print. Results go to standard output, and progress to standard error."""

import argparse
import json
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

from gpunetio import DeviceInfo
from gpunetio.backend import Tier

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

PIPED_WIDTH = 400  # so that lines stay whole for grep

_TIERS = {
    Tier.DIRECT: "kernels ring the card",
    Tier.PROXY: "a host thread posts to the network",
    Tier.HOST_ONLY: "this host only, no network card",
}
_ETH_TIERS = _TIERS | {Tier.PROXY: "packets pass through Linux", Tier.HOST_ONLY: "files only, no network"}


def console(stderr: bool = False) -> Console:
    """Text from files, peers and backends is never read as markup."""
    width = None if Console(stderr=stderr).is_terminal else PIPED_WIDTH
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)


def progress() -> Progress:
    """Progress bars on standard error, shown only on a terminal."""
    errors = console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    return Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal, refresh_per_second=4)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]], right: Sequence[int] = ()) -> None:
    """Prints aligned columns. `right` numbers those that are aligned to the right."""
    table = Table(box=None, show_header=any(headers), header_style="bold", pad_edge=False)
    for place, header in enumerate(headers):
        table.add_column(header, justify="right" if place in right else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    out = console()
    with out.capture() as captured:
        out.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_json(document: object) -> None:
    """Prints one indented JSON document."""
    print(json.dumps(document, indent=2))


def backend_line(info: DeviceInfo) -> str:
    """The backend, driver and NIC, and who posts to the network."""
    assisted = info.tier == Tier.DIRECT and "gpu_doorbell" not in info.capabilities
    tiers = _ETH_TIERS if info.family == "eth" else _TIERS
    how = "kernels post to the card, and a host thread rings it" if assisted else tiers[info.tier]
    return f"{info.backend}, driver {info.driver}{' on ' * bool(info.nics)}{' and '.join(info.nics)} ({how})"


def executor_line(info: DeviceInfo) -> str:
    """The executor and its hardware."""
    return f"{info.executor} ({info.hardware})"
