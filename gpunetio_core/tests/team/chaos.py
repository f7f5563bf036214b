"""A job whose ranks, a process each, run random collectives and log how each ended, while a test strikes them."""

import itertools
import json
import multiprocessing
import os
import signal
import time
import traceback
from typing import NamedTuple

import numpy

import gpunetio
from gpunetio_conformance.ranks.types import DTYPES, FLOATS
from gpunetio_conformance.team import model

SIZE = 5
ROUTES = {"p2p": True, "soft": False, "groups": [[0, 3], [1, 2, 4]]}
DEADLINE = 5  # seconds. Half of it must outlast any pause that a busy machine causes
PATIENCE = 100  # seconds for what must happen
TYPES = ("float32", "float32", "bfloat16", "int32")
PART_BYTES = (8, 2_000, 12_000, 100_000, 700_000, 2_000_000)  # each is drawn as the most that a call's part may have
ROOM = SIZE * max(PART_BYTES) + 256  # bytes of each buffer
MARGIN = 8  # elements behind a tensor, which no call may change


class AllOutError(AssertionError):
    pass


class Record(NamedTuple):
    epoch: int  # how many times the rank has shrunk
    step: int
    living: list[int]
    event: str  # "ok", "failed" or "wrong" for a collective; "shrank"; and at the end "out" or "crashed"
    detail: str


class Step:
    """All ranks draw the same call, and know each other's inputs."""

    def __init__(self, seed, epoch, step, living):
        self._key, self.living = [seed, epoch, step], living
        random = numpy.random.default_rng(self._key)
        self.name, self.dtype, self.op = (str(random.choice(list(c))) for c in (model.COLLECTIVES, TYPES, model.UFUNCS))
        self.root = int(random.choice(living))
        count = int(random.integers(random.choice(PART_BYTES) // DTYPES[self.dtype].itemsize + 1))
        self.in_place = self.name == "broadcast" or (
            self.name in ("all_reduce", "all_gather") and random.random() < 0.5
        )
        self.taken = count * (SIZE if self.name in ("all_gather", "all_to_all") else 1)
        self.given = (
            self.taken if self.in_place else count * (SIZE if self.name in ("reduce_scatter", "all_to_all") else 1)
        )
        # Ranks mostly agree on shared memory, which peers may reach directly.
        self.places = random.choice(["shared", "buffer", "numpy"], SIZE) if random.random() < 0.4 else ["shared"] * SIZE
        self.lead = int(random.integers(8))

    def __str__(self):
        where = "in place" if self.in_place else "with out"
        return f"{self.name} ({self.op}, root {self.root}) of {self.given} {self.dtype} {where}, in {self.places}"

    def values(self, whose, count):
        """A motif of prime length, repeated: drawing every element would leave little time in the collectives."""
        motif = model.random_values(numpy.random.default_rng([*self._key, whose]), 1009, self.dtype)
        return numpy.resize(motif, count)

    def call(self, team, x, out):
        keywords = {} if self.in_place else {"out": out}
        if self.name == "broadcast":
            return team.broadcast(x, self.root)
        if self.name == "all_to_all":
            return team.all_to_all(out, x)
        if self.name == "all_gather":
            return team.all_gather(x, **keywords)
        return getattr(team, self.name)(x, self.op, **keywords)


class Operand:
    """Some rows of a buffer that every step uses again, so that a late write by a rank that woke would show."""

    def __init__(self, memory, lead, values):
        self._memory, self._rows = memory[: lead + len(values) + MARGIN], slice(lead, lead + len(values))
        self.argument, self.before = self._memory[self._rows], values
        self._whole = numpy.concatenate([numpy.ones(lead, values.dtype), values, numpy.ones(MARGIN, values.dtype)])
        if isinstance(memory, numpy.ndarray):
            self._memory[:] = self._whole
        else:
            self._memory.write(self._whole)

    def read(self):
        """None if the margins have changed."""
        now = self._memory.copy() if isinstance(self._memory, numpy.ndarray) else self._memory.read()
        values, now[self._rows] = now[self._rows].copy(), self.before
        return values if now.tobytes() == self._whole.tobytes() else None


class Rank:
    def __init__(self, team, seed, inside):
        self.team, self.seed, self._inside = team, seed, inside
        makers = {"shared": team.alloc, "buffer": team.device.alloc, "numpy": numpy.zeros}
        self._memory = {
            (place, dtype): [make(ROOM // DTYPES[dtype].itemsize, DTYPES[dtype]) for _ in range(2)]
            for (place, make), dtype in itertools.product(makers.items(), dict.fromkeys(TYPES))
        }

    def records(self):
        """It goes on until a shrink fails."""
        living = list(range(SIZE))
        for epoch in itertools.count():
            for number in itertools.count():
                event, detail = self._play(Step(self.seed, epoch, number, living))
                yield Record(epoch, number, living, event, detail)
                if event != "ok":
                    break
            try:
                living = self.team.shrink()
            except gpunetio.TeamError as error:
                yield Record(epoch, number, living, "out", str(error))
                return
            yield Record(epoch + 1, -1, living, "shrank", "")

    def _play(self, step):
        rank = self.team.rank
        first, second = self._memory[step.places[rank], step.dtype]
        inputs = {other: step.values(other, step.given) for other in step.living}
        x = Operand(first, step.lead, inputs[rank])
        out = x if step.in_place else Operand(second, step.lead, step.values(SIZE, step.taken))
        error, self._inside[rank] = None, True
        try:
            step.call(self.team, x.argument, out.argument).wait(PATIENCE)
        except gpunetio.TeamError as raised:
            error = raised
        self._inside[rank] = False
        result, kept = out.read(), x.read()
        if result is None or kept is None or not (step.in_place or kept.tobytes() == x.before.tobytes()):
            return "wrong", f"{step} changed its input or a margin. Its error: {error}"
        if not error:
            expected = model.results(step.name, inputs, {rank: out.before}, SIZE, step.op, step.root)[rank]
            return ("ok", "") if result.tobytes() == expected.tobytes() else ("wrong", f"{step} gave a wrong result")
        if step.dtype in FLOATS:
            filled = model.spoiled(step.name, rank, result, SIZE, step.root)
            for dead in set(range(SIZE)) - set(step.living) if step.name in ("all_gather", "all_to_all") else ():
                model.part(filled, dead, SIZE)[:] = numpy.isnan(model.part(result, dead, SIZE))  # it may be either
            if not numpy.array_equal(numpy.isnan(result), filled):
                return "wrong", f"{step} failed, and left NaN in other elements than it must: {error}"
        return "failed", f"{step}: {error}"


def serve(folder, rank, route, seed, everyone, inside):
    from torch.distributed import FileStore

    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_APPEND)

    def write(record):
        os.write(log, json.dumps(record).encode() + b"\n")

    try:
        dev = gpunetio.open("rdma", also=["dma"], timeout=DEADLINE)
        store = FileStore(str(folder / "store"), -1)
        everyone.wait(PATIENCE)
        team = gpunetio.Team(dev, store, rank=rank, size=SIZE, timeout=5 * DEADLINE, p2p=ROUTES[route])
        for record in Rank(team, seed, inside).records():
            write(record)
    except Exception:
        write(Record(-1, -1, [], "crashed", traceback.format_exc()))
    signal.pause()  # a rank that is out stays, with its memory and its queues


class Job:
    def __init__(self, folder, route, seed):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch.distributed", __name__])
        self._paths = [folder / f"{rank}.log" for rank in range(SIZE)]
        for path in self._paths:
            path.touch()
        self._everyone, self._inside = context.Barrier(SIZE), context.RawArray("b", SIZE)
        self._processes = [
            context.Process(target=serve, args=(folder, rank, route, seed, self._everyone, self._inside), daemon=True)
            for rank in range(SIZE)
        ]
        for process in self._processes:
            process.start()

    def close(self):
        self.kill(*range(SIZE))

    def log(self, rank):
        return [Record(*json.loads(line)) for line in self._paths[rank].read_text().split("\n")[:-1]]

    def await_a_collective(self, ranks):
        """Until all of them are in one, and so moving data. Most of their time goes to NumPy. It may give up."""
        give_up = time.monotonic() + DEADLINE
        while not all(self._inside[rank] for rank in ranks) and time.monotonic() < give_up:
            time.sleep(0.0001)

    def kill(self, *ranks):
        for rank in ranks:
            self._processes[rank].kill()
        for rank in ranks:
            self._processes[rank].join()

    def stop(self, *ranks):
        for rank in ranks:
            os.kill(self._processes[rank].pid, signal.SIGSTOP)

    def resume(self, *ranks):
        for rank in ranks:
            os.kill(self._processes[rank].pid, signal.SIGCONT)

    def until(self, holds, what):
        """`holds` gets the logs, which must never show a wrong result."""
        give_up = time.monotonic() + PATIENCE
        while True:
            logs = [self.log(rank) for rank in range(SIZE)]
            bad = [(rank, one) for rank, log in enumerate(logs) for one in log if one.event in ("wrong", "crashed")]
            assert not bad, f"{bad}\n{self.story()}"
            if holds(logs):
                return logs
            hopeless = all(
                process.exitcode or (log[-1:] and log[-1].event == "out")
                for process, log in zip(self._processes, logs, strict=True)
            )
            if hopeless:
                raise AllOutError(f"Every rank was out before {what}.\n{self.story()}")
            assert time.monotonic() < give_up, f"Waited in vain until {what}.\n{self.story()}"
            time.sleep(0.05)

    def story(self):
        lines = []
        for rank in range(SIZE):
            log = self.log(rank)
            lines += [f"rank {rank}: {one}" for one in log if one.event != "ok" or one is log[-1]]
        return "\n".join(lines)
