"""experts-host."""

import importlib.util
import time
from collections.abc import Callable, Iterator
from typing import Any

import gpunetio
from gpunetio import moe
from gpunetio_benchmarks.harness import Benchmark, Row, Session, not_run, verify
from gpunetio_benchmarks.moe.batch import FULL, SMALL

CALLS, REPEATS = 250, 21


def _run(session: Session) -> Iterator[Row]:
    if not importlib.util.find_spec("torch"):
        yield not_run("It times calls on PyTorch's tensors: pip install torch")
        return
    import torch

    where = torch.device("cuda", session.device.info.gpu) if session.on_gpu else torch.device("cpu")
    model = FULL if session.on_gpu else SMALL
    x = torch.randn(1, model.hidden, device=where).bfloat16()
    ids, weights = torch.arange(model.top_k, device=where)[None], torch.ones(1, model.top_k, device=where)
    sizes: dict[str, Any] = model._asdict()
    with (
        gpunetio.open("rdma", **session.where) as device,
        gpunetio.Team(device, torch.distributed.HashStore(), rank=0, size=1) as team,
        moe.Exchange(team, **sizes, max_tokens=1) as exchange,
    ):

        def microseconds(call: Callable[[Any], object]) -> Callable[[], float]:
            def run() -> float:
                got = exchange.dispatch(x, ids)
                start = time.perf_counter()
                for _ in range(CALLS):
                    call(got)
                taken = time.perf_counter() - start
                exchange.launch.wait()
                team.check()
                return taken / CALLS * 1e6

            return run

        def check(_: str) -> None:
            got = exchange.dispatch(x, ids)
            verify("sum", exchange.combine(got.tokens, got, weights).float().cpu(), (x * model.top_k).float().cpu())

        sides = {
            "dispatch": microseconds(lambda _: exchange.dispatch(x, ids)),
            "dispatch with fp8": microseconds(lambda _: exchange.dispatch(x, ids, fp8=True)),
            "combine": microseconds(lambda got: exchange.combine(got.tokens, got, weights)),
        }
        times = session.measure(sides | {"add": microseconds(lambda _: x + x)}, check, REPEATS)
    for name in sides:
        yield Row(name, times[name], "us", baseline=times["add"])


BENCHMARK = Benchmark(
    "experts-host",
    f"The host's time for an eager call of an exchange on PyTorch's tensors, in batches of {CALLS}, on one rank. On "
    "the cpu executor a call also waits for its kernel.",
    "PyTorch's x + x",
    _run,
    runs_on="a team of one",
)
