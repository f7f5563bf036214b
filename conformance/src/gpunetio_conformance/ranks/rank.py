"""One rank, which performs orders one after another."""

import collections
import contextlib
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gpunetio
from gpunetio_conformance.ranks import orders
from gpunetio_conformance.ranks.calls import Caller
from gpunetio_conformance.ranks.orders import Answer, Answered, Plan, Refused
from gpunetio_conformance.ranks.store import Store
from gpunetio_conformance.ranks.tensors import Tensor
from gpunetio_conformance.script import PATIENCE

KERNELS = Path(__file__).with_name("kernels.cu")


def device_options(plan: Plan, backend: str | None) -> dict[str, Any]:
    """Every device has dma, with p2p or without, so that all share their compiled kernels."""
    return {"backend": backend, "timeout": plan.timeout, "also": ["dma"]}


def team_options(plan: Plan) -> dict[str, Any]:
    return {"p2p": plan.groups or False, "sum_order": plan.sum_order}


def join(plan: Plan, rank: int, backend: str | None, store: Store) -> gpunetio.Team:
    with contextlib.ExitStack() as undo:
        dev = undo.enter_context(gpunetio.open("rdma", **device_options(plan, backend)))
        team = gpunetio.Team(dev, store, rank=rank, size=plan.size, timeout=3 * PATIENCE, **team_options(plan))
        undo.pop_all()
    return team


class Rank:
    def __init__(self, make_team: Callable[[], gpunetio.Team], *, shares_callers_stream: bool = False) -> None:
        """Ranks that share the caller's stream would wait there for each other, so their calls name another."""
        self._make_team, self._default_stream = make_team, 0 if shares_callers_stream else None
        self._teams: dict[int, gpunetio.Team] = {}
        self._tensors: dict[int, Tensor] = {}
        self._launches: collections.deque[tuple[gpunetio.Launch | Exception, gpunetio.Buffer | None]]
        self._launches = collections.deque()

    def perform(self, order: orders.Order, data: bytes) -> Answered:
        try:
            result = self._perform(order, data)
        except Exception as error:  # whatever a backend raises fails one test
            return Answer(error=_raised(error)), b""
        return (Answer(), result) if isinstance(result, bytes) else (result or Answer(), b"")

    def close(self) -> None:
        """From any thread. It ends the rank's waits."""
        if team := self._teams.get(0):
            for closing in (team, team.device):
                with contextlib.suppress(gpunetio.QueueError):  # its peers may have closed first
                    closing.close()

    def _perform(self, order: orders.Order, data: bytes) -> Answer | bytes | None:
        match order:
            case orders.Join():
                self._join()
            case orders.Compile():
                self._module = gpunetio.compile(KERNELS, self._teams[0].device)
            case orders.Make():
                held = sum(tensor.nbytes for tensor in self._tensors.values())
                if held + len(data) > orders.MAX_MEMORY or len(self._tensors) == orders.MAX_TENSORS:
                    raise Refused("more tensors than a rank may hold")
                if order.tensor in self._tensors:
                    raise Refused("a tensor's number twice")
                self._tensors[order.tensor] = Tensor(self._teams[order.team], order, data)
            case orders.Read():
                return self._tensors[order.tensor].read()
            case orders.Drop():
                for number in self._tensors.keys() & set(order.tensors):
                    self._tensors.pop(number).close()
            case orders.Call():
                self._call(order)
            case orders.Finish():
                return self._finish()
            case orders.Lag():
                if "fault_injection" in self._teams[0].device.info.capabilities:
                    self._teams[0].queue(order.rank).inject(delay=order.seconds)
            case _:
                return self._on_team(self._teams[order.team], order)
        return None

    def _on_team(self, team: gpunetio.Team, order: orders.Order) -> Answer | bytes | None:
        if isinstance(order, orders.Subteam | orders.Split) and order.new in self._teams:
            raise Refused("a team's number twice")
        match order:
            case orders.Describe():
                dead = list(team.dead)
                routes = {rank: team.queue(rank).backend for rank in range(team.size) if rank not in dead}
                facts: dict[str, Any] = {"rank": team.rank, "size": team.size, "backend": team.device.info.backend}
                return orders.Description(dead=dead, routes=routes, **facts).model_dump_json().encode()
            case orders.Subteam():
                self._teams[order.new] = team.subteam(order.ranks)
            case orders.Split():
                if (new := team.split(order.color, order.key)) is not None:
                    self._teams[order.new] = new
                    return Answer(numbers=[order.new])
            case orders.Shrink():
                return Answer(numbers=team.shrink(minority=order.minority))
            case orders.Plain(order="check"):
                team.check()
            case orders.Plain(order="withdraw"):
                team.withdraw(None if self._default_stream is None else self._streams[self._default_stream])
            case orders.Plain(order="abort"):
                team.device.abort()
            case orders.Plain(order="close"):
                team.close()
        return None

    def _join(self) -> None:
        if self._teams:
            raise Refused("a second team for one rank")
        dev = (self._teams.setdefault(0, self._make_team())).device
        # Now, since making a stream may wait for every kernel.
        self._streams = [dev.stream() for _ in range(orders.STREAMS)]
        self._statuses = dev.alloc(orders.MAX_PENDING * orders.MAX_THREADS, "int32", memory="host")
        self._calls = 0

    def _call(self, call: orders.Call) -> None:
        if len(self._launches) == orders.MAX_PENDING:
            raise Refused("more launches than a rank may hold")
        index = self._default_stream if call.stream is None else call.stream
        caller = Caller(self._teams[call.team], call, self._tensors, None if index is None else self._streams[index])
        self._calls += 1
        first = self._calls % orders.MAX_PENDING * orders.MAX_THREADS
        statuses = None if call.form == "python" else self._statuses[first : first + call.threads]
        try:
            launch = caller.from_python() if statuses is None else caller.from_kernel(self._module, statuses)
            self._launches.append((launch, statuses))
        except (gpunetio.Error, TypeError, ValueError) as error:
            self._launches.append((error, None))

    def _finish(self) -> Answer:
        (launch, statuses), error = self._launches.popleft(), None
        if isinstance(launch, Exception):
            return Answer(error=_raised(launch, by_the_call=True))
        try:
            launch.wait(3 * PATIENCE)
        except gpunetio.QueueError as raised:
            error = _raised(raised)
        return Answer(numbers=[] if statuses is None else sorted(set(statuses.read().tolist())), error=error)


def _raised(error: Exception, by_the_call: bool = False) -> orders.Raised:
    words = str(error) if isinstance(error, gpunetio.Error) else "".join(traceback.format_exception(error))
    return orders.Raised(
        kind=type(error).__name__,
        message=words[-orders.MAX_TEXT :],
        status=getattr(error, "status", ""),
        ranks=list(getattr(error, "ranks", ())),
        by_the_call=by_the_call,
    )
