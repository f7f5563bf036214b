"""Turns a SPEAD stream of 8-bit voltages into a running spectrum, with PyTorch.

    python spead_spectrum.py udp://239.1.2.3:7148 --heap-bytes 8192    # or sky.pcap, or ens1f0 --port 7148

With no source, it first records a tone whose frequency rises. Ctrl-C ends a live stream.
"""

import argparse
import signal
import sys
import tempfile
from pathlib import Path

import numpy
import torch

import gpunetio
from gpunetio import eth

CHANNELS, PACKETS, PAYLOAD_BYTES = 1024, 64, 4096


def spectra(rx, heap_bytes, payload_bytes):
    """Gives each block, and its mean power in each channel."""
    place = eth.placements.spead(heap_bytes)
    with eth.Assembler(rx, packets=PACKETS, payload_bytes=payload_bytes, place=place, linger=1) as assembler:
        for block in assembler:
            voltages = torch.from_dlpack(block.data).view(torch.int8).reshape(-1, 2 * CHANNELS).float()
            power = torch.fft.rfft(voltages * torch.hann_window(2 * CHANNELS, device=voltages.device)).abs() ** 2
            yield block, power[:, :CHANNELS].mean(0) * PACKETS / (PACKETS - block.missing)  # missing rows are zeros
    print(assembler.stats())


def record_tones(path, channels):
    """A block of each, as heaps of one packet."""
    phases = numpy.pi / CHANNELS * numpy.outer(channels, numpy.arange(PACKETS * PAYLOAD_BYTES))
    voltages = (50 * numpy.cos(phases) + numpy.random.default_rng(0).normal(0, 9, phases.shape)).astype("int8")
    immediate = 1 << 63  # then an item's id, and a value of 48 bits: the heap's counter and size, and a packet's part
    items = [immediate | 1 << 48, immediate | 2 << 48 | PAYLOAD_BYTES, immediate | 3 << 48]
    row = numpy.array([0x5304020600000005, *items, immediate | 4 << 48 | PAYLOAD_BYTES, 0x3300 << 48], ">u8")
    headers = numpy.tile(row, (len(channels) * PACKETS, 1))
    headers[:, 1] += numpy.arange(len(headers), dtype="uint64")
    with gpunetio.open("eth", sink=path) as dev:
        flow = eth.Flow("10.0.0.1:7148", "239.1.2.3:7148")
        dev.sender().send_array(flow, voltages, payload_bytes=PAYLOAD_BYTES, headers=headers, rate=100e6).wait()
    return path


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", nargs="?", help="a capture, a udp:// URL or an interface")
    parser.add_argument("--port", type=int, help="by default the URL's")
    parser.add_argument("--heap-bytes", type=int, default=PAYLOAD_BYTES, help="of samples in a heap (%(default)s)")
    parser.add_argument("--payload-bytes", type=int, default=PAYLOAD_BYTES, help="and in a packet (%(default)s)")
    options = parser.parse_args(arguments)
    if PACKETS * options.payload_bytes % (2 * CHANNELS):
        parser.error(f"--payload-bytes must be a multiple of {2 * CHANNELS // PACKETS}")
    tones, peaks, running = [100, 200, 300, 400], [], None
    with tempfile.TemporaryDirectory() as folder:
        source = options.source or record_tones(Path(folder, "tones.pcap"), tones)
        with gpunetio.open("eth", source=source) as dev:
            rx = dev.receiver(udp_port=options.port)
            usual = signal.signal(signal.SIGINT, lambda *_: rx.stop())
            for block, power in spectra(rx, options.heap_bytes, options.payload_bytes):
                running = power if running is None else running.lerp(power, 0.6)
                peaks = [*peaks[-3:], int(running.argmax())]
                print(f"Block {block.index}: {block.missing} packets missing; the peak is in channel {peaks[-1]}")
            signal.signal(signal.SIGINT, usual)
    assert options.source or peaks == tones


if __name__ == "__main__":
    try:
        main()
    except gpunetio.Error as error:
        sys.exit(str(error))
