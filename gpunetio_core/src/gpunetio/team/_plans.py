"""Checks a collective's arguments, and chooses its kernel and grid."""

import math
from typing import Any, NamedTuple

from gpunetio._core.checks import check_choice
from gpunetio._core.handle import pack
from gpunetio._core.kernels.module import Kernel
from gpunetio._errors import UsageError
from gpunetio._native import lib
from gpunetio._runtime._launch import Argument
from gpunetio.team import _geometry
from gpunetio.team._operands import OPERATIONS, Element, check_tag
from gpunetio.team._workspace import Workspace

ALL_REDUCE, REDUCE_SCATTER = lib.GPUNETIO_TEAM_ALL_REDUCE, lib.GPUNETIO_TEAM_REDUCE_SCATTER
ALL_GATHER, BROADCAST = lib.GPUNETIO_TEAM_ALL_GATHER, lib.GPUNETIO_TEAM_BROADCAST
ALL_TO_ALL, ALL_TO_ALL_COUNTED = lib.GPUNETIO_TEAM_ALL_TO_ALL, lib.GPUNETIO_TEAM_ALL_TO_ALL_COUNTED

FEW_RANKS = lib.GPUNETIO_TEAM_FEW_RANKS
WIDE = 16  # as in team/moving.cuh
ONE_SHOT_BYTES = 128 << 10  # as in team/pipeline.cuh


class Form(NamedTuple):
    element: Element
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{tuple(self.shape)} {self.element.name}"

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Call(NamedTuple):
    """All of a collective but its addresses. With only a `target`, it works in place."""

    kind: int
    choice: Any  # the operation or the root
    source: Form | None
    target: Form | None
    shared: tuple[int, int, int] | None  # the identity, table and offset of operands that every member can load
    counts: tuple[int, int, bool] | None  # the widths of both, and whether those received are checked
    is_aligned: bool
    tag: int


class Plan(NamedTuple):
    kernel: Kernel
    blocks: int
    threads: int
    request: Argument
    is_short: bool = False  # it then depends on neither where the tensor lies nor how it is aligned
    takes_counts: bool = False


def plan_for(call: Call, workspace: Workspace) -> Plan:
    fields = _request(call, workspace)
    request, nbytes = Argument(pack("gpunetio_team_request", **fields), None), fields["bytes"]
    executor, kernels, lanes = workspace.device._executor, workspace.connections.kernels, workspace.lanes
    blocks = lanes.count if call.kind == ALL_TO_ALL_COUNTED else lanes.blocks_for(nbytes)
    threads, longest_short = (
        _geometry.threads_for(executor, _geometry.THREADS),
        workspace.staging.layout["two_shot_bytes"],
    )
    if call.kind == ALL_REDUCE and longest_short:  # which says that the team is few ranks on one host
        if 0 < nbytes <= longest_short:
            columns = math.ceil(lanes.columns_for(nbytes, len(workspace.members)) / blocks)
            # A warp more posts the control words, and each member's vote in each lane takes a thread.
            threads = _geometry.threads_for(executor, max(columns + _geometry.WARP, FEW_RANKS * blocks))
            return Plan(kernels.short_all_reduce, blocks, threads, request, is_short=True)
        is_float_sum = fields["type"] >= lib.GPUNETIO_TEAM_TYPE_FLOAT32 and call.choice in ("sum", "avg")
        if (
            is_float_sum
            and call.is_aligned
            and not nbytes % WIDE
            and nbytes > ONE_SHOT_BYTES
            and threads >= FEW_RANKS * blocks
        ):
            return Plan(kernels.long_all_reduce, blocks, threads, request)
    if call.kind in (ALL_REDUCE, REDUCE_SCATTER):
        return Plan(kernels.reduction, blocks, threads, request)
    return Plan(kernels.move, blocks, threads, request, takes_counts=True)


def _request(call: Call, workspace: Workspace) -> dict[str, int]:
    form = call.target or call.source
    assert form
    fields = _sizes(call, form, workspace.size) | {"kind": call.kind, "nan": form.element.nan}
    if call.kind in (ALL_REDUCE, REDUCE_SCATTER):
        check_choice("op", call.choice, OPERATIONS)
        fields["type"], op = form.element.reduction(call.choice)
        fields["op"] = OPERATIONS.index(op)
        fields |= dict(zip(("identity", "remotes", "offset"), call.shared or (), strict=False))
    if call.kind == BROADCAST:
        fields["root"] = workspace.check_rank(call.choice)
    return fields | dict(zip(("sent_width", "received_width", "expects_counts"), call.counts or (), strict=False))


def _sizes(call: Call, target: Form, size: int) -> dict[str, int]:
    kind, source, element, tag = call.kind, call.source, target.element, check_tag(call.tag)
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
            "shape": element.with_shape(target.shape[1:], tag),
        }
    whole = source if source and kind != ALL_GATHER else target
    parts = 1 if kind in (ALL_REDUCE, BROADCAST) else size
    if whole.size % parts:
        raise UsageError(f"A tensor of shape {tuple(whole.shape)} has no {size} equal parts. Make it ({size}, n).")
    other, needed = (source if kind == ALL_GATHER else target), whole.size // (1 if kind == ALL_TO_ALL else parts)
    if other and other.size != needed:
        name = "source" if kind == ALL_GATHER else "target"
        raise UsageError(f"The {name} must have {needed} elements to go with {whole}, but is {other}.")
    return {"bytes": whole.size // parts * element.itemsize, "shape": element.with_shape((source or target).shape, tag)}
