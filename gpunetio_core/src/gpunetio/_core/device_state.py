"""The part of a device that its handles know."""

import dataclasses
import itertools
import logging
import os
import secrets
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from gpunetio._config import Settings
from gpunetio._core.open_backend import OpenBackend
from gpunetio._core.outcomes import Failure, Uncollected
from gpunetio._core.recorder import Recorded
from gpunetio._core.waits import Wait
from gpunetio._core.wording import name_device
from gpunetio._errors import Error, UsageError
from gpunetio._native import lib
from gpunetio._runtime import ranges
from gpunetio._runtime._launch import Argument, Owner
from gpunetio._runtime.activity import ACTIVITY
from gpunetio._runtime.cpu.checker import Checker
from gpunetio._runtime.executor import Executor
from gpunetio._runtime.lifetimes import CONTROL, Scope
from gpunetio.backend import Candidate, Tier

LOG = logging.getLogger("gpunetio.device")
PROCESS = secrets.token_hex(4)  # containers repeat host names and process ids
KEPT_LAUNCHES = 64


@dataclass(frozen=True, kw_only=True)
class DeviceInfo:
    """What `gpunetio.open` chose, and why."""

    family: str  #: "rdma", "eth" or "dma"
    backend: str  #: the backend's name
    driver: str  #: the driver's name
    tier: Tier  #: who drives the network
    software: bool  #: the driver says that no NIC is behind it
    nic: str | None  #: the port, such as "mlx5_0:1"
    nics: tuple[str, ...] = ()  #: that port, and any further ones that the setting `nic` opened
    protocol: str  #: the wire protocol, which both ends must share
    capabilities: frozenset[str]  #: what it can do beyond its family's basics
    limits: Mapping[str, int]  #: such as "max_depth" and "max_send_bytes"
    details: Mapping[str, str]  #: the driver's own choices, in words
    known_failures: Mapping[str, str]  #: conformance tests that the driver says it fails: pattern to reason
    executor: str  #: "cuda" or "cpu"
    executor_reason: str  #: why `auto` did not take cuda
    hardware: str  #: what runs the kernels
    gpu: int | None  #: the CUDA device number
    candidates: tuple[Candidate, ...]  #: best first; each that was passed over has its reason
    also: tuple[Candidate, ...]  #: the further backends that `also=` opened


class _Checked(Protocol):
    _arguments: dict[str, Argument]


class Observer:
    """A dumper or a trace."""

    def added(self, recorded: Recorded) -> None:
        """Called under CONTROL, before any kernel has it."""

    def removed(self, recorded: Recorded) -> None:
        """It is about to close."""

    def failed(self, failure: Failure) -> None:
        """Nobody has collected it yet."""

    def closing(self) -> None:
        """The device is about to abort its kernels."""

    def dump(self) -> Path | None:
        return None


class DeviceState:
    timeout: float
    """The configured deadline, in seconds."""
    info: DeviceInfo
    """What was chosen, and why."""

    def __init__(self, info: DeviceInfo, ports: Sequence[OpenBackend], executor: Executor, settings: Settings) -> None:
        self.info = info
        self.timeout = settings.config.timeout
        self._settings, self._config = settings, settings.config
        self._ports = tuple(ports)
        self._executor = executor
        self._id = secrets.randbelow(2**64 - 1) + 1
        self._owner = Owner(self, settings.config.seed)
        self._owner.keep_launches(KEPT_LAUNCHES * settings.config.recorder)
        if found := ranges.find():
            self._owner.ranges = found
        self._rank: int | None = None  # in its first team, or in the job
        self._rank_id = ""  # the same for all devices of one rank, where it has several
        self._teams: dict[Any, None] = {}  # the open ones' recordings
        self._signals: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by their identity
        self._observers: dict[Observer, None] = {}
        self._scope = Scope()
        self._checker = Checker(self._id) if settings.config.check else None
        if self._checker:
            self._scope.add(self._checker.close)
        self._closed = False
        self._aborts = 0
        self._queues: dict[Any, None] = {}  # the open ones
        self._queue_numbers = itertools.count()
        self._failed_queues: list[Any] = []  # from the host, since the last launch
        self._uncollected = Uncollected(self._note_failure)
        self._watchers: dict[Any, None] = {}  # open channels and teams, each with a `_look`
        self._abort_hooks: dict[Callable[[], object], None] = {}  # plain stores, since signal handlers abort too
        self._registered: weakref.WeakSet[Any] = weakref.WeakSet()  # each with an `_extend`, for a new backend
        self._checked: weakref.WeakSet[_Checked] = weakref.WeakSet()  # handles that keep arguments
        self._changes = 0  # to what handles give kernels

    @property
    def closed(self) -> bool:
        """Whether `close` was called. In a forked child, the parent's devices are closed."""
        return self._closed

    def abort(self) -> None:
        """Ends every wait, and fails every queue until it is reset. Any thread or signal handler may call it."""
        self._fail_queues(lib.GPUNETIO_CAUSE_ABORTED)

    def waits(self) -> list[Wait]:
        """What its kernels are waiting for now, the longest first. Any thread may ask, and no kernel holds it up.

        A wait shows after a millisecond or two. Threads that wait alike show once, and a queue or team shows eight."""
        self._check_recorder()
        found = [(queue, wait) for queue in list(self._queues) for wait in queue._waits()]
        found += [(self, wait) for team in list(self._teams) for wait in team.waits()]
        launches = ACTIVITY.unfinished(self._executor.launcher) if found else []
        if not launches and self.info.executor == "cpu":  # a kernel that was killed has left them
            return []
        names = {launch._outcome: launch._kernel.name for launch in launches}
        waits: dict[object, Wait] = {}
        for user, wait in sorted(found, key=lambda pair: -pair[1].seconds):
            record = wait._record
            if not record.outcome:
                kernels = {one._kernel.name for one in launches if one._uses(user)}
            elif record.outcome in names:
                kernels = {names[record.outcome]}
            else:  # it was killed, or its handle came from another
                kernels = set()
            named = dataclasses.replace(wait, kernel=kernels.pop()) if len(kernels) == 1 else wait
            waits.setdefault(wait._key, named)
        return list(waits.values())

    def _join_job(self, rank: int) -> None:
        self._rank, self._rank_id = rank, f"{PROCESS}-{os.getpid()}-{rank}"

    @property
    def _name(self) -> str:
        return name_device(self._id) if self._rank is None else f"rank {self._rank}"

    @property
    def _drivers(self) -> str:
        return ", ".join(dict.fromkeys(port.candidate.label for port in self._ports))

    def _check_recorder(self) -> None:
        if not self._config.recorder:
            raise UsageError(
                "The device was opened with recorder=False, so its kernels record nothing. Leave that out."
            )

    def _tell_observers(self, tell: Callable[[Observer], object]) -> None:
        for observer in list(self._observers):
            tell(observer)

    def _note_failure(self, failure: Failure) -> None:
        LOG.info(
            "A call on %s failed: %s",
            self._name,
            failure._error or (failure.call and failure.call._what) or failure.fault,
        )
        self._tell_observers(lambda observer: observer.failed(failure))

    def _note_raised(self, error: Error, fault: str, call: Wait | None = None) -> None:
        """Of a wait on the host, which no kernel reports."""
        failure = Failure(None, lambda: error)
        failure._error, failure.fault, failure.call = error, fault, call
        self._note_failure(failure)
        if failure.on_collected:
            failure.on_collected()

    def _check_open(self) -> None:
        if self._closed:
            raise UsageError(
                "The device is closed, or belongs to the process that this one was forked from. Open another."
            )

    def _timeout(self, timeout: float | None) -> float:
        if timeout is not None and not timeout >= 0:
            raise UsageError(f"A timeout is 0 or more seconds, not {timeout}.")
        return self.timeout if timeout is None else timeout

    def _await_caller(self, *, reading: bool = False, gpu: int | None = None) -> None:
        """A rank of `Team.local` has a stream of its own, which a read joins."""
        self._executor.await_caller(self.timeout, also=self._owner.stream if reading else None, gpu=gpu)  # type: ignore[arg-type]

    def _fail_queues(self, cause: int) -> None:
        self._aborts += 1
        for queue in list(self._queues):
            queue._fail(cause)
            self._note_failed(queue)
        for hook in list(self._abort_hooks):
            hook()

    def _note_failed(self, queue: Any) -> None:
        if not queue._is_noted:
            queue._is_noted = True
            self._failed_queues.append(weakref.ref(queue))
        self._owner.needs_preparing = True

    def _prepare_launch(self) -> None:
        self._check_open()
        with CONTROL:
            self._check_open()
            self._owner.needs_preparing = False
            while self._failed_queues:
                if (queue := self._failed_queues.pop()()) is not None:
                    queue._is_noted = False
                    queue._warn_kernels()

    def _forget_arguments(self, handles: Sequence[_Checked] | None = None) -> None:
        """Their next launch checks them afresh. By default, all."""
        self._changes += 1
        for handle in list(self._checked) if handles is None else handles:
            handle._arguments.clear()

    def _look(self) -> None:
        """Brings `_uncollected` up to date."""
        ACTIVITY.settle()
        with CONTROL:
            for each in (*self._queues, *self._watchers):
                each._look()

    def _take_failure(self, matches: Callable[[Failure], bool], *, every: bool = False) -> Error | None:
        """Of launches that have ended."""
        ACTIVITY.settle()
        return self._uncollected.take(matches, every=every) if self._uncollected.failures else None

    def _raise_failure_of(self, source: object) -> None:
        """Before a call, so it is quick if no launch is known to have failed."""
        may_have_one = self._uncollected.failures or self._executor.launcher.failed
        if may_have_one and (error := self._take_failure(lambda failure: failure.source is source)):
            raise error

    def _raise_expired_hold(self) -> None:
        """Before a read: a stream went on without its signal, so what it wrote may be stale."""
        ACTIVITY.settle()
        for device in [device for device in list(OPEN) if device._uncollected.failures]:
            streams = self._executor.each_caller_stream()

            def is_ahead(failure: Failure, is_own: bool = device is self, streams: Sequence[int] = streams) -> bool:
                return failure.stream is not None and (is_own or failure.stream in streams)

            if error := device._uncollected.take(is_ahead):
                raise error

    def _kernel_progress(self) -> int:
        return sum(queue._report.kernel_progress for queue in list(self._queues))


OPEN: dict[DeviceState, None] = {}
"""Devices that have not finished closing."""
