"""gpunetio bench."""

import argparse
from dataclasses import asdict
from pathlib import Path

import gpunetio
from gpunetio.bench import Benchmark, Row, Session, costs, plot, transfers
from gpunetio.cli import output
from gpunetio.errors import suggest
from gpunetio.executors.choice import cpu_executor
from gpunetio.selection import registry

FORMAT_VERSION = 1


def add_command(commands: output.Commands) -> None:
    about = "measure in loopback, beside a baseline, and verify what was moved"
    parser = commands.add_parser("bench", help=about, description=about)
    parser.add_argument("names", nargs="*", metavar="NAME", help="a benchmark, or 'all'; with none, they are listed")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--plot", type=Path, metavar="F", help="draw the curves to a .png, .svg or .pdf file")
    parser.add_argument("--quick", action="store_true", help="a short run, to see that it works; its figures are rough")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from_backends = (one for backend in registry.load()[0].values() for one in backend.benchmarks())
    known = {one.name: one for one in (*transfers.BENCHMARKS, *from_backends, *costs.BENCHMARKS)}
    if not arguments.names:
        output.print_table(("Benchmark", "Measures"), [(one.name, one.method) for one in known.values()])
        return 0
    names = list(known) if "all" in arguments.names else list(dict.fromkeys(arguments.names))
    for name in names:
        if name not in known:
            raise gpunetio.UsageError(f"There is no benchmark '{name}'. {suggest(name, [*known, 'all'])}")
    figure = arguments.plot and plot.new_figure(arguments.plot)

    results = []
    with gpunetio.open("rdma") as device:
        info, host = device.info, cpu_executor().hardware
        if not arguments.json:
            print(f"Backend   {output.backend_line(info)}\nExecutor  {output.executor_line(info)}\nHost      {host}")
        for name in names:
            results.append((known[name], _measure(known[name], Session(device, arguments.quick))))
            if not arguments.json:
                _print(*results[-1])

    if arguments.json:
        what_ran = {key: getattr(info, key) for key in ("backend", "driver", "executor", "hardware")}
        benchmarks = [
            {"name": one.name, "method": one.method, "baseline": one.baseline, "rows": [asdict(row) for row in rows]}
            for one, rows in results
        ]
        header = {"version": FORMAT_VERSION, **what_ran, "host": host, "quick": arguments.quick}
        output.print_json(header | {"benchmarks": benchmarks})
    if figure:
        plot.draw(figure, arguments.plot, f"{info.hardware}; {info.backend}/{info.driver}", results)
    return 0


def _measure(benchmark: Benchmark, session: Session) -> list[Row]:
    rows = []
    with output.progress() as progress:
        task = progress.add_task(benchmark.name, total=None)
        for row in benchmark.run(session):
            rows.append(row)
            progress.update(task, description=f"{benchmark.name}: done {row.series} {row.case}")
    return rows


def _print(benchmark: Benchmark, rows: list[Row]) -> None:
    output.console().print(f"\n{benchmark.name}: {benchmark.method}")
    if benchmark.baseline:
        output.console().print(f"Baseline: {benchmark.baseline}.")
    lines = [
        (
            ", ".join(filter(None, (row.series, row.case))),
            _figure(row.value),
            "" if row.baseline is None else _figure(row.baseline),
            row.unit,
            f"{_figure(row.value / row.baseline)}x" if row.baseline else "",
            row.note,
        )
        for row in rows
    ]
    compared = any(row.baseline is not None for row in rows)
    headers = ("", "gpunetio", "Baseline" * compared, "", "Ratio" * compared, "")
    output.print_table(headers, lines, right=(1, 2, 4))


def _figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
