"""gpunetio.moe.Exchange."""

import sys
from collections.abc import Hashable, Sequence
from typing import Any, Literal, Self

from gpunetio._core.checks import check_choice
from gpunetio._core.kernels.launch import Launch
from gpunetio._errors import UsageError
from gpunetio._runtime import dtypes
from gpunetio.moe._arena import Arena
from gpunetio.moe._arrays import FORMS, form
from gpunetio.moe._combining import CombineForm, Terms
from gpunetio.moe._dispatching import Choices, DispatchForm, Inputs, Setup
from gpunetio.moe._refusals import EARLIER, STALE, because, reason
from gpunetio.moe._results import BY_RANK, FIXED, Dispatched
from gpunetio.moe._sizes import Sizes, within
from gpunetio.moe._staging import routes_of
from gpunetio.team import Team

MOST_FORMS, MOST_SMS = 2048, 1 << 16
NOTHING = ()
ScaleFormat = Literal["float32", "power_of_two", "ue8m0"]


class Exchange:
    """Sends tokens to the ranks of the experts that they chose, and adds up what those make of them.

    Expert `e` lives on rank `e // (experts // team.size)`. All ranks make the same calls in the same order, each with
    its own number of tokens. Keep an exchange's calls on one stream, or order the streams."""

    def __init__(
        self,
        team: Team | Arena,
        *,
        experts: int,
        hidden: int,
        top_k: int,
        max_tokens: int,
        dtype: Any = "bfloat16",
        mask: bool = False,
        sms: int | None = None,
        sum_order: Literal["rank", "host"] | None = None,
        output_rows: int = 0,
    ) -> None:
        """All ranks make it alike, unless it is on an `Arena`. `dtype` is bfloat16 or float16.

        With `mask`, it goes on without a rank that dies or misses the team's deadline. `sms` is the most SMs that its
        kernels take. `sum_order`, by default the team's, may be "host", which combines within each host first.
        `output_rows` is how many rows `Dispatched.outputs` may have and still lie where peers reach it."""
        arena = team if isinstance(team, Arena) else None
        self.team = team.team if isinstance(team, Arena) else team
        if not isinstance(self.team, Team):
            raise TypeError(f"An exchange needs a gpunetio.Team or an Arena, not {team!r:.60}.")
        if arena and arena._is_private:
            raise UsageError("That arena is another exchange's own. Make an Arena for both.")
        if arena and (mask or output_rows):
            raise UsageError("mask= and the room for outputs belong to the arena. Give them to it.")
        sizes = Sizes.checked(self.team.size, experts, hidden, top_k, max_tokens)
        if (name := str(dtypes.resolve(dtype))) not in ("bfloat16", "float16"):
            raise TypeError(f"An exchange carries bfloat16 or float16, not {name}. For fp8, dispatch with fp8=True.")
        sum_order = sum_order or self.team._settled.connections.options.sum_order
        check_choice("sum_order", sum_order, ("rank", "host"))
        sms = None if sms is None else within("sms", sms, MOST_SMS)

        mask = arena._staging.may_mask if arena else bool(mask)
        routes = routes_of(self.team, mask=mask)
        sums_by_host = sum_order == "host" and routes.has_gateways
        slot_bytes = sizes.slot_bytes(mask=mask, areas=routes.areas, sums_by_host=sums_by_host)
        if arena is None:
            facts = sizes._asdict() | {"dtype": name, "sum_order": sum_order}
            output_bytes = within("output_rows", output_rows, 2**31 - 1, 0) * 2 * sizes.hidden
            arena = Arena.__new__(Arena)
            known = {size: getattr(sizes, size) for size in ("ranks", "local_experts", "hidden", "top_k")}
            known |= {"is_float16": name == "float16", "may_mask": mask}
            arena._begin(self.team, 2 * slot_bytes, output_bytes, mask, facts, known)
        elif slot_bytes > arena._staging.slot_bytes:
            raise UsageError(
                f"These sizes need an arena of {2 * slot_bytes:,} bytes, and this one has "
                f"{2 * arena._staging.slot_bytes:,}. Make a larger one."
            )
        self.arena = arena
        _, self.experts, self.hidden, self.top_k, self.max_tokens = sizes
        self.local_experts, self.capacity, self.dtype = sizes.local_experts, sizes.capacity, name
        self._layout = sizes.layout(arena._staging.slot_bytes, mask)
        fields = self._layout | {"is_float16": name == "float16", "sums_by_host": sums_by_host}
        self._setup = Setup(arena, sizes, name, arena._most_blocks, fields, {})
        self.sms = sms or arena._most_blocks
        self._forms: dict[Hashable, Any] = {}

    def __repr__(self) -> str:
        return f"<gpunetio.moe.Exchange, top {self.top_k} of {self.experts}, {self.max_tokens} x {self.hidden}>"

    def dispatch(
        self,
        x: Any,
        expert_ids: Any,
        fp8: bool = False,
        *,
        compact: bool = False,
        split: bool = False,
        stream: object = None,
        scale_format: ScaleFormat = "float32",
        scales_in_columns: bool = False,
        scales: Any = None,
        weights: Any = None,
        by_rank: bool = False,
        capacity: int | None = None,
        waits: Any = None,
    ) -> Any:
        """Gives a `Dispatched`; or with `split`, only sends, and gives a `Pending` whose `receive()` does.

        `x` is `[tokens, hidden]`, and `expert_ids` is `[tokens, top_k]` of int32 or int64, with -1 for none. `fp8`
        casts on the way; an `x` that is fp8 already comes with its `scales`. With `scales_in_columns`, an expert's
        scales for one group of channels are neighbours in memory. `weights` of float32 travel with their choices.

        `compact` gives `[rows, hidden]`, grouped by expert, and supports autograd. `by_rank` is compact too, with a
        row for each token that comes. Both wait on the host for their counts, unless `capacity` gives the rows.
        `waits`, of int64, gains the nanoseconds for which each rank was waited for."""
        made = None
        try:
            if self.arena._unfinished or not self.team._is_quiet():
                self._clear_way()
            choices = fp8, scale_format, scales_in_columns, compact, by_rank, capacity
            key: Any = FORMS[type(x)](x), FORMS[type(expert_ids)](expert_ids), choices
            if weights is not None or scales is not None or waits is not None:
                key = key, form(weights), form(scales), form(waits)
            elif (made := self._forms.get(key)) and made.is_plain and not split:
                return made.start_plainly(x, expert_ids, stream)
            given = Inputs(x, expert_ids, weights, scales, waits)
            if not (made := self._forms.get(key)):
                made = self._keep(key, DispatchForm(self._setup, given, Choices(*choices)))
            if made.has_gradient and sys.modules["torch"].is_grad_enabled():
                got = self._autograd().dispatch(self, made, given, split, stream)
            else:
                got = made.start(given, split, stream)
        except Exception as error:
            self._refuse(error, stream, made, Inputs(x, expert_ids, weights, scales, waits))
            raise
        if made.layout != FIXED and not split and not self.team._local:
            got._rows  # noqa: B018 - raises a failure that the host has waited for
        return got

    def repeat(self, x: Any, got: Dispatched, *, scales: Any = None, weights: Any = None, stream: object = None) -> Any:
        """Dispatches `x` to the rows that a compact dispatch gave its tokens, as a backward pass does. It never waits
        on the host. Rows of a rank that has been masked since are zeros."""
        made = given = None
        try:
            self._clear_way()
            if not isinstance(got, Dispatched) or got._form.layout == FIXED or got._form.arena.team is not self.team:
                raise UsageError("repeat() takes what a compact dispatch on this team gave.")
            if got._form.sizes.experts != self.experts or got._form.sizes.max_tokens > self.max_tokens:
                raise UsageError("That result is of an exchange with other sizes. Pass it to that one.")
            given, by_rank = Inputs(x, got._rows.routing["ids"], weights, scales, None), got._form.layout == BY_RANK
            if not (made := self._forms.get(key := ("repeat", by_rank, *map(form, given)))):
                made = self._keep(key, DispatchForm(self._setup, given, Choices(compact=True, by_rank=by_rank)))
            return made.start(given, False, stream, got)
        except Exception as error:
            self._refuse(error, stream, made, given)
            raise

    def combine(
        self,
        y: Any,
        got: Dispatched,
        weights: Any = None,
        *,
        split: bool = False,
        stream: object = None,
        by_rank: bool = False,
        out: Any = None,
        add: Sequence[Any] = NOTHING,
        extras: Any = None,
        waits: Any = None,
    ) -> Any:
        """Gives `[tokens, hidden]`: for each token, its rows of `y` times their `weights`, added in float32 in the
        order of its choices, and rounded once. With no weights, each row counts once. `split` is as for `dispatch`.

        With `by_rank`, each rank first adds its own rows, and sends one for each token, rounded to the exchange's type.
        The weights are then its arrivals', as in `got.weights`.

        `y` has the shape of `got.tokens`, and the exchange's type. The sum starts from one or two arrays in `add`.
        `extras` is `[arrivals, top_k]` of float32. Each token's are added over the ranks, and the result is then a
        pair; with None for `y`, only they travel. A combine that fails gives NaN."""
        made = given = None
        try:
            arena = self.arena
            if arena._unfinished or not self.team._is_quiet():
                self._clear_way()
            if type(got) is not Dispatched:
                raise TypeError(f"combine() takes what dispatch() or receive() gave, not {got!r:.60}.")
            dispatch, outputs_at = got._form, 0
            if y is got._outputs and dispatch.arena is arena:
                outputs_at = got._outputs_at
            is_fixed = dispatch.layout == FIXED
            if (is_fixed or outputs_at) and dispatch.arena._dispatches - got._serial > 1:
                words = "That result is stale: it lasted until the second dispatch after its own. Combine it sooner."
                raise because(STALE, UsageError(words))
            rows = got._made if is_fixed else got._rows
            sizes = is_fixed or (got._rows.shape, got._rows.most_arrivals)
            forms = FORMS[type(y)](y), FORMS[type(weights)](weights), out is None or form(out)
            key: Any = dispatch, sizes, outputs_at, by_rank, forms
            if add is not NOTHING or extras is not None or waits is not None:
                if not isinstance(add, tuple | list) or len(add) > 2:
                    raise TypeError("add= takes a list of one or two arrays.")
                key = key, *map(form, (extras, waits, *add))
            elif (made := self._forms.get(key)) and made.is_plain and not split and stream is None:
                return made.start_plainly(y, rows, weights, out)
            first, second = (*add, None, None)[:2]
            given = Terms(y, weights, extras, first, second, out, waits)
            if not (made := self._forms.get(key)):
                made = self._keep(key, CombineForm(self._setup, given, got, outputs_at, by_rank))
            if made.has_gradient and sys.modules["torch"].is_grad_enabled():
                return self._autograd().combine(self, made, given, got, split, stream)
            return made.start(given, got, split, stream)
        except Exception as error:
            self._refuse(error, stream, made, given or Terms(y, weights, None, None, None, out, None), got)
            raise

    @property
    def launch(self) -> Launch:
        """Of the latest call. Its `wait()` raises that call's failure."""
        return self.arena.launch  # type: ignore[no-any-return]

    @property
    def sms(self) -> int:
        """The most SMs that its kernels take. Set it to change later calls on this rank."""
        return self._setup.blocks

    @sms.setter
    def sms(self, most: int) -> None:
        self._setup.blocks = min(within("sms", most, MOST_SMS), self.arena._most_blocks)

    @property
    def masked(self) -> list[int]:
        """The ranks that this one skips, after the work on the caller's stream."""
        return self.arena.masked

    def mask(self, rank: int, stream: object = None) -> Launch:
        """As `Arena.mask`."""
        return self.arena.mask(rank, stream)

    def unmask(self, rank: int | None = None, stream: object = None) -> Launch:
        """As `Arena.unmask`."""
        return self.arena.unmask(rank, stream)

    def resume(self, stream: object = None) -> Launch:
        """As `Arena.resume`."""
        return self.arena.resume(stream)

    def close(self) -> None:
        """Frees its results, and its arena unless it was given one."""
        self._forms.clear()
        self._setup.fixed.clear()
        if self.arena._is_private:
            self.arena.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _clear_way(self) -> None:
        self.arena._clear_way()
        if earlier := self.team._earlier_failure():
            raise because(EARLIER, earlier)

    def _keep(self, key: Hashable, made: Any) -> Any:
        self.arena._check_open()
        if len(self._forms) >= MOST_FORMS:
            self._forms.clear()
        self._forms[key] = made
        return made

    def _refuse(self, error: Exception, stream: object, made: Any, *given: object) -> None:
        """A launch's words are about its kernel's parameters, so the checks are made again for better ones."""
        self.arena._check_open()
        self.arena._withdraw(self._layout, *reason(error), stream)
        if made and isinstance(error, TypeError | RuntimeError):
            made.check(*given)

    @staticmethod
    def _autograd() -> Any:
        from gpunetio.moe import _autograd  # it imports PyTorch

        return _autograd
