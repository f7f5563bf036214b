"""Plots the spectrum of a VITA 49 stream. An assembler puts the packets in order, and counts those that are lost.

    python vita49.py sky.pcap --plot sky.png    # or udp://239.1.2.3:4991, or ens1f0

With no source, it makes a capture of a tone in which packets are swapped, repeated and lost.
On a live source, Ctrl-C plots what has come.
"""

import argparse
import hashlib
import itertools
import re
import signal
import struct
import sys
import tempfile
import threading
from pathlib import Path

import numpy

import gpunetio
from gpunetio import eth

PORT, BLOCK_PACKETS = 4991, 16
RATE, FORMAT, TWO_WORD_FIELDS, MORE_INDICATORS = 1 << 21, 1 << 15, 0x3E328000, 0x8E


def write_tone(path):
    """8-bit samples at 1 MS/s, with a tone 125 kHz above the centre."""
    tone = 90 * numpy.exp(2j * numpy.pi * numpy.arange(64 * 512) / 8)
    values = (tone.view(float) + numpy.random.default_rng(0).normal(0, 5, 2 * tone.size)).round().astype("int8")
    data = [
        struct.pack("!II", 1 << 28 | n % 16 << 16 | 258, 0) + values[1024 * n :][:1024].tobytes() for n in range(64)
    ]
    context = struct.pack("!3IQII", 4 << 28 | 7, 0, 1 << 21 | 1 << 15, 1_000_000 << 20, 0xA00001C7, 0)
    with path.open("wb") as file:
        file.write(struct.pack("<IHH8xII", 0xA1B2C3D4, 2, 4, 65535, 1))
        for packet in [context, *data[:15], data[16], data[15], *data[17:31], *data[32:40], *data[39:]]:
            ip = struct.pack("!HH4xBB10x", 0x4500, 28 + len(packet), 64, 17)
            frame = bytes(12) + b"\x08\x00" + ip + struct.pack("!4H", PORT, PORT, 8 + len(packet), 0) + packet
            file.write(struct.pack("<4I", 0, 0, len(frame), len(frame)) + frame)
    return str(path)


def sample_bits(format_word):
    bits, field_bits = (format_word & 63) + 1, (format_word >> 6 & 63) + 1
    is_signed_iq, has_no_gaps = format_word >> 24 & 0x7F == 0x20, format_word >> 31 or 32 % bits == 0
    if not (is_signed_iq and has_no_gaps and bits == field_bits <= 16):
        sys.exit(f"The sample format is {format_word:#010x}. This reads packed, signed I and Q of up to 16 bits.")
    return bits


def parse(packet):
    """Its type, stream id and payload. A class id and two timestamps may come first, and a trailer last."""
    header = int.from_bytes(packet[:4])
    kind, size = header >> 28, 4 * (header & 0xFFFF)
    start = 4 + 4 * (kind > 0) + 8 * (header >> 27 & 1) + 4 * bool(header >> 22 & 3) + 8 * bool(header >> 20 & 3)
    payload = packet[start : size - 4 * (kind < 2 and header >> 26 & 1)] if size <= len(packet) else b""
    return kind, int.from_bytes(packet[4:8]) if kind else None, payload


def read_context(context):
    """The rate and the format. Bits of its first word say which fields follow, from bit 30 down."""
    present, fields = int.from_bytes(context[:4]), {}
    at = 4 + 4 * (present & MORE_INDICATORS).bit_count()
    for field in (1 << bit for bit in range(30, 14, -1) if present >> bit & 1):
        size = 8 if field & TWO_WORD_FIELDS else 4
        fields[field], at = context[at : at + size], at + size
    if RATE in fields and FORMAT in fields:
        return int.from_bytes(fields[RATE]) / 2**20, int.from_bytes(fields[FORMAT][:4])
    return None


def describe(rx, source, most):
    """The first stream's id, payload size, rate and format, from its packets as they come."""
    data, contexts, cut = None, {}, 0
    for batch in itertools.islice(rx.batches(packets=1), most):
        kind, stream, payload = parse(batch.payloads.tobytes())
        cut += not payload
        if payload and kind < 2:
            data = data or (stream, len(payload))
        elif payload and kind == 4:
            contexts[stream] = read_context(payload) or contexts.get(stream)
        if data and (
            context := contexts.get(data[0]) or (data[0] is None and next(filter(None, contexts.values()), 0))
        ):
            return *data, *context
    if data:
        sys.exit("No context packet gave the sample format and rate. If they are rare, raise --packets.")
    hint = f"{cut} packets were cut short, as by a snap length, or malformed" if cut else "Check --port"
    sys.exit(f"No VITA 49 data came from {source}. {hint}. {rx.stats()}")


def unpack(xp, payloads, bits):
    """Their values are signed, big-endian and packed with no gaps: I, Q, I, Q."""
    count = payloads.shape[1] * 4 // bits * 2
    digits = xp.unpackbits(payloads.ravel()).reshape(len(payloads), -1)[:, : count * bits].reshape(-1, count, bits)
    weights = xp.asarray([-1, *(0.5**place for place in range(1, bits))], "float32")
    return (digits * weights).sum(axis=2).view("complex64")


def stop_at_silence(rx, seconds, finished):
    before = None
    while not finished.wait(seconds if before else 0) and (stats := rx.stats()) != before:
        before = stats
    rx.stop()


def spectrum(source, port, packets, silence):
    """Gives frequencies in hertz, and the power at each in decibels below full scale."""
    with gpunetio.open("eth", source=source) as dev:
        xp, rx, is_file = dev.xp, dev.receiver(udp_port=port), Path(source).is_file()
        usual, finished = signal.signal(signal.SIGINT, lambda *_: rx.stop()), threading.Event()
        if not is_file:
            threading.Thread(target=stop_at_silence, args=(rx, silence, finished), daemon=True).start()
        total, used, digest = 0, 0, hashlib.sha256()
        try:
            stream, payload_bytes, rate, format_word = describe(rx, source, max(packets, 100))
            bits, place = sample_bits(format_word), eth.placements.vita49(stream)
            window = xp.hanning(payload_bytes * 4 // bits)  # each packet has a transform, so a lost one smears nothing
            if is_file:
                rx.reset()  # to its start
            assembler = eth.Assembler(rx, packets=BLOCK_PACKETS, payload_bytes=payload_bytes, place=place)
            for block in assembler:
                payloads = block.data[block.present][: packets - used]
                total += (abs(xp.fft.fft(unpack(xp, payloads, bits) * window) / window.sum()) ** 2).sum(axis=0)
                digest.update(payloads.tobytes())
                if (used := used + len(payloads)) == packets:
                    print(f"Stopped at --packets {packets}")
                    break
        except gpunetio.QueueError as error:  # as when a capture is cut off: what came before is good
            print(error, file=sys.stderr)
        finally:
            finished.set()
            signal.signal(signal.SIGINT, usual)
        if not used:
            sys.exit(f"No VITA 49 data came from {source} after its context.")
        print(f"{used} data packets\n{assembler.stats()}\n{rx.stats()}\nSHA-256 of the payloads: {digest.hexdigest()}")

    power = numpy.array(total.tolist()) / used
    hertz = numpy.fft.fftfreq(power.size, 1 / rate)
    print(f"{bits}-bit samples at {rate / 1e6:g} MS/s; the peak is at {hertz[power.argmax()] / 1e3:+g} kHz")
    return numpy.fft.fftshift(hertz), numpy.fft.fftshift(10 * numpy.log10(power + 1e-20))


def plot(hertz, decibels, path):
    try:
        from matplotlib.figure import Figure
    except ImportError:
        sys.exit("Plotting needs matplotlib: pip install matplotlib")
    figure = Figure(figsize=(9, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="Offset from the centre (MHz)", ylabel="Power (dBFS)", xmargin=0)
    axes.plot(hertz / 1e6, decibels, linewidth=0.8)
    axes.grid(alpha=0.3)
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        sys.exit(f"The plot cannot be saved as {path}: {error}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", nargs="?", help="a capture, a udp:// URL or an interface")
    parser.add_argument("--port", type=int, help=f"the URL's, else {PORT}")
    parser.add_argument("--packets", type=int, default=2000, help="stop after this many (%(default)s)")
    parser.add_argument("--silence", type=float, default=5, help="or after this many seconds of none (%(default)s)")
    parser.add_argument("--plot", metavar="FILE", help="where to save the plot")
    options = parser.parse_args(arguments)
    if options.packets < 1 or not 0 < options.silence < 1e9:
        parser.error("--packets and --silence must be above 0")
    with tempfile.TemporaryDirectory() as folder:
        source = options.source or write_tone(Path(folder, "tone.pcap"))
        port = options.port or (None if re.match(r"(?i)udp://.*:\d+/?$", source) else PORT)
        hertz, decibels = spectrum(source, port, options.packets, options.silence)
    assert options.source or hertz[decibels.argmax()] == 125e3
    if options.plot:
        plot(hertz, decibels, options.plot)


if __name__ == "__main__":
    try:
        main()
    except gpunetio.Error as error:
        sys.exit(str(error))
