"""What a dispatch gives."""

import itertools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from gpunetio._core.kernels.launch import Launch
from gpunetio._errors import UsageError
from gpunetio._native import ffi, lib
from gpunetio.moe._arrays import Library, Shape, pointer
from gpunetio.moe._sizes import GROUP, Sizes

if TYPE_CHECKING:
    from gpunetio.moe._arena import Arena

FIXED, COMPACT, BY_RANK = (
    lib.GPUNETIO_MOE_LAYOUT_FIXED,
    lib.GPUNETIO_MOE_LAYOUT_COMPACT,
    lib.GPUNETIO_MOE_LAYOUT_BY_RANK,
)
FP8 = "float8_e4m3fn"
ROUTING_WORDS = ffi.sizeof("gpunetio_moe_routing") // 4

Result = TypeVar("Result")


class Record:
    """Arrays of int32 in one allocation, as moe/abi.h lists them."""

    def __init__(self, library: Library, shapes: dict[str, Shape], stream: object) -> None:
        self._shapes = shapes
        starts = list(itertools.accumulate(map(math.prod, shapes.values()), initial=0))
        self._starts = dict(zip(shapes, starts, strict=False))
        self._words = library.empty((max(starts[-1], 1),), "int32", stream)
        self.pointer = pointer(library._executor, self._words)

    def __getitem__(self, name: str) -> Any:
        start, shape = self._starts[name], self._shapes[name]
        return self._words[start : start + math.prod(shape)].reshape(shape)

    @classmethod
    def of_routing(cls, library: Library, sizes: Sizes, tokens: int, stream: object) -> "Record":
        shapes = {
            "start": (ROUTING_WORDS,),
            "ranges": (sizes.local_experts, sizes.ranks, 2),
            "counts": (sizes.local_experts,),
            "from_ranks": (sizes.ranks,),
            "ids": (tokens, sizes.top_k),
            "cells": (tokens, sizes.top_k),
        }
        return cls(library, shapes, stream)

    @classmethod
    def of_arrivals(cls, library: Library, sizes: Sizes, arrivals: int, rows: Shape, stream: object) -> "Record":
        choices = dict.fromkeys(("ids", "rows", "weights", "ordinals"), (arrivals, sizes.top_k))
        return cls(library, {"origins": (arrivals,), **choices, "sources": rows}, stream)


class Rows(NamedTuple):
    """Where a dispatch leaves its rows, and its record of them."""

    tokens: Any
    scales: Any
    counts: Any
    routing: Record
    arrivals: Record
    shape: Shape  # of the rows, without their channels
    most_arrivals: int
    pointers: tuple[Any, ...]  # as the kernel takes them

    @classmethod
    def over(cls, library: Library, tokens: Any, scales: Any, routing: Record, arrivals: Record) -> "Rows":
        pointers = *(pointer(library._executor, one) for one in (tokens, scales)), routing.pointer, arrivals.pointer
        shape = tuple(tokens.shape[:-1])
        return cls(tokens, scales, routing["counts"], routing, arrivals, shape, len(arrivals["origins"]), pointers)


def scale_form(hidden: int, cast: int) -> tuple[int, str]:
    """How many a row has, and their type."""
    return (hidden // GROUP // 4, "int32") if cast == lib.GPUNETIO_MOE_CAST_UE8M0 else (hidden // GROUP, "float32")


class FixedRows:
    """One of the two results that dispatches of fixed capacity use in turn. fp8 rows and their scales fit where
    16-bit rows do."""

    def __init__(self, library: Library, sizes: Sizes, dtype: str, stream: object) -> None:
        self._library, self._hidden, self._dtype = library, sizes.hidden, dtype
        self._shape = sizes.local_experts, sizes.capacity
        self._bytes = library.empty((2 * math.prod(self._shape) * sizes.hidden,), "uint8", stream)
        self._routing = Record.of_routing(library, sizes, sizes.max_tokens, stream)
        self._arrivals = Record.of_arrivals(library, sizes, sizes.capacity, self._shape, stream)
        self._casts: dict[tuple[int, bool], Rows] = {}

    def cast_as(self, cast: int, in_columns: bool) -> Rows:
        if (cast, in_columns) not in self._casts:
            library, (local, capacity), middle = self._library, self._shape, len(self._bytes) // 2
            columns, scale_type = scale_form(self._hidden, cast)
            data, rest = self._bytes[:middle] if cast else self._bytes, self._bytes[middle:]
            tokens = library.view(data, FP8 if cast else self._dtype, (local, capacity, self._hidden))
            scales = library.view(rest[: 4 * local * columns * capacity], scale_type, (local, capacity, columns))
            rows = Rows.over(library, tokens, scales if cast else None, self._routing, self._arrivals)
            if in_columns:
                rows = rows._replace(scales=scales.reshape(local, columns, capacity).swapaxes(1, 2))
            self._casts[cast, in_columns] = rows
        return self._casts[cast, in_columns]


class Pending(Generic[Result]):
    """A call that has only sent. It holds no SM until `receive()`. The arena's next call receives it first."""

    def __init__(self, arena: "Arena", stream: object, receive: Callable[[object], Result], early: Any = None) -> None:
        self.early: Result | None = early
        """What `receive()` will fill and give, for a caller who must hand it on before. None if its size is unknown."""
        self.launch: Launch = arena.launch
        """Of the sending half."""
        self._arena, self._stream = arena, stream
        self._receive: Callable[[object], Result] | None = receive
        self._error: Exception | None = None
        arena._unfinished = self._finish

    def receive(self, stream: object = None) -> Result:
        """Starts the receiving half, by default on the stream that the call was given, and gives the call's result."""
        if self._receive:
            self._arena._check_open()
            if self._arena._unfinished != self._finish:
                raise UsageError("A rank has rejoined since this call sent, so it cannot be received. Make it again.")
            self._finish(stream)
        if self._error:
            raise self._error
        return self._result

    def _finish(self, stream: object = None) -> None:
        receive, self._receive, self._arena._unfinished = self._receive, None, None
        assert receive
        try:
            self._result = receive(self._stream if stream is None else stream)
        except Exception as error:  # it belongs to this call, whichever came to finish it
            self._error = error


class Dispatched:
    """The tokens that came for this rank's experts. Its arrays are of the library that `x` was.

    An expert's rows are in the order of their source ranks, and then of the tokens there. So are the *arrivals*, the
    tokens that came, each counted once."""

    _sizing: "Pending[Any] | None" = None  # in `Team.local`, a compact one waits for the others only when it is used
    _track: "Callable[[Dispatched], object] | None" = None  # gives the tokens and weights their gradients
    _weights: Any = None
    _sizes: list[int] | None = None
    _outputs: Any = None
    _outputs_at = 0  # in the arena's memory, if they lie there

    def __init__(self, form: Any, serial: int, rows: Rows | None = None, launch: Launch | None = None) -> None:
        self._form, self._serial, self._made, self._launch = form, serial, rows, launch

    @property
    def tokens(self) -> Any:
        """`[local experts, capacity, hidden]`, packed from row 0; or if compact, `[rows, hidden]`, by expert."""
        return self._rows.tokens

    @property
    def counts(self) -> Any:
        """Each expert's rows, as int32. They are 0 if the dispatch failed."""
        return self._rows.counts

    @property
    def scales(self) -> Any:
        """With fp8, what to multiply each 128 channels of a row by; else None."""
        return self._rows.scales

    @property
    def launch(self) -> Launch:
        """Its `wait()` raises if the dispatch failed."""
        return self._rows and self._launch  # type: ignore[return-value]

    @property
    def sizes(self) -> list[int]:
        """`counts` as a list. Only a compact dispatch with no `capacity` has it, since that one waited for them."""
        if not self._rows or self._sizes is None:
            raise UsageError("This dispatch did not wait for its counts. Use counts.tolist(), which does.")
        return list(self._sizes)

    @property
    def sources(self) -> Any:
        """For each row, its token's index on the rank that sent it."""
        return self._rows.arrivals["sources"]

    @property
    def ranges(self) -> Any:
        """`[local experts, ranks, 2]`: how many of an expert's rows came from that rank, and the first of them."""
        return self._rows.routing["ranges"]

    @property
    def from_ranks(self) -> Any:
        """How many arrivals came from each rank."""
        return self._rows.routing["from_ranks"]

    @property
    def expert_ids(self) -> Any:
        """`[arrivals, top_k]`: each choice's number among this rank's experts, or -1 if it is not of them."""
        return self._rows.arrivals["ids"]

    @property
    def rows(self) -> Any:
        """`[arrivals, top_k]`: each choice's row, counted through all experts, or -1."""
        return self._rows.arrivals["rows"]

    @property
    def weights(self) -> Any:
        """`[arrivals, top_k]`: each choice's weight, if the dispatch was given them; 0 for another rank's expert."""
        bits = self._rows.arrivals["weights"]
        if self._weights is None:
            self._weights = self._form.library.view(bits, "float32", bits.shape)
        return self._weights

    @property
    def outputs(self) -> Any:
        """An array for the experts' results, of the shape of `tokens`. Fill it once, and pass it to `combine`.

        If the exchange's `output_rows` allow, it lies where peers reach it, so that `combine` copies nothing. It then
        lasts until the second dispatch after this one."""
        if self._outputs is None:
            self._outputs = self._make_outputs()
        return self._outputs

    def _make_outputs(self) -> Any:
        form, shape = self._form, (*self._rows.shape, self._form.sizes.hidden)
        staging, nbytes = form.arena._staging, 2 * math.prod(shape)
        offset = staging.outputs_at + self._serial % 2 * staging.output_bytes
        if 0 < nbytes <= staging.output_bytes and self._is_recent():
            shared = form.library.bytes_of(staging.memory._memory, offset, nbytes)
            if shared is not None:
                self._outputs_at = offset
                return form.library.view(shared, form.dtype, shape)
        return form.library.empty(shape, form.dtype)

    @property
    def _rows(self) -> Rows:
        if self._sizing:
            self._sizing.receive()
            self._sizing = None
        assert self._made
        if track := self._track:
            self._track = None
            track(self)
        return self._made

    def route(self) -> "Dispatched":
        """The same without its tokens and scales, to keep for a later `combine` or `repeat`."""
        return Dispatched(
            self._form,
            self._serial,
            self._rows._replace(tokens=None, scales=None, pointers=(None, None, *self._rows.pointers[2:])),
        )

    def _is_recent(self) -> bool:
        return bool(self._form.arena._dispatches - self._serial < 2)
