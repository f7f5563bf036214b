"""checker: the manual's examples, and a kernel that does little but post, with and without check=True."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import gpunetio
from gpunetio_benchmarks import transfers
from gpunetio_benchmarks.harness import Benchmark, Row, Session, WrongResult, loopback, not_run
from gpunetio_benchmarks.rig import distinct_words, elapsed, verify_and_clear

EXAMPLES = Path(__file__).parents[4] / "docs" / "examples"
ALWAYS_CHECKED = "find_a_race.py"
# A child's peak memory starts at its parent's, so a small process stands between.
MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


def _run_example(example: Path, is_checked: bool) -> list[float]:
    """Its seconds, and the MiB of its largest process. An example checks its own result."""
    variables = os.environ | {"GPUNETIO_EXECUTOR": "cpu", "GPUNETIO_CHECK": str(int(is_checked))}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-S", "-c", MEASURE, sys.executable, str(example)]
        result = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise WrongResult(f"Wrong exit status of {example.name}: {result.stderr[-1000:]}")
    return [float(figure) for figure in result.stdout.split()]


def _post(count: int, is_checked: bool) -> float:
    words = distinct_words(count * transfers.MESSAGE)
    with (
        gpunetio.open("rdma", executor="cpu", check=is_checked) as device,
        loopback(device, transfers.DEPTH) as (queue, _),
    ):
        src, dst, watch = (device.alloc(size, "uint64") for size in (words.size, words.size, 2))
        src.write(words)
        arguments = queue, device.attach(dst.descriptor), src, transfers.MESSAGE, watch
        gpunetio.compile(transfers.SOURCE, device).rate(1, 256, arguments).wait()
        verify_and_clear(dst, words)
        return elapsed(*watch.read()) / count * 1e6


def _run(session: Session) -> Iterator[Row]:
    for count in (1 << 10,) if session.quick else (1 << 14, 1 << 17):
        found = session.measure({side: functools.partial(_post, count, side) for side in (True, False)})
        yield Row(f"{count} puts", found[True], "us", baseline=found[False], series="a kernel's time for each")
    examples = [path for path in sorted(EXAMPLES.glob("*.py")) if path.name != ALWAYS_CHECKED]
    if not examples:
        yield not_run("The examples are in a clone: run it from an editable install.")
    for example in examples[: 1 if session.quick else None]:
        sides = {side: functools.partial(_run_example, example, side) for side in (True, False)}
        figures = session.measure_several(sides, repeats=3)
        for ours, baseline, unit in zip(figures[True], figures[False], ("s", "MiB"), strict=True):
            yield Row(example.name, ours, unit, baseline=baseline, series="time" if unit == "s" else "memory")


BENCHMARK = Benchmark(
    "checker",
    "Under the race checker, on the cpu executor: a kernel of puts, and each example from start to exit.",
    "the same without it",
    _run,
    echoes=True,
)
