"""gpunetio replay."""

import argparse
import contextlib
import functools
import re
import time
from pathlib import Path

import gpunetio
from gpunetio import eth
from gpunetio_eth import sources
from gpunetio_eth.commands import filters_in, places, transfer
from gpunetio_eth.commands.transfer import Target, Transfer
from gpunetio_eth.commands.values import Rate
from gpunetio_eth.pcap import device as pcap
from gpunetio_eth.pcap.source import is_pipe

LEAD_SECONDS = 0.05  # how far ahead of its time a frame is posted


def run(arguments: argparse.Namespace) -> int:
    path, place = _capture_path(arguments.file), places.parse(arguments.target)
    kind = _kind(place)
    output = places.output_path(arguments.target) if kind == Target.FILE else None
    if output and (arguments.rate or arguments.loop == 0):
        raise gpunetio.UsageError("--rate and an endless --loop are for a live target. A file gets a plain copy.")
    settings = {"passes": arguments.loop, "reassemble": isinstance(place, sources.Url)}
    with contextlib.ExitStack() as stack:
        source = target = stack.enter_context(places.open_files(path, output, **settings))
        if output:
            _check_is_meant_as_a_file(arguments.target, output)
        else:
            # It gets no receiver, so that on udp:// no frame can pass for a reply and go to its own destination.
            target = stack.enter_context(places.open_live(arguments.target))
        job, rx = Transfer(source, target, kind), source.receiver(**filters_in(arguments))
        pcap.await_first_packet(rx)
        tx = job.sender(None if kind == Target.INTERFACE else target.info.limits["max_mtu"])
        interrupted = stack.enter_context(transfer.on_interrupt(functools.partial(_abort, source, target)))

        started, is_paced = time.monotonic(), kind != Target.FILE and not arguments.flat_out
        if is_paced:
            launch = job.pace(
                rx, tx, arguments.rate or Rate(file_gaps=1), int(min(LEAD_SECONDS, target.timeout / 4) * 1e9)
            )
        else:
            launch = job.forward(rx, tx, with_times=not arguments.flat_out)
        transfer.watch(launch, rx, tx, "Replaying")

        verb = "Wrote" if kind == Target.FILE else "Sent"
        lines = job.summary(tx, verb, f"{arguments.target} in {time.monotonic() - started:.2f} s")
        if any((unread := transfer.unread(rx)).values()):
            lines["Dropped"] = transfer.breakdown(unread)
        if is_paced:
            precision = target.info.limits["send_precision_ns"] / 1000
            lines["Late"] = f"{tx.stats().late:,} left more than {precision:g} us after their time"
        transfer.print_summary(target, lines, output)
        if interrupted.is_set():
            raise KeyboardInterrupt
        if error := tx.error or rx.error:
            raise error
        transfer.fail_for(job.skips() | unread)
    return 0


def _abort(*devices: eth.Device) -> None:
    for device in devices:
        device.abort()


def _capture_path(text: str) -> Path:
    if sources.is_url(text) or not text.strip():
        raise gpunetio.UsageError(f"{text!r} is no capture file. The file comes first: gpunetio replay F TARGET.")
    return sources.path_of(text)


def _check_is_meant_as_a_file(text: str, path: Path) -> None:
    """No flag marks the target as an output, so `replay *.pcap` or a host's name would pass for one."""
    if is_pipe(path):
        return
    if path.is_file() and path.stat().st_size:
        raise gpunetio.UsageError(f"{text} exists, and replay replaces no file. Remove it, or use gpunetio capture -o.")
    if not re.search(r"/|\.p?cap", text, re.IGNORECASE):
        raise gpunetio.UsageError(f"{text} is no interface. Write udp://{text} for a host, or ./{text} for a file.")


def _kind(place: sources.Source) -> Target:
    if isinstance(place, sources.Url):
        return Target.UDP_PORT if place.port else Target.UDP_HOST
    return Target.FILE if isinstance(place, sources.Files) else Target.INTERFACE
