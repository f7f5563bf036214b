"""team-experts."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import gpunetio
from gpunetio import moe
from gpunetio_benchmarks.harness import Benchmark, Figure, Row, Session, not_run, verify
from gpunetio_benchmarks.moe.batch import FULL, SMALL, Batch
from gpunetio_benchmarks.moe.ranks import Ranks, Step, open_ranks
from gpunetio_benchmarks.moe.tensorrt_llm import TensorRtLlm

MOST_RANKS = 8
DECODING, PREFILL = (1, 16, 128), 4096
FORMS = COPYING, BY_RANK, IN_OUTPUTS = "from any array", "the same, summed by rank", "from got.outputs"
CASTS: dict[str, dict[str, bool]] = {
    "": {},
    "fp8 dispatch": {"fp8": True},
    "the same, scales in columns": {"fp8": True, "scales_in_columns": True},
}
PLAYS = 5


class Layer:
    """Every rank's exchange for one batch. Its steps leave the rows as they came, as if the experts did nothing."""

    def __init__(self, ranks: Ranks, batch: Batch, stack: contextlib.ExitStack, *, compact: bool = False) -> None:
        self._ranks, self._batch = ranks, batch
        rows = batch.most_rows if compact else batch.model.experts * batch.tokens
        self._layout: dict[str, Any] = {"compact": True, "capacity": rows} if compact else {}
        sizes: dict[str, Any] = batch.model._asdict() | {"max_tokens": batch.tokens, "output_rows": rows}
        self._exchanges = [stack.enter_context(moe.Exchange(team, **sizes)) for team in ranks.teams]
        self._gots: list[Any] = [None] * batch.ranks
        for _ in range(2):  # each of the two buffers keeps the rows, since the routing never changes
            ranks.eagerly(self.dispatch, 1)()
            for got in self._gots:
                got.outputs.view("uint16")[...] = got.tokens.view("uint16")

    def dispatch(self, rank: int, stream: Any, **options: Any) -> Any:
        batch = self._batch
        self._gots[rank] = self._exchanges[rank].dispatch(
            batch.x[rank], batch.ids[rank], stream=stream, **self._layout, **options
        )
        return self._gots[rank]

    def there_and_back(self, form: str, rank: int, stream: Any) -> None:
        weights, out, by_rank = self._batch.weights[rank], self._batch.out[rank], form == BY_RANK
        got = self.dispatch(rank, stream, weights=weights if by_rank else None)
        y = got.outputs if form == IN_OUTPUTS else got.tokens
        self._exchanges[rank].combine(
            y, got, got.weights if by_rank else weights, by_rank=by_rank, out=out, stream=stream
        )

    def steps(self) -> dict[str, Step]:
        return {form: functools.partial(self.there_and_back, form) for form in FORMS}

    def check_rows(self) -> None:
        for rank, got in enumerate(self._gots):
            self._batch.check_rows(rank, got)


def _timed(ranks: Ranks, batch: Batch, step: Step) -> Callable[[], float]:
    repeats = 2 if ranks.session.quick else 20 if batch.tokens > 16 else 100
    return ranks.in_graphs(step, repeats, PLAYS)


def _decoding(ranks: Ranks, batch: Batch, rival: TensorRtLlm | None) -> Iterator[Row]:
    series = f"{batch.ranks} ranks of {batch.tokens} tokens"
    with contextlib.ExitStack() as stack:
        layer = Layer(ranks, batch, stack)
        ours, theirs = layer.steps(), rival.forms(batch) if rival else {}

        def check(name: str) -> None:
            batch.check_sums()
            if name in ours:
                layer.check_rows()

        sides = {name: _timed(ranks, batch, step) for name, step in (ours | theirs).items()}
        batch.clear_sums()
        times = ranks.session.measure(sides, check)
        best = min(theirs, key=times.__getitem__, default="")
        for name in ours:
            yield Row(name, times[name], "us", baseline=times.get(best), series=series, note=best or "no baseline")
        if (batch.ranks, batch.tokens) == (MOST_RANKS, DECODING[-1]) or not ranks.session.on_gpu:
            casts: dict[str, Figure] = {}
            for name, options in CASTS.items():  # one by one, since they share the results' memory
                side = _timed(ranks, batch, functools.partial(layer.dispatch, **options))
                casts |= ranks.session.measure({name: side}, lambda _: layer.check_rows())
            for name in filter(None, CASTS):
                yield Row(name, casts[name], "us", baseline=casts[""], against="our bfloat16", series=series)


def _prefill(ranks: Ranks, batch: Batch) -> Iterator[Row]:
    xp, one_way = batch.xp, batch.choices.size * batch.row_bytes
    source, target = xp.arange(one_way // 8, dtype="int64"), xp.zeros(one_way // 8, "int64")

    def copy(rank: int, stream: Any) -> None:
        if rank == 0:
            with stream or contextlib.nullcontext():
                xp.copyto(target, source)
                xp.copyto(target, source)

    def check(name: str) -> None:
        if name == "copy":
            return verify("last word of the plain copy", int(target[-1]), len(target) - 1)
        return batch.check_sums()

    with contextlib.ExitStack() as stack:
        layer = Layer(ranks, batch, stack, compact=True)
        layer.check_rows()
        sides = {name: ranks.in_graphs(step, 1, 2 * PLAYS) for name, step in layer.steps().items()}
        batch.clear_sums()
        times = ranks.session.measure(sides | {"copy": ranks.eagerly(copy, 2 * PLAYS)}, check)
    series = f"{batch.ranks} ranks of {batch.tokens:,} tokens, compact"
    note = f"one plain copy of {2 * one_way / 1e6:,.0f} MB: a row for each choice, there and back"
    for name in FORMS:
        yield Row(name, times[name], "us", baseline=times["copy"], against="a copy", series=series, note=note)


def _run(session: Session) -> Iterator[Row]:
    xp, rival = session.device.xp, None
    if not session.on_gpu:
        with open_ranks(session, 2) as ranks:
            yield from _decoding(ranks, Batch(xp, SMALL, 2, 4), None)
            yield from _prefill(ranks, Batch(xp, SMALL, 2, 64))
        return
    try:
        rival = TensorRtLlm(xp) if session.races("tensorrt-llm") else None
    except gpunetio.Unavailable as error:
        yield not_run(f"TensorRT-LLM: {error}")
    with open_ranks(session, MOST_RANKS) as ranks:
        for tokens in DECODING:
            fits = rival and rival.fits(MOST_RANKS, tokens)
            yield from _decoding(ranks, Batch(xp, FULL, MOST_RANKS, tokens), rival if fits else None)
        yield from _prefill(ranks, Batch(xp, FULL, MOST_RANKS, session.scaled(PREFILL)))
    if rival and not rival.fits(MOST_RANKS, DECODING[-1]):
        count = 4 if rival.fits(4, DECODING[-1]) else 2
        with open_ranks(session, count) as ranks:
            yield from _decoding(ranks, Batch(xp, FULL, count, DECODING[-1]), rival)


BENCHMARK = Benchmark(
    "team-experts",
    "Each rank dispatches bfloat16 tokens of 7,168 to its top 8 of 256 experts, and combines the rows, in CUDA graphs. "
    "No expert runs between. The cpu executor takes smaller sizes.",
    "TensorRT-LLM's one-sided kernels in their best form, with two kernels that give the same layout, on as many "
    "ranks as fit the GPU",
    _run,
    runs_on="ranks in one process, on one GPU or the cpu executor, over dma/p2p",
    echoes=True,
)
