"""`gpunetio bench pages`: a link between two processes, beside NIXL, a bare kernel and a plain copy."""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

from gpunetio_benchmarks.harness import PERCENTILES, Benchmark, Figure, Row, Session, WrongResult, not_run, percentiles
from gpunetio_benchmarks.pages.ends import BARE, COPY, NIXL, OURS, POLLED_NIXL, End, Far

CASES = (4096, 100_000), (32768, 30_000)  # a page's bytes, and how many move
POOL_BYTES = 2 << 30
FEW_PAGES, ROUNDS = 16, 500

Near = Callable[..., Any]  # calls a method of the end that starts transfers
Times = dict[tuple[str, str], dict[str, Figure]]  # by case and unit, then by side


def _many(session: Session, near: Near, far: Far, is_nixl: bool, count: int, is_put: bool) -> dict[str, Figure]:
    def check(name: str) -> None:
        near("fill") if name == COPY else (far if is_put else near)("check", count)

    names = [NIXL] if is_nixl else [OURS, BARE, COPY]
    sides = {name: functools.partial(near, "time_move", name, count, is_put) for name in names}
    times = session.measure(sides, check, 3 if is_nixl else 21)
    near("fill")
    far("fill")
    return times


def _few(session: Session, near: Near, far: Far, is_nixl: bool) -> Times:
    def delay(name: str, notice: str) -> int:
        far.begin("next_notice", name)
        start, (end, arrived) = near("put", name, FEW_PAGES, notice), far.answer()
        if arrived != notice:
            raise WrongResult(f"Wrong notice: {arrived!r}, not {notice!r}. Run `gpunetio conformance`.")
        return int(end - start)

    def run(name: str) -> list[float]:
        return percentiles([delay(name, f"request {number}") for number in range(session.scaled(ROUNDS, least=5))])

    sides = {name: functools.partial(run, name) for name in ([NIXL, POLLED_NIXL] if is_nixl else [OURS])}
    times = session.measure_several(sides, lambda _: far("check", FEW_PAGES))
    far("fill")
    best = min(times, key=lambda name: times[name][0])
    cases = [(f"{FEW_PAGES} pages and a notice, {which}", "us") for which in PERCENTILES]
    return {case: {best: value} for case, value in zip(cases, times[best], strict=True)}


def _race(session: Session, near: Near, far: Far, is_nixl: bool) -> Times:
    times: Times = {}
    for page_bytes, most in CASES:
        sizes, count = (session.scaled(POOL_BYTES // page_bytes), page_bytes, is_nixl), session.scaled(most)
        far.begin("open", *sizes)
        addresses = near("open", *sizes)
        near("connect", far.answer())
        far("connect", addresses)
        for is_put, verb in enumerate(("read", "write")):
            case = f"{verb} {count:,} of {page_bytes >> 10} KiB"
            times[case, "ms"] = _many(session, near, far, is_nixl, count, bool(is_put))
        if page_bytes == CASES[0][0]:
            times |= _few(session, near, far, is_nixl)
    return times


def _run(session: Session) -> Iterator[Row]:
    with contextlib.ExitStack() as stack:
        far, end = Far(stack, session.where, 1), End(stack.enter_context(session.open_p2p()), 0)
        times = _race(session, lambda method, *arguments: getattr(end, method)(*arguments), far, is_nixl=False)
    if importlib.util.find_spec("nixl_cu13"):
        with contextlib.ExitStack() as stack:  # in processes of its own, since its threads spin
            near, far = (Far(stack, session.where, number) for number in range(2))
            for case, theirs in _race(session, near, far, is_nixl=True).items():
                times[case] |= theirs
    else:
        yield not_run("It is not installed: pip install --no-deps nixl-cu13", NIXL)
    for (name, unit), sides in times.items():
        ours = sides.pop(OURS)
        for against in sides or [""]:
            yield Row(name, ours, unit, baseline=sides.get(against), against=against, note=against)


BENCHMARK = Benchmark(
    "pages",
    "Random pages between two processes' pools of 2 GiB, from a call with indices on the host until it has ended. "
    "Then 16 pages of 4 KiB and a notice, from the call until the other process's Python has the notice.",
    "NIXL over UCX, with prepared descriptors; a kernel that checks no list; and one copy of as many bytes",
    _run,
    runs_on="dma/p2p",
)
