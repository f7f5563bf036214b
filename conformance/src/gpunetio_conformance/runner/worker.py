"""The pytest plugin of a supervised process. It streams events, and leaves time limits to the supervisor."""

import ctypes
import faulthandler
import fcntl
import json
import os
import signal
import sys
from collections.abc import Generator
from pathlib import Path

import pytest

import gpunetio
from gpunetio_conformance import planning
from gpunetio_conformance.events import Ended, Event, Finished, Lost, Problem, Started
from gpunetio_conformance.recorder import Recorder
from gpunetio_conformance.runner.process import DONE, EVENTS, STACK_SIGNAL
from gpunetio_conformance.text import printable

_PR_SET_PDEATHSIG = 1


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--gpunetio-supervisor", metavar="FOLDER", type=Path, help="set by `gpunetio conformance`")


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))  # never outlive the supervisor
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it ignored
    faulthandler.register(STACK_SIGNAL, os.dup(sys.stderr.fileno()))  # this needs no GIL
    worker = Worker(config)
    if config.option.help or config.option.markers:
        worker.emit(Ended(status=0, listed_only=True, limit=0))
        return
    try:
        worker.recorder.open()
    except gpunetio.Error as error:
        usage = isinstance(error, gpunetio.ConfigError | gpunetio.UsageError)
        worker.emit(Problem(message=printable(str(error)), usage=usage))
        worker.emit(Ended(status=pytest.ExitCode.TESTS_FAILED, limit=0))
        os._exit(pytest.ExitCode.TESTS_FAILED)  # pytest would print it a second time
    config.pluginmanager.register(worker.recorder)
    config.pluginmanager.register(worker)


class Worker:
    def __init__(self, config: pytest.Config) -> None:
        folder = config.getoption("gpunetio_supervisor")
        self._config = config
        self._stream = (folder / EVENTS).open("wb")
        self._done = set(json.loads((folder / DONE).read_text()))
        self.recorder = Recorder(config, self.emit)
        config.add_cleanup(self._stream.close)

    def emit(self, event: Event) -> None:
        if isinstance(event, Finished) and event.result.outcome == "failed" and (why := self.recorder.why_spoiled()):
            event.spoiled = True
            event.result.message += f"\nAfterwards, {why}"
        fcntl.flock(self._stream, fcntl.LOCK_EX)  # xdist's processes share the pipe
        self._stream.write(f"\n{event.model_dump_json()}\n".encode())
        self._stream.flush()
        fcntl.flock(self._stream, fcntl.LOCK_UN)
        while isinstance(event, Finished) and event.spoiled:
            signal.pause()  # until the supervisor kills it

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        yield  # after the recorder, whose plan is of the whole run
        items[:] = [item for item in items if planning.name_of(item) not in self._done]

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self.emit(Started(pid=os.getpid(), name=planning.name_of(item), limit=planning.time_limit(self._config, item)))
        return (yield)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self) -> bool:
        """In place of pytest-timeout's, which would go on in a process with a stuck thread."""
        return True

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str) -> None:
        self.emit(Lost(name=crashitem))

    def pytest_sessionfinish(self, exitstatus: int) -> None:
        if not hasattr(self._config, "workerinput"):
            listed_only = self._config.option.collectonly or self._config.option.showfixtures
            self.emit(Ended(status=exitstatus, listed_only=listed_only, limit=planning.time_limit(self._config)))
