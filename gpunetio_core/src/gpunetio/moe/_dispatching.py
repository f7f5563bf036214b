"""One form of dispatch: its checks, made once, and then its launches."""

import hashlib
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpunetio._core.checks import check_choice
from gpunetio._errors import UsageError
from gpunetio._native import lib
from gpunetio._runtime._launch import Argument
from gpunetio.moe import _arrays
from gpunetio.moe._arena import Arena
from gpunetio.moe._arrays import ALIGNMENT, Library
from gpunetio.moe._refusals import TOO_MANY, because, too_many
from gpunetio.moe._results import BY_RANK, COMPACT, FIXED, FP8, Dispatched, FixedRows, Pending, Record, Rows, scale_form
from gpunetio.moe._sizes import GROUP, Sizes, within

SEND, WAIT, TAKE = lib.GPUNETIO_MOE_SEND, lib.GPUNETIO_MOE_WAIT, lib.GPUNETIO_MOE_TAKE
WHOLE = SEND | WAIT | TAKE
SCALE_FORMATS = {
    "float32": lib.GPUNETIO_MOE_CAST_FLOAT32,
    "power_of_two": lib.GPUNETIO_MOE_CAST_POWER_OF_TWO,
    "ue8m0": lib.GPUNETIO_MOE_CAST_UE8M0,
}


@dataclass
class Setup:
    """What all of an exchange's calls share."""

    arena: Arena
    sizes: Sizes
    dtype: str
    blocks: int
    fields: dict[str, int]  # of a gpunetio_moe_plan
    fixed: dict[Library, list[FixedRows]]

    def sign(self, *choices: object) -> int:
        text = repr((self.sizes, self.dtype, self.fields["sums_by_host"], choices))
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])


class Inputs(NamedTuple):
    x: Any
    ids: Any
    weights: Any
    scales: Any
    waits: Any


class Choices(NamedTuple):
    fp8: bool = False
    scale_format: str = "float32"
    scales_in_columns: bool = False
    compact: bool = False
    by_rank: bool = False
    capacity: int | None = None


class DispatchForm:
    def __init__(self, setup: Setup, given: Inputs, choices: Choices) -> None:
        fp8, scale_format, self._in_columns, compact, by_rank, capacity = choices
        self.arena, self.sizes, self.dtype = setup.arena, setup.sizes, setup.dtype
        self._setup, self._executor = setup, setup.arena.team.device._executor
        self.cast = self._choose_cast(given, fp8, scale_format)
        self.layout = BY_RANK if by_rank else COMPACT if compact else FIXED
        if capacity is not None and self.layout == FIXED:
            raise UsageError("capacity= goes with compact=True or by_rank=True.")
        if self._in_columns and not (self.cast and self.layout == FIXED):
            raise UsageError("scales_in_columns= goes with fp8 and the fixed capacity.")
        self._capacity = None if capacity is None else within("capacity", capacity, 2**31 - 1, 0)
        checked = self.check(given)
        self.tokens, self.library = checked[0].shape[0], _arrays.library_of(self._executor, given.x, checked[0])
        self._blocks = any(one.is_host for one in checked)
        self._must_pin = self._blocks and self._executor.gpu is not None
        self._fields = setup.fields | {
            "signature": setup.sign("dispatch", self.cast, self.layout, given.weights is None),
            "tokens": self.tokens,
            "layout": self.layout,
            "cast": self.cast,
            "has_scales_in_columns": bool(self._in_columns),
            "has_wide_ids": checked[1].dtype == "int64",
            "has_weights": given.weights is not None,
        }
        self._plans: dict[int, Argument] = {}
        self._fixed: list[Rows] = []
        self.has_gradient = _arrays.any_requires_grad([given.x, given.weights])
        self._releases = _arrays.are_gpu_tensors(given) and not self.arena.team._local
        self.is_plain = False  # whether `start_plainly` serves

    def check(self, given: Inputs) -> list[_arrays.Checked]:
        executor, sizes = self._executor, self.sizes
        dtype = self.dtype if given.scales is None else FP8
        x = _arrays.check(executor, "x", given.x, ("tokens", sizes.hidden), [dtype], alignment=ALIGNMENT)
        if (tokens := x.shape[0]) > sizes.max_tokens:
            words = f"x has {tokens} tokens, and max_tokens is {sizes.max_tokens}. Make an exchange with a larger one."
            raise because(TOO_MANY, too_many(UsageError(words), tokens), tokens)
        wanted = {
            "weights": (given.weights, (tokens, sizes.top_k), "float32"),
            "scales": (given.scales, (tokens, sizes.hidden // GROUP), "float32"),
            "waits": (given.waits, (sizes.ranks,), "int64"),
        }
        return [
            x,
            _arrays.check(executor, "expert_ids", given.ids, (tokens, sizes.top_k), ["int64", "int32"]),
            *(
                _arrays.check(executor, name, value, shape, [dtype], writes=name == "waits")
                for name, (value, shape, dtype) in wanted.items()
                if value is not None
            ),
        ]

    def start(
        self, given: Inputs, split: bool, stream: object, earlier: Dispatched | None = None
    ) -> Dispatched | Pending[Dispatched]:
        """It raises only before it has sent. An `earlier` dispatch is repeated."""
        arena, serial = self.arena, self.arena._dispatches + 1
        if self._must_pin:
            given = Inputs(*(_arrays.pointer(self._executor, value) for value in given))
        inputs, rest = given[:4], (earlier._rows.routing.pointer if earlier else None, given.waits)
        if self.layout == FIXED:
            rows = (self._fixed or self._make_fixed(stream))[serial % 2]
        else:
            routing = Record.of_routing(self.library, self.sizes, self.tokens, stream)
            if earlier:
                rows = self._make_compact(routing, earlier._rows.most_arrivals, earlier._rows.shape[0], stream)
                if arena._staging.may_mask:  # no row comes from a rank that was masked since
                    self.library.zero(rows.tokens)
            elif self._capacity is None:
                return self._start_unsized(inputs, routing, rest, split, stream)
            else:
                rows = self._make_compact(routing, min(self._capacity, self.sizes.capacity), self._capacity, stream)

        arguments = *inputs, *rows.pointers, *rest
        launch = self._launch(SEND if split else WHOLE, rows, arguments, stream)
        arena._dispatches = serial
        if not split:
            self.is_plain = self.layout == FIXED and not (self._blocks or self.has_gradient or arena.team._local)
            return Dispatched(self, serial, rows, launch)
        later = *[None] * len(inputs), *rows.pointers, *rest

        def receive(stream: object) -> Dispatched:
            return Dispatched(self, serial, rows, self._launch(WAIT | TAKE, rows, later, stream))

        return Pending(arena, stream, receive, Dispatched(self, serial, rows, launch))

    def start_plainly(self, x: Any, ids: Any, stream: object) -> Dispatched:
        """As `start` for the usual call, with nothing else given. Each function call here shows in its time."""
        arena = self.arena
        serial = arena._dispatches + 1
        rows = self._fixed[serial % 2]
        arguments = *arena._handles, self._plans[WHOLE], x, ids, None, None, *rows.pointers, None, None
        arena.launch = launch = arena._dispatch(self._setup.blocks, arena._threads, arguments, stream)
        arena._dispatches = serial
        if self._releases and stream is None:
            launch.release_arrays()
        return Dispatched(self, serial, rows, launch)

    def _start_unsized(
        self, inputs: tuple[Any, ...], routing: Record, rest: tuple[Any, ...], split: bool, stream: object
    ) -> Dispatched | Pending[Dispatched]:
        """The host waits to learn how many rows come, and only then has them taken."""
        arena, no_inputs, no_rows = self.arena, (None,) * len(inputs), (None, None, routing.pointer, None)
        if self._executor.is_capturing(stream):
            raise UsageError("A compact dispatch waits for its counts, so no graph can hold it. Pass capacity=.")
        self._launch(SEND if split else SEND | WAIT, None, (*inputs, *no_rows, *rest), stream)
        arena._dispatches += 1
        got = Dispatched(self, arena._dispatches)

        def take(stream: object) -> None:
            report, rows = arena._staging.reports, None
            try:
                arena.launch.wait(math.inf)
                rows = self._make_compact(routing, report.sizes.arrivals, report.sizes.rows, stream)
            finally:  # the call must end on this rank too, if only by failing
                taken = rows or self._make_compact(routing, 0, 0, stream)
                got._sizes = report.counts[: self.sizes.local_experts].tolist()
                has_failed = report.sizes.has_failed
                launch = self._launch(WAIT | TAKE, taken, (*no_inputs, *taken.pointers, None, None), stream, False)
            if has_failed:
                launch.wait(math.inf)
            got._made, got._launch = taken, launch

        def size(stream: object) -> Dispatched:
            if split:
                self._launch(WAIT, None, (*no_inputs, *no_rows, *rest), stream)
            got._sizing = Pending(arena, stream, take)
            if not arena.team._local:
                got._sizing.receive() if split else got._sizing._finish()
            return got

        return Pending(arena, stream, size) if split else size(stream)

    def _launch(
        self, phases: int, rows: Rows | None, arguments: tuple[Any, ...], stream: object, needs_peers: bool = True
    ) -> Any:
        arena = self.arena
        if not (plan := self._plans.get(phases)):
            room = {"most_arrivals": rows.most_arrivals, "most_rows": math.prod(rows.shape)} if rows else {}
            plan = arena._staging.plan(**self._fields, **room, phases=phases)
            if self.layout == FIXED:
                self._plans[phases] = plan
        blocks = 1 if phases == WAIT else self._setup.blocks
        launch = arena._dispatch(blocks, arena._threads, (*arena._handles, plan, *arguments), stream)
        if self._releases and stream is None:
            launch.release_arrays()
        return arena._issued(launch, needs_peers and phases != SEND, self._blocks and stream is None)

    def _make_fixed(self, stream: object) -> list[Rows]:
        library, fixed = self.library, self._setup.fixed
        with library.lasting():
            if library not in fixed:
                fixed[library] = [FixedRows(library, self.sizes, self.dtype, stream) for _ in range(2)]
            self._fixed = [one.cast_as(self.cast, self._in_columns) for one in fixed[library]]
        return self._fixed

    def _make_compact(self, routing: Record, arrivals: int, rows: int, stream: object) -> Rows:
        library, (columns, scale_type) = self.library, scale_form(self.sizes.hidden, self.cast)
        tokens = library.empty((rows, self.sizes.hidden), FP8 if self.cast else self.dtype, stream)
        scales = library.empty((rows, columns), scale_type, stream) if self.cast else None
        record = Record.of_arrivals(library, self.sizes, arrivals, (rows,), stream)
        made = Rows.over(library, tokens, scales, routing, record)
        return made._replace(pointers=(tokens, scales, *made.pointers[2:])) if self._releases else made

    def _choose_cast(self, given: Inputs, fp8: bool, scale_format: str) -> int:
        check_choice("scale_format", scale_format, tuple(SCALE_FORMATS))
        if scale_format != "float32" and (not fp8 or given.scales is not None):
            raise UsageError("scale_format= is for the cast of fp8=True, with no scales given.")
        cast: int = lib.GPUNETIO_MOE_CAST_GIVEN if given.scales is not None else SCALE_FORMATS[scale_format] * bool(fp8)
        unit = GROUP * (4 if scale_format == "ue8m0" else 1)
        if cast and self.sizes.hidden % unit:
            raise UsageError(f"That fp8 format needs hidden to be a multiple of {unit}, not {self.sizes.hidden}.")
        return cast
