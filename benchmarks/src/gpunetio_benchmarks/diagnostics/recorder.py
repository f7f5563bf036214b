"""recorder and trace: the same kernels with the recorder compiled out, on, and tracing."""

import contextlib
import functools
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy

import gpunetio
from gpunetio_benchmarks import transfers
from gpunetio_benchmarks.dma import p2p
from gpunetio_benchmarks.harness import Benchmark, Row, Session, WrongResult, loopback, verify
from gpunetio_benchmarks.mlx5 import posting
from gpunetio_benchmarks.mlx5.stand_in import StandInDevice, open_stand_in
from gpunetio_benchmarks.rig import Rig, distinct_words, elapsed, verify_and_clear

SUMS = Path(__file__).with_name("sums.cu")
COMPILED_OUT = {"GPUNETIO_RECORDER": 0}  # as `recorder=False` does, but on the same queues and memory
REPEATS = 5
RANKS, FLOATS, CALLS_IN_A_GRAPH = 4, 1024, 200
TRACED_EVENTS = 16_000  # in a run; writing them takes far longer than the run


class Case(NamedTuple):
    series: str
    name: str
    unit: str
    microseconds: Callable[[bool], float]  # of a run, given whether the recorder is compiled in


def _posting(session: Session, events: int) -> Iterator[Case]:
    own = functools.partial(posting.Case, is_shared=False)
    many = 128 if session.on_gpu and not session.quick else 1
    shared = [(posting.Case(*shape), "shared") for shape in ((1, 1), (1, 32), (1, 512), (16, 256))]
    owned = [(own(many, 256), "shared"), (own(1, 1), "exclusive_thread"), (own(many, 32), "exclusive_warp")]
    waiting = [(posting.LATENCY, form) for form in posting.LATENCY.our_forms()]
    for register, cases in (("host", shared[: 2 if session.quick else None] + owned), (session.own_memory, waiting)):
        driver = StandInDevice(session.own_memory, register)  # type: ignore[arg-type]
        with open_stand_in(session, driver) as device:
            rig = posting.Rig(session, device, driver, [case for case, _ in cases])
            without = gpunetio.compile(posting.HERE / "posting.cu", device, defines=COMPILED_OUT)
            for case, form in cases:
                how = (
                    "exclusively" if form.startswith("exclusive") else "one queue" if case.is_shared else "a queue each"
                )
                name = "a put and its completion" if case.waits else f"{case.blocks}x{case.threads}"
                yield Case(
                    "mlx5's posts to a stand-in, for a round",
                    f"{name}, {how}",
                    "us",
                    _rounds_of(rig, case, form, without, events),
                )


def _rounds_of(
    rig: posting.Rig, case: posting.Case, form: str, without: gpunetio.Module, events: int
) -> Callable[[bool], float]:
    posters = {True: rig.ours(form), False: rig.ours(form, without)}
    events_in_a_round = 2 if case.waits else case.blocks * -(-case.threads // 32) / (32 if "exclusive" in form else 1)
    rounds = min(rig.rounds(posters[False], case), max(int(events / events_in_a_round), 2))
    return lambda is_on: rig.seconds(posters[is_on], case, rounds) * 1e6 / rounds


def _latency(session: Session, events: int) -> Iterator[Case]:
    device, words = session.device, distinct_words(transfers.MESSAGE)
    rig, count = Rig(session, device, transfers.SOURCE), min(session.scaled(5_000, 64), events // 2)
    modules = {True: rig.kernels, False: gpunetio.compile(transfers.SOURCE, device, defines=COMPILED_OUT)}
    with loopback(device) as (queue, _), rig.host(words) as src, rig.host(words.size) as dst:
        far, times = device.attach(dst.descriptor), rig.own(count)

        def run(is_on: bool) -> float:
            modules[is_on].latency(1, 1, (queue, far, src, transfers.MESSAGE, count, times)).wait()
            verify_and_clear(dst, words)
            low, high = numpy.percentile(found := times.read(), (10, 90))  # the clock's steps are 1% of one
            return float(found[(found >= low) & (found <= high)].mean()) / 1e3

        yield Case(device.info.driver, "a put and its completion", "us", run)


def _p2p(session: Session, events: int) -> Iterator[Case]:
    grid, words = (
        p2p.GRID if session.on_gpu else (1, 32),
        distinct_words(session.scaled(64 << 20) // (1 if session.on_gpu else 64)),
    )
    with session.open_p2p() as device, loopback(device) as queues:
        rig = Rig(session, device, p2p.SOURCE)
        modules = {True: rig.kernels, False: gpunetio.compile(p2p.SOURCE, device, defines=COMPILED_OUT)}
        src, dst, streams = rig.own(words), rig.own(words.size), (device.stream(), device.stream())
        target, places = device.attach(dst.descriptor), words.nbytes // 64
        inboxes = rig.own(8), rig.own(8)
        rounds = min(session.scaled(10_000) // (1 if session.on_gpu else 8), events // 4)

        def puts(name: str, count: int, is_on: bool) -> float:
            with contextlib.closing(device.signals(grid[0] * grid[1] // 32 * p2p.COUNTER_STRIDE)) as flags:
                arguments = queues[0], target, src, device.attach(flags.descriptor), 64, count, places - 1
                seconds = rig.seconds(modules[is_on][name], grid, *arguments)
                verify("number of signals", flags.read().sum(), count)
            return seconds * 1e6

        def rally(is_on: bool) -> float:
            flags, launches = [device.signals(1) for _ in queues], []
            for me, peer in ((0, 1), (1, 0)):
                inbox, flag = (device.attach(one.descriptor) for one in (inboxes[peer], flags[peer]))
                arguments = queues[me], inbox, src, flag, flags[me], 64, me == 1, rounds, rig.watch
                launches.append(modules[is_on].rally(1, 1, arguments, streams[me]))
            for launch in launches:
                launch.wait()
            for filled in inboxes:
                verify_and_clear(filled, words[:8])
            return rig.read_watch() / rounds * 1e6

        for name, lanes in (("thread_puts", 32), ("warp_puts", 1)):
            count = min(places * lanes // 4, 4 * events * lanes)
            yield Case(
                "p2p",
                f"{count} puts with a signal, by {name.split('_')[0]}s",
                "us",
                functools.partial(puts, name, count),
            )
        yield Case("p2p", "a round trip", "us", rally)


def _all_reduce(session: Session, events: int) -> Iterator[Case]:
    """Calls from Python need a team of each kind. Each run makes its own, so both get the same memory."""
    calls = min(session.scaled(4_000, 4) // (1 if session.on_gpu else 4), events // RANKS)

    def run(kernel: str | None, is_on: bool) -> float:
        with contextlib.ExitStack() as stack:
            teams = gpunetio.Team.local(RANKS, recorder=is_on, backend="dma", also=(), require=(), **session.where)
            for team in teams:
                stack.enter_context(team)
            modules = [gpunetio.compile(SUMS, team.device) for team in teams]
            memory = [[team.device.alloc(FLOATS, "float32") for _ in "xy"] for team in teams]
            watch = teams[0].device.alloc(2, "uint64")
            for rank, (x, _) in enumerate(memory):
                x.write(rank + 1)
            if kernel is None:
                done = _replay(teams, modules[0], memory, watch, max(calls // CALLS_IN_A_GRAPH, 1))
            else:
                done, threads = calls, 512 if session.on_gpu else 1
                stamps = [watch, *(team.device.alloc(2, "uint64") for team in teams[1:])]
                each = zip(teams, modules, memory, stamps, strict=True)
                for launch in [
                    module[kernel](1, threads, (team, y, x, FLOATS, calls, own)) for team, module, (x, y), own in each
                ]:
                    launch.wait()
            for _, y in memory:
                verify("sum", y.read(), numpy.full(FLOATS, RANKS * (RANKS + 1) / 2))
            return elapsed(*watch.read()) / done * 1e6

    series = f"{RANKS} ranks over p2p"
    yield Case(series, "a barrier in a kernel", "us", functools.partial(run, "barriers"))
    yield Case(series, f"an all-reduce of {4 * FLOATS} bytes in a kernel", "us", functools.partial(run, "sums"))
    if session.on_gpu:
        yield Case(series, "the same in a graph", "us", functools.partial(run, None))


def _replay(
    teams: list[gpunetio.Team],
    module: gpunetio.Module,
    memory: list[list[gpunetio.Buffer]],
    watch: gpunetio.Buffer,
    plays: int,
) -> int:
    """Gives the number of calls timed."""
    cuda = teams[0].device.xp.cuda
    streams, graphs = [cuda.Stream(non_blocking=True) for _ in teams], []
    for team, (x, y), stream in zip(teams, memory, streams, strict=True):
        stream.begin_capture()
        for _ in range(CALLS_IN_A_GRAPH):
            team.all_reduce(x, stream=stream, out=y)
        graphs.append(stream.end_capture())
    for play in range(1 + plays):
        if play == 1:
            module.start(1, 1, (watch,), streams[0])
        for graph, stream in zip(graphs, streams, strict=True):
            graph.launch(stream)
    module.stop(1, 1, (watch,), streams[0]).wait()
    for team, stream in zip(teams, streams, strict=True):
        stream.synchronize()
        team.check()
    return plays * CALLS_IN_A_GRAPH


def _cases(session: Session, events: int) -> Iterator[Case]:
    for cases in (_posting, _latency, _p2p, _all_reduce):
        yield from cases(session, events)


def _row(session: Session, case: Case, ours: Callable[[], float], baseline: Callable[[], float]) -> Row:
    found = session.measure({"ours": ours, "baseline": baseline}, repeats=REPEATS)
    return Row(case.name, found["ours"], case.unit, baseline=found["baseline"], series=case.series)


def _recorder(session: Session) -> Iterator[Row]:
    for case in _cases(session, 1 << 30):
        yield _row(session, case, *(functools.partial(case.microseconds, is_on) for is_on in (True, False)))


def _trace(session: Session) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")

        def traced(case: Case) -> float:
            with gpunetio.trace(path):
                microseconds = case.microseconds(True)
            written = json.loads(path.read_bytes())
            if written["metadata"]["dropped"] or not any(
                one.get("cat") in ("post", "wait") for one in written["traceEvents"]
            ):
                raise WrongResult(f"The trace of {case.name} is not whole.")
            return microseconds

        for case in _cases(session, TRACED_EVENTS):
            yield _row(session, case, functools.partial(traced, case), functools.partial(case.microseconds, True))


BENCHMARKS = (
    Benchmark(
        "recorder",
        "Posting, latency and a small all-reduce, with the flight recorder and its counters on.",
        "the same kernels with both compiled out",
        _recorder,
        echoes=True,
    ),
    Benchmark(
        "trace", "The same under gpunetio.trace, with no event dropped.", "the same, not tracing", _trace, echoes=True
    ),
)
