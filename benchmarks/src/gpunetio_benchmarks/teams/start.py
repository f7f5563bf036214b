"""team-start."""

import contextlib
import tempfile
from collections.abc import Iterator

import gpunetio
from gpunetio_benchmarks.harness import Benchmark, Row, Session, not_run
from gpunetio_benchmarks.teams import sides
from gpunetio_benchmarks.teams.processes.race import OUR_SECONDS, Entrant
from gpunetio_benchmarks.teams.processes.venue import RUNS_ON, open_venue

SIDE = f"{sides.__name__}.starting:Starting"
CACHES = "GPUNETIO_CACHE_DIR", "CUDA_CACHE_PATH", "CUPY_CACHE_DIR"  # NVRTC keeps its own results in the second


def _run(session: Session) -> Iterator[Row]:
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="gpunetio-start-"))
        try:
            venue = stack.enter_context(open_venue(session))
        except gpunetio.Unavailable as error:
            yield not_run(error)
            return
        jobs = {
            (p2p, case): venue.start(SIDE, {name: f"{folder}/{p2p}-{name}" for name in CACHES})
            for p2p in (True, False)
            for case in ("a machine's first", "a later one")
        }
        for job in jobs.values():
            job.await_start()
        for (p2p, case), job in jobs.items():
            label = venue.open(job, OUR_SECONDS)
            ranks = job.ask(OUR_SECONDS, "start", p2p=p2p)
            Entrant(job, OUR_SECONDS).finish()
            opening, making, using = (max(rank[step] for rank in ranks) for step in ("open", "team", "first use"))
            note = f"{label}; open() took {opening:.2f} s before it, and an alloc and an all-reduce {using:.2f} s after"
            backend = ranks[0]["backend"]
            yield Row(case, making, "s", series=f"over {'p2p' if backend == 'dma' else backend}", note=note)


BENCHMARK = Benchmark(
    "team-start",
    "Team() on the slowest rank, once for each row, in new processes that have a CUDA context and a process group. A "
    "machine's first has empty caches. The second pair of rows has p2p=False, and so uses the network backend.",
    "none",
    _run,
    runs_on=RUNS_ON,
    echoes=True,
)
