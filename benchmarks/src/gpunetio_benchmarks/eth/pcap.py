"""eth-pcap: how fast a capture reaches a kernel."""

import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import gpunetio
from gpunetio.backend import load_library
from gpunetio_benchmarks._native import ffi, lib
from gpunetio_benchmarks.eth import capture
from gpunetio_benchmarks.harness import (
    Benchmark,
    Row,
    Session,
    not_run,
    verify,
)

KERNELS = Path(__file__).with_name("pcap.cu")
SONAMES = "libpcap.so.1", "libpcap.so.0.8"  # the second is Debian's name
CALLS = "pcap_open_offline", "pcap_next_ex", "pcap_close"
BLOCK_PACKETS = 4096


def _rows(session: Session, path: Path) -> Iterator[Row]:
    libpcap, on_gpu = load_library(*SONAMES, needs=CALLS, remedy="Install it: apt install libpcap0.8."), session.on_gpu
    sample = capture.write(path, session.scaled(1 << 20, 4096 if session.quick else 1 << 17))

    def plain_loop() -> float:
        calls, start = [ffi.cast("void*", libpcap.address(name)) for name in CALLS], time.perf_counter()
        nbytes = lib.gpunetio_pcap_loop(*calls, os.fsencode(path))
        seconds = time.perf_counter() - start
        verify("number of bytes that libpcap read", nbytes, sample.packets * capture.FRAME_BYTES)
        return sample.packets / seconds / 1e6

    def into(kernel: gpunetio.Kernel, shape_on_gpu: tuple[int, int], expected: int, *options: object) -> float:
        total.write(0)
        start = time.perf_counter()
        with device.receiver() as rx:
            kernel(*(shape_on_gpu if on_gpu else (1, 1)), (rx, *options, total)).wait()
            seconds = time.perf_counter() - start
        verify("sum of the capture's payloads", total.read(), expected)
        return sample.packets / seconds / 1e6

    def into_blocks(checks: bool = False) -> float:
        start, placed, found = time.perf_counter(), 0, 0
        layout = BLOCK_PACKETS, capture.FRAME_BYTES - capture.UDP_HEADERS_BYTES, 0, (0, ">u4")
        with device.receiver() as rx, gpunetio.eth.Assembler(rx, *layout) as assembler:
            for block in assembler:
                placed += BLOCK_PACKETS - block.missing
                found += int(block.data.sum()) if checks else 0
            seconds = time.perf_counter() - start
        verify(
            "number and sum of the blocks' payloads", (placed, found), (sample.packets, sample.sum_of_bytes * checks)
        )
        return sample.packets / seconds / 1e6

    only_pcap = {"eth": {"driver": "pcap"}}
    with gpunetio.open("eth", source=path, backend="eth", require=(), backends=only_pcap, **session.where) as device:
        module, total = gpunetio.compile(KERNELS, device), device.alloc(1, "uint64", memory=session.own_memory)
        into_blocks(checks=True)
        sides = {
            "into an assembler's blocks": into_blocks,
            "every byte of each payload": lambda: into(module.read_all, (32, 128), sample.sum_of_bytes, on_gpu),
            "the first 4 bytes of each": lambda: into(module.read_numbers, (8, 64), sample.sum_of_numbers),
        }
        rates = session.measure({"libpcap": plain_loop, **sides})
    for case in sides:
        note = f"{rates[case] * capture.FRAME_BYTES / 1e3:.1f} GB/s, of {path.stat().st_size / 1e6:.0f} MB"
        yield Row(case, rates[case], "M packets/s", baseline=rates["libpcap"], note=note)


def _run(session: Session) -> Iterator[Row]:
    try:
        with tempfile.TemporaryDirectory(prefix="gpunetio-bench-") as folder:
            yield from _rows(session, Path(folder, "cached.pcap"))
    except gpunetio.Unavailable as error:
        yield not_run(error)
    except OSError as error:
        yield not_run(f"No capture could be written: {error.strerror}. Set TMPDIR to a larger disk.")


BENCHMARK = Benchmark(
    "eth-pcap",
    "A cached capture of 1,500 B packets into blocks, or a kernel that reads each UDP payload, timed from before the "
    "receiver is made.",
    "libpcap's own loop of pcap_next_ex in native code, which looks at no packet",
    _run,
    runs_on="eth/pcap",
)
