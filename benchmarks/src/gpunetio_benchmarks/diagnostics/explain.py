"""explain: the command's time on a large job's dumps."""

import contextlib
import copy
import functools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy

import gpunetio
from gpunetio_benchmarks.harness import Benchmark, Row, Session, verify

CALLS = 100  # more than a dump keeps


def _real_dumps(folder: Path) -> list[dict[str, Any]]:
    """Of a rank that timed out, and of one that had made one call too few."""
    with contextlib.ExitStack() as stack:
        teams = [stack.enter_context(team) for team in gpunetio.Team.local(2, executor="cpu", dump_dir=folder)]
        memory = [team.device.alloc(4, "float32") for team in teams]
        for _ in range(CALLS):
            for launch in [team.all_reduce(x) for team, x in zip(teams, memory, strict=True)]:
                launch.wait()
        teams[0].deadline = 0.5
        with contextlib.suppress(gpunetio.TeamError):
            teams[0].all_reduce(memory[0]).wait()
        return [json.loads(team.device.dump().read_text()) for team in teams]


def _write_job(folder: Path, real: list[dict[str, Any]], size: int, faulty: list[int]) -> None:
    """Each rank gets a copy of one of those, with a column for every peer."""
    random = numpy.random.default_rng(0)
    for rank in range(size):
        dump = copy.deepcopy(real[rank in faulty])
        dump |= {"rank": rank, "device": f"{rank:016x}", "owner": str(rank)}
        peers = {name: random.integers(10**9, size=size).tolist() for name in ("posts", "bytes")}
        peers |= {"waited": random.random(size).round(9).tolist(), "errors": [0] * size}
        dump["teams"][0] |= {"rank": rank, "ranks": list(range(size)), "peers": peers}
        for failure in dump["failures"]:
            failure["call"]["ranks"] = faulty
        (folder / f"rank-{rank}.json").write_text(json.dumps(dump, separators=(",", ":")))


def _seconds(folder: Path, faulty: list[int]) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-m", "gpunetio", "explain", "--json", str(folder)]
    printed = subprocess.run(command, capture_output=True, check=True).stdout
    seconds = time.perf_counter() - start
    verify("rank", json.loads(printed)["findings"][0]["ranks"], faulty)
    return seconds


def _run(session: Session) -> Iterator[Row]:
    size = 16 if session.quick else 1024
    with tempfile.TemporaryDirectory() as name:
        real, folder = _real_dumps(Path(name, "real")), Path(name, "job")
        folder.mkdir()
        for case, faulty in (("one rank is a call short", [size // 3]), ("half are", list(range(0, size, 2)))):
            _write_job(folder, real, size, faulty)
            found = session.measure({"explain": functools.partial(_seconds, folder, faulty)}, repeats=3)
            yield Row(case, found["explain"], "s", series=f"{size} dumps")


BENCHMARK = Benchmark(
    "explain",
    "`gpunetio explain` from start to exit, on two real ranks' dumps copied and widened to a job of 1,024.",
    "none",
    _run,
)
