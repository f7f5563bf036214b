"""Ranks in processes of their own, which a test tells what to do."""

import math
import multiprocessing
import os
import signal

import numpy

import gpunetio
from gpunetio.team import _connections as connections

from .support import filled, kernels, numbers

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch.distributed", __name__])


class Rank:
    def __init__(self, path, rank, size, route, timeout):
        from torch.distributed import FileStore

        self.device = gpunetio.open("rdma", also=["dma"], timeout=timeout)
        store = FileStore(path, -1)
        self.team = gpunetio.Team(self.device, store, rank=rank, size=size, timeout=100, depth=64, p2p=route == "p2p")
        self.small, self.large = self.team.alloc(3, "int64"), self.team.alloc(20_000, "int64")
        self.token = self.team.signals(2)
        self.kernels = kernels(self.team)

    def run(self, launch):
        self.named = None
        try:
            launch.wait(math.inf)
        except gpunetio.TeamError as error:
            self.named = error.ranks

    def blamed(self):
        """The ranks that the last kernel's launch named, if it raised."""
        return self.named

    def dead(self):
        return list(self.team.dead)

    def sum(self, name="large"):
        """The ranks that took part, as bits; or those that were lost."""
        buffer = filled(getattr(self, name), 1 << self.team.rank)
        try:
            self.team.all_reduce(buffer).wait()
        except gpunetio.TeamError as error:
            return error.ranks
        (total,) = set(buffer.read().tolist())
        return total

    def sum_until_loss(self, name, die_after):
        step = 0
        while not isinstance(result := self.sum(name), tuple):
            assert result == 2**self.team.size - 1
            if (step := step + 1) == 3 and die_after is not None:
                signal.setitimer(signal.ITIMER_REAL, die_after)  # its signal kills
        return step, result

    def others(self, root):
        """What the other collectives give."""
        team, rank = self.team, self.team.rank
        parts, rows = filled(team.alloc(team.size, "int32"), rank + 1), team.alloc(team.size, "int32")
        counts = numbers(team, [1] * team.size)
        team.all_gather(parts).wait()
        team.all_to_all(rows, numbers(team, numpy.arange(team.size) + 10 * rank), counts, counts).wait()
        results = [parts.read().tolist(), rows.read().tolist(), counts.read().tolist()]
        try:
            team.broadcast(parts, root).wait()
        except gpunetio.TeamError as error:
            results.append(error.ranks)
        parts.close()
        rows.close()
        return results

    def barriers(self, count):
        seen = numbers(self.team, [-1] * (count + self.team.size))
        self.run(self.kernels.barriers(1, 32, (self.team, count, 0, False, seen)))
        self.device.check()
        return seen.read().tolist()

    def chain(self, meets):
        seen = numbers(self.team, [-1, -1])
        self.run(self.kernels.chain(1, 32, (self.team, self.token, 3, meets, seen)))
        return seen.read().tolist()

    def put_to(self, rank):
        status = numbers(self.team, [-1])
        self.run(self.kernels.put_to(1, 1, (self.team, rank, 0, self.small, numbers(self.team, [7]), 4, status)))
        return int(status.read()[0])

    def read(self):
        return self.small.read().tolist()

    def rejoin(self, rank):
        self.team.rejoin(rank)

    def shrink(self):
        return self.team.shrink()

    def alloc(self):
        self.team.alloc(1)

    def rejoin_in_vain(self, rank):
        try:
            self.team.rejoin(rank)
        except gpunetio.TeamError as error:
            return error.ranks
        return None

    def register(self):
        """A host array, which p2p cannot map across processes."""
        before = self.team.queue((self.team.rank + 1) % self.team.size).backend
        array = numpy.full(20_000, self.team.rank + 1, "float32")
        self.team.all_reduce(self.team.register(array)).wait()
        return before, self.team.queue((self.team.rank + 1) % self.team.size).backend, set(array.tolist())


def serve(pipe, kind, version, *arguments):
    connections.__version__ = version or connections.__version__
    try:
        rank = kind(*arguments)
        pipe.send(None)
        while True:
            name, arguments = pipe.recv()
            pipe.send(getattr(rank, name)(*arguments))
    except Exception as error:
        pipe.send(error)


class Process:
    def __init__(self, *arguments, kind=Rank, version=None):
        self._pipe, theirs = CONTEXT.Pipe()
        self._process = CONTEXT.Process(target=serve, args=(theirs, kind, version, *arguments), daemon=True)
        self._process.start()
        theirs.close()

    def tell(self, name, *arguments):
        self._pipe.send((name, arguments))

    def answer(self):
        assert self._pipe.poll(200)
        if isinstance(result := self._pipe.recv(), Exception):
            raise result
        return result

    def signal(self, number):
        os.kill(self._process.pid, number)

    def join(self):
        self._process.join()

    def kill(self):
        self._process.kill()
        self.join()


def ask(processes, name, *arguments):
    for process in processes:
        process.tell(name, *arguments)
    return [process.answer() for process in processes]
