"""A team's barrier and collectives from Python: checks, then one launch."""

from collections.abc import Callable, Hashable
from typing import Any

from gpunetio._core.handle import pack
from gpunetio._core.kernels.arguments import tensor_kinds
from gpunetio._core.kernels.launch import Launch
from gpunetio._core.kernels.module import Kernel
from gpunetio._native import lib
from gpunetio._runtime import arrays, tensors
from gpunetio._runtime._launch import Repeats
from gpunetio.team import _counts, _geometry, _plans
from gpunetio.team._member import Member
from gpunetio.team._operands import NULL, Operand, Operation, operand
from gpunetio.team._plans import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    ALL_TO_ALL_COUNTED,
    BROADCAST,
    REDUCE_SCATTER,
)
from gpunetio.team._shared import Shared

MOST_PLANS = 1024
NO_COUNTS = NULL, NULL
ABSENT = object()  # None is what a caller passes by mistake

_forms: dict[type, Callable[[Any], Hashable]] = {}


class Collectives(Member):
    """Each takes any contiguous array, tensor, buffer or view, and returns a launch. The ranks' calls must agree
    in their `tag` too, by which a library tells its own kinds of call apart."""

    def barrier(self, stream: object = None) -> Launch:
        """Holds the stream until every rank's earlier puts have landed."""
        earlier, workspace = self._earlier_failure(), self._settled
        links = len(workspace.members) * workspace.connections.options.queues
        threads = _geometry.threads_for(self.device._executor, links)

        def launch(stream: object, withdraws: bool = True) -> Launch:
            return workspace.connections.kernels.barrier(1, threads, (self, withdraws), stream)

        try:
            if earlier:
                raise earlier
            started = launch(stream, withdraws=False)
        except Exception:
            self._withdraw(launch, stream, self._turn("barrier"))
            raise
        return self._issued(started, self._turn("barrier"), blocks=False)

    def all_reduce(
        self, x: Any, op: Operation = "sum", stream: object = None, *, out: Any = None, tag: int = 0
    ) -> Launch:
        """Combines every rank's `x` in rank order, with the same bits on each. With no `out`, it works in place."""
        if out is not None:
            return self._call(ALL_REDUCE, op, tag, stream, x, out)
        # One that was made before skips the rest, since each function call here shows in its time.
        try:
            if form_of := _forms.get(type(x)):
                plan = self._plans.get((op, tag, form_of(x))) if type(op) is str and type(tag) is int else None
                if plan and self._is_quiet():
                    return plan.kernel(plan.blocks, plan.threads, (self, plan.request, NULL, x), stream)
            elif (repeats := self._plans.get(Repeats)) and (launch := repeats.start(x, op, tag, stream)):
                return launch  # type: ignore[no-any-return]
        except Exception as error:
            self._refuse(error, stream, x)
            raise
        return self._call(ALL_REDUCE, op, tag, stream, ABSENT, x)

    def try_all_reduce(self, x: Any, op: Operation = "sum", stream: object = None) -> Launch | None:
        """As `all_reduce`, if `x` is a PyTorch tensor like one that the team has reduced in place, and all is well.
        Otherwise it gives None, and takes no turn. So a library need check only the tensors that this leaves."""
        repeats = self._plans.get(Repeats)
        try:
            return repeats.start(x, op, 0, stream) if repeats else None
        except Exception:
            self.withdraw(stream)
            raise

    def reduce_scatter(self, x: Any, op: Operation = "sum", stream: object = None, *, out: Any, tag: int = 0) -> Launch:
        """As `all_reduce`, but rank r gets only the rth equal part of the result. `out` may be that part of `x`."""
        return self._call(REDUCE_SCATTER, op, tag, stream, x, out)

    def all_gather(self, x: Any, stream: object = None, *, out: Any = None, tag: int = 0) -> Launch:
        """`out` gets every rank's `x`, in rank order. With no `out`, `x` has an equal part for each rank, which gives
        its own."""
        if out is None:
            return self._call(ALL_GATHER, 0, tag, stream, ABSENT, x)
        return self._call(ALL_GATHER, 0, tag, stream, x, out)

    def broadcast(self, x: Any, root: int = 0, stream: object = None, *, tag: int = 0) -> Launch:
        """Every rank gets the root's `x`, which may be read-only there."""
        if type(root) is int and root == self._settled.rank:
            return self._call(BROADCAST, root, tag, stream, x, ABSENT)
        return self._call(BROADCAST, root, tag, stream, ABSENT, x)

    def all_to_all(
        self,
        dst: Any,
        src: Any,
        send_counts: Any = None,
        recv_counts: Any = None,
        stream: object = None,
        *,
        tag: int = 0,
    ) -> Launch:
        """Rank r gets the rth equal part of `src`, and the parts arrive in rank order.

        With counts, it gets the next `send_counts[r]` rows. Rows arrive with no gaps, and `recv_counts[r]` is set to
        how many came from rank r. Only kernels touch arrays of counts, which are int32 or int64. Either may be a list
        instead: the call then fails, and changes no byte, unless just the rows in `recv_counts` come."""
        if send_counts is None and recv_counts is None:
            return self._call(ALL_TO_ALL, 0, tag, stream, src, dst)
        return self._call(ALL_TO_ALL_COUNTED, 0, tag, stream, src, dst, (send_counts, recv_counts))

    def withdraw(self, stream: object = None) -> None:
        """Takes the turn of a collective that this rank cannot make. It fails at once on the others, and all stay in
        step."""
        self._check_open()
        self._withdraw(self._launch_withdrawal, stream, self._turn("collective"))

    def _call(
        self, kind: int, choice: Any, tag: int, stream: object, source: Any, target: Any, counts: Any = None
    ) -> Launch:
        """`choice` is the operation or the root. With only a `target`, it works in place."""
        earlier, executor = self._earlier_failure(), self.device._executor
        try:
            if earlier:
                raise earlier
            read = None if source is ABSENT else operand(executor, source, "The source", writes=False)
            written = None if target is ABSENT else operand(executor, target, "The target", writes=True)
            rest, forms = _counts.arguments(executor, self._workspace.size, *counts) if counts else (NO_COUNTS, None)
            plan = self._plan(kind, choice, tag, read, written, forms)
            arguments = self, plan.request, read.pointer if read else NULL, written.pointer if written else NULL
            launch = plan.kernel(plan.blocks, plan.threads, arguments + rest * plan.takes_counts, stream)
        except Exception as error:
            self._refuse(error, stream, source, target)
            raise
        blocks = stream is None and bool((read and read.is_host_array) or (written and written.is_host_array))
        if blocks or self._local:
            return self._issued(launch, self._turn("collective"), blocks=blocks)
        is_native = type(plan.kernel) is Kernel  # a subclass may do more in its call
        if kind == ALL_REDUCE and written and not read and is_native and tensors.is_tensor(target):
            repeats = self._repeats()
            repeats.kinds.add(target, written.address)
            repeats.add(target, choice, tag, plan.kernel, plan.blocks, plan.threads, arguments[:3], self._failures_seen)
        return launch

    def _repeats(self) -> Repeats:
        """It lies among the plans, and so goes when they do."""
        if not (repeats := self._plans.get(Repeats)):
            kinds, failures = tensor_kinds(self.device._executor, 1), self._workspace.reports.failures
            repeats = self._plans[Repeats] = Repeats(kinds, self.device._uncollected.failures, failures)
        return repeats

    def _plan(
        self, kind: int, choice: Any, tag: int, read: Operand | None, written: Operand | None, counts: Any
    ) -> _plans.Plan:
        x = read or written
        assert x
        shared = x.pointer._loadable_in(self._workspace) if isinstance(x.pointer, Shared) else None
        is_aligned = not (x.address | (written or x).address) % _plans.WIDE
        forms = read and read[1:3], written and written[1:3]
        key: Any = kind, choice, type(choice), tag, type(tag), forms, shared, counts, is_aligned
        if not (plan := self._plans.get(key)):
            source, target = (one and _plans.Form(one.element, one.shape) for one in (read, written))
            if len(self._plans) >= MOST_PLANS:
                self._plans.clear()
            call = _plans.Call(kind, choice, source, target, shared, counts, is_aligned, tag)
            plan = self._plans[key] = _plans.plan_for(call, self._workspace)
        if plan.is_short and x.form_of and not read and not self._local:
            _forms[type(x.pointer)], self._plans[choice, tag, x.form_of(x.pointer)] = x.form_of, plan
        return plan

    def _refuse(self, error: Exception, stream: object, *operands: Any) -> None:
        self.withdraw(stream)
        if isinstance(error, TypeError | RuntimeError):  # a launch's words are about its kernel's parameters
            for given in operands:
                if arrays.is_cupy(given) or hasattr(given, "is_cuda"):
                    arrays.inspect(given)

    def _launch_withdrawal(self, stream: object) -> Launch:
        request = pack("gpunetio_team_request", fault=lib.GPUNETIO_TEAM_FAULT_WITHDRAWN)
        workspace = self._workspace
        threads = _geometry.threads_for(self.device._executor, len(workspace.members))
        return workspace.connections.kernels.move(1, threads, (self, request, *[NULL] * 4), stream)
