"""team-cpu."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator

from gpunetio_benchmarks.harness import Benchmark, Row, Session
from gpunetio_benchmarks.teams.processes import race
from gpunetio_benchmarks.teams.processes.race import Heat
from gpunetio_benchmarks.teams.rivals import GLOO
from gpunetio_benchmarks.teams.sides.side import KIB, MIB, MOST_SUMS, Case, size_name

RANKS = 2
# It ends by itself if this process is killed.
BUSY_LOOP = "import os\nprint(flush=True)\nwhile os.getppid() == {parent}:\n    sum(range(100_000))"


@contextlib.contextmanager
def busy_cores() -> Iterator[None]:
    """A loop on each core that this process may use."""
    command = [sys.executable, "-I", "-S", "-c", BUSY_LOOP.format(parent=os.getpid())]
    with contextlib.ExitStack() as stack:
        for core in os.sched_getaffinity(0):
            # A session each, as torchrun gives its ranks: Linux may share the CPU between sessions first.
            loop = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True))
            stack.callback(loop.kill)
            os.sched_setaffinity(loop.pid, {core})
            assert loop.stdout
            loop.stdout.readline()
        yield


def _run(session: Session) -> Iterator[Row]:
    sizes = {4 * KIB: (4, 1), MIB: (2, 1)} if session.quick else {4 * KIB: (MOST_SUMS, 4), 16 * MIB: (4, 2)}
    heats = [
        Heat(series, size_name(nbytes), Case("all-reduce", nbytes, calls, plays, "eager", plain=True), conditions)
        for series, conditions in (("idle host", contextlib.nullcontext), ("busy host", busy_cores))
        for nbytes, (calls, plays) in sizes.items()
    ]
    return race.run(session, [(GLOO, heats)], cpu_ranks=RANKS)


BENCHMARK = Benchmark(
    "team-cpu",
    "One of many sums in place of a plain float32 tensor, each waited for. A busy host has a loop on every core.",
    "torch.distributed's all_reduce by gloo, on loopback",
    _run,
    runs_on=f"{RANKS} processes from torchrun, on the cpu executor",
    echoes=True,
)
