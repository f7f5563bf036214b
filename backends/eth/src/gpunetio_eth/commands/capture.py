"""gpunetio capture."""

import argparse
import contextlib

from gpunetio_eth import sources
from gpunetio_eth.commands import places, transfer
from gpunetio_eth.commands.transfer import Target, Transfer


def run(arguments: argparse.Namespace) -> int:
    place, path, count = places.parse(arguments.source), places.output_path(arguments.output), arguments.count
    wanted = {name: getattr(arguments, name) for name in ("udp_port", "group", "vlan", "ethertype", "mtu", "depth")}
    with contextlib.ExitStack() as stack:
        if isinstance(place, sources.Files):
            source = sink = stack.enter_context(places.open_files(place.source, path))
        else:
            source = stack.enter_context(places.open_live(arguments.source))
            sink = stack.enter_context(places.open_files(None, path))
        job = Transfer(source, sink, Target.FILE)
        rx = source.receiver(**wanted)
        interrupted = stack.enter_context(transfer.on_interrupt(rx.stop))
        tx = job.sender(min(rx.mtu, sink.info.limits["max_mtu"]))  # last, since it empties the file
        launch = job.forward(rx, tx, with_times=True, count=count)
        if source is not sink:
            transfer.announce(f"Capturing {rx.filter} on {arguments.source}. Ctrl-C ends it.")
        transfer.watch(launch, rx, tx, "Capturing", count)

        stats = rx.stats()
        drops = {
            "that found the ring full (raise --depth)": stats.ring_full,
            "lost before the ring": stats.nic_dropped,
            f"longer than the mtu of {rx.mtu} (raise --mtu)": stats.too_long,
        }
        lines = job.summary(tx, "Wrote", arguments.output) | {"Dropped": transfer.breakdown(drops)}
        transfer.print_summary(source, lines)
        has_all = count and stats.received >= count  # then what is wrong further on does not matter
        if error := tx.error or (None if has_all else rx.error):
            raise error
        if interrupted.is_set() and source is sink:  # a live capture ends this way, but a file's copy is then short
            raise KeyboardInterrupt
    return 0
