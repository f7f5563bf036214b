"""Checks that need the package installed. `python scenes.py NAME [ARGUMENT]` runs one."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy
import pytest

import gpunetio

SOURCE = r"""
#include <gpunetio/rdma.cuh>
using namespace gpunetio;

extern "C" __global__ void write_all(rdma::Queue q, rdma::Remote dst, Buffer src, unsigned rounds) {
    for (unsigned round = 0; round < rounds && q.status() == Status::ok; ++round) q.put(dst, src, src.size());
    q.flush();
}

extern "C" __global__ void await_signal(rdma::Queue q, Signal signal) { q.wait_signal(signal, 1); }

extern "C" __global__ void shift(rdma::Queue a, rdma::Queue b, Buffer both, size_t by, size_t bytes) {
    const rdma::Receipt receipt = b.recv(both + by, bytes);
    a.wait(a.send(both, bytes));
    b.wait(receipt);
}
"""


def device(timeout=60, **config):
    return gpunetio.open(
        "rdma", backend="libfabric", timeout=timeout, backends={"libfabric": {"driver": "tcp"} | config}
    )


def bad_settings():
    for config, words in [
        ({"driver": "nonesuch"}, "fi_info -p nonesuch"),
        ({"driver": "shm"}, "not supported"),
        ({"interface": "nonesuch"}, r"no port 'nonesuch'(?s:.*)lo \(127.0.0.1\)"),
        ({"address": "192.0.2.9"}, "no port '192.0.2.9'"),
        ({"address": "somewhere"}, "address"),
        ({"ordering": "loose"}, "ordering"),
        ({"connect_timeout": 0}, "connect_timeout"),
    ]:
        with pytest.raises(gpunetio.Error, match=words):
            device(**config)
    with device(address="127.0.0.1", ordering="none") as dev:
        assert dev.info.details["signals"] == "wait until writes are delivered"
    assert not [name for name in os.environ if name.startswith("FI_")]


def bad_addresses():
    with device() as dev:
        queue, good = dev.queue(), json.loads(dev.queue().address)
        for change, words in [
            ({"version": 1}, "version 1"),
            ({"provider": "efa"}, "provider 'efa'"),
            ({"loopback": "0123"}, "on loopback"),
            ({"name": "00"}, "refused the peer's address"),
            ({"name": "no hex"}, "name"),
            ({"token": 0}, "token"),
        ]:
            with pytest.raises(gpunetio.WireError, match=words):
                queue.connect(json.dumps(good | {"queue": good["queue"] | change}).encode())
        queue.connect(json.dumps(good).encode())


def joined(near, far):
    a, b = near.queue(), far.queue()
    a.connect(b.address)
    b.connect(a.address)
    return a, b


def steady_puts():
    """They keep a wait for a signal going past its deadline."""
    with device() as near, device(timeout=1) as far:
        (a, b), source, target, signals = joined(near, far), near.alloc(64), far.alloc(64), far.signals(1)
        module, remote, tell = (
            gpunetio.compile(SOURCE, near),
            near.attach(target.descriptor),
            near.attach(signals.descriptor),
        )
        near.preload()
        module.write_all(1, 1, (a, remote, source, 1)).wait()
        waiting = gpunetio.compile(SOURCE, far).await_signal(1, 1, (b, signals), stream=far.stream())
        for _ in range(20):
            time.sleep(0.1)
            module.write_all(1, 1, (a, remote, source, 1)).wait()
        a.signal(tell).wait()
        waiting.wait()


def blocked_copies():
    """A timeout names them, on a device that has GPU buffers."""
    import staging  # noqa: F401 - it takes all memory for a GPU's

    with device(timeout=0.2) as dev:
        (a, _), signals = joined(dev, dev), dev.signals(1)
        with pytest.raises(gpunetio.QueueError, match=r"timed out(?s:.*)tensor\.cpu"):
            gpunetio.compile(SOURCE, dev).await_signal(1, 1, (a, signals)).wait()


def overlapping_send():
    with device() as dev:
        (a, b), both, data = joined(dev, dev), dev.alloc(2 << 20), os.urandom(2 << 20)
        both.write(data)
        module = gpunetio.compile(SOURCE, dev)
        module.shift(1, 1, (a, b, both, 1 << 20, 1 << 20)).wait()
        with pytest.raises(gpunetio.QueueError, match="overlaps the receive"):
            module.shift(1, 1, (a, b, both, 4096, 1 << 20)).wait()
        assert bytes(both.read()) == data[: 1 << 20] * 2
        a.reset()
        b.reset()


def named_interface():
    with device() as dev:
        (unnamed,) = (one for one in dev.info.candidates if one.nic == "near")
        assert (dev.info.nic, unnamed.available) == ("lo", False)
    with gpunetio.open("rdma", backends={"libfabric": {"interface": "near"}}) as dev:
        assert (dev.info.backend, dev.info.tier, dev.info.software) == ("libfabric", "proxy", True)
        assert "network" in dev.info.capabilities


def peer():
    with device() as dev:
        queue, memory = dev.queue(), dev.alloc(4096, "uint8")
        print(queue.address.decode(), memory.descriptor.decode(), sep="\n", flush=True)
        queue.connect(input().encode())
        input()


def start_peer():
    return subprocess.Popen([sys.executable, __file__, "peer"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def route_to(child, dev):
    """A queue, and the peer's buffer. The provider dials only at the first post."""
    queue = dev.queue()
    queue.connect(child.stdout.readline().strip())
    child.stdin.write(queue.address + b"\n")
    child.stdin.flush()
    return queue, dev.attach(child.stdout.readline().strip())


def suspended_while_connecting():
    """Both processes stand still for longer than connect_timeout, and the peer wakes last."""
    child = start_peer()
    try:
        with device(connect_timeout=2) as dev:
            write, source = gpunetio.compile(SOURCE, dev).write_all, dev.alloc(4096, "uint8")
            route = route_to(child, dev)
            child.send_signal(signal.SIGSTOP)
            os.waitpid(child.pid, os.WUNTRACED)
            first = write(1, 1, (*route, source, 1))
            script = 'sleep 0.2; kill -STOP "$0"; sleep 2.5; kill -CONT "$0"; sleep 0.2; kill -CONT "$1"'
            subprocess.run(["sh", "-c", script, str(os.getpid()), str(child.pid)], check=True)
            first.wait()
            assert route[0].error is None
    finally:
        child.kill()


def frozen_before_connecting():
    child = start_peer()
    try:
        with device(connect_timeout=0.5) as dev:
            write, route = gpunetio.compile(SOURCE, dev).write_all, route_to(child, dev)
            child.send_signal(signal.SIGSTOP)
            os.waitpid(child.pid, os.WUNTRACED)
            with pytest.raises(gpunetio.QueueError, match="connect_timeout"):
                write(1, 1, (*route, dev.alloc(4096, "uint8"), 1)).wait()
    finally:
        child.kill()


def lost_peers():
    """A killed peer fails its own queue, a frozen one holds up no close, and a third queue goes on."""
    children = [start_peer(), start_peer()]
    try:
        with device(connect_timeout=2) as dev:
            write, source = gpunetio.compile(SOURCE, dev).write_all, dev.alloc(4096, "uint8")
            source.write(7)
            routes = []
            for child in children:
                routes.append(route_to(child, dev))
                write(1, 1, (*routes[-1], source, 1)).wait()

            endless = write(1, 1, (*routes[0], source, 2**32 - 1))
            children[0].kill()
            with pytest.raises(gpunetio.QueueError, match="peer") as raised:
                endless.wait()
            assert (raised.value.queue, raised.value.status) == (routes[0][0], "error")
            write(1, 1, (*routes[1], source, 1)).wait()

            children[1].send_signal(signal.SIGSTOP)
            os.waitpid(children[1].pid, os.WUNTRACED)
            stuck = write(1, 1, (*routes[1], source, 1), stream=dev.stream())
            near, far, target = dev.queue(), dev.queue(), dev.alloc(4096, "uint8")
            near.connect(far.address)
            far.connect(near.address)
            write(1, 1, (near, dev.attach(target.descriptor), source, 1)).wait()
            assert (target.read() == 7).all()
            routes[1][0].close()
            with pytest.raises(gpunetio.QueueError, match="closed"):
                stuck.wait()
    finally:
        for child in children:
            child.kill()


def closing_under_fire():
    """The provider is in the midst of long writes to a buffer when it closes."""
    with device() as near, device() as far:
        queue, other = near.queue(), far.queue()
        queue.connect(other.address)
        other.connect(queue.address)
        source, array = near.alloc(8 << 20, "uint8"), numpy.zeros(8 << 20, "uint8")
        source.write(7)
        target = far.register(array)
        endless = gpunetio.compile(SOURCE, near).write_all(1, 1, (queue, near.attach(target.descriptor), source, 10**9))
        while not array[-1]:
            assert not endless.done()
            time.sleep(0.001)
        target.close()
        array[:] = 0
        with pytest.raises(gpunetio.QueueError, match="the peer has closed that memory"):
            endless.wait()
        assert not array.any()
        assert other.error is None


def lost_write(shim):
    """Only the event queue tells of it, and closing the endpoint then waits for the kernel."""
    with device(library=shim, hmem=True, connect_timeout=60) as dev:
        (queue, _), word, knobs = joined(dev, dev), dev.alloc(8, memory="host"), ctypes.CDLL(shim)
        write_all, remote = gpunetio.compile(SOURCE, dev).write_all, dev.attach(word.descriptor)
        write_all(1, 1, (queue, remote, word, 1)).wait()
        knobs.shim_lose_writes()
        knobs.shim_hold_closes(True)
        try:
            launch = write_all(1, 1, (queue, remote, word, 1))
            while not launch.done():
                time.sleep(0.001)
        finally:
            knobs.shim_hold_closes(False)
        with pytest.raises(gpunetio.QueueError, match="No route to host") as raised:
            launch.wait()
        assert raised.value.status == "error"


def needs_cuda(shim):
    os.environ["SHIM_NEEDS_CUDA"] = "1"
    with device(library=shim) as dev:
        dev.queue()
    with device(library=shim, hmem=True) as dev, pytest.raises(gpunetio.Unavailable, match="turn hmem off"):
        dev.queue()


def older_library(shim):
    os.environ["SHIM_MINOR_VERSION"] = "15"
    with device(library=shim, hmem=True) as dev:
        joined(dev, dev)


def flat_memory():
    """A completion ring sized for a thousand peers would still be touching new pages: some 2 MiB of them here."""
    with device() as dev:
        near, far, word = dev.queue(), dev.queue(), dev.alloc(8)
        near.connect(far.address)
        far.connect(near.address)
        write_all, remote, resident = gpunetio.compile(SOURCE, dev).write_all, dev.attach(word.descriptor), []
        for rounds in (40_000, 200_000):
            write_all(1, 1, (near, remote, word, rounds)).wait()
            resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE"))
        assert resident[1] - resident[0] < 1 << 20, resident


def nvrtc():
    from gpunetio._core.kernels.compile import make_program
    from gpunetio._runtime.program import read_signatures

    try:
        from gpunetio._runtime.cuda.nvrtc import Nvrtc

        compilers = [Nvrtc("sm_90"), *[Nvrtc("sm_75")] * (os.environ.get("WHOLE_SUITE") == "1")]
    except (ImportError, gpunetio.Unavailable):
        sys.exit("NVRTC is missing")
    sys.path.append(str(Path(__file__).parents[3]))
    from gpunetio_core.tests.test_nvrtc import EVERY_CALL, quickly

    # Naming the type fails the build unless the generated list has brought in its header.
    source = EVERY_CALL + "static_assert(sizeof(gpunetio::libfabric::Queue) > 0);"
    for compiler in compilers:
        program = quickly(make_program(source, tuple(map(Path, gpunetio.include_dirs())), {}, ()))
        assert set(read_signatures(compiler.build(program))) == {"every_call"}


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
