"""gpunetio bench."""

import argparse
import contextlib
import sys
import traceback
from pathlib import Path
from typing import Any

import gpunetio
from gpunetio import rdma
from gpunetio._errors import suggest
from gpunetio._runtime import connections
from gpunetio._runtime.choice import cpu_executor
from gpunetio.cli import output
from gpunetio_benchmarks import dma, moe, pages, pair, plot, teams, transfers
from gpunetio_benchmarks.diagnostics import checker, explain, recorder
from gpunetio_benchmarks.eth import blocks, pcap, spead_rate, udp_rate, xdp
from gpunetio_benchmarks.harness import Benchmark, Row, Session, spread
from gpunetio_benchmarks.libfabric import pages as libfabric_pages
from gpunetio_benchmarks.libfabric import writes
from gpunetio_benchmarks.mlx5 import posting, proxy
from gpunetio_benchmarks.perftest.write_bw import WriteBw
from gpunetio_benchmarks.plan import KINDS, Flags, Plan, make_plan
from gpunetio_benchmarks.runtime import backlog, launch, registers, stream_put
from gpunetio_benchmarks.teams import rivals
from gpunetio_conformance.transport import sockets

BENCHMARKS = (
    *transfers.BENCHMARKS,
    posting.POSTING,
    proxy.PROXY,
    *(module.BENCHMARK for module in (launch, registers, backlog, stream_put)),
    *dma.BENCHMARKS,
    *pages.BENCHMARKS,
    *xdp.BENCHMARKS,
    *(module.BENCHMARK for module in (udp_rate, spead_rate, blocks, pcap, writes, libfabric_pages)),
    *teams.BENCHMARKS,
    *moe.BENCHMARKS,
    *recorder.BENCHMARKS,
    checker.BENCHMARK,
    explain.BENCHMARK,
)
VERBS_BACKENDS = "verbs_open", "doca_sdk"
FORMAT_VERSION = 1
QUICK_ITERATIONS = 50


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help="a benchmark, or 'all'; with none, they are listed")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--plot", type=Path, metavar="F", help="draw the curves to a .png, .svg or .pdf file")
    parser.add_argument("--quick", action="store_true", help="a short run, to see that it works; its figures are rough")
    about = f"the baselines that the team races run, with commas: {', '.join(rivals.NAMES)}; or none"
    parser.add_argument("--against", metavar="NAMES", help=about)
    parser.add_argument("-d", "--ib-dev", dest="nic", metavar="NIC", help="the card, and after a colon its port")

    ends = parser.add_argument_group("two ends", f"For {', '.join(KINDS)}. With no peer, both ends are this process.")
    role = ends.add_mutually_exclusive_group()
    role.add_argument("--listen", metavar="HOST:PORT", help="serve one peer at this address, then exit")
    role.add_argument("--connect", metavar="HOST:PORT", help="post to the end that listens there")
    size = ends.add_mutually_exclusive_group()
    size.add_argument("-s", "--size", type=int, metavar="BYTES", help="of a message (65536; for latency 2)")
    size.add_argument("-a", "--all", dest="size", action="store_const", const="all", help="every size, 2 B to 8 MiB")
    ends.add_argument("-n", "--iters", type=int, metavar="N", help="messages on each queue (1000; for write 5000)")
    ends.add_argument("-q", "--qp", type=int, metavar="N", help="queues (1)")
    ends.add_argument("-x", "--gid-index", type=int, metavar="N", help="the GID index of this end")
    about = "the other end is a stock ib_write_bw with the same -s or -a, -q and -x; it verifies no data"
    ends.add_argument("--perftest", action="store_true", help=about)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    known = {one.name: one for one in BENCHMARKS}
    names = _chosen(arguments, list(known))
    flags, endpoint, against = _flags(arguments, names), _endpoint(arguments, names), _against(arguments)
    if not names:
        methods = [(one.name, one.method) for one in known.values()] + [(k.name, k.method) for k in KINDS.values()]
        output.print_table(("Benchmark", "Measures"), methods)
        return 0
    plans = {name: make_plan(KINDS[name], flags) for name in names if name in KINDS}
    figure = arguments.plot and plot.new_figure(arguments.plot)
    if any(one.name in names for one in moe.BENCHMARKS):
        connections.raise_if_unread()  # Team.local would, but the session's device starts CUDA before it

    entries, curves, failures = [], [], []
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(sockets.Listener(endpoint)) if endpoint and arguments.listen else None
        settings = {
            name: {"gid_index": arguments.gid_index} for name in VERBS_BACKENDS if arguments.gid_index is not None
        }
        device = stack.enter_context(gpunetio.open("rdma", nic=arguments.nic, backends=settings or None))
        if device.info.executor == "cuda":
            stack.enter_context(device.xp.cuda.Device(device.info.gpu))  # the baselines use the current GPU
        info, host = device.info, cpu_executor().hardware
        title = f"{info.hardware}; {info.backend}/{info.driver}"
        if not arguments.json:
            print(f"Backend   {output.backend_line(info)}\nExecutor  {output.executor_line(info)}\nHost      {host}")
        for name in names:
            if name in plans:
                outcome = _between_ends(arguments, device, listener or endpoint, plans[name], flags)
                if endpoint:
                    title = f"From {outcome.requester}\nto {outcome.target}"
                method, baseline, rows, more = KINDS[name].method, "", outcome.rows, _details(arguments, outcome)
                if not arguments.json:
                    _print_outcome(outcome, more["role"])
            else:
                method, baseline, more = known[name].method, known[name].baseline, {}
                if known[name].runs_on:
                    more["runs_on"] = known[name].runs_on
                    if len(names) == 1:
                        title = f"{info.hardware}: {known[name].runs_on}"
                rows, failure = _measure(known[name], Session(device, arguments.quick, against))
                if failure and not rows and len(names) == 1:
                    raise failure
                if failure:
                    more["error"] = str(failure)
                    failures.append(f"{name} failed: {failure}")
                if not arguments.json:
                    _print(known[name], rows)
            entries.append(
                {"name": name, "method": method, "baseline": baseline, **more, "rows": [*map(Row.as_json, rows)]}
            )
            curves.append((name, baseline, rows))

    if arguments.json:
        what_ran = {key: getattr(info, key) for key in ("backend", "driver", "executor", "hardware")}
        header = {"version": FORMAT_VERSION, **what_ran, "host": host, "quick": arguments.quick}
        output.print_json(header | {"benchmarks": entries})
    if figure:
        plot.draw(figure, arguments.plot, title, curves)
    if failures:
        raise gpunetio.Error("\n".join(failures))
    return 0


def _chosen(arguments: argparse.Namespace, in_all: list[str]) -> list[str]:
    for name in arguments.names:
        if name not in (valid := [*in_all, *KINDS, "all"]):
            raise gpunetio.UsageError(f"There is no benchmark '{name}'. {suggest(name, valid)}")
    given = [name for name in arguments.names if name != "all"]
    return list(dict.fromkeys([*in_all, *given] if "all" in arguments.names else given))


def _against(arguments: argparse.Namespace) -> list[str] | None:
    if arguments.against is None:
        return None
    names: list[str] = arguments.against.lower().split(",")
    for name in names:
        if name not in (valid := [*rivals.NAMES, "none"]):
            raise gpunetio.UsageError(f"--against knows no baseline '{name}'. {suggest(name, valid)}")
    return names


def _flags(arguments: argparse.Namespace, names: list[str]) -> Flags:
    flags = Flags(size=arguments.size, iterations=arguments.iters, queues=arguments.qp)
    if flags != Flags() and not (names and set(names) <= set(KINDS)):
        raise gpunetio.UsageError(f"-s, -a, -n and -q are for these benchmarks alone: {', '.join(KINDS)}.")
    if arguments.quick and flags.iterations is None:
        return flags.merged(Flags(iterations=QUICK_ITERATIONS))
    return flags


def _endpoint(arguments: argparse.Namespace, names: list[str]) -> sockets.Endpoint | None:
    listening = arguments.listen is not None
    if not listening and arguments.connect is None:
        if arguments.perftest:
            raise gpunetio.UsageError("Another program is to be the other end, so give --listen or --connect.")
        return None
    if len(names) != 1 or names[0] not in KINDS:
        raise gpunetio.UsageError(f"With --listen or --connect, name just one of: {', '.join(KINDS)}.")
    _handshake(arguments).check(KINDS[names[0]], None)
    return sockets.Endpoint.parse(arguments.listen if listening else arguments.connect, listening)


def _handshake(arguments: argparse.Namespace) -> pair.Handshake:
    return WriteBw(gid_named=arguments.gid_index is not None) if arguments.perftest else pair.Native()


def _between_ends(
    arguments: argparse.Namespace,
    device: rdma.Device,
    where: sockets.Listener | sockets.Endpoint | None,
    plan: Plan,
    flags: Flags,
) -> pair.Outcome:
    try:
        return _with_peer(arguments, device, where, flags) if where else pair.loopback(device, plan)
    except MemoryError:
        raise gpunetio.Unavailable("This host has too little memory for the run. Give a smaller -s or -q.") from None


def _with_peer(
    arguments: argparse.Namespace, device: rdma.Device, where: sockets.Listener | sockets.Endpoint, flags: Flags
) -> pair.Outcome:
    handshake = _handshake(arguments)
    kind = KINDS[arguments.names[0]]
    handshake.check(kind, device)
    sys.stdout.flush()
    if isinstance(where, sockets.Listener):
        print(f"Listening at {where.endpoint}", file=sys.stderr, flush=True)
        connection = where.accept(device.timeout)
    else:
        connection = sockets.connect(where, device.timeout)
    with connection, output.progress() as progress:
        progress.add_task(f"{kind.name} with {connection.peer}", total=None)
        return handshake.run(device, connection, kind, flags)


def _details(arguments: argparse.Namespace, outcome: pair.Outcome) -> dict[str, Any]:
    sides = {"requester": outcome.requester, "target": outcome.target}
    return {
        "role": "target" if arguments.listen else "requester" if arguments.connect else "both",
        **{role: {"program": side} if isinstance(side, str) else side.model_dump() for role, side in sides.items()},
        "iterations": outcome.plan.iterations,
        "queues": outcome.plan.queues,
        "verified": not outcome.unverified,
    }


def _print_outcome(outcome: pair.Outcome, role: str) -> None:
    plan = outcome.plan
    output.console().print(f"\n{plan.kind.name}: {plan.kind.method}")
    facts = [
        (name.capitalize(), f"{'this process' if role in (name, 'both') else 'the peer'}: {side}")
        for name, side in (("requester", outcome.requester), ("target", outcome.target))
    ]
    facts.append(
        ("Messages", f"{plan.iterations} of each size" + f" on each of {plan.queues} queues" * (plan.queues > 1))
    )
    facts.append(("Contents", f"not verified: {outcome.unverified}" if outcome.unverified else "verified"))
    output.print_table(("", ""), facts)
    lines: dict[str, list[str]] = {}
    for row in outcome.rows:
        lines.setdefault(row.case, [row.case]).append(_figure(row.value))
    headers = ("Size", *dict.fromkeys(f"{row.series.capitalize()} {row.unit}" for row in outcome.rows))
    output.print_table(headers, lines.values(), right=range(len(headers)))


def _measure(benchmark: Benchmark, session: Session) -> tuple[list[Row], gpunetio.Error | None]:
    """A failure loses neither the rows before it nor the benchmarks after it."""
    rows = []
    with output.progress() as progress:
        task = progress.add_task(benchmark.name, total=None)
        try:
            for row in benchmark.run(session):
                rows.append(row)
                progress.update(task, description=f"{benchmark.name}: done {row.series} {row.case}")
                if benchmark.echoes:
                    progress.console.print(
                        "  ".join(filter(None, (f"{benchmark.name}:", *_cells(row)))), soft_wrap=True
                    )
        except (gpunetio.ConfigError, gpunetio.UsageError):
            raise
        except gpunetio.Error as error:
            return rows, error
        except Exception as error:  # from a baseline's CuPy or PyTorch
            return rows, gpunetio.Error("".join(traceback.format_exception(error, limit=-2)).strip())
    return rows, None


def _print(benchmark: Benchmark, rows: list[Row]) -> None:
    output.console().print(f"\n{benchmark.name}: {benchmark.method}")
    if benchmark.runs_on:
        output.console().print(f"Runs on: {benchmark.runs_on}.")
    output.console().print(f"Baseline: {benchmark.baseline}.")
    compared = any(row.baseline is not None for row in rows)
    headers = ("", "gpunetio", "", "Baseline" * compared, "", "", "Ratio" * compared, "")
    output.print_table(headers, map(_cells, rows), right=(1, 2, 3, 4, 6))


def _cells(row: Row) -> tuple[str, ...]:
    return (
        ", ".join(filter(None, (row.series, row.case))),
        _figure(row.value),
        _spread(row.value),
        "" if row.baseline is None else _figure(row.baseline),
        _spread(row.baseline),
        row.unit,
        f"{_figure(row.value / row.baseline)}x" if row.baseline else "",
        row.note,
    )


def _figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _spread(value: float | None) -> str:
    return "" if (share := spread(value)) is None else f"+-{share:.0%}"
