"""torch-all-reduce, torch-training and torch-training-cpu: the same PyTorch code on each backend."""

import importlib.util
from collections.abc import Iterator
from typing import Literal

from gpunetio_benchmarks.harness import Benchmark, Row, Session, not_run
from gpunetio_benchmarks.teams import rivals
from gpunetio_benchmarks.teams.all_reduce import BYTES_IN_A_GRAPH, SIZES
from gpunetio_benchmarks.teams.processes import race
from gpunetio_benchmarks.teams.processes.race import Baseline, Heat
from gpunetio_benchmarks.teams.sides.side import MOST_SUMS, Case, size_name

OURS = f"{rivals.DISTRIBUTED}:Ours"
PLAYS = 48
TRAINING_RANKS, CPU_RANKS = 4, 2
UNDER_MPS = "processes from torchrun on one GPU, under CUDA's Multi-Process Service"
WRAPPERS: tuple[Literal["DDP", "FSDP2"], ...] = "DDP", "FSDP2"


def _nccl(session: Session, ranks: int) -> Baseline:
    """The service rounds a rank's share of the SMs down."""
    device = session.device.xp.cuda.Device(session.device.info.gpu)
    return rivals.nccl(device.attributes["MultiProcessorCount"] * (100 // ranks) // 200 * 2)


def _all_reduce(session: Session) -> Iterator[Row]:
    if not session.on_gpu:
        yield not_run("It needs a GPU. team-cpu and torch-training-cpu race gloo.")
        return
    plays = 1 if session.quick else PLAYS
    for ranks in (2, 8):
        heats = []
        for nbytes in SIZES[:: 4 if session.quick else 1]:
            case = Case("all-reduce", nbytes, min(max(BYTES_IN_A_GRAPH // nbytes, 2), MOST_SUMS), plays, "eager", True)
            heats.append(Heat(f"{ranks} processes", size_name(nbytes), case))
        host = Heat("host time", size_name(SIZES[0]), Case("all-reduce", SIZES[0], MOST_SUMS, plays, "host", True))
        programme = [(_nccl(session, ranks), heats), *[(rivals.TEAM, [host])] * (ranks == 2)]
        yield from race.run(session, programme, gpu_ranks=ranks, our_side=OURS)


def _train(session: Session, *, on_gpu: bool) -> Iterator[Row]:
    if not importlib.util.find_spec("transformers") or on_gpu > session.on_gpu:
        yield not_run(f"It needs {'a GPU, and ' * on_gpu}transformers.")
        return
    steps = 1 if session.quick else 10 if on_gpu else 4
    heats = [Heat("a step", wrapper, Case(wrapper, 0, 1, steps, "eager")) for wrapper in WRAPPERS]
    baselines = [_nccl(session, TRAINING_RANKS), rivals.GLOO_BACKEND] if on_gpu else [rivals.GLOO_BACKEND]
    programme = [(baseline, heats) for baseline in baselines]
    yield from race.run(session, programme, None if on_gpu else CPU_RANKS, gpu_ranks=TRAINING_RANKS, our_side=OURS)


TRAINING = (
    "Forward, backward and an SGD step of a seeded GPT-2 in float32, of {}. The first losses are checked against one "
    "process's."
)
BENCHMARKS = (
    Benchmark(
        "torch-all-reduce",
        "One of many eager calls of torch.distributed.all_reduce on a plain float32 tensor; and the time for which one "
        "takes the calling thread.",
        "the same call on NCCL 2.30 or later, with several ranks on a GPU; for host time, Team.all_reduce",
        _all_reduce,
        runs_on=f"2 and 8 {UNDER_MPS}",
        echoes=True,
    ),
    Benchmark(
        "torch-training",
        TRAINING.format("6 layers of 768, with 8 sequences of 256 tokens on each rank"),
        "the same on NCCL and on gloo",
        lambda session: _train(session, on_gpu=True),
        runs_on=f"{TRAINING_RANKS} {UNDER_MPS}",
        echoes=True,
    ),
    Benchmark(
        "torch-training-cpu",
        TRAINING.format("4 layers of 256, with 2 sequences of 64 tokens on each rank"),
        "the same on gloo, on loopback",
        lambda session: _train(session, on_gpu=False),
        runs_on=f"{CPU_RANKS} processes from torchrun, on the cpu executor",
        echoes=True,
    ),
)
