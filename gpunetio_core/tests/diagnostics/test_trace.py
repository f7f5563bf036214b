"""gpunetio.trace."""

import collections
import contextlib
import json
import subprocess
import sys

import pytest

import gpunetio
from gpunetio.cli._main import main

from .support import KERNELS, kernels, line_of, local, looped, until


class Timeline:
    def __init__(self, path):
        document = json.loads(path.read_text())
        self.about, events = document["metadata"], document["traceEvents"]
        self.owners = {
            one["pid"]: one["args"]["name"].split(" (")[0] for one in events if one["name"] == "process_name"
        }
        self.rows = {one["tid"]: one["args"]["name"] for one in events if one["name"] == "thread_name"}
        self.slices = sorted((one for one in events if one["ph"] == "X"), key=lambda one: one["ts"])

    def named(self, name, owner=None, category=("post", "wait")):
        return [
            one
            for one in self.slices
            if one["name"] == name and one["cat"] in category and owner in (None, self.owners[one["pid"]])
        ]

    def arrows(self):
        posts = {one["bind_id"]: one for one in self.slices if one.get("flow_out")}
        return [(posts[one["bind_id"]], one) for one in self.slices if one.get("flow_in")]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


def finish(launches):
    for launch in list(launches):
        launch.wait()


@pytest.mark.parametrize("route", ["p2p", "own"])
def test_each_wait_has_an_arrow_from_the_signal_that_ended_it(path, route):
    with local(3, route) as teams:
        module, signals = kernels(teams[0].device), [team.signals() for team in teams]
        finish(module.ring(1, 1, (team, signals[team.rank], 2, True)) for team in teams)
        with gpunetio.trace(path):  # the first two rounds find their counters raised already
            finish(module.ring(1, 1, (team, signals[team.rank], 3, False)) for team in teams)
    timeline = Timeline(path)
    assert timeline.about["version"] == 1
    assert sorted(timeline.owners.values()) == ["rank 0", "rank 1", "rank 2"]
    assert [(one["args"]["wanted"], one["args"]["line"]) for one in timeline.named("wait_signal", "rank 1")] == [
        (wanted, line_of("ring")) for wanted in (2, 4, 6)
    ]
    assert {timeline.rows[one["tid"]] for one in timeline.named("signal")} == {"ring, block 0, thread 0"}
    assert len(timeline.arrows()) == 3
    for post, arrival in timeline.arrows():
        sender = timeline.owners[post["pid"]]
        assert post is timeline.named("signal", sender)[0]
        assert arrival["name"] == "signal 0 reached 6"
        assert timeline.owners[arrival["pid"]] == f"rank {(int(sender[-1]) + 1) % 3}"
        assert post["ts"] < arrival["ts"]
    launch = timeline.named("ring", "rank 0", "launch")[0]
    assert -2e3 < timeline.named("wait_signal", "rank 0")[0]["ts"] - launch["ts"] < 5e6  # one clock for both
    assert not path.with_name("trace.json.parts").exists()


def test_a_teams_calls_are_on_each_ranks_timeline_and_only_while_it_traces(path):
    with local(3) as teams:
        memory = [team.device.alloc(6, "float32") for team in teams]
        finish(team.all_reduce(memory[team.rank]) for team in teams)
        with gpunetio.trace(path):
            pairs = [team.subteam([0, 1]) for team in teams[:2]]
            finish(team.all_reduce(memory[team.rank]) for team in teams)
            finish(team.barrier() for team in teams)
            finish(pair.all_gather(memory[pair.rank]) for pair in pairs)
            finish([teams[0].send(memory[0], 2, tag=5), teams[2].recv(memory[2], 0, tag=5)])
        finish(team.barrier() for team in teams)
    timeline = Timeline(path)
    counts = collections.Counter(one["name"] for one in timeline.slices if one["cat"] == "wait")
    assert counts == {"all_reduce": 3, "barrier": 3, "all_gather": 2, "send": 1, "recv": 1}
    assert {(one["args"]["number"], one["args"]["bytes"]) for one in timeline.named("all_reduce")} == {(2, 24)}
    assert timeline.named("recv", "rank 2")[0]["args"] == {
        "on": "the team",
        "status": "ok",
        "rank": 0,
        "tag": 5,
        "bytes": 24,
    }


@pytest.mark.parametrize("backend", [None, "dma"])
def test_it_holds_every_post_of_what_opens_and_closes_within_it(path, backend):
    with gpunetio.trace(path), gpunetio.open("rdma", also=["dma"]) as device:
        queue, src, dst, signals = (
            looped(device, 1024, backend=backend),
            device.alloc(8192),
            device.alloc(8192),
            device.signals(),
        )
        arguments = queue, device.attach(dst.descriptor), src, device.attach(signals.descriptor)
        kernels(device).post_every_way(2, 40, arguments).wait()
        kernels(device).post_exclusively(1, 1, (*arguments, 77)).wait()
        added = signals.read()[0]
    posts = [one["args"] for one in Timeline(path).slices if one["cat"] == "post"]
    totals = [sum(post.get(name, 0) for post in posts) for name in ("posts", "bytes", "add")]
    assert totals == [queue.stats().posts, queue.stats().bytes, added]


def test_a_full_trace_says_how_much_it_dropped(path):
    with gpunetio.open("rdma") as device:
        queue, memory, module = looped(device), device.alloc(8), kernels(device)
        with pytest.warns(RuntimeWarning, match="lacks 901 events"), gpunetio.trace(path, memory=16 * 100 * 48):
            module.put_and_flush(1, 1, (queue, device.attach(memory.descriptor), memory, 8, 1000)).wait()
    timeline = Timeline(path)
    assert (len(timeline.named("put")), timeline.about["dropped"]) == (100, 901)
    assert timeline.named("901 events were dropped", category="dropped")


def test_it_ends_beside_a_waiting_kernel_and_after_an_error(path):
    with gpunetio.open("rdma") as device:
        queue, signals, module = looped(device), device.signals(), kernels(device)
        device.preload()
        with contextlib.suppress(KeyError), gpunetio.trace(path):
            launch = module.await_signal(1, 32, (queue, signals, 0, 1), device.stream())
            until(device.waits)
            raise KeyError
        queue.signal(device.attach(signals.descriptor)).wait()
        launch.wait()
    assert Timeline(path).named("await_signal", category="launch")


def test_a_kernels_name_stays_text(path):
    with gpunetio.open("rdma") as device, gpunetio.trace(path):
        name = "nothing<'a'>"
        gpunetio.compile("template <char> __global__ void nothing() {}", device, name_expressions=[name])[name](
            1, 1
        ).wait()
    assert Timeline(path).named(name, category="launch")


def test_bad_use_is_refused_before_the_block_runs(path, tmp_path):
    for bad, error in ((tmp_path, "is a folder"), (tmp_path / "absent" / "trace.json", "No such file")):
        with pytest.raises(gpunetio.FileError, match=error), gpunetio.trace(bad):
            pytest.fail("it ran")
    with pytest.raises(gpunetio.UsageError, match="memory is"), gpunetio.trace(path, memory=1):
        pytest.fail("it ran")
    with gpunetio.trace(path), pytest.raises(gpunetio.UsageError, match="tracing already"), gpunetio.trace(path):
        pytest.fail("it ran")
    assert [one.name for one in tmp_path.iterdir()] == ["trace.json"]


RANK = """
import pathlib, sys
from torch.distributed import FileStore
import gpunetio

store, path, source, rank = *sys.argv[1:4], int(sys.argv[4])
with gpunetio.open("rdma") as device, gpunetio.Team(device, FileStore(store, 3), rank=rank, size=3, timeout=99) as team:
    module, signals = gpunetio.compile(pathlib.Path(source), device), team.signals()
    team.barrier().wait()
    with gpunetio.trace(path):
        module.ring(1, 1, (team, signals, 4, True)).wait()
    team.barrier().wait()
"""


@pytest.mark.slow
def test_processes_share_one_timeline_and_a_new_run_replaces_it(path, tmp_path, capsys):
    for run in range(2):
        commands = (
            [sys.executable, "-c", RANK, tmp_path / f"store{run}", path, KERNELS, str(rank)] for rank in range(3)
        )
        assert [process.wait(250) for process in list(map(subprocess.Popen, commands))] == [0] * 3
        timeline = Timeline(path)
        assert list(timeline.owners.values()) == ["rank 0", "rank 1", "rank 2"]
        assert len(timeline.arrows()) == 12
    first, *others = path.with_name("trace.json.parts").glob("*.npz")
    assert len(others) == 2
    first.write_bytes(first.read_bytes()[:300])
    with pytest.warns(RuntimeWarning, match=f"{first.name} is cut off"):
        assert main(["merge-trace", str(path)]) == 0
    assert len(Timeline(path).owners) == 2
    assert main(["merge-trace", str(tmp_path / "other.json")]) == 2


@pytest.mark.gpu
def test_a_graph_from_before_it_is_traced(path):
    with gpunetio.open("rdma", executor="cuda") as device:
        queue, memory, module = looped(device), device.alloc(8), kernels(device)
        far, stream = device.attach(memory.descriptor), device.xp.cuda.Stream(non_blocking=True)
        stream.begin_capture()
        module.put_and_flush(1, 1, (queue, far, memory, 8, 3), stream)
        graph = stream.end_capture()
        with gpunetio.trace(path):
            graph.launch(stream)
            stream.synchronize()
    timeline = Timeline(path)
    assert [timeline.rows[one["tid"]] for one in timeline.named("put")] == ["put_and_flush, block 0, thread 0"] * 3


def test_a_device_with_no_recorder_is_left_out_with_a_warning(path):
    warned = pytest.warns(RuntimeWarning, match="recorder=False")
    with gpunetio.open("rdma", recorder=False), warned, gpunetio.trace(path):
        pass
    assert Timeline(path).owners == {}
