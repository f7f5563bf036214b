"""One form of combine: its checks, made once, and then its launches."""

from typing import Any, NamedTuple

from gpunetio._errors import UsageError
from gpunetio._runtime._launch import Argument
from gpunetio.moe import _arrays
from gpunetio.moe._arrays import ALIGNMENT
from gpunetio.moe._dispatching import SEND, TAKE, WAIT, WHOLE, Setup
from gpunetio.moe._results import BY_RANK, Dispatched, Pending, Rows


class Terms(NamedTuple):
    y: Any
    weights: Any
    extras: Any
    first: Any
    second: Any
    out: Any
    waits: Any


class CombineForm:
    def __init__(self, setup: Setup, given: Terms, got: Dispatched, outputs_at: int, by_rank: bool) -> None:
        self._setup, self._executor, dispatch = setup, setup.arena.team.device._executor, got._form
        if dispatch.arena.team is not setup.arena.team:
            raise UsageError("That result is of another team or rank. Pass this one's.")
        theirs, own = dispatch.sizes, setup.sizes
        if (theirs.experts, theirs.top_k) != (own.experts, own.top_k) or theirs.max_tokens > own.max_tokens:
            raise UsageError("That result is of an exchange with other sizes. Pass it to that one.")
        if dispatch.layout == BY_RANK and given.weights is not None:
            raise UsageError(
                "After a dispatch by rank, a row serves all of a rank's experts. Weight their outputs there."
            )
        self.by_rank = bool(by_rank)
        self._shape = dispatch.tokens, own.hidden
        checked = self.check(given, got)
        self._library = _arrays.library_of(self._executor, given.extras if given.y is None else given.y, checked[0])
        self._blocks = any(one.is_host for one in checked)
        self._must_pin = self._blocks and self._executor.gpu is not None
        self._fields = setup.fields | {
            "signature": setup.sign("combine", self.by_rank, *(one is None for one in given[:3])),
            "has_rows": given.y is not None,
            "outputs_at": 0 if by_rank else outputs_at,
            "sums_by_rank": self.by_rank,
            "tokens": dispatch.tokens,
            "most_arrivals": got._rows.most_arrivals,
            "has_weights": given.weights is not None and not by_rank,
            "has_extras": given.extras is not None,
        }
        self._plans: dict[int, Argument] = {}
        self._make_out = self._library.maker(self._shape, setup.dtype)
        self.has_gradient = _arrays.any_requires_grad(given[:5])
        self._releases = _arrays.are_gpu_tensors(given) and not setup.arena.team._local
        self.is_plain = False  # whether `start_plainly` serves

    def check(self, given: Terms, got: Dispatched) -> list[_arrays.Checked]:
        sizes, dtype, rows = self._setup.sizes, self._setup.dtype, got._rows
        wanted = (
            ("The experts' output", (*rows.shape, sizes.hidden), dtype),
            ("weights", (rows.most_arrivals if self.by_rank else self._shape[0], sizes.top_k), "float32"),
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
        arrays = [y, weights, extras, first, second, out, sums, waits]
        if self._must_pin:
            arrays = [_arrays.pointer(self._executor, one) for one in arrays]
        arguments = rows.routing.pointer, rows.arrivals.pointer, *arrays
        self._launch(SEND if split else WHOLE, arguments, stream)
        if not split:
            self._first_arguments = *self._setup.arena._handles, self._plans[WHOLE]
            self.is_plain = not (self._blocks or self.has_gradient or self._setup.arena.team._local)
            return result

        def receive(stream: object) -> Any:
            self._launch(WAIT | TAKE, arguments, stream)
            return result

        return Pending(self._setup.arena, stream, receive, result)

    def start_plainly(self, y: Any, rows: Rows, weights: Any, out: Any) -> Any:
        """As `start` for the usual call, with nothing else given. Each function call here shows in its time."""
        arena, target = self._setup.arena, out
        if out is None:
            target = out = self._make_out()
            if self._releases:  # a tensor of our own making needs no check
                target = Argument(out.data_ptr().to_bytes(8, "little"), None)
        arguments = rows.routing.pointer, rows.arrivals.pointer, y, weights, None, None, None, target, None, None
        arena.launch = launch = arena._combine(self._setup.blocks, arena._threads, self._first_arguments + arguments)
        if self._releases:
            launch.release_arrays()
        return out

    def _launch(self, phases: int, arguments: tuple[Any, ...], stream: object) -> None:
        arena = self._setup.arena
        if not (plan := self._plans.get(phases)):
            plan = self._plans[phases] = arena._staging.plan(**self._fields, phases=phases)
        launch = arena._combine(self._setup.blocks, arena._threads, (*arena._handles, plan, *arguments), stream)
        if self._releases and stream is None:
            launch.release_arrays()
        arena._issued(launch, phases != SEND, self._blocks and stream is None)
