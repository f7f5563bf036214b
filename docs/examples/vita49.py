"""Plots the spectrum of a VITA 49 stream. A kernel puts the packets in order, and tells late ones from lost ones.

    python vita49.py sky.pcap --plot sky.png    # or udp://239.1.2.3:4991, or ens1f0

With no source, it makes a capture of a tone in which packets are swapped, repeated and lost.
On a live source, Ctrl-C plots what has come.
"""

import argparse
import hashlib
import re
import signal
import struct
import sys
import tempfile
from pathlib import Path

import numpy

import gpunetio

SOURCE = r"""
#include <gpunetio/eth.cuh>
using namespace gpunetio;

// The counter has 4 bits, so a packet is taken to be at most 8 ahead of the newest, or 7 behind it. A longer gap
// cannot be told from a step back. A missing packet is waited for until one more than kWait ahead of it has come.
constexpr int kWait = 4;

struct Stream { uint64_t format, rate, late, too_late, repeated, ignored, filled_up; };

// Bits of a context packet's first word say which fields follow, from bit 30 down.
__device__ void read_context(eth::Bytes context, Stream& stream) {
    constexpr uint32_t kRate = 1 << 21, kFormat = 1 << 15, kTwoWordFields = 0x3e328000, kMoreIndicators = 0x8e;
    uint32_t present = context.be<uint32_t>(0), at = 4 + 4 * __popc(present & kMoreIndicators);
    for (uint32_t field = 1 << 30; field >= kFormat; field >>= 1) {
        if (!(present & field)) continue;
        if (field == kRate) stream.rate = context.be<uint64_t>(at);
        if (field == kFormat) stream.format = context.be<uint32_t>(at);
        at += field & kTwoWordFields ? 8 : 4;
    }
}

// Puts each payload in the row of its sequence number. The threads of the one block share each packet, and reach
// the same decisions.
extern "C" __global__ void collect(eth::Receiver rx, uint64_t silence_ms, uint8_t* payloads, uint32_t* sizes, int rows,
                                   size_t row_bytes, Stream* result) {
    Stream stream = {};
    int64_t followed = -1;                         // the first stream id that it sees
    int newest = -1, newest_counter = 0;
    uint32_t arrived = 0;                          // bit n: the packet n before the newest
    for (eth::Packet p : rx.each(Scope::block, Timeout::ms(silence_ms))) {
        eth::Bytes packet = p.udp_payload();
        uint32_t header = packet.be<uint32_t>(0), type = header >> 28, counter = header >> 16 & 15;
        bool is_data = type < 2, is_context = type == 4;
        if (!is_data && !is_context) continue;
        // A stream id, a class id and two timestamps may come first, and a trailer last.
        int start = 4 + 4 * (type != 0) + 8 * (header >> 27 & 1) + 4 * !!(header >> 22 & 3) + 8 * !!(header >> 20 & 3);
        int end = 4 * (header & 0xffff) - 4 * (is_data && header >> 26 & 1);
        bool is_whole = start < end && packet.has(0, end) && size_t(end - start) <= row_bytes;
        uint32_t id = type ? packet.be<uint32_t>(4) : 0;
        if (is_whole && followed < 0) followed = id;
        if (!is_whole || id != followed) { ++stream.ignored; continue; }
        eth::Bytes payload = packet.slice(start, end - start);
        if (is_context) { read_context(payload, stream); continue; }

        if (newest < 0) newest = kWait, newest_counter = counter;  // leaves rows for any that the first overtook
        int behind = (newest_counter - counter) & 15;
        if (behind >= 8) {
            newest += 16 - behind, arrived <<= 16 - behind, newest_counter = counter;
            behind = 0;
            if (newest >= rows) { stream.filled_up = 1; break; }
        }
        if (arrived >> behind & 1) { ++stream.repeated; continue; }
        if (behind > kWait) { ++stream.too_late; continue; }
        stream.late += behind > 0;
        arrived |= 1 << behind;
        uint8_t* row = payloads + (newest - behind) * row_bytes;
        for (size_t i = threadIdx.x; i < payload.size(); i += blockDim.x) row[i] = payload.data()[i];
        if (threadIdx.x == 0) sizes[newest - behind] = payload.size();
    }
    if (threadIdx.x == 0) *result = stream;
}

// A block for each row. Its values are signed, big-endian and packed with no gaps: I, Q, I, Q.
extern "C" __global__ void unpack(uint8_t* payloads, size_t row_bytes, int bits, int count, float* values) {
    eth::Bytes row(payloads + blockIdx.x * row_bytes, row_bytes);
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
        uint32_t window = 0;
        for (int byte = 0; byte < 3; ++byte) window |= uint32_t(row.be<uint8_t>(i * bits / 8 + byte)) << 8 * (3 - byte);
        int32_t value = int32_t(window << (i * bits % 8)) >> (32 - bits);
        values[size_t(blockIdx.x) * count + i] = float(value) / (1 << (bits - 1));
    }
}
"""
PORT, ROW_BYTES, THREADS = 4991, 9000, 64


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


def spectrum(source, port, packets, silence):
    """Gives frequencies in hertz, and the power at each in decibels below full scale."""
    with gpunetio.open("eth", source=source) as dev:
        module, rows = gpunetio.compile(SOURCE, dev), packets + 4
        payloads, sizes, stream = dev.alloc((rows, ROW_BYTES)), dev.alloc(rows, "uint32"), dev.alloc(7, "uint64")
        rx = dev.receiver(udp_port=port)
        usual = signal.signal(signal.SIGINT, lambda *_: rx.stop())
        try:
            module.collect(1, THREADS, (rx, round(1000 * silence), payloads, sizes, rows, ROW_BYTES, stream)).wait()
        except gpunetio.QueueError as error:  # as when a capture is cut off: what came before is good
            print(error, file=sys.stderr)
        finally:
            signal.signal(signal.SIGINT, usual)

        format_word, rate, late, too_late, repeated, ignored, filled_up = stream.read().tolist()
        if filled_up:
            print(f"Stopped at --packets {packets}, with more to come")
        sizes = sizes.read()
        if not (filled := sizes.nonzero()[0]).size:
            hint = f"{ignored} packets were cut short, as by a snap length, or malformed" if ignored else "Check --port"
            sys.exit(f"No VITA 49 data came from {source}. {hint}. {rx.stats()}")
        used, digest = filled[-1] + 1, hashlib.sha256()
        for row, size in zip(payloads.read(), sizes, strict=True):
            digest.update(row[:size])
        print(f"{filled.size} data packets, {late} of them late; {used - filled[0] - filled.size} lost")
        print(f"Left out: {too_late} too late, {repeated} repeated, {ignored} malformed or of another stream")
        print(f"{rx.stats()}\nSHA-256 of the payloads: {digest.hexdigest()}")

        if not (format_word and rate):
            sys.exit("No context packet gave the sample format and rate. If they are rare, raise --packets.")
        bits, rate = sample_bits(format_word), rate / 2**20
        count = int(sizes.max()) * 4 // bits  # complex samples in a full packet
        samples = dev.alloc((used, count), "complex64")
        module.unpack(int(used), THREADS, (payloads, ROW_BYTES, bits, 2 * count, samples)).wait()
        whole = samples.read()[sizes[:used] == sizes.max()]

    window = numpy.hanning(count)  # each packet has its own transform, so a lost one smears nothing
    power = (abs(numpy.fft.fft(whole * window) / window.sum()) ** 2).mean(axis=0)
    hertz = numpy.fft.fftfreq(count, 1 / rate)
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
