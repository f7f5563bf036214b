"""Ranks in this process, with a stream each, and the timing of a step that all of them take."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import gpunetio
from gpunetio_benchmarks.harness import Session

GPU_TIMEOUT = 5  # seconds; should kernels not fit the GPU together, that costs little

Step = Callable[[int, Any], object]  # queues one rank's part on a stream


class Ranks:
    def __init__(self, session: Session, teams: list[gpunetio.Team]) -> None:
        self.session, self.teams, self.xp = session, teams, teams[0].device.xp
        # Streams that are made one after another get different hardware queues.
        self._streams = [self.xp.cuda.Stream(non_blocking=True) if session.on_gpu else None for _ in teams]

    def eagerly(self, step: Step, repeats: int) -> Callable[[], float]:
        """Gives a function that gives the microseconds of one step."""

        def play() -> None:
            for _ in range(repeats):
                for rank, stream in enumerate(self._streams):
                    step(rank, stream)

        return lambda: self._microseconds(play) / repeats

    def in_graphs(self, step: Step, repeats: int, plays: int) -> Callable[[], float]:
        """Likewise. Each rank has its own, since the branches of one graph need not run at the same time."""
        if not self.session.on_gpu:
            return self.eagerly(step, 2)
        self.eagerly(step, 2)()  # makes what the graphs will hold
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

        def play() -> None:
            for _ in range(plays):
                for graph, stream in zip(graphs, streams, strict=True):
                    graph.launch(stream)

        return lambda: self._microseconds(play) / repeats / plays

    def _microseconds(self, play: Callable[[], None]) -> float:
        if self.session.on_gpu:
            self.xp.cuda.Device().synchronize()
        start = time.perf_counter()
        play()
        for stream in filter(None, self._streams):
            stream.synchronize()  # every wait in the kernels has a deadline
        taken = time.perf_counter() - start
        for team in self.teams:
            team.check()
        return taken * 1e6


@contextlib.contextmanager
def open_ranks(session: Session, count: int) -> Iterator[Ranks]:
    where: dict[str, Any] = session.where | ({"timeout": GPU_TIMEOUT} if session.on_gpu else {})
    with contextlib.ExitStack() as stack:
        teams = [stack.enter_context(team) for team in gpunetio.Team.local(count, **where)]
        if (backend := teams[0].queue(1).backend) != "dma":
            raise gpunetio.Unavailable(f"The ranks are joined by {backend}, not p2p. `gpunetio info` says why.")
        yield Ranks(session, teams)
