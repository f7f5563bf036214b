"""Notices when a peer's process exits. Its memory stays mapped here, so kernels alone would never know."""

import contextlib
import os
import select
import threading
from collections.abc import Callable

from gpunetio import Unavailable


class Watcher:
    """One thread for a device, started by its first peer in another process."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._processes: dict[int, int] = {}  # a pidfd for each pid
        self._callbacks: dict[int, list[Callable[[], None]]] = {}  # by pid
        self._thread: threading.Thread | None = None

    def watch(self, pid: int, on_exit: Callable[[], None]) -> Callable[[], None]:
        """Returns the function that stops watching. `on_exit` never runs after that has returned."""
        with self._lock:
            try:
                if self._thread is None:
                    self._start()
                if pid not in self._processes:
                    self._processes[pid] = os.pidfd_open(pid)
                    self._poll.register(self._processes[pid], select.EPOLLIN)
            except OSError as error:
                raise Unavailable(
                    f"process {pid} cannot be watched: {error.strerror}. Check that it is running."
                ) from None
            self._callbacks.setdefault(pid, []).append(on_exit)

        def stop() -> None:
            with self._lock:
                if on_exit in (callbacks := self._callbacks.get(pid, [])):
                    callbacks.remove(on_exit)
                    if not callbacks:
                        self._forget(pid)

        return stop

    def look(self) -> None:
        """Runs the callbacks of every process that has exited by now."""
        with self._lock:
            ended = {descriptor for descriptor, _ in self._poll.poll(0)} if self._processes else set()
            for pid in [pid for pid, descriptor in self._processes.items() if descriptor in ended]:
                for callback in self._forget(pid):
                    callback()

    def close(self) -> None:
        if self._thread is not None:
            os.eventfd_write(self._closing, 1)
            self._thread.join()
            self._poll.close()
            os.close(self._closing)

    def _start(self) -> None:
        with contextlib.ExitStack() as undo:
            self._poll = undo.enter_context(select.epoll())
            self._closing = os.eventfd(0)
            undo.callback(os.close, self._closing)
            self._poll.register(self._closing, select.EPOLLIN)
            thread = threading.Thread(target=self._run, name="gpunetio-p2p", daemon=True)
            thread.start()
            self._thread = thread
            undo.pop_all()

    def _run(self) -> None:
        while self._closing not in dict(self._poll.poll()):
            self.look()

    def _forget(self, pid: int) -> list[Callable[[], None]]:
        descriptor = self._processes.pop(pid)
        self._poll.unregister(descriptor)  # a forked child's copy would keep it in the set
        os.close(descriptor)
        return self._callbacks.pop(pid, [])
