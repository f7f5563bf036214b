"""`gpunetio bench` and its harness."""

import json
import subprocess
import sys

import pytest

import gpunetio
from gpunetio.cli._main import main
from gpunetio_benchmarks import cli, plot
from gpunetio_benchmarks.harness import Benchmark, Row, Session, WrongResult, not_run
from gpunetio_benchmarks.plan import KINDS


def test_a_plot_has_the_curve_and_its_baseline(capsys, tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        assert main(["bench", "latency", "--quick", "--plot", str(tmp_path / "curve.svg")]) == 0
    assert "Ratio" in capsys.readouterr().out
    drawing = (tmp_path / "curve.svg").read_text()
    assert ">gpunetio<" in drawing
    assert ">an empty launch and synchronise<" in drawing


def test_a_series_with_several_baselines_is_one_panel_with_a_curve_for_each(tmp_path):
    pytest.importorskip("matplotlib")
    rows = [
        Row("4 KiB", 4, "us", baseline=8, against="A", series="sizes"),
        Row("64 MiB", 500, "us", baseline=550, against="A", series="sizes"),
        not_run("It is not installed.", "against B"),
        Row("4 KiB", 5, "us", baseline=6, against="C", series="sizes"),
    ]
    figure = plot.new_figure(tmp_path / "curves.png")
    plot.draw(figure, tmp_path / "curves.png", "", [("race", "several", rows)])
    (axes,) = figure.axes
    curves = {line.get_label(): list(line.get_ydata()) for line in axes.lines}
    assert curves == {"gpunetio": [4, 500], "A": [8, 550], "C": [6]}
    assert axes.get_yscale() == "log"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["latancy"], "Did you mean 'latency'"),
        (["team-barrier", "--against", "nvshmen"], "Did you mean 'nvshmem'"),
        (["rate", "--plot", "curve.txt"], ".png"),
        (["rate", "--plot", "no/such/folder.png"], "a folder that exists"),
    ],
)
def test_bad_usage_is_refused_before_the_run(capsys, arguments, words):
    assert main(["bench", *arguments]) == 2
    printed = capsys.readouterr()
    assert words in printed.err
    assert not printed.out


def test_with_no_name_they_are_listed(capsys):
    assert main(["bench"]) == 0
    names = [line.split()[0] for line in capsys.readouterr().out.splitlines()[1:]]
    assert names == [*(one.name for one in cli.BENCHMARKS), *KINDS]


def test_a_failure_loses_no_other_figure(capsys, monkeypatch):
    def failing(session):
        yield Row("before", 1, "us")
        raise WrongResult("A byte is wrong.")

    sound = Benchmark("sound", "", "", lambda session: [Row("after", 2, "us")])
    monkeypatch.setattr(cli, "BENCHMARKS", (Benchmark("failing", "", "", failing), sound))
    assert main(["bench", "failing", "sound", "--json"]) == 1
    printed = capsys.readouterr()
    entries = json.loads(printed.out)["benchmarks"]
    assert [(one["rows"][0]["case"], one.get("error")) for one in entries] == [
        ("before", "A byte is wrong."),
        ("after", None),
    ]
    assert "failing failed: A byte is wrong." in printed.err


def test_sides_are_checked_after_a_warm_up_and_then_take_turns():
    order, values = [], {"a": iter([99, 10, 12, 8]), "b": iter([99, 5, 5, 5])}
    sides = {name: lambda name=name: order.append(name) or next(values[name]) for name in values}
    with gpunetio.open("rdma") as dev:
        found = Session(dev, quick=False).measure(sides, lambda name: order.append(name.upper()), repeats=3)
    assert "".join(order) == "aAbB" + "ab" + "ba" + "ab"
    assert [(figure, figure.spread) for figure in found.values()] == [(10, 0.1), (5, 0)]


def test_other_commands_import_no_benchmark():
    program = "import sys; from gpunetio.cli import _main; _main.main(['info']); print(*sys.modules)"
    words = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert [word for word in words if word.startswith("gpunetio_benchmarks.")] == ["gpunetio_benchmarks.command"]
