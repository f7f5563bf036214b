"""A group's team on one kind of device: it starts calls, and raises each failure once."""

import contextlib
import functools
import math
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch.distributed as dist

import gpunetio
from gpunetio.torch._failures import Place, backend_error, is_loss
from gpunetio.torch._routes import Route, Routes
from gpunetio.torch._staging import Staging, Tensor
from gpunetio.torch._steps import Step
from gpunetio.torch._work import Call, Work

Prepare = Callable[[gpunetio.Team, Staging], Step]


class Communicator(ABC):
    device: Any
    stream: Any  # for collectives that do not run on the caller's

    def __init__(self, team: gpunetio.Team, place: Place, *, owns_device: bool = False) -> None:
        self.team, self.place, self.owns_device = team, place, owns_device
        self.has_data_collectives = False  # that is, other than barriers
        self.has_raised = False
        self.last: gpunetio.Launch | None = None  # the last collective's
        self._raised: weakref.WeakSet[gpunetio.Error] = weakref.WeakSet()
        self._unraised: gpunetio.Error | None = None  # one that the team counts as collected
        self.routes = Routes()

    @abstractmethod
    def collective(self, what: str, prepare: Prepare, results: Sequence[Tensor], is_async: bool) -> Work: ...

    @abstractmethod
    def _start(
        self, what: str, prepare: Prepare, results: Sequence[Tensor], stream: Any, source: int | None = None
    ) -> tuple[Call, Work]:
        """On a stream that is not the caller's. One on `self.stream` is a collective."""

    @abstractmethod
    def _new_stream(self) -> Any: ...

    def _follow(self, call: Call, stream: Any) -> None:
        call.launch.join(stream)

    @abstractmethod
    def _await_copies(self) -> None:
        """After the last collective has ended."""

    def transfer(
        self, what: str, prepare: Prepare, results: Sequence[Tensor], routes: Sequence[Route], source: int | None
    ) -> Work:
        with self.routes.lock:
            ahead = self.routes.ahead_on(routes)
            stream = self.routes.stream_after(ahead) or self._take_stream()
            for call in ahead:
                self._follow(call, stream)
            call, work = self._start(what, prepare, results, stream, source)
            call.is_needed = any(route.is_send for route in routes)
            self.routes.add(call, routes)
            return work

    def succeeds(self, call: Call) -> bool:
        """Waits for it. A failure is raised by its Work, or else by the next barrier."""
        if (error := _failure_of(functools.partial(call.launch.wait, math.inf))) and call.is_needed:
            self._unraised = self._unraised if error in self._raised else error
        return not error

    def await_call(self, call: Call, seconds: float = math.inf) -> None:
        call.is_needed = True
        try:
            call.launch.wait(seconds)
        except gpunetio.WaitTimeout as error:
            raise dist.DistBackendError(
                f"{call.what} timed out after {seconds:g} s, and is still under way."
            ) from error
        except gpunetio.Error as error:
            raise self.error(call.what, error) from error

    @contextlib.contextmanager
    def deadline(self, seconds: float) -> Iterator[None]:
        """PyTorch's options give 0 or less for none."""
        usual = self.team.deadline
        if seconds > 0 and not self.team.closed:
            self.team.deadline = seconds
        try:
            yield
        finally:
            if seconds > 0 and not self.team.closed:
                self.team.deadline = usual

    def collect(self, transfers: Sequence[Call] = ()) -> Exception | None:
        """Waits for those and for the collectives so far. Gives the first of the failures that were never raised."""
        if self.team.closed:
            return None
        launches = [*(call.launch for call in transfers), self.last]
        errors = [_failure_of(functools.partial(launch.wait, math.inf)) for launch in launches if launch]
        self._await_copies()
        errors.append(self._unraised)
        errors += iter(functools.partial(_failure_of, self.team.check), None)
        new = [error for error in errors if error and error not in self._raised]
        self._raised.update(new)
        return self.error("An earlier call", new[0]) if new else None

    def error(self, what: str, error: gpunetio.Error) -> Exception:
        self._raised.add(error)
        self.has_raised = True
        if self.team.closed:
            aborted: Exception = dist.DistBackendError(f"{what} failed, since its group was aborted or destroyed.")
            return aborted
        return backend_error(what, error, self.place, self.team.dead)

    def refusal(self, what: str, error: gpunetio.Error) -> Exception:
        """What to raise when the team does not start a call."""
        if isinstance(error, ValueError) and not self.team.closed:
            return ValueError(f"{what}: {error}")
        return self.error(f"A call before {what}" if isinstance(error, gpunetio.QueueError) else what, error)

    def shut_down(self) -> Exception | None:
        """Lets the calls end that peers or the program need. Gives a failure, unless the program knows of one."""
        had_raised, transfers = self.has_raised, [call for call in self.routes.last.values() if not call.is_captured]
        try:
            error = self.collect([call for call in transfers if call.is_needed])
        finally:
            self.abort()
        # A peer that ends first fails a receive that was only left open.
        excused = [_failure_of(functools.partial(call.launch.wait, 0)) for call in transfers if not call.is_needed]
        if had_raised or not error or error.__cause__ in excused:
            return None
        if not is_loss(error.__cause__):
            return error
        # The result was filled with NaN, and the rank that went has an error of its own.
        warnings.warn(str(error), RuntimeWarning, stacklevel=1)
        return None

    def abort(self) -> None:
        for closable in [self.team, self.team.device][: 1 + self.owns_device]:
            with contextlib.suppress(gpunetio.Error):  # the program wants no more of it
                closable.close()

    def withdraw(self) -> None:
        """Takes the turn of a collective that this rank does not make."""
        if not self.team.closed:
            self.team.withdraw(self.stream)

    def _issue(
        self, what: str, prepare: Prepare, staging: Staging, stream: Any, *, takes_turn: bool
    ) -> gpunetio.Launch:
        try:
            step = prepare(self.team, staging)
        except Exception:
            if takes_turn and not self.team.closed:
                self.team.withdraw(stream)
            raise
        try:
            return step(stream=stream)
        except gpunetio.Error as error:
            raise self.refusal(what, error) from error

    def _take_stream(self) -> Any:
        try:
            return self._new_stream()
        except gpunetio.UsageError as error:
            raise self.refusal("A send or receive", error) from error
        except gpunetio.Unavailable as error:
            raise dist.DistBackendError(
                f"{len(self.routes.tails)} sends and receives are under way, each with a stream, and there is none for "
                "another. Start them together, with batch_isend_irecv()."
            ) from error


def _failure_of(wait: Callable[[], object]) -> gpunetio.Error | None:
    try:
        wait()
    except gpunetio.UsageError:  # the launch was captured
        return None
    except gpunetio.Error as error:
        return error
    return None
