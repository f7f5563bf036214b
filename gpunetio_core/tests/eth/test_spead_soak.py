"""Minutes of spead2's own sender, with loss, repeats, reordering and silences, into a consumer that runs an FFT."""

import os
import random
import re
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy
import pytest

import gpunetio
from gpunetio import eth

PAYLOAD_BYTES, HEAP_PACKETS, BLOCK_PACKETS = 8192, 2, 128
HEAPS_A_SECOND, BURST = 1000, 10
SILENCES = {0.2: 0.01, 0.4: 0.2, 0.8: 0.03}  # where each starts, and how long it lasts, as shares of the whole
SAMPLES = numpy.random.default_rng(0).integers(256, size=(997, PAYLOAD_BYTES), dtype="uint8")


def plan(seconds):
    """The heaps in the order in which they are sent, and how many of those are repeats."""
    chance, count = random.Random(0), int(seconds * HEAPS_A_SECOND * (1 - sum(SILENCES.values())))
    kept = [n for n in range(1, count) if chance.random() > 0.01 and n // 300 % 17 != 5]
    again = [n for n in kept if chance.random() < 0.02]
    return sorted(kept + again, key=lambda n: n + chance.uniform(0, 20)), len(again)


def send(port, seconds):
    import spead2.send

    config = spead2.send.StreamConfig(max_packet_size=PAYLOAD_BYTES + 48)
    stream, (order, _) = spead2.send.UdpStream(spead2.ThreadPool(), [("127.0.0.1", port)], config), plan(seconds)
    silences = {int(start * len(order)): share * seconds for start, share in SILENCES.items()}
    for place, number in enumerate(order):
        time.sleep(silences.get(place, 0) + (place % BURST == 0) * 0.9 * BURST / HEAPS_A_SECOND)
        heap = spead2.send.Heap(spead2.Flavour(4, 64, 48, 0))
        heap.repeat_pointers = True
        data = SAMPLES[(HEAP_PACKETS * number + numpy.arange(HEAP_PACKETS)) % len(SAMPLES)].ravel()
        heap.add_item(spead2.Item(0x3300, "samples", "", data.shape, data.dtype, value=data))
        stream.send_heap(heap, number)


def resident_kib():
    return int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def is_right(xp, samples, block, present):
    rows = (block.index * BLOCK_PACKETS + xp.arange(BLOCK_PACKETS)) % len(samples)
    spectrum = xp.fft.rfft(block.data.astype("float32"))
    checks = block.present == present, block.data == samples[rows] * present[:, None]
    return [*map(xp.all, checks), xp.allclose(spectrum[:, 0].real, block.data.sum(axis=1), rtol=1e-4)] == [True] * 3


def soak(seconds):
    """Gives the process's resident KiB at each block."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    (order, repeats), indices, resident = plan(seconds), [], []
    sent = numpy.zeros((max(order) * HEAP_PACKETS // BLOCK_PACKETS + 1, BLOCK_PACKETS), bool)
    sent.reshape(-1, HEAP_PACKETS)[order] = True
    with gpunetio.open("eth", source=f"udp://127.0.0.1:{port}", timeout=seconds / 10) as dev:
        xp, rx, place = dev.xp, dev.receiver(), eth.placements.spead(HEAP_PACKETS * PAYLOAD_BYTES)
        samples, assembler = (
            xp.asarray(SAMPLES),
            eth.Assembler(rx, BLOCK_PACKETS, PAYLOAD_BYTES, place=place, blocks=64),
        )
        # CuPy's first uses can take longer than the blocks last.
        nothing = eth.Block(0, xp.zeros_like(samples[:BLOCK_PACKETS]), xp.zeros(BLOCK_PACKETS, bool), BLOCK_PACKETS, 0)
        assert is_right(xp, samples, nothing, nothing.present)
        with subprocess.Popen([sys.executable, __file__, str(port), str(seconds)], env=os.environ) as sender:
            threading.Thread(target=lambda: (sender.wait(), rx.stop())).start()
            try:
                for block in assembler:
                    assert is_right(xp, samples, block, xp.asarray(sent[block.index])), (assembler.stats(), rx.stats())
                    indices.append(block.index)
                    resident.append(resident_kib())
            finally:
                sender.kill()
    stats = assembler.stats()
    assert indices == numpy.flatnonzero(sent.any(axis=1)).tolist()
    assert (stats.placed, stats.repeated, stats.lost) == (sent.sum(), HEAP_PACKETS * repeats, (~sent).sum())
    return resident


@pytest.mark.parametrize(
    "seconds", [pytest.param(6, marks=pytest.mark.slow), pytest.param(180, marks=pytest.mark.thorough)]
)
@pytest.mark.timeout(600)
def test_a_disordered_stream_arrives_as_exactly_the_right_blocks(missing_tool, seconds):
    if subprocess.run([sys.executable, "-c", "import spead2"]).returncode:
        missing_tool("Install spead2.")
    resident = soak(seconds)
    assert resident[-1] < resident[min(100, len(resident) - 1)] + 16384


if __name__ == "__main__":
    send(int(sys.argv[1]), float(sys.argv[2]))
