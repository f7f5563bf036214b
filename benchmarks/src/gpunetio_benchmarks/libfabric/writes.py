"""`gpunetio bench libfabric`: what posting from a kernel costs, beside libfabric alone."""

import ctypes
import importlib.util
import os
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gpunetio
from gpunetio import rdma
from gpunetio_benchmarks.baselines import host_address
from gpunetio_benchmarks.harness import (
    Benchmark,
    Row,
    Session,
    not_run,
)
from gpunetio_benchmarks.rig import Rig, distinct_words, verify_and_clear

HERE = Path(__file__).parent
CASES = (("64 KiB", 2**16, 2**15), ("64 B", 64, 2**18))  # name, bytes, writes
LOOPBACK = {"driver": "tcp", "interface": "lo", "address": "127.0.0.1", "ordering": "auto", "hmem": False}
THREADS = 32


def _build_baseline() -> Any:
    def variable(name: str, default: str = "") -> list[str]:
        return shlex.split(os.environ.get(name, default))

    with tempfile.TemporaryDirectory(prefix="gpunetio-bench-") as folder:
        built = f"{folder}/baseline.so"
        command = [*variable("CXX", "c++"), *variable("CPPFLAGS"), "-std=c++17", "-O2", "-fPIC", "-shared", "-pthread"]
        command += [str(HERE / "baseline.cpp"), *variable("LDFLAGS"), "-lfabric", "-o", built]
        try:
            subprocess.run(command, capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError):
            raise gpunetio.Unavailable(
                f"The baseline did not build: {shlex.join(command)}. Install a compiler and libfabric's headers "
                "(apt install g++ libfabric-dev), or set CXX, CPPFLAGS and LDFLAGS."
            ) from None
        plain_writes = ctypes.CDLL(built).plain_writes
    plain_writes.argtypes, plain_writes.restype = [ctypes.c_void_p] * 3 + [ctypes.c_size_t] * 3, ctypes.c_double
    return plain_writes


def _rows(session: Session, near: rdma.Device, far: rdma.Device) -> Iterator[Row]:
    from gpunetio_libfabric import library
    from gpunetio_libfabric._native import ffi, lib
    from gpunetio_libfabric.config import Config

    details, window, plain_writes = near.info.details, lib.GPUNETIO_OFI_WINDOW, _build_baseline()
    chosen = details["provider"], details["address"]
    port = next(one for one in library.ports("tcp", Config()) if (one.provider, str(one.ip)) == chosen)
    rig = Rig(session, near, HERE / "writes.cu")

    def row(case: str, nbytes: int, writes: int) -> Row:
        count, words = max(writes // (64 if session.quick else 1), window), distinct_words(nbytes * window)
        amount, unit = (count * nbytes / 1e9, "GB/s") if nbytes > 64 else (count / 1e6, "M/s")
        source, target, nanoseconds = rig.host(words), far.alloc(words.size, "uint64", memory="host"), rig.host(1)

        def from_a_kernel() -> float:
            with near.queue(window) as queue, far.queue(window) as peer:
                queue.connect(peer.address)
                peer.connect(queue.address)
                arguments = (queue, near.attach(target.descriptor), source, nbytes, window, count, nanoseconds)
                rig.kernels.write_all(1, THREADS, arguments).wait()
            return amount / int(nanoseconds.read()[0]) * 1e9

        def from_a_loop() -> float:
            places = int(ffi.cast("uintptr_t", port.info)), host_address(source), host_address(target)
            if (seconds := float(plain_writes(*places, nbytes, window, count))) < 0:
                raise gpunetio.Error(f"The plain loop failed with error {-seconds:.0f}. FI_LOG_LEVEL=warn says why.")
            return amount / seconds

        rates = session.measure(
            {"kernel": from_a_kernel, "loop": from_a_loop}, lambda _: verify_and_clear(target, words)
        )
        note = f"{details['provider']} of libfabric {details['libfabric']}, {window} under way"
        return Row(case, rates["kernel"], unit, baseline=rates["loop"], note=note)

    return (row(*case) for case in CASES)


def on_loopback(session: Session) -> dict[str, Any]:
    """Keywords of gpunetio.open."""
    if not importlib.util.find_spec("gpunetio_libfabric"):
        raise gpunetio.Unavailable(
            "The libfabric backend is a distribution of its own: pip install ./backends/libfabric"
        )
    return {"backend": "libfabric", "nic": "lo", "backends": {"libfabric": LOOPBACK}, **session.where}


def _run(session: Session) -> Iterator[Row]:
    try:
        keywords = on_loopback(session)
        with gpunetio.open("rdma", **keywords) as near, gpunetio.open("rdma", **keywords) as far:
            yield from _rows(session, near, far)
    except gpunetio.Unavailable as error:
        yield not_run(error)


BENCHMARK = Benchmark(
    "libfabric",
    "Puts from one warp between two devices, over libfabric's tcp provider on loopback, in host memory, each "
    "delivery-complete. The backend lets puts that wait together share one libfabric write.",
    "a C loop of fi_writemsg with the same provider, memory, window and completion level, and no kernel",
    _run,
    runs_on="libfabric/tcp",
)
