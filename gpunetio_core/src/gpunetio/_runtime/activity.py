"""The launches and graphs of every executor, and the thread that retires those that nobody waits for."""

import os
import queue
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any, Protocol

import numpy
from numpy.typing import NDArray

from gpunetio._errors import UsageError
from gpunetio._native import lib
from gpunetio._runtime import _launch
from gpunetio._runtime.lifetimes import CONTROL, run_quietly

WATCH_INTERVAL = 0.02  # seconds between looks at launches that nobody waits for
GRAPH_INTERVAL = 0.2  # and at graphs, when no launch is pending
REPLAY_NOTICE = 0.005  # seconds in which a waiting kernel shows its progress, or learns of an abort


class Running(_launch.Launch):
    """A launch or a mark, as the runtime tracks it."""

    __slots__ = ()

    def _users(self) -> Iterator[Any]:
        for argument in self._arguments():
            yield from argument.users or ()
        if self._kernel is not None:
            yield self._owner.device

    def _uses(self, user: object) -> bool:
        return user in self._users()

    def _note_failure(self) -> None:
        """Keeps what its outcome says. Called under CONTROL, once it or a replay of it has failed."""

    def _raise_foreign(self) -> None:
        raise UsageError("The launch belongs to the process that this one was forked from. Wait for it there.")


class Graph:
    """The launches in one graph. Nothing tells us of a replay, so one may be running for as long as the graph lives."""

    def __init__(self, sources: NDArray[numpy.uint32]) -> None:
        """`sources` is that field of each of the executor's outcomes."""
        self.launches: list[Running] = []
        self.users: set[Any] = set()
        self._sources = sources
        self._outcomes = numpy.empty(0, numpy.intp)

    def add(self, launch: Running) -> None:
        self.launches.append(launch)
        self.users.update(launch._users())

    def is_destroyed(self) -> bool:
        """Whether it can never run again."""
        raise NotImplementedError

    def note_failures(self) -> None:
        if len(self._outcomes) != len(self.launches):
            self._outcomes = numpy.array([launch._outcome for launch in self.launches])
        for place in self._sources[self._outcomes].nonzero()[0]:
            self.launches[place]._note_failure()
            self._sources[self._outcomes[place]] = 0


class Watched(Protocol):
    def look(self) -> None:
        """Called now and then, while launches are pending."""


class Activity:
    def __init__(self) -> None:
        self.launchers: list[_launch.Launcher] = []
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self.watched: weakref.WeakSet[Watched] = weakref.WeakSet()
        self._graphs: list[Graph] = []
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()  # unlike an Event, safe in a signal handler
        self._watcher: threading.Thread | None = None
        for launcher in self.launchers:
            launcher.after_fork()
        lib.gpunetio_set_kernels_running(False)

    def watch(self, launcher: _launch.Launcher) -> None:
        """A launch is about to start, after a pause."""
        if self._watcher is None:
            with CONTROL:
                if self._watcher is None:
                    watcher = threading.Thread(target=self._watch, name="gpunetio-watcher", daemon=True)
                    watcher.start()
                    self._watcher = watcher
        self._wakes.put(None)
        lib.gpunetio_set_kernels_running(True)
        launcher.is_watched = True

    def add_graph(self, graph: Graph) -> None:
        self._graphs.append(graph)

    def settle(self) -> int:
        """Retires what has ended, and notes what has failed. Gives the number of launches that are left."""
        pending = 0
        for launcher in self.launchers:
            pending += launcher.poll()
            if launcher.failed:
                self.note_failures(launcher)
        if self._graphs:
            self._settle_graphs()
        return pending

    @staticmethod
    def note_failures(launcher: _launch.Launcher) -> None:
        with CONTROL:
            while launcher.failed:
                launch = launcher.failed.pop(0)
                try:
                    launch._note_failure()
                finally:
                    launch._release()

    def using(self, user: object) -> list[Running]:
        """The launches to wait for. The race checker counts those that have ended as waited for."""
        self.settle()
        left = [launch for launcher in self.launchers for launch in launcher.pending() if launch._uses(user)]
        lib.gpunetio_check_host_saw_ends()
        return left

    def unfinished(self, launcher: _launch.Launcher) -> list[Running]:
        """Kernels that may be running, those of graphs included. It takes no lock, and asks CUDA nothing."""
        captured = (launch for graph in list(self._graphs) for launch in graph.launches)
        of_launcher = [one for one in captured if one._kernel and one._owner.device._executor.launcher is launcher]
        return [*of_launcher, *(launch for launch in launcher.pending() if launch._kernel)]

    def has_graphs(self) -> bool:
        return bool(self._graphs)

    def in_graph(self, user: object) -> bool:
        self._settle_graphs()
        return any(user in graph.users for graph in self._graphs)

    def await_replays(self, user: object) -> None:
        """After an abort: the time that a replay's kernels need to see it."""
        if self._graphs and self.in_graph(user):
            time.sleep(REPLAY_NOTICE)

    def replay_is_waiting(self) -> bool:
        """Whether kernels are making calls on a graph's devices. A replay that has yet to make one is not seen."""
        looks = {getattr(user, "_kernel_progress", None) for graph in self._graphs for user in graph.users}
        if not any(before := [look() for look in looks if look]):
            return False
        time.sleep(REPLAY_NOTICE)
        return before != [look() for look in looks if look]

    def _settle_graphs(self) -> None:
        with CONTROL:
            for graph in list(self._graphs):
                is_destroyed = graph.is_destroyed()  # first, so that its last replay's failures are seen
                graph.note_failures()
                if is_destroyed:
                    self._graphs.remove(graph)
                    for launch in graph.launches:
                        launch._release()

    def _watch(self) -> None:
        while True:
            try:
                self._wakes.get(timeout=GRAPH_INTERVAL if self._graphs else None)
            except queue.Empty:
                run_quietly(self._settle_graphs)
            else:
                run_quietly(self._watch_until_idle)

    def _watch_until_idle(self) -> None:
        try:
            time.sleep(WATCH_INTERVAL)
            while self.settle():
                for each in list(self.watched):
                    each.look()
                time.sleep(WATCH_INTERVAL)
        finally:
            lib.gpunetio_set_kernels_running(False)
            for launcher in self.launchers:
                launcher.is_watched = False
            for launcher in self.launchers:
                if launcher.poll() or launcher.failed:  # one began just now, and saw the flag still set
                    self.watch(launcher)


ACTIVITY = Activity()
