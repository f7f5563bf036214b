"""Reads a device into a dump. It takes no lock and waits for no kernel."""

import contextlib
import dataclasses
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from typing import Any

from gpunetio._core.device_state import KEPT_LAUNCHES, DeviceState
from gpunetio._core.outcomes import Failure
from gpunetio._core.waits import Wait
from gpunetio._diagnostics.dumps import format
from gpunetio._errors import Error
from gpunetio._runtime.program import PACKAGE
from gpunetio._version import __version__

MOST_RUNNING = 16
MOST_FRAMES = 64


def take(
    device: DeviceState, reason: Any, waits: Iterable[Wait], failures: Iterable[format.Failed], teams: Iterable[Any]
) -> format.Dump:
    now = time.monotonic_ns()
    running = (launch for launch in device._executor.launcher.pending() if launch._owner is device._owner)
    return format.Dump(
        gpunetio="dump",
        version=format.VERSION,
        release=__version__,
        device=f"{device._id:016x}",
        owner=device._rank_id or f"{device._id:016x}",
        rank=device._rank,
        host=socket.gethostname(),
        process=os.getpid(),
        driver=device._drivers,
        hardware=device.info.hardware,
        time=time.time(),
        reason=reason,
        waits=list(map(describe_call, waits)),
        failures=list(failures),
        running=[launch._kernel.name for launch in running if launch._kernel][:MOST_RUNNING],
        launches=[
            format.Launch(kernel=name, seconds_ago=round((now - started) / 1e9, 6))
            for name, started, _ in device._owner.history()[-KEPT_LAUNCHES:]
        ],
        stack=main_stack(),
        teams=[team.dump() for team in teams],
        queues=[_describe_queue(queue) for queue in list(device._queues) if not queue._ranks],
    )


def describe_call(wait: Wait) -> format.Call:
    return format.Call(
        kernel=wait.kernel,
        kind=wait._record.call,
        what=wait._what,
        where=f"{wait.file}:{wait.line}" if wait.line else "",
        seconds=wait.seconds,
        number=wait.number,
        team=wait._team,
        ranks=list(wait.ranks),
        peer=f"{wait._peer:016x}" if wait._peer else "",
    )


def describe_failure(failure: Failure, when: float) -> format.Failed:
    """Its error is not asked for, since making one may launch a kernel."""
    error, call = failure._error, describe_call(failure.call) if failure.call else None
    fault: Any = "aborted" if getattr(error, "status", "") == "aborted" else failure.fault
    if call and getattr(error, "is_loss", False):
        fault, call.ranks = "lost", list(getattr(error, "ranks", ()))
    return format.Failed(time=when, fault=fault, message=str(error or ""), call=call)


def main_stack() -> list[str]:
    """Outside gpunetio. It is empty once the program has ended."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    places = ((one.f_code, line) for one, line in (traceback.walk_stack(frame) if frame else ()))
    ours = str(PACKAGE) + os.sep, threading.__file__, contextlib.__file__
    outside = [
        f"{code.co_filename}:{line} in {code.co_name}" for code, line in places if not code.co_filename.startswith(ours)
    ]
    return outside[:MOST_FRAMES][::-1]


def _describe_queue(queue: Any) -> format.Queue:
    described = format.Queue(name=queue._name, peer=f"{queue._peer:016x}" if queue._peer else "")
    with contextlib.suppress(Error):  # a kernel's fault has made the GPU unreadable
        return described.model_copy(update=dataclasses.asdict(queue._recorder.stats(queue._errors)))
    return described
