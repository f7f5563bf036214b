"""Devices with several NICs, and teams that stripe over them, on the ConnectX double."""

import collections
import contextlib
import functools
import os
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pytest

import gpunetio
from gpunetio._native import lib
from gpunetio.team._bootstrap import LocalStore

from .cards import gpu
from .double import Port
from .double.lab import state_files, write_files
from .machines import GPU_SLOT, OTHER_ROOT_PORT, below_switch, firmware_tool, ordering_row
from .processes import eventually

WRITE, FETCH_ADD = 0x08, 0x12
MIB = 1 << 20
TWO = ["mlx5_0", "mlx5_1"]
UNEVEN = [TWO, ["mlx5_2", "mlx5_3"], ["mlx5_4"]]


def cards(lab, count, down=(), **knobs):
    """Card n has the LID n + 1. The last is further from the GPU than the others."""
    slots = {f"mlx5_{n}": (below_switch(n) if n < count - 1 else OTHER_ROOT_PORT, 0) for n in range(count)}
    devices = {name: [Port(state="down" if name in down else "active")] for name in slots}
    lab.machine(devices, slots=slots, **knobs)


def entries(lab, opcode):
    """Those that the cards have executed, each with the card that it went to."""
    ends = {line["qpn"]: f"mlx5_{line['dlid'] - 1}" for line in lab.double.log("modify_qp") if "dlid" in line}
    return [(ends[line["qpn"]], line) for line in lab.double.log("entry") if line["opcode"] == opcode]


def written_to(lab):
    totals = collections.Counter()
    for card, line in entries(lab, WRITE):
        totals[card] += line["length"]
    return totals


def set_state(card, state):
    write_files(Path(os.environ["SYSFS_PATH"], f"class/infiniband/{card}/ports/1"), state_files(state))
    time.sleep(0.2)  # the double looks every 50 ms


def nics(dev):
    return dev.info.nics


def opened_nics(keywords):
    with warnings.catch_warnings(action="ignore"), gpunetio.open("rdma", executor="cpu", **keywords) as dev:
        return dev.info.nics


def test_auto_takes_one_nic_and_several_takes_this_gpus_share(lab):
    cards(lab, 5, having=[gpu])
    assert lab.open(nics).result == ("mlx5_0:1",)
    assert lab.open(nics, nic="several").result == ("mlx5_0:1", "mlx5_1:1")
    for slot in (GPU_SLOT, below_switch(12)):
        lab.sysfs.gpu(slot)
    assert lab.open(nics, nic="several").result == ("mlx5_1:1", "mlx5_3:1")
    for port in (13, 14):
        lab.sysfs.gpu(below_switch(port))
    opened = lab.open(nics, nic="several")
    assert (opened.result, opened.warnings) == (("mlx5_3:1",), "")


def test_a_nic_that_is_down_is_a_warning_for_several_and_an_error_if_named(lab):
    cards(lab, 3, down=["mlx5_1"], having=[gpu])
    opened = lab.open(nics, nic="several")
    assert opened.result == ("mlx5_0:1",)
    assert "Using only mlx5_0:1" in opened.warnings
    assert "mlx5_1:1: The port is down. Check its cable" in opened.warnings
    for named in (TWO, TWO[::-1], ["mlx5_0", "mlx5_2", "mlx5_1"]):
        with pytest.raises(gpunetio.Unavailable, match=r"mlx5_1:1: The port is down\. Check its cable"):
            lab.open(nic=named)


def test_a_variable_names_a_list_in_its_own_order(lab):
    cards(lab, 3)
    assert lab.call(opened_nics, {}, GPUNETIO_RDMA__NIC="mlx5_2:1, mlx5_0") == ("mlx5_2:1", "mlx5_0:1")
    assert lab.open(nic=TWO).reasons["verbs_open/mlx5 on mlx5_1:1"] == ""


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"nic": []}, gpunetio.ConfigError, "cannot be empty"),
        ({"nic": ["mlx5_0", "mlx5_0"]}, gpunetio.ConfigError, "another NIC's"),
        ({"nic": ["mlx5_0", "Several"]}, gpunetio.ConfigError, "'several' stands alone"),
        ({"nic": [*TWO, "mlx5_2"], "also": "dma"}, gpunetio.ConfigError, "names too many.*p2p=False"),
        ({"nic": ["mlx5_0", "mlx5_0:1"]}, gpunetio.Unavailable, "has it already"),
        ({"nic": ["mlx5_0", "mlx5_9"]}, gpunetio.Unavailable, "(?s)'mlx5_9' cannot be opened.*gpunetio info"),
    ],
)
def test_a_bad_list_is_refused_with_its_cause(lab, keywords, error, words):
    cards(lab, 3)
    with pytest.raises(error, match=words):
        lab.call(opened_nics, keywords)


def test_doctor_judges_each_nic_of_a_list(lab, tmp_path):
    cards(lab, 3)
    relaxed, strict = (ordering_row(value, value) for value in ("force_relax(1)", "per_mkey(0)"))
    path = firmware_tool(tmp_path, f'if [ "$2" = 0000:41:00.0 ]; then {relaxed}; else {strict}; fi')
    status, findings = lab.doctor(GPUNETIO_RDMA__NIC=",".join(TWO), PATH=path)
    assert (status, [one.level for one in findings if one.check == "write ordering"]) == (1, ["ok", "failure"])
    assert "on mlx5_0:1 and mlx5_1:1" in findings[-1].detail


def put_through_each():
    with (
        gpunetio.open("rdma", executor="cpu", nic=TWO) as near,
        gpunetio.open("rdma", executor="cpu", nic=["mlx5_2", "mlx5_3"]) as far,
    ):
        source, target, signals = near.alloc((2, 5000)), far.alloc((2, 5000)), far.signals(3)
        source.write(data := os.urandom(source.nbytes))
        counters = near.attach(signals.descriptor)
        for nic in (0, 1):
            ours, theirs = near.queue(16, nic=nic), far.queue(16, nic=nic)
            with pytest.raises(gpunetio.WireError, match="another nic="):
                ours.connect(far.queue(16, nic=1 - nic).address)
            ours.connect(theirs.address)
            theirs.connect(ours.address)
            row = near.attach(target[nic : nic + 1].descriptor)
            ours.put_signal(row, source[nic : nic + 1], counters, index=2, add=10**nic).wait()
        with pytest.raises(gpunetio.UsageError, match="only 0 to 1"):
            near.queue(nic=2)
        assert (len(counters), signals.wait(2, 11), signals.read().tolist()) == (3, 11, [0, 0, 11])
        assert target.read().tobytes() == data
        return signals._registration.memory.read().view("uint64").tolist()


def test_a_buffer_serves_queues_on_each_nic_and_no_two_nics_add_to_one_word(lab):
    cards(lab, 4, trace=True)
    assert lab.call(put_through_each) == [0, 0, 1, 0, 0, 10]
    assert written_to(lab) == {"mlx5_2": 5000, "mlx5_3": 5000}


class Ranks:
    """Each is on a host of its own, with cards of its own."""

    def __init__(self, stack, named, queues=1, **config):
        self._keywords = {"executor": "cpu", "also": "dma", "timeout": 60, "backends": {"verbs_open": config}}
        self._options = {"size": len(named), "p2p": False, "queues": queues, "depth": 64}
        self._stack, self._store, self.streams = stack, LocalStore(), {}
        self._pool = stack.enter_context(ThreadPoolExecutor(len(named)))
        self.teams = list(self._pool.map(self.join, range(len(named)), named))

    def join(self, rank, nic):
        dev = self._stack.enter_context(gpunetio.open("rdma", nic=nic, **self._keywords))
        team = gpunetio.Team(dev, self._store, rank=rank, **self._options)
        self.streams[team] = dev.stream()
        return team

    def together(self, call):
        return list(self._pool.map(call, self.teams))

    def start(self, call):
        return [call(team, self.streams[team]) for team in self.teams]

    def start_sum(self, count=MIB // 4):
        """Gives the launches, and a function that checks the bits."""
        draws = [numpy.random.default_rng(team.rank).normal(size=count).astype("float32") for team in self.teams]
        arrays = {team: draw.copy() for team, draw in zip(self.teams, draws, strict=True)}
        launches = self.start(lambda team, stream: team.all_reduce(arrays[team], "sum", stream))
        expected = functools.reduce(numpy.add, draws).tobytes()
        return launches, lambda: all(array.tobytes() == expected for array in arrays.values())

    def start_send(self, to, nbytes):
        sent, got = numpy.frombuffer(os.urandom(nbytes), "uint8").copy(), numpy.zeros(nbytes, "uint8")
        sender, receiver = self.teams[0], self.teams[to]
        launches = [sender.send(sent, to, self.streams[sender]), receiver.recv(got, 0, self.streams[receiver])]
        return launches, lambda: numpy.array_equal(sent, got)


def succeeds(launches, is_right=lambda: True):
    for launch in launches:
        launch.wait()
    return is_right()


def with_ranks(work, named, keywords):
    with contextlib.ExitStack() as stack:
        return work(Ranks(stack, named, **keywords))


def run(lab, work, named=UNEVEN, **keywords):
    cards(lab, 6, trace=True)
    return lab.call(with_ranks, work, named, keywords)


def one_sum(ranks):
    assert succeeds(*ranks.start_sum())


def sends(ranks):
    for to, nbytes in [(1, 100), (1, 32 << 10), (1, MIB + 77), (2, MIB), (1, 0)]:
        assert succeeds(*ranks.start_send(to, nbytes))


@pytest.mark.parametrize("named", [UNEVEN, [[*TWO], ["mlx5_2"]]], ids=["2, 2 and 1 NICs", "2 and 1"])
def test_a_sum_keeps_rank_order_and_takes_the_nics_that_both_ends_have(lab, named):
    run(lab, one_sum, named)
    written = written_to(lab)
    if named is UNEVEN:  # a rank gets two thirds of the tensor from each other
        assert 0.9 < written["mlx5_1"] / (MIB / 3) < 1.1
        assert 0.9 < written["mlx5_3"] / (MIB / 3) < 1.1
    else:
        assert written == {"mlx5_0": MIB, "mlx5_2": MIB}


def test_a_long_send_is_striped(lab):
    run(lab, sends)
    written, striped = written_to(lab), MIB + (32 << 10)
    assert (written["mlx5_2"] + written["mlx5_3"], written["mlx5_4"]) == (striped + 177, MIB)
    assert 0.49 < written["mlx5_3"] / striped < 0.51


def other_collectives(ranks):
    rows, size = 40_000, len(ranks.teams)
    parts = numpy.random.default_rng(0).integers(0, 1 << 30, (size, size, rows), "int32")
    out = numpy.zeros_like(parts)
    succeeds(ranks.start(lambda team, on: team.all_to_all(out[team.rank], parts[team.rank], stream=on)))
    assert numpy.array_equal(out, parts.transpose(1, 0, 2))
    succeeds(ranks.start(lambda team, on: team.all_gather(parts[team.rank, 0], on, out=out[team.rank])))
    assert (out == parts[:, 0]).all()
    out, counts = numpy.zeros_like(parts), [rows] * size
    flat_out, flat = out.reshape(size, -1), parts.reshape(size, -1)
    succeeds(ranks.start(lambda team, on: team.all_to_all(flat_out[team.rank], flat[team.rank], counts, counts, on)))
    assert numpy.array_equal(out, parts.transpose(1, 0, 2))
    succeeds(ranks.start(lambda team, on: team.broadcast(out[team.rank], 1, on)))
    assert (out == parts[:, 1]).all()
    for launch in ranks.start(lambda team, on: team.all_reduce(flat[team.rank, : rows * (team.rank + 1)], "sum", on)):
        with pytest.raises(gpunetio.TeamError, match=r"differ|match"):
            launch.wait()
    one_sum(ranks)
    # That failure also came through the second NIC, ahead of the next call's puts there.
    words = ranks.teams[0]._workspace.staging.words.read().view("uint64").reshape(size, -1)[1].tolist()
    failed, copy = lib.GPUNETIO_TEAM_WORD_FAILED, lib.GPUNETIO_TEAM_WORD_NICS + lib.GPUNETIO_TEAM_NIC_FAILED
    assert words[copy : copy + 2] == words[failed : failed + 2] != [0, 0]


@pytest.mark.parametrize("driver", ["mlx5", pytest.param("proxy", marks=pytest.mark.thorough)])
def test_every_collective_works_and_a_mismatch_spoils_no_later_call(lab, driver):
    run(lab, other_collectives, driver=driver)


def with_a_slow_nic(ranks):
    for start in (ranks.start_sum, lambda: ranks.start_send(1, 200_000)):
        set_state("mlx5_3", "down")
        launches, is_right = start()
        time.sleep(0.2)
        assert not any(launch.done() for launch in launches)
        set_state("mlx5_3", "active")
        assert succeeds(launches, is_right)


def test_nothing_ends_before_the_second_nics_bytes_have_come(lab):
    run(lab, with_a_slow_nic, ack_timeout=17)


def put_and_meet(ranks):
    inboxes = ranks.together(lambda team: team.alloc(1000))
    counters = ranks.together(lambda team: team.signals(2))
    team, source = ranks.teams[0], ranks.teams[0].device.alloc(1000)
    source.write(7)
    for to in (1, 2):
        for index in (0, 3):
            team.queue(to, index).put_signal(inboxes[0].on(to), source, counters[0].on(to), index=1).wait()
    for _ in range(2):
        succeeds(ranks.start(lambda team, stream: team.barrier(stream)))
    assert [one.read().tolist() for one in counters] == [[0, 0], [0, 2], [0, 2]]
    assert [one.read()[-1] for one in inboxes] == [0, 7, 7]


def test_a_barrier_follows_puts_on_the_second_nic_with_one_add_there(lab):
    run(lab, put_and_meet, queues=4)
    assert written_to(lab) == {"mlx5_2": 1000, "mlx5_3": 1000, "mlx5_4": 2000}
    adds = collections.Counter(card for card, _ in entries(lab, FETCH_ADD))
    assert (adds["mlx5_3"], adds["mlx5_1"]) == (2, 0)  # the put's signal, and the first barrier's


def sum_and_send_in_own_memory(executor):
    with contextlib.ExitStack() as stack:
        teams = list(
            map(stack.enter_context, gpunetio.Team.local(2, p2p=False, also="dma", nic=TWO, executor=executor))
        )
        draws = numpy.random.default_rng(0).normal(size=(2, MIB // 4)).astype("float32")
        buffers = [team.device.alloc(MIB // 4, "float32") for team in teams]
        for buffer, draw in zip(buffers, draws, strict=True):
            buffer.write(draw)
        succeeds([team.all_reduce(buffer) for team, buffer in zip(teams, buffers, strict=True)])
        assert all(numpy.array_equal(buffer.read(), draws[0] + draws[1]) for buffer in buffers)
        buffers[0].write(draws[0])
        succeeds([teams[0].send(buffers[0], 1), teams[1].recv(buffers[1], 0)])
        succeeds([team.barrier() for team in teams])
        assert numpy.array_equal(buffers[1].read(), draws[0])


@pytest.mark.parametrize(
    "executor", [pytest.param("cpu", marks=pytest.mark.thorough), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_both_executors_kernels_share_the_bytes_evenly(lab, executor):
    cards(lab, 2, trace=True)
    lab.call(sum_and_send_in_own_memory, executor)
    written = written_to(lab)
    assert written.total() == 3 * MIB
    assert 0.49 < written["mlx5_1"] / written.total() < 0.51


def lose_a_nic(ranks):
    one_sum(ranks)
    set_state("mlx5_3", "down")
    launches, _ = ranks.start_sum()
    for launch in launches:
        with pytest.raises(gpunetio.TeamError):
            launch.wait()
    assert 1 in ranks.teams[0].dead
    ranks.teams.pop(1).device.abort()
    assert ranks.together(lambda team: team.shrink()) == [[0, 2]] * 2
    one_sum(ranks)


def test_a_nic_that_dies_fails_the_call_on_every_rank_and_the_others_go_on(lab):
    run(lab, lose_a_nic, [*UNEVEN[:2], ["mlx5_4", "mlx5_5"]], ack_timeout=12)


def restart_with_fewer_nics(ranks):
    one_sum(ranks)
    ranks.teams[1].device.close()
    ranks.teams = ranks.together(lambda team: ranks.join(1, "mlx5_2") if team.rank == 1 else team.rejoin(1) or team)
    one_sum(ranks)
    assert succeeds(*ranks.start_send(1, 200_000))


@pytest.mark.thorough
def test_a_rank_may_rejoin_with_fewer_nics(lab):
    run(lab, restart_with_fewer_nics, ack_timeout=12)


def close_a_subteam(ranks):
    first, second = ranks.together(lambda team: team.subteam([0, 1]))
    set_state("mlx5_3", "down")
    second.close()
    eventually(lambda: 1 in first.dead)
    first.close()
    (kept,) = ranks.teams[0]._retired
    set_state("mlx5_3", "active")
    eventually(lambda: not kept.may_get_posts())
    one_sum(ranks)


def test_a_closed_subteams_memory_stays_until_no_nic_can_bring_a_post_for_it(lab):
    run(lab, close_a_subteam, UNEVEN[:2], ack_timeout=17)
