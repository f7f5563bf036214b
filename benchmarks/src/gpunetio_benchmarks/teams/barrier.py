"""team-barrier."""

from collections.abc import Iterator

from gpunetio_benchmarks.harness import Benchmark, Row, Session
from gpunetio_benchmarks.teams.processes import race
from gpunetio_benchmarks.teams.processes.race import Heat
from gpunetio_benchmarks.teams.processes.venue import RUNS_ON
from gpunetio_benchmarks.teams.rivals import NVSHMEM
from gpunetio_benchmarks.teams.sides.side import MESSAGE_BYTES, Case

CALLS, PLAYS = 1024, 32  # a run must far outlast one tick of the host's scheduler


def _run(session: Session) -> Iterator[Row]:
    calls = session.scaled(CALLS, least=8)
    plays = PLAYS if session.on_gpu and not session.quick else 4
    cases = {
        "barrier": Case("barrier", 4 * calls, calls, plays),
        "barrier after a put": Case("put and barrier", 4 * calls, calls, plays),
        "put and signal, round trip": Case("round trip", MESSAGE_BYTES * calls, calls, plays),
    }
    return race.run(session, [(NVSHMEM, [Heat("in a kernel", name, case) for name, case in cases.items()])])


BENCHMARK = Benchmark(
    "team-barrier",
    f"One of many barriers in a kernel, and one of many round trips of {MESSAGE_BYTES} B between two ranks. A barrier "
    "is checked by a word that it must deliver, and a round trip by its echo.",
    "NVSHMEM, by a thread, a warp or a block, whichever is fastest",
    _run,
    runs_on=RUNS_ON,
    echoes=True,
)
