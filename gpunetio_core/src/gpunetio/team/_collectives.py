"""A team's barrier and collectives from Python: checks, then one launch."""

import math
from collections.abc import Hashable
from typing import Any, Literal, NamedTuple, get_args

from gpunetio._core.checks import check_choice
from gpunetio._core.handle import pack
from gpunetio._core.kernels.launch import Launch
from gpunetio._core.kernels.module import Kernel
from gpunetio._errors import UsageError
from gpunetio._native import lib
from gpunetio._runtime import arrays
from gpunetio._runtime._launch import Argument
from gpunetio.team import _geometry
from gpunetio.team._member import Member
from gpunetio.team._operands import NULL, Element, Operand, operand
from gpunetio.team._shared import Shared

Operation = Literal["sum", "min", "max", "prod", "avg"]

OPERATIONS = get_args(Operation)  # in the order of gpunetio::Reduce
MOST_PLANS = 4096
ABSENT = object()  # None is what a caller passes by mistake

ALL_REDUCE, REDUCE_SCATTER = lib.GPUNETIO_TEAM_ALL_REDUCE, lib.GPUNETIO_TEAM_REDUCE_SCATTER
ALL_GATHER, BROADCAST = lib.GPUNETIO_TEAM_ALL_GATHER, lib.GPUNETIO_TEAM_BROADCAST
ALL_TO_ALL, ALL_TO_ALL_COUNTED = lib.GPUNETIO_TEAM_ALL_TO_ALL, lib.GPUNETIO_TEAM_ALL_TO_ALL_COUNTED


class Form(NamedTuple):
    element: Element
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{tuple(self.shape)} {self.element.name}"

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.shape)


class Plan(NamedTuple):
    """A call that has passed its checks, for any memory of those forms."""

    kernel: Kernel
    blocks: int
    threads: int
    request: Argument
    takes_counts: bool


class Collectives(Member):
    """Each takes any contiguous array, tensor, buffer or view, and returns a launch."""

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

    def all_reduce(self, x: Any, op: Operation = "sum", stream: object = None, *, out: Any = None) -> Launch:
        """Combines every rank's `x` in rank order, with the same bits on each. With no `out`, it works in place."""
        return (
            self._call(ALL_REDUCE, op, stream, ABSENT, x) if out is None else self._call(ALL_REDUCE, op, stream, x, out)
        )

    def reduce_scatter(self, x: Any, op: Operation = "sum", stream: object = None, *, out: Any) -> Launch:
        """As `all_reduce`, but rank r gets only the rth equal part of the result. `out` may be that part of `x`."""
        return self._call(REDUCE_SCATTER, op, stream, x, out)

    def all_gather(self, x: Any, stream: object = None, *, out: Any = None) -> Launch:
        """`out` gets every rank's `x`, in rank order. With no `out`, `x` has an equal part for each rank, which gives
        its own."""
        return (
            self._call(ALL_GATHER, 0, stream, ABSENT, x) if out is None else self._call(ALL_GATHER, 0, stream, x, out)
        )

    def broadcast(self, x: Any, root: int = 0, stream: object = None) -> Launch:
        """Every rank gets the root's `x`, which may be read-only there."""
        if type(root) is int and root == self._settled.rank:
            return self._call(BROADCAST, root, stream, x, ABSENT)
        return self._call(BROADCAST, root, stream, ABSENT, x)

    def all_to_all(
        self, dst: Any, src: Any, send_counts: Any = None, recv_counts: Any = None, stream: object = None
    ) -> Launch:
        """Rank r gets the rth equal part of `src`, and the parts arrive in rank order.

        With counts, it gets the next `send_counts[r]` rows. Rows arrive with no gaps, and `recv_counts[r]` is set to
        how many came from rank r. Only kernels touch the counts, which are int32 or int64."""
        if send_counts is None and recv_counts is None:
            return self._call(ALL_TO_ALL, 0, stream, src, dst)
        return self._call(ALL_TO_ALL_COUNTED, 0, stream, src, dst, (send_counts, recv_counts))

    def _call(self, kind: int, choice: Any, stream: object, source: Any, target: Any, counts: Any = None) -> Launch:
        """`choice` is the operation or the root. With only a `target`, it works in place."""
        earlier, executor = self._earlier_failure(), self.device._executor
        try:
            if earlier:
                raise earlier
            read = None if source is ABSENT else operand(executor, source, "The source", writes=False)
            written = None if target is ABSENT else operand(executor, target, "The target", writes=True)
            x = target if source is ABSENT else source
            in_place = x._loadable_in(self._workspace) if isinstance(x, Shared) else None
            rest, widths = self._counts(*counts) if counts else ((NULL, NULL), None)
            key: Any = kind, choice, type(choice), read and read[1:3], written and written[1:3], in_place, widths
            plan = self._plans.get(key) or self._plan(key, kind, choice, read, written, in_place, widths)
            arguments = self, plan.request, read[0] if read else NULL, written[0] if written else NULL
            launch = plan.kernel(
                plan.blocks, plan.threads, arguments + rest if plan.takes_counts else arguments, stream
            )
        except Exception as error:
            self._check_open()
            self._withdraw(self._launch_withdrawal, stream, self._turn("collective"))
            if isinstance(error, TypeError):  # a launch's words are about its kernel's parameters
                for given in (source, target):
                    _raise_if_unusable(given)
            raise
        blocks = stream is None and bool((read and read[3]) or (written and written[3]))
        return self._issued(launch, self._turn("collective"), blocks=blocks) if blocks or self._local else launch

    def _launch_withdrawal(self, stream: object) -> Launch:
        request = pack("gpunetio_team_request", fault=lib.GPUNETIO_TEAM_FAULT_WITHDRAWN)
        workspace = self._workspace
        threads = _geometry.threads_for(self.device._executor, len(workspace.members))
        return workspace.connections.kernels.collective(1, threads, (self, request, *[NULL] * 4), stream)

    def _counts(self, sent: Any, received: Any) -> tuple[tuple[Any, Any], tuple[int, int]]:
        def checked(counts: Any, name: str) -> Operand:
            found = operand(self.device._executor, counts, name, writes=name == "recv_counts")
            if found[1].name not in ("int32", "int64", "uint32", "uint64"):
                raise TypeError(f"{name} must hold int32 or int64, not {found[1].name}.")
            if tuple(found[2]) != (size := self._workspace.size,):
                raise UsageError(f"{name} needs one count for each of the {size} ranks, but has shape {found[2]}.")
            return found

        first, second = checked(sent, "send_counts"), checked(received, "recv_counts")
        return (first[0], second[0]), (first[1].itemsize, second[1].itemsize)

    def _plan(
        self,
        key: Hashable,
        kind: int,
        choice: Any,
        read: Operand | None,
        written: Operand | None,
        in_place: tuple[int, int, int] | None,
        widths: tuple[int, int] | None,
    ) -> Plan:
        workspace, executor = self._workspace, self.device._executor
        source, target = (given and Form(*given[1:3]) for given in (read, written))
        form: Form = source or target  # type: ignore[assignment]
        fields = _describe(kind, source, target or form, workspace.size) | {"kind": kind, "nan": form.element.nan}
        if kind in (ALL_REDUCE, REDUCE_SCATTER):
            check_choice("op", choice, OPERATIONS)
            fields["type"], op = form.element.reduction(choice)
            fields["op"] = OPERATIONS.index(op)
            fields |= dict(zip(("identity", "remotes", "offset"), in_place or (), strict=False))
        if kind == BROADCAST:
            fields["root"] = workspace.check_rank(choice)
        fields |= dict(zip(("sent_width", "received_width"), widths or (), strict=False))

        lanes, kernels, nbytes = workspace.lanes, workspace.connections.kernels, fields["bytes"]
        blocks = lanes.count if kind == ALL_TO_ALL_COUNTED else lanes.blocks_for(nbytes)
        request = Argument(pack("gpunetio_team_request", **fields), None)
        if kind == ALL_REDUCE and 0 < nbytes <= workspace.staging.layout["two_shot_bytes"]:
            columns = math.ceil(lanes.columns_for(nbytes, len(workspace.members)) / blocks)
            threads = _geometry.threads_for(executor, columns + _geometry.WARP)  # a warp more, for the control words
            plan = Plan(kernels.short_all_reduce, blocks, threads, request, False)
        else:
            plan = Plan(kernels.collective, blocks, _geometry.threads_for(executor, _geometry.THREADS), request, True)
        if len(self._plans) >= MOST_PLANS:
            self._plans.clear()
        self._plans[key] = plan
        return plan


def _describe(kind: int, source: Form | None, target: Form, size: int) -> dict[str, int]:
    """The request's sizes."""
    element = target.element
    if source and source.element is not element:
        raise UsageError(f"The source holds {source.element.name} and the target {element.name}. Give both one type.")
    if source and kind == ALL_TO_ALL_COUNTED:
        if (
            not (source.shape and target.shape)
            or source.shape[1:] != target.shape[1:]
            or not math.prod(target.shape[1:])
        ):
            raise UsageError(f"The rows of {source} and {target} must have one shape and type, and not be empty.")
        rows = {"source_rows": source.shape[0], "target_rows": target.shape[0]}
        return rows | {
            "bytes": math.prod(target.shape[1:]) * element.itemsize,
            "shape": element.with_shape(target.shape[1:]),
        }
    whole = source if source and kind != ALL_GATHER else target
    parts = 1 if kind in (ALL_REDUCE, BROADCAST) else size
    if whole.count % parts:
        raise UsageError(f"A tensor of shape {tuple(whole.shape)} has no {size} equal parts. Make it ({size}, n).")
    other, needed = (source if kind == ALL_GATHER else target), whole.count // (1 if kind == ALL_TO_ALL else parts)
    if other and other.count != needed:
        name = "source" if kind == ALL_GATHER else "target"
        raise UsageError(f"The {name} must have {needed} elements to go with {whole}, but is {other}.")
    return {"bytes": whole.count // parts * element.itemsize, "shape": element.with_shape((source or target).shape)}


def _raise_if_unusable(given: Any) -> None:
    if arrays.is_cupy(given) or hasattr(given, "is_cuda"):
        arrays.inspect(given)
