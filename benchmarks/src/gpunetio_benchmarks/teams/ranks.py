"""Eight ranks in this process, with a stream each."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gpunetio
from gpunetio_benchmarks.harness import Session

KERNELS = Path(__file__).with_name("experts.cu")
RANKS = 8
RUNS_ON = f"{RANKS} ranks in one process, on one GPU or the cpu executor, over dma/p2p"
GPU_TIMEOUT = 3  # seconds; should kernels not fit the GPU together, that costs little

Step = Callable[[int, Any], gpunetio.Launch]  # queues one exchange for a rank on a stream, and gives its last launch


class Ranks:
    def __init__(self, session: Session, teams: list[gpunetio.Team]) -> None:
        self.session, self.teams, self.xp = session, teams, teams[0].device.xp
        self.kernels = [gpunetio.compile(KERNELS, team.device) for team in teams]
        # Streams that are made one after another get different hardware queues.
        self._streams = [self.xp.cuda.Stream(non_blocking=True) if session.on_gpu else None for _ in teams]

    def alloc(self, shape: int | tuple[int, ...], dtype: str) -> list[gpunetio.Buffer]:
        return [team.alloc(shape, dtype) for team in self.teams]

    def eagerly(self, step: Step, repeats: int, plays: int) -> None:
        for _ in range(repeats * plays):
            launches = [step(rank, stream) for rank, stream in enumerate(self._streams)]
        for launch in launches:
            launch.wait()

    def capture(self, step: Step, repeats: int) -> Callable[[int], None]:
        """A graph for each rank: the branches of one graph need not run at the same time."""
        streams: list[Any] = self._streams
        graphs = []
        for rank, stream in enumerate(streams):
            stream.begin_capture()
            try:
                for _ in range(repeats):
                    step(rank, stream)
            finally:
                graphs.append(stream.end_capture())
            graphs[-1].upload(stream)
            stream.synchronize()

        def play(plays: int) -> None:
            for _ in range(plays):
                for graph, stream in zip(graphs, streams, strict=True):
                    graph.launch(stream)
            for stream in streams:
                stream.synchronize()  # every wait in the kernels has a deadline
            for team in self.teams:
                team.check()

        return play


@contextlib.contextmanager
def open_ranks(session: Session) -> Iterator[Ranks]:
    info = session.device.info
    where: dict[str, Any] = {"gpu": info.gpu, "timeout": GPU_TIMEOUT} if session.on_gpu else {}
    with contextlib.ExitStack() as stack:
        teams = [stack.enter_context(team) for team in gpunetio.Team.local(RANKS, executor=info.executor, **where)]
        if (backend := teams[0].queue(1).backend) != "dma":
            raise gpunetio.Unavailable(f"The ranks are joined by {backend}, not p2p. `gpunetio info` says why.")
        yield Ranks(session, teams)
