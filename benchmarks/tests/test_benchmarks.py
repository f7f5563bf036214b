"""Each benchmark runs in its quick form, and gives no figure for a wrong result. No test here judges a speed."""

import json
from pathlib import Path

import pytest
from gpunetio_core.tests.test_nvrtc import quickly

import gpunetio
from gpunetio._core.kernels.compile import make_program
from gpunetio._runtime.program import read_signatures
from gpunetio.cli._main import main
from gpunetio_benchmarks import cli
from gpunetio_benchmarks.eth.udp_traffic import Offered, Trial, highest_lossless
from gpunetio_benchmarks.harness import WrongResult
from gpunetio_benchmarks.mlx5 import posting
from gpunetio_benchmarks.moe.batch import Batch

# For each benchmark, a piece of its kernels' source and a faulty one to put in its place.
FAULTS = {
    "rate": ("at < src.size();", "at + bytes < src.size();"),
    "latency": ("bytes * i % src.size()", "0"),
    "bandwidth": ("src + bytes * threadIdx.x", "src"),
    "posting": ("q.put(dst + at, src + at, kMessageBytes)", "q.put(dst + at, src + at, 32)"),
    "proxy": ("q.put(dst + at,", "q.put(dst,"),
    "launch": ("*count.ptr<float>() += n", "*count.ptr<float>() = n"),
    "registers": ("k = 0;", "k = 1;"),
    "backlog": ("+= n", "= n"),
    "stream-put": ("out[i] = (*round + 1)", "out[i] = (*round + 2)"),
    "dma-gather": ("src + pages[i] * bytes", "src + i * bytes"),
    "dma-large": ("part, part)", "part, part - 8)"),
    "dma-latency": ("src + i * stride", "src"),
    "dma-files": ("pages[i] * bytes, bytes)", "pages[i] * bytes, bytes - 8)"),
    "pages": ("lists[count + i] * bytes", "lists[i] * bytes"),
    "p2p-rate": ("(i & last_place)", "(i & last_place / 2)"),
    "p2p-latency": ("q.put_signal(dst, src, bytes,", "q.put_signal(dst, src, bytes / 2,"),
    "eth-xdp": ("payload.slice(4)", "payload.slice(6)"),
    "eth-latency": ("udp_payload().be<uint32_t>(0))", "udp_payload().be<uint32_t>(4))"),
    "eth-udp": ("atomicAdd(total, sum)", "atomicAdd(total, sum + 1)"),
    "eth-pcap": ("atomicAdd(total, ", "atomicAdd(total, 1 + "),
    **dict.fromkeys(("eth-spead", "eth-blocks")),  # their kernels are the assembler's
    **dict.fromkeys(("recorder", "trace"), ("src + at, kMessageBytes)", "src + at, 32)")),
    "checker": ("at < src.size();", "at + bytes < src.size();"),
    "libfabric": ("index % slots * bytes", "0"),
    # Their kernels are compiled in other processes: see test_team_races.py.
    **dict.fromkeys(("team-barrier", "team-all-reduce", "team-cpu", "team-start")),
    **dict.fromkeys(("team-scale", "torch-all-reduce", "torch-training", "torch-training-cpu")),  # they have no kernel
    **dict.fromkeys(("team-experts", "experts-host", "experts-traffic")),  # nor have these
    **dict.fromkeys(("pages-host", "pages-memory", "libfabric-pages", "explain")),
}
IN_EVERY_RUN = {"rate", "posting", "stream-put", "dma-gather"}
NAMES = [one.name for one in cli.BENCHMARKS]
BASELINE_NEEDS_A_GPU = ("posting", "launch", "registers", "dma-", "pages-host")
WITH_NO_BASELINE = {one.name for one in cli.BENCHMARKS if one.baseline == "none"}


def mark_for(name):
    return pytest.mark.thorough if name.startswith(("torch-", "team-start", "recorder", "trace")) else pytest.mark.slow


def rows_of(capsys, name):
    status, printed = main(["bench", name, "--quick", "--json"]), capsys.readouterr()
    if status:
        raise gpunetio.Error(printed.err)
    report = json.loads(printed.out)
    rows = report["benchmarks"][0]["rows"]
    if all(row["case"] == "not run" for row in rows):
        pytest.skip(rows[0]["note"])
    return report["executor"], [row for row in rows if row["case"] != "not run"]


@pytest.mark.parametrize("name", [n if n in IN_EVERY_RUN else pytest.param(n, marks=mark_for(n)) for n in NAMES])
def test_it_gives_figures_beside_its_baseline(capsys, name):
    executor, rows = rows_of(capsys, name)
    assert any(row["value"] > 0 for row in rows)
    if name not in WITH_NO_BASELINE and (executor == "cuda" or not name.startswith(BASELINE_NEEDS_A_GPU)):
        assert any(row["baseline"] or "no baseline" in row["note"] for row in rows)


@pytest.mark.thorough
@pytest.mark.parametrize("name", [name for name in NAMES if FAULTS[name]])
def test_a_faulty_kernel_gives_no_figure(capsys, monkeypatch, name):
    compile_ = gpunetio.compile

    def with_the_fault(source, device, options=(), defines=None):
        if isinstance(source, Path):
            source, options = source.read_text(), [*options, f"-I{source.parent}"]
        return compile_(source.replace(*FAULTS[name]), device, options=options, defines=defines)

    monkeypatch.setattr(gpunetio, "compile", with_the_fault)
    with pytest.raises(gpunetio.Error, match=r"Wrong |never came back"):
        rows_of(capsys, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["eth-spead", "eth-blocks"])
def test_a_placement_that_goes_wrong_gives_no_figure(capsys, monkeypatch, name):
    spoilt = gpunetio.eth.placements.spead(8192).replace("return", "p.udp_payload().data()[99] ^= 1; return")
    monkeypatch.setattr(gpunetio.eth.placements, "spead", lambda _: spoilt)
    with pytest.raises(gpunetio.Error, match="Wrong "):
        rows_of(capsys, name)


@pytest.mark.slow
@pytest.mark.parametrize("spoilt", ["ids", "weights"])
def test_an_exchange_that_goes_wrong_gives_no_figure(capsys, monkeypatch, spoilt):
    make = Batch.__init__

    def make_wrongly(batch, *arguments):
        make(batch, *arguments)
        getattr(batch, spoilt)[0][0] += 1 if spoilt == "weights" else -1

    monkeypatch.setattr(Batch, "__init__", make_wrongly)
    with pytest.raises(gpunetio.Error, match="Wrong "):
        rows_of(capsys, "team-experts")


def reader(capacity, sender_limit, total=7):
    def attempt(load):
        sent = int(min(load.rate or sender_limit, sender_limit) * load.seconds)
        return Trial(Offered(sent, 7, 0), min(sent, int(capacity * load.seconds)), total, int(load.seconds * 1e9))

    return attempt


@pytest.mark.parametrize(("capacity", "sender_limit"), [(1e6, 9e6), (3e4, 9e6), (9e6, 1e6)])
def test_the_udp_search_finds_the_lower_limit_and_says_whose_it_is(capacity, sender_limit):
    best = highest_lossless(reader(capacity, sender_limit), 1472, quick=False)
    assert best.rate == pytest.approx(min(capacity, sender_limit), rel=0.02)
    assert best.sender_was_limit == (sender_limit < capacity)
    with pytest.raises(WrongResult):
        highest_lossless(reader(capacity, sender_limit, total=8), 1472, quick=False)


@pytest.mark.slow
def test_the_baseline_of_posting_builds_against_nvidias_headers(missing_tool):
    if (options := posting.nvidia_options()) is None:
        missing_tool('NVIDIA\'s headers are missing: pip install ".[baseline]"')
    from gpunetio._runtime.cuda.nvrtc import Nvrtc

    program = make_program(posting.HERE / "nvidia.cuh", (Path(gpunetio.get_include()),), {}, options)
    assert {form for case in (*posting.OWN, posting.LATENCY) for form in case.nvidias_forms()} <= set(
        read_signatures(Nvrtc("sm_90").build(quickly(program)))
    )
