from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gpunetio import Unavailable
from gpunetio.backend import Candidate, Finding, Request
from gpunetio_eth.pcap.device import Device
from gpunetio_eth.pcap.source import is_pipe
from gpunetio_eth.sources import Files


def probe(blank: Candidate, source: Files | None, request: Request) -> Candidate:
    try:
        # Opening a pipe and closing it would end its writer.
        if source and not (source.source and is_pipe(source.source)):
            Device(source, request.executor, request.config.pcap.model_copy(update={"passes": 1})).close()
    except Unavailable as error:
        return blank.unavailable(str(error).rstrip("."))
    return replace(blank, capabilities=frozenset({"seeded_indices", "filter_sets"}))


def open(source: Files, request: Request) -> Device:
    return Device(source, request.executor, request.config.pcap)


def diagnose(request: Request) -> Iterator[Finding]:
    yield Finding("capture files", "ok", "pcap and pcapng, plain or compressed")
