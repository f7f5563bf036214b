"""Turns a `Call` into a call of the team's, from Python or from a kernel of kernels.cu."""

import math
from collections.abc import Mapping
from typing import Any

import gpunetio
from gpunetio_conformance.ranks.orders import Call, Refused
from gpunetio_conformance.ranks.tensors import Tensor

# Both are in the order of kernels.cu.
NAMES = ("all_reduce", "reduce_scatter", "all_gather", "broadcast", "all_to_all", "send", "recv")
OPS = ("sum", "min", "max", "prod", "avg")


class Caller:
    def __init__(self, team: gpunetio.Team, call: Call, tensors: Mapping[int, Tensor], stream: object) -> None:
        self._team, self._call, self._tensors, self._stream = team, call, tensors, stream
        self._x, self._out = self._argument(call.x), self._argument(call.out)
        self._sent, self._received = map(self._argument, call.counts or (None, None))

    def from_python(self) -> gpunetio.Launch:
        team: Any = self._team  # tests also pass what its types forbid
        call, x, out, stream = self._call, self._x, self._out, self._stream
        match call.name:
            case "all_reduce" | "reduce_scatter":
                launch: gpunetio.Launch = getattr(team, call.name)(x, call.op, stream, out=out, tag=call.tag)
            case "all_gather":
                launch = team.all_gather(x, stream, out=out, tag=call.tag)
            case "broadcast":
                launch = team.broadcast(x, call.rank, stream, tag=call.tag)
            case "all_to_all":
                counts = call.listed_counts or (self._sent, self._received)
                launch = team.all_to_all(out, x, *counts, stream, tag=call.tag)
            case "send" | "recv":
                launch = getattr(team, call.name)(x, call.rank, stream, tag=call.tag)
            case "exchange":
                sends, recvs = (
                    [(self._argument(x), rank, tag) if tag else (self._argument(x), rank) for x, rank, tag in transfers]
                    for transfers in (call.sends, call.recvs)
                )
                launch = team.exchange(sends, recvs, stream)
            case "barrier":
                launch = team.barrier(stream)
            case "put":
                raise Refused("a put from Python")
        return launch

    def from_kernel(self, module: gpunetio.Module, statuses: gpunetio.Buffer) -> gpunetio.Launch:
        name, *arguments = self._kernel_and_arguments()
        launch: gpunetio.Launch = module[name](1, self._call.threads, (self._team, *arguments, statuses), self._stream)
        return launch

    def _kernel_and_arguments(self) -> tuple[Any, ...]:
        call, x, out = self._call, self._x, self._out
        if call.name == "barrier" and x is None:
            return "barrier", call.form == "halves", call.timeout_ms
        if call.name in ("barrier", "put"):
            return "put", out, x, call.rank, call.name == "barrier", call.form == "halves"
        name, op, count = NAMES.index(call.name), OPS.index(call.op), self._checked_count()
        if call.form == "shared":
            data, other = (out, x) if call.name == "all_to_all" else (x, x if out is None else out)
            return "shared", name, data, other, count, op, call.rank, self._sent, self._received, call.timeout_ms
        if x.dtype.name == "bfloat16" and call.name == "all_reduce":
            return "bfloat16_pointers", x, count, op, call.timeout_ms
        return "pointers", name, out, x, count, op, call.rank, call.tag, call.timeout_ms

    def _checked_count(self) -> int:
        """A kernel's pointers carry no size, so it gets only a count that its tensors have room for."""
        call, size = self._call, self._team.size
        x, out, sent, received = (
            None if tensor is None else math.prod(tensor.shape)
            for tensor in (self._x, self._out, self._sent, self._received)
        )
        if x is not None and call.form != "halves":
            match call.name, call.form:
                case "all_reduce", _ if out in (None, x):
                    return x
                case "reduce_scatter", _ if out is not None and x == out * size:
                    return out
                case "all_gather", "pointers" if out == x * size:
                    return x
                case "all_gather", "shared":
                    return x // size
                case "all_to_all", "pointers" if out == x:
                    return x // size
                case "all_to_all", "shared" if sent == received == size:
                    return int(math.prod(self._x.shape[1:]))
                case "broadcast" | "send" | "recv", _:
                    return x
        raise Refused(f"a kernel's {call.name} whose tensors do not fit each other")

    def _argument(self, tensor: int | None) -> Any:
        return None if tensor is None else self._tensors[tensor].argument
