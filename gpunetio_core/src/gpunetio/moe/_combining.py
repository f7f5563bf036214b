"""One form of combine: its checks, made once, and then its launches."""

from typing import Any, NamedTuple

from gpunetio._errors import UsageError
from gpunetio._runtime._launch import Argument
from gpunetio.moe import _arrays
from gpunetio.moe._arrays import ALIGNMENT
from gpunetio.moe._dispatching import SEND, TAKE, WAIT, Setup
from gpunetio.moe._results import BY_RANK, Dispatched, Pending
from gpunetio.team._operands import NULL


class Terms(NamedTuple):
    y: Any
    weights: Any
    extras: Any
    first: Any
    second: Any
    out: Any
    waits: Any


class CombineForm:
    def __init__(self, setup: Setup, given: Terms, got: Dispatched, outputs_at: int) -> None:
        self._setup, self._executor, dispatch = setup, setup.arena.team.device._executor, got._form
        if dispatch.arena.team is not setup.arena.team:
            raise UsageError("That result is of another team or rank. Pass this one's.")
        theirs, own = dispatch.sizes, setup.sizes
        if (theirs.experts, theirs.top_k) != (own.experts, own.top_k) or theirs.max_tokens > own.max_tokens:
            raise UsageError("That result is of an exchange with other sizes. Pass it to that one.")
        if dispatch.layout == BY_RANK and given.weights is not None:
            raise UsageError("With by_rank=True a row serves all of a rank's experts. Apply got.weights to it there.")
        self._shape = dispatch.tokens, own.hidden
        checked = self.check(given, got)
        self._library = _arrays.library_of(self._executor, given.extras if given.y is None else given.y, checked[0])
        self._blocks = any(one.is_host for one in checked)
        self._must_pin = self._blocks and self._executor.gpu is not None
        self._fields = setup.fields | {
            "signature": setup.sign("combine", *(one is None for one in given[:3])),
            "hidden": 0 if given.y is None else own.hidden,
            "outputs_at": outputs_at,
            "tokens": dispatch.tokens,
            "most_arrivals": got._rows.most_arrivals,
            "has_weights": given.weights is not None,
            "has_extras": given.extras is not None,
        }
        self._plans: dict[int, Argument] = {}

    def check(self, given: Terms, got: Dispatched) -> list[_arrays.Checked]:
        sizes, dtype, rows = self._setup.sizes, self._setup.dtype, got._rows
        wanted = (
            ("The experts' output", (*rows.shape, sizes.hidden), dtype),
            ("weights", (self._shape[0], sizes.top_k), "float32"),
            ("extras", (rows.most_arrivals, sizes.top_k), "float32"),
            *[("An array in add", self._shape, dtype)] * 2,
            ("out", self._shape, dtype),
            ("waits", (sizes.ranks,), "int64"),
        )
        return [
            _arrays.check(
                self._executor,
                name,
                value,
                shape,
                [held],
                writes=name in ("out", "waits"),
                alignment=ALIGNMENT if held == dtype else 1,
            )
            for index, (value, (name, shape, held)) in enumerate(zip(given, wanted, strict=True))
            if value is not None or (not index and given.extras is None)
        ]

    def start(self, given: Terms, got: Dispatched, split: bool, stream: object) -> Any:
        """It raises only before it has sent."""
        y, weights, extras, first, second, out, waits = given
        rows, sums = got._rows, None
        if out is None and y is not None:
            out = self._library.empty(self._shape, self._setup.dtype, stream)
        if extras is not None:
            sums = self._library.empty((self._shape[0], self._setup.sizes.top_k), "float32", stream)
        result = out if sums is None else sums if y is None else (out, sums)
        arrays = [NULL if one is None else one for one in (y, weights, extras, first, second, out, sums, waits)]
        if self._must_pin:
            arrays = [one if one is NULL else _arrays.pointer(self._executor, one) for one in arrays]
        arguments = rows.routing.pointer, rows.arrivals.pointer, *arrays
        self._launch(SEND if split else SEND | WAIT | TAKE, arguments, stream)
        if not split:
            return result

        def receive(stream: object) -> Any:
            self._launch(WAIT | TAKE, arguments, stream)
            return result

        return Pending(self._setup.arena, stream, receive, result)

    def _launch(self, phases: int, arguments: tuple[Any, ...], stream: object) -> None:
        arena = self._setup.arena
        if not (plan := self._plans.get(phases)):
            plan = self._plans[phases] = arena._staging.plan(**self._fields, phases=phases)
        launch = arena._combine(self._setup.blocks, arena._threads, (*arena._handles, plan, *arguments), stream)
        arena._issued(launch, phases != SEND, self._blocks and stream is None)
