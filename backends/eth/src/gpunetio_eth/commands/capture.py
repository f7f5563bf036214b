"""gpunetio capture."""

import argparse
import contextlib
import threading

import gpunetio
from gpunetio import eth
from gpunetio_eth import sources
from gpunetio_eth.commands import filters_in, places, transfer
from gpunetio_eth.commands.transfer import Target, Transfer
from gpunetio_eth.pcap import device as pcap


def run(arguments: argparse.Namespace) -> int:
    place, path, count = places.parse(arguments.place), places.output_path(arguments.output), arguments.count
    wanted, is_live = filters_in(arguments), not isinstance(place, sources.Files)
    _check_filters(arguments, place, any(wanted.values()))
    settings = {
        "most_packets": count,
        "most_seconds": arguments.duration,
        "rotate_bytes": arguments.rotate_size,
        "rotate_seconds": arguments.rotate_time,
        "keep_files": arguments.keep,
    }
    with contextlib.ExitStack() as stack:
        if isinstance(place, sources.Files):
            source = sink = stack.enter_context(places.open_files(place.source, path, **settings))
        else:
            source = stack.enter_context(places.open_live(arguments.place))
            sink = stack.enter_context(places.open_files(None, path, **settings))
        loses_fragments = source.info.driver == "mlx5" and arguments.udp_port
        job = Transfer(source, sink, Target.FILE_OF_PORTS if loses_fragments else Target.FILE)
        rx = source.receiver(**wanted, everything=arguments.everything, mtu=arguments.mtu, depth=arguments.depth)
        pcap.await_first_packet(rx)
        interrupted = stack.enter_context(transfer.on_interrupt(rx.stop))
        tx = job.sender(min(rx.mtu, sink.info.limits["max_mtu"]))  # last, since it empties the file
        launch = job.forward(rx, tx, with_times=True, count=count)
        if is_live:
            transfer.announce(f"Capturing {rx.filter} on {arguments.place}. Ctrl-C ends it.")
            if arguments.duration:
                timer = threading.Timer(arguments.duration, rx.stop)
                stack.callback(timer.cancel)
                timer.start()
        transfer.watch(launch, rx, tx, "Capturing", count)

        drops = _drops(rx, is_live, count)
        lines = job.summary(tx, "Wrote", arguments.output) | {"Dropped": transfer.breakdown(drops)}
        transfer.print_summary(source, lines, path)
        if error := tx.error or rx.error:
            raise error
        if interrupted.is_set() and not is_live and not pcap.reads_a_pipe(rx):  # a file's copy is then short
            raise KeyboardInterrupt
        transfer.fail_for(job.skips() | drops)
    return 0


def _check_filters(arguments: argparse.Namespace, place: sources.Source, has_filter: bool) -> None:
    if arguments.everything and has_filter:
        raise gpunetio.UsageError("--everything is for a capture with no filter. Give one or the other.")
    if isinstance(place, sources.Interface) and not has_filter and not arguments.everything:
        raise gpunetio.UsageError(
            f"With no filter, this would take every packet on {place.name} away from Linux, ARP and ssh included. "
            "Give a filter such as --udp-port, or pass --everything."
        )


def _drops(rx: eth.Receiver, is_live: bool, count: int | None) -> dict[str, int]:
    stats = rx.stats()
    too_long = {f"longer than the mtu of {rx.mtu} (raise --mtu)": stats.too_long}
    if not is_live:
        return transfer.unread(rx) | too_long
    had_room = count is not None and count <= min(rx.depth, stats.received)  # so any drop came after the last of them
    full = {"that found the ring full (raise --depth)": 0 if had_room else stats.ring_full}
    return full | {"lost before the ring": stats.nic_dropped} | too_long
