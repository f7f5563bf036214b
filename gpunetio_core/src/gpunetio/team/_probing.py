"""How the host finds out which members are dead, and whether posts have ended. Only kernels can, over every driver."""

import contextlib
import time
from collections.abc import Callable, Collection

import numpy

from gpunetio._core.kernels.launch import Launch
from gpunetio._errors import Unavailable
from gpunetio._runtime._launch import Argument
from gpunetio._runtime.executor import Stream
from gpunetio._runtime.waiting import wait_for
from gpunetio.team import _geometry
from gpunetio.team._member import Member

PATIENCE = 0.25  # seconds that an exchange waits before it suspects anyone, and between its probes
LONGEST_DRAIN = 1.0  # seconds


class Probing(Member):
    _probe: Launch | None = None

    def _find_dead(self, suspects: Collection[int]) -> list[int]:
        """Among the members."""
        workspace = self._workspace
        if self._closed or self.device.closed:
            return []
        if not set(suspects) <= set(workspace.dead()):
            self._probe_now()
        return [rank for rank in workspace.dead() if rank in workspace.members]

    def _probe_now(self, *, halts: bool = False) -> None:
        with contextlib.suppress(Unavailable):  # no spare stream: they stay late
            self._start_probe(halts=halts)
        self._await_probe()

    def _await_probe(self) -> None:
        wait_for([self._probe] if self._probe else [], self._workspace.reports.deadline + 1)

    def _watch(self) -> Callable[[], Collection[int]]:
        """For the rounds of one exchange: gives the dead, and looks for more while the exchange waits."""
        due = time.monotonic() + PATIENCE

        def dead() -> Collection[int]:
            nonlocal due
            if self._local:
                self._local.drop_those_that_left()
            elif time.monotonic() >= due and (not self._probe or self._probe.done()):
                with contextlib.suppress(Unavailable):
                    self._start_probe()
                due = time.monotonic() + PATIENCE
            return self._workspace.dead()

        return dead

    def _start_probe(self, *, halts: bool = False) -> None:
        workspace, executor = self._workspace, self.device._executor
        self._await_probe()
        counts = executor.allocate(8 * workspace.size, executor.own_memory)
        arguments = self._as_it_is(), Argument(counts.address.to_bytes(8, "little"), counts), halts
        threads = _geometry.threads_for(executor, workspace.size)
        self._probe = workspace.connections.kernels.probe(1, threads, arguments, self._side_stream())

    def _drain(self, ranks: Collection[int]) -> bool:
        """Whether all that has been posted to these members ends soon. A post that meets closed memory, at either end,
        fails its queue, and so a living peer would count as dead."""
        workspace, executor = self._workspace, self.device._executor
        wanted = numpy.array([rank in ranks for rank in workspace.members], numpy.uint64)
        wanted = wanted.repeat(workspace.connections.queues_per_peer)
        try:
            pending = executor.allocate(wanted.nbytes, executor.own_memory)
            pending.write(wanted.tobytes())
            words = Argument(pending.address.to_bytes(8, "little"), pending)
            arguments = self._as_it_is(), words, int(LONGEST_DRAIN * 1e9)
            threads = _geometry.threads_for(executor, workspace.size)
            launch = workspace.connections.kernels.drain(1, threads, arguments, self._side_stream())
        except Unavailable:  # no spare stream
            return False
        return wait_for([launch], LONGEST_DRAIN + 1) and not pending.read().any()

    def _side_stream(self) -> Stream:
        """The caller's may be held."""
        stream = self.device.stream()
        stream._follows_caller = False
        return stream

    def _as_it_is(self) -> Argument:
        """The team as a kernel's argument, also while it shrinks."""
        return self._argument(self._workspace.handle)
