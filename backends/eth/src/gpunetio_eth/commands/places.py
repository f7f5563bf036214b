"""Opens the devices at a command's two ends."""

import contextlib
import os
from pathlib import Path

import gpunetio
from gpunetio import eth
from gpunetio_eth import sources
from gpunetio_eth.pcap.config import PcapConfig
from gpunetio_eth.pcap.source import is_pipe

STANDARD_OUTPUT = 1
PIPE_PATIENCE = 86400  # seconds: its reader may be a pager


def parse(text: str) -> sources.Source:
    if not text.strip():
        raise gpunetio.UsageError("A source or target is empty. Name a capture file, a udp:// URL or an interface.")
    return sources.parse(text, None)


def output_path(text: str) -> Path:
    if not text.strip():
        raise gpunetio.UsageError("The output's name is empty. Name a file, or - for standard output.")
    if _is_standard_output(text):
        return sources.STANDARD_STREAM
    if sources.is_url(text):
        raise gpunetio.UsageError(f"{text} is no file. To send a capture there, use gpunetio replay.")
    return sources.sink_path(text)


def open_files(source: Path | None, sink: Path | None, **given: float | None) -> eth.Device:
    """The config's [eth] table describes the live end, so none of its choices apply here. `given` are settings of
    [backends.eth.pcap]."""
    settings = PcapConfig(reassemble=False).model_dump() | {name: one for name, one in given.items() if one is not None}
    patience = PIPE_PATIENCE if sink and is_pipe(sink) else None
    try:
        backends = {"eth": {"driver": "pcap", "pcap": settings}}
        return gpunetio.open(
            "eth",
            source=source and str(source),
            sink=sink and str(sink),
            backend="eth",
            require=(),
            backends=backends,
            timeout=patience,
        )
    except gpunetio.Unavailable as error:
        if len(candidates := getattr(error, "candidates", ())) != 1:
            raise
        raise gpunetio.Unavailable(f"{next(iter(candidates)).reason}.") from None


def open_live(text: str) -> eth.Device:
    return gpunetio.open("eth", source=text)


def _is_standard_output(name: str) -> bool:
    with contextlib.suppress(OSError):
        found = os.stat(name)
        is_discarded = os.path.samestat(found, os.stat(os.devnull))
        return not is_discarded and os.path.samestat(found, os.fstat(STANDARD_OUTPUT))
    return False
