"""Where jobs run: on the cpu executor, or on a share each of one GPU."""

import contextlib
import os
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

from gpunetio_benchmarks.harness import Session
from gpunetio_benchmarks.teams.processes import mps
from gpunetio_benchmarks.teams.processes.job import Job, require_torchrun

GPU_RANKS = 8
CPU_RANKS = 3  # the fewest for which the order of a sum matters
RUNS_ON = (
    f"{GPU_RANKS} processes from torchrun on one GPU, under CUDA's Multi-Process Service; "
    f"or {CPU_RANKS} on the cpu executor"
)


class Venue:
    def __init__(self, size: int, service: mps.Service | None) -> None:
        self.size, self.service, self.on_gpu = size, service, service is not None
        self._jobs: list[Job] = []
        self._seed = secrets.randbits(32)

    def start(self, side: str, variables: Mapping[str, str] | None = None) -> Job:
        environment = {**os.environ, **(variables or {})}
        self._jobs.append(Job(side, self.size, self.service.for_clients(environment) if self.service else environment))
        return self._jobs[-1]

    def open(self, job: Job, seconds: float, **settings: Any) -> str:
        """Has the ranks take the GPU and find each other. Gives the label for their rows."""
        job.await_start()
        sms = job.ask(seconds, "open", on_gpu=self.on_gpu, seed=self._seed, **settings)[0]
        return f"{self.size} processes " + (f"under MPS, {sms} SMs each" if self.on_gpu else "on the cpu executor")

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for job in self._jobs:
                stack.callback(job.close)
                job.hang_up()


@contextlib.contextmanager
def open_venue(session: Session, cpu_ranks: int | None = None, gpu_ranks: int = GPU_RANKS) -> Iterator[Venue]:
    """On the session's executor; or with `cpu_ranks`, that many on the cpu executor."""
    require_torchrun()
    with contextlib.ExitStack() as stack:
        if session.on_gpu and not cpu_ranks:
            venue = Venue(gpu_ranks, stack.enter_context(mps.running(session.device.info.gpu or 0, gpu_ranks)))
        else:
            venue = Venue(cpu_ranks or CPU_RANKS, None)
        stack.callback(venue.close)
        yield venue
