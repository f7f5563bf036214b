"""The team suite runs on p2p and between two hosts, and a rank does only what a test of the suite could ask."""

import importlib.util
import json
import os
import subprocess

import pytest
from conformance.tests.two_hosts import COMMAND, CROSSING, agreed_report, covered, run_both

from gpunetio_conformance.hosts import operations as ops
from gpunetio_conformance.hosts.agent import Agent
from gpunetio_conformance.ranks import orders
from gpunetio_conformance.ranks.store import Access, Folder, Store

WHOLE_SUITE = os.environ.get("WHOLE_SUITE") == "1"
TEAM = [*COMMAND, "--family", "team"]


@pytest.fixture(autouse=True)
def soft_driver(monkeypatch):
    monkeypatch.setenv("GPUNETIO_EXECUTOR", "cpu")
    monkeypatch.setenv("GPUNETIO_BACKENDS__VERBS_OPEN__DRIVER", "soft")


def suite(folder, *arguments):
    return subprocess.run([*TEAM, *arguments], cwd=folder, capture_output=True, text=True, timeout=850)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_it_passes_where_p2p_joins_every_rank(tmp_path):
    done = suite(tmp_path, "--backend", "dma", "--report", "out.json", *([] if WHOLE_SUITE else ["-k", "p2p"]))
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((tmp_path / "out.json").read_text())
    assert (report["version"], report["family"], report["ends"]["near"]["driver"]) == (1, "team", "p2p")
    assert list(report["outcomes"]["guarantees"].values()) == ["passed"] * 8


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_connector_chooses_the_family_and_both_hosts_have_ranks(tmp_path):
    choice = [] if WHOLE_SUITE else ["-k", "(each_rank_may_be and groups) or (a_death and network-stop)"]
    report = agreed_report(*run_both(COMMAND, [*TEAM, *choice], tmp_path, seconds=1700))
    assert report["family"] == "team"
    for direction in CROSSING:
        assert covered(report, direction) >= ({*range(1, 9)} if WHOLE_SUITE else {1, 4, 7})


@pytest.mark.thorough
def test_a_soak_passes(tmp_path):
    done = suite(tmp_path, "--soak", "1", "--seed", "3")
    assert (done.returncode, "operations=" in done.stdout) == (0, True), done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("option", "words"), [("--source", "Add --family eth"), ("--peer-backend", "two hosts")])
def test_bad_usage_is_one_line_and_exits_2(tmp_path, option, words):
    done = suite(tmp_path, option, "x")
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1), done.stderr
    assert words in done.stderr


@pytest.fixture
def ask():
    """Of an agent that has a team of one rank."""
    agent = Agent("verbs_open")

    def ask(operation, data=b""):
        return ops.Reply.model_validate_json(
            ops.unpack(agent.answer(ops.pack(ops.Request(request=operation), data)))[0]
        )

    plan = orders.Plan(size=1, groups=[], sum_order="rank", timeout=20, here=[0], apart=[])
    assert not ask(ops.NewRanks(plan=plan)).error
    assert "a second team" in ask(ops.NewRanks(plan=plan)).error.message
    yield ask
    ask(ops.Clear())


@pytest.mark.slow
def test_an_agent_runs_no_kernel_that_would_leave_its_tensors_and_signals_no_other_process(ask):
    def error_of(order, data=b""):
        ask(ops.Start(rank=0, order=order), data)
        return ask(ops.Collect(rank=0, seconds=200)).answer.error

    def make(tensor, count):
        return orders.Make(team=0, tensor=tensor, memory="buffer", dtype="float32", shape=[count], rows=(0, count))

    for order in (orders.Join(), orders.Compile()):
        assert not error_of(order)
    assert "another size" in error_of(make(0, 8), bytes(4)).message
    assert [error_of(make(tensor, count), bytes(4 * count)) for tensor, count in enumerate((8, 4))] == [None, None]
    for name in ("all_reduce", "reduce_scatter", "all_gather", "all_to_all"):
        assert "do not fit" in error_of(orders.Call(team=0, name=name, form="pointers", x=0, out=1)).message
    assert "no process of its own" in ask(ops.Strike(rank=0, blow="kill")).error.message


def test_a_store_s_key_is_never_a_path(tmp_path):
    (inner := tmp_path / "store").mkdir()
    store = Store(Folder(inner).access)
    store.set("../outside", b"\xff\0")
    assert (store.get("../outside"), list(tmp_path.iterdir())) == (b"\xff\0", [inner])
    with pytest.raises(orders.Refused):
        Folder(inner).access(Access(verb="add", keys=[], values=[]))


@pytest.mark.slow
def test_the_store_answers_as_pytorch_s_does(tmp_path, missing_tool):
    if not importlib.util.find_spec("torch"):
        missing_tool("pip install torch")
    from torch.distributed import HashStore

    calls = [("compare_set", "a", "x", "y"), ("check", ["a"]), ("compare_set", "a", "", "y"), ("append", "a", "z")]
    calls += [("compare_set", "a", "y", "w"), ("add", "n", 2), ("add", "n", 3), ("multi_get", ["n", "a"])]
    calls += [("delete_key", "a"), ("delete_key", "a"), ("check", ["n", "a"])]
    ours, theirs = Store(Folder(tmp_path).access), HashStore()
    for name, *arguments in calls:
        assert getattr(ours, name)(*arguments) == getattr(theirs, name)(*arguments), name
