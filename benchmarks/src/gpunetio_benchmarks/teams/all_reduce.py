"""team-all-reduce."""

from collections.abc import Iterator
from dataclasses import replace

from gpunetio_benchmarks.harness import Benchmark, Row, Session
from gpunetio_benchmarks.teams.processes import race
from gpunetio_benchmarks.teams.processes.race import Heat
from gpunetio_benchmarks.teams.processes.venue import RUNS_ON
from gpunetio_benchmarks.teams.rivals import NVSHMEM, PYTORCH, TENSORRT_LLM, VLLM
from gpunetio_benchmarks.teams.sides.side import KIB, MIB, MOST_SUMS, Case, size_name

SIZES = tuple(4 * KIB * 4**step for step in range(8))  # to 64 MiB
SHORT = 256 * KIB  # the most for vLLM and TensorRT-LLM, as kMostBytes in native.cuh
BYTES_IN_A_GRAPH = 32 * MIB
# A rank that loses its core for one tick of the scheduler adds 4 ms to a run, so runs must be far longer.
PLAYS = 96


def _run(session: Session) -> Iterator[Row]:
    in_full = session.on_gpu and not session.quick
    most_calls, plays = (MOST_SUMS, PLAYS) if in_full else (2, 1) if session.quick else (8, 2)
    sizes = SIZES if in_full else SIZES[:5:2] if session.quick else SIZES[:6]
    how = "in a graph" if session.on_gpu else "in a loop"

    def curve(plain: bool) -> list[Heat]:
        series, heats = f"{how}, on {'a plain tensor' if plain else 'symmetric memory'}", []
        for nbytes in sizes:
            calls = min(max(BYTES_IN_A_GRAPH // nbytes, 2), most_calls)
            case = Case("all-reduce", nbytes, calls, plays, "graph" if session.on_gpu else "eager", plain)
            heats.append(Heat(series, size_name(nbytes), case))
        return heats

    series, smallest = size_name(SIZES[0]), Case("all-reduce", SIZES[0], most_calls, plays)
    in_a_kernel = Heat(series, "in a kernel", smallest)
    eagerly = Heat(series, "eagerly", replace(smallest, mode="eager"))
    eagerly_plain = Heat(series, "eagerly, a plain tensor", replace(smallest, mode="eager", plain=True))
    short = [heat for heat in curve(plain=False) if heat.case.nbytes <= SHORT]
    programme = [
        (PYTORCH, [eagerly, *curve(plain=False), eagerly_plain, *curve(plain=True)]),
        (NVSHMEM, [in_a_kernel]),
        (VLLM, short),
        (TENSORRT_LLM, short),
    ]
    return race.run(session, programme)


BENCHMARK = Benchmark(
    "team-all-reduce",
    "One of many sums of float32 in a row. Ours are in place, and checked bit for bit against a sum in rank order.",
    "as each row says, in its fastest form: PyTorch's symmetric memory, with its copies in and out for a plain tensor; "
    "NVSHMEM; and the kernels of vLLM and TensorRT-LLM",
    _run,
    runs_on=RUNS_ON,
    echoes=True,
)
