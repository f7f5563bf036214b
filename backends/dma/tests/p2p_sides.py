"""One side of a p2p link, in this process or another. As a program, it makes the calls that stdin names."""

import ctypes
import functools
import gc
import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

import numpy
import pytest

import gpunetio

BYTES = 4096
PATIENCE = 20
P2P = {"backend": "dma"}
MIXED = {"backend": "verbs_open", "backends": {"verbs_open": {"driver": "soft"}}, "also": ["dma"]}
MEMORIES = ["host", pytest.param("gpu", marks=pytest.mark.gpu)]
CALLS = ["put", "short put_signal", "put_signal", "block put_signal", "signal", "put_value", "get", "fetch_add"]


def pattern(seed):
    return numpy.random.default_rng(seed).integers(256, size=BYTES, dtype="uint8").tolist()


SENT, UNTOUCHED = pattern(1), pattern(2)


class Side:
    """Takes and gives only what JSON carries. A buffer's descriptor, as text, is its name."""

    def __init__(self, **keywords):
        self.dev = gpunetio.open("rdma", timeout=PATIENCE, **keywords)
        self.queues = [self.dev.queue(backend="dma"), *([self.dev.queue()] if "also" in keywords else [])]
        self.signals, self.source = self.dev.signals(32), self.dev.alloc(BYTES)
        self.source.write(SENT)
        self.buffers = {}

    @functools.cached_property
    def kernels(self):
        return gpunetio.compile(Path(__file__).with_name("p2p.cu"), self.dev)

    def introduction(self):
        return [self.signals.descriptor.decode(), *(queue.address.decode() for queue in self.queues)]

    def meet(self, introduction):
        signals, *addresses = introduction
        for queue, address in zip(self.queues, addresses, strict=True):
            queue.connect(address.encode())
        self.peer_signals = self.attach(signals)

    def attach(self, descriptor):
        return self.dev.attach(descriptor.encode())

    def keep(self, descriptor):
        self.kept = self.attach(descriptor)

    def forget(self):
        self.kept.close()

    def offer(self, memory="auto", access="write", nbytes=BYTES):
        if memory == "numpy":
            buffer = self.dev.register(numpy.zeros(BYTES, "uint8"), access=access)
        elif memory == "cupy":  # from inside a block of its pool
            buffer = self.dev.register(self.dev.xp.empty(3 * BYTES, "uint8")[BYTES + 3 : 2 * BYTES + 3], access=access)
        else:
            buffer = self.dev.alloc(nbytes, memory=memory, access=access)
        buffer.write(numpy.resize(UNTOUCHED, nbytes))
        self.buffers[buffer.descriptor.decode()] = buffer
        return buffer.descriptor.decode()

    def read(self, descriptor):
        return self.buffers[descriptor].read().tolist()

    def withdraw(self, descriptor):
        self.buffers.pop(descriptor).close()

    def signalled(self):
        return self.signals.read()[::16].tolist()[: len(self.queues)]

    def put(self, target, through=("dma", "verbs_open")):
        """Each queue carries its part of the source, and signals."""
        table = self.dev.table([queue if queue.backend in through else None for queue in self.queues])
        remote = self.attach(target) if isinstance(target, str) else target
        self.kernels.put_parts(1, len(self.queues), (table, remote, self.source, self.peer_signals)).wait()

    def invert(self, descriptor, offset):
        """Flips a byte through Remote::ptr, and says whether that was mapped."""
        mapped = self.dev.alloc(1, "uint64")
        self.kernels.invert(1, 1, (self.attach(descriptor), offset, mapped)).wait()
        return bool(mapped.read()[0])

    def hide_peers_table(self):
        """Any later load from it faults."""
        (table,) = self.queues[0]._memory[1:]
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(table.address), ctypes.c_size_t(table.nbytes), 0) == 0

    def post(self, call):
        """One post of that kind, with the memory that was kept."""
        self.kernels.post_one(
            1, 1, (self.queues[0], CALLS.index(call), self.kept, self.source, self.peer_signals)
        ).wait()

    def close(self):
        self.dev.close()

    def fork_and_put(self, descriptor):
        """The child drops all that it inherited, and puts through a device of its own. Returns its exit status."""
        introduction = self.introduction()
        if pid := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        try:
            self.withdraw(descriptor)
            self.queues[0].close()
            self.close()
            gc.collect()
            own = Side(**P2P, executor="cpu")
            own.meet(introduction)
            own.put(descriptor)
            own.close()
            os._exit(0)
        finally:
            traceback.print_exc()
            os._exit(1)

    def fork_and_die(self):
        """The child keeps every descriptor open until stdin closes."""
        if not os.fork():
            os.write(sys.stdout.fileno(), b"null\n")
            os.read(sys.stdin.fileno(), 1)
        os._exit(0)


class Elsewhere:
    """Another process. `open` gives it a new Side, whose methods this then has."""

    def __init__(self):
        self.process = subprocess.Popen([sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def __getattr__(self, name):
        def call(*arguments, **keywords):
            self.process.stdin.write(json.dumps([name, arguments, keywords]).encode() + b"\n")
            self.process.stdin.flush()
            answer = self.process.stdout.readline()
            assert answer, f"The other process ended in {name}: see its stderr."
            return json.loads(answer)

        return call

    def leave(self):
        """It reaches the end of its program, with its device still open."""
        self.process.stdin.close()
        assert self.process.wait(PATIENCE) == 0

    def kill(self):
        with self.process:
            self.process.kill()


def join(near, far):
    near.meet(far.introduction())
    far.meet(near.introduction())
    return near, far


def serve():
    side = None
    for line in sys.stdin:
        name, arguments, keywords = json.loads(line)
        if name == "open":
            side, answer = Side(**keywords), None
        else:
            answer = getattr(side, name)(*arguments, **keywords)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    serve()
