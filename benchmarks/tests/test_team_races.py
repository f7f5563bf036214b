"""The races with a process for each rank: what they check, what a failure costs, and what they leave behind."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy
import pytest
from gpunetio_core.tests.test_nvrtc import quickly

import gpunetio
from gpunetio._core.kernels.compile import make_program
from gpunetio._runtime.program import read_signatures
from gpunetio_benchmarks.harness import Session, WrongResult
from gpunetio_benchmarks.teams import barrier
from gpunetio_benchmarks.teams.processes import mps, race, venue
from gpunetio_benchmarks.teams.processes.race import Baseline, Heat
from gpunetio_benchmarks.teams.sides import builds
from gpunetio_benchmarks.teams.sides.side import KIB, MOST_SUMS, Case, Operands

HEATS = [Heat("sums", f"{size} KiB", Case("all-reduce", size * KIB, 2, 1, "eager")) for size in (4, 8)]
CONTROL_DOUBLE = """#!/bin/sh
if [ "$1" = -d ]; then
    echo "start $CUDA_VISIBLE_DEVICES $CUDA_MPS_ACTIVE_THREAD_PERCENTAGE $CUDA_MPS_PIPE_DIRECTORY" >> {calls}
else
    echo "$(cut -d' ' -f1) $CUDA_MPS_PIPE_DIRECTORY" >> {calls}
fi
"""


@pytest.fixture
def session(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.syspath_prepend(Path(__file__).parent)
    monkeypatch.setattr(venue, "CPU_RANKS", 2)
    with gpunetio.open("rdma", executor="cpu") as dev:
        yield Session(dev, quick=True)


@pytest.fixture
def control_calls(monkeypatch, tmp_path):
    """Puts a double of the service's program on PATH, and gives what it has been told."""
    calls, program = tmp_path / "calls", tmp_path / mps.CONTROL
    calls.touch()
    program.write_text(CONTROL_DOUBLE.format(calls=calls))
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return lambda: [line.split() for line in calls.read_text().splitlines()]


def double(name):
    return Baseline(name, f"race_doubles:{name}", needs_gpu=False)


def test_our_sums_must_have_the_bits_of_rank_order_and_a_baselines_only_the_value():
    operands = Operands(0, 8, KIB)
    in_order, in_reverse, partial = sum(operands.of_rank), sum(operands.of_rank[::-1]), sum(operands.of_rank[1:])
    operands.verify_bits("sum", in_order, 1)
    operands.verify_roughly("sum", in_reverse, 1)
    with pytest.raises(WrongResult):
        operands.verify_bits("sum", in_reverse, 1)
    for wrong in (partial, in_order * numpy.nan, numpy.roll(in_order, 1)):
        with pytest.raises(WrongResult):
            operands.verify_roughly("sum", wrong, 1)


def test_the_longest_chain_of_sums_in_place_can_still_be_checked():
    operands = Operands(0, venue.GPU_RANKS, KIB)
    assert numpy.isfinite(operands.total(MOST_SUMS)).all()
    operands.verify_roughly("sum", sum(operands.of_rank[::-1]) * 8.0**31 * 8.0**32, MOST_SUMS)
    with pytest.raises(WrongResult):
        operands.verify_roughly("sum", operands.total(MOST_SUMS - 1), MOST_SUMS)


@pytest.mark.slow
def test_a_baseline_that_fails_costs_only_its_own_figures(session, monkeypatch):
    monkeypatch.setattr(race, "CPU_SECONDS", 5)
    names = "Hanging", "Crashing", "Raising", "Partial", "Missing", "Sound"
    rows = list(race.run(session, [(double(name), HEATS) for name in names]))
    expected = [
        ("4 KiB", True, "Hanging"),
        ("8 KiB", False, "No answer to 'check' within 5 s from rank 1."),
        ("4 KiB", True, "Crashing"),
        ("not run", False, "Rank 1 crashed. It last wrote: out of luck"),
        ("not run", False, "RuntimeError: no such operator"),
        ("4 KiB", False, "as wrong: Partial's less one rank"),
        ("8 KiB", False, "as wrong: Partial's less one rank"),
        ("not run", False, "Missing"),
        ("4 KiB", True, "2 processes on the cpu executor; Sound"),
        ("8 KiB", True, "Sound"),
    ]
    assert [(row.case, bool(row.baseline)) for row in rows] == [one[:2] for one in expected]
    for row, (case, _, words) in zip(rows, expected, strict=True):
        assert words in row.note
        assert (row.value > 0) == (case != "not run")


@pytest.mark.thorough
def test_after_a_baseline_is_lost_the_service_and_our_side_start_anew(session, control_calls):
    with mps.running(0, 2) as service, contextlib.closing(venue.Venue(2, service)) as place:
        place.on_gpu = False
        contest = race.Race(session, place, [double("Crashing")])
        rows = list(contest.against(double("Crashing"), HEATS))
    assert [(row.value > 0, bool(row.baseline)) for row in rows] == [(True, True), (True, False)]
    assert [call[0] for call in control_calls()] == ["start", "quit", "start", "quit"]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (("mine[i]);", "mine[0]);"), "after a barrier"),
        (("kMessageBytes, out)", "kMessageBytes / 2, out)"), "of a message"),
    ],
)
def test_a_faulty_kernel_gives_no_figure(session, monkeypatch, tmp_path, fault, words):
    (tmp_path / "faulty.cu").write_text(race.KERNELS.read_text().replace(*fault))
    monkeypatch.setattr(race, "KERNELS", tmp_path / "faulty.cu")
    with pytest.raises(WrongResult, match=words):
        list(barrier.BENCHMARK.run(session))


def test_the_service_is_private_and_stops_after_an_error(control_calls, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    with contextlib.suppress(KeyboardInterrupt), mps.running(1, 8) as service:
        environment = service.for_clients(os.environ)
        raise KeyboardInterrupt
    folder = environment["CUDA_MPS_PIPE_DIRECTORY"]
    assert control_calls() == [["start", "6", "12", folder], ["quit", folder]]
    assert "CUDA_VISIBLE_DEVICES" not in environment
    assert not Path(folder).exists()


def test_the_service_stops_when_the_benchmark_is_killed(control_calls, tmp_path):
    program = f"import os, {mps.__name__} as mps\nwith mps.running(0, 8): os.kill(os.getpid(), 9)"
    ended = subprocess.run([sys.executable, "-c", program], env=os.environ | {"TMPDIR": str(tmp_path)})
    assert ended.returncode == -signal.SIGKILL
    while len(control_calls()) < 2:
        time.sleep(0.01)
    assert [call[0] for call in control_calls()] == ["start", "quit"]


@pytest.mark.slow
def test_our_kernels_build_with_nvrtc(missing_tool):
    try:
        from gpunetio._runtime.cuda.nvrtc import Nvrtc

        compiler = Nvrtc("sm_90")
    except (ImportError, gpunetio.Unavailable):
        missing_tool("NVRTC is missing: pip install --group nvrtc")
    program = quickly(make_program(race.KERNELS, tuple(map(Path, gpunetio.include_dirs())), {}, ()))
    kernels = {"barriers", "puts_and_barriers", "thread_trips", "warp_trips", "all_reduces"}
    assert kernels <= set(read_signatures(compiler.build(program)))


@pytest.mark.thorough
@pytest.mark.parametrize("start", [builds.nvshmem, builds.vllm, builds.tensorrt_llm])
def test_a_baseline_builds_and_loads(start):
    try:
        build = start("sm_90", venue.GPU_RANKS)
    except gpunetio.Unavailable as error:
        pytest.skip(str(error))
    with contextlib.closing(build):
        assert ctypes.CDLL(str(build.wait())).baseline_enqueue


@pytest.mark.slow
def test_a_baseline_that_does_not_build_says_why(missing_tool, tmp_path):
    (source := tmp_path / "broken.cu").write_text("#include <no_such_header.cuh>\n")
    try:
        build = builds.Build(source, "sm_90", 2, (), source)
    except gpunetio.Unavailable:
        missing_tool("nvcc is missing: pip install --group builds")
    with contextlib.closing(build), pytest.raises(gpunetio.Unavailable, match=r"did not build: .*no_such_header"):
        build.wait()


@pytest.mark.thorough
def test_a_training_step_whose_gradients_miss_the_other_ranks_gives_no_figure():
    pytest.importorskip("transformers")
    from gpunetio_benchmarks.teams.sides import distributed, side

    def losses_among(ranks):
        one = distributed.Ours(side.Place(0, ranks, list))
        one.on_gpu, one.where, one._case = False, "cpu", side.Case("DDP", 0, 1, 1)
        step = one._trainer(None)
        losses = [step().item() for _ in range(distributed.CHECKED_STEPS)]
        return one, side.Form(step, print, lambda: losses)

    (checker, right), (_, alone) = losses_among(2), losses_among(1)
    checker._verify(right, None)
    with pytest.raises(gpunetio.Error, match="The losses were"):
        checker._verify(alone, None)
