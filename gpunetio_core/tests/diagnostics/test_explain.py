"""Dumps of ranks in one process, and what gpunetio explain makes of them."""

import contextlib
import json
import random
import shutil
import time

import pytest

import gpunetio
from gpunetio.cli._main import main

from .support import explained, kernels, line_of, local, looped, until, wait_quietly


@contextlib.contextmanager
def job(folder, size=4, route="p2p", timeout=1.5):
    with contextlib.suppress(gpunetio.QueueError), local(size, route, dump_dir=folder, timeout=timeout) as teams:
        yield teams, [team.device.alloc(4, "float32") for team in teams]


def dumps(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]


@pytest.fixture(scope="module")
def one_short(tmp_path_factory):
    """Rank 2 makes one all-reduce too few."""
    with job(folder := tmp_path_factory.mktemp("dumps")) as (teams, memory):
        module = kernels(teams[0].device)
        wait_quietly(
            module.sum_then_meet(1, 32, (team, memory[team.rank], 70 - (team.rank == 2), False)) for team in teams
        )
    return folder


def test_the_rank_that_is_one_call_short_is_the_cause(one_short, capsys):
    findings, text = explained(capsys, one_short)
    assert findings == [("skipped", [2]), ("waited", [0, 1, 3])]
    assert (
        f"rank 2 never entered collective 70 of the team (all_reduce of 16 bytes), at kernels.cu:{line_of('sum')}"
        in text
    )
    assert [len(dump["teams"][0]["collectives"]) for dump in dumps(one_short)] == [64] * 4


@pytest.mark.parametrize("size", [2, 4])
def test_a_skipped_call_is_told_from_those_around_it(tmp_path, capsys, size):
    with job(tmp_path, size) as (teams, memory):
        module, launches = kernels(teams[0].device), []
        wait_quietly(module.sum_then_meet(1, 32, (team, memory[team.rank], 1, True)) for team in teams)
        for team in teams:
            launches += [team.broadcast(memory[team.rank], 0)] if team.rank != 1 else []
        launches.append(teams[1].all_reduce(memory[1], "max"))
        wait_quietly(launches)
        wait_quietly(team.all_reduce(memory[team.rank], "max") for team in teams if team.rank != 1)
    findings, text = explained(capsys, tmp_path)
    assert findings[0] == ("skipped", [1])
    assert "rank 1 skipped collective 2 of the team (broadcast of 16 bytes, from rank 0)" in text
    assert {kind for kind, _ in findings[1:]} == {"waited"}


def test_another_shape_is_named(tmp_path, capsys):
    with job(tmp_path, 3) as (teams, _):
        wait_quietly(team.all_reduce(team.device.alloc((2, 3) if team.rank else (3, 2), "int32")) for team in teams)
    findings, text = explained(capsys, tmp_path)
    assert findings == [("differs", [0]), ("waited", [1, 2])]
    assert "another shape" in text


def test_a_rank_that_goes_past_a_barrier_is_the_cause_of_the_circle(tmp_path, capsys):
    with job(tmp_path) as (teams, memory):
        wait_quietly(team.all_reduce(memory[1]) if team.rank == 1 else team.barrier() for team in teams)
    findings, text = explained(capsys, tmp_path)
    assert findings == [("skipped", [1]), ("waited", [0, 2, 3])]
    assert "rank 1 skipped barrier 1 of the team" in text


@pytest.mark.parametrize("route", ["p2p", "own"])
def test_a_chain_of_signals_leads_to_the_rank_that_sent_none(tmp_path, capsys, route):
    with job(tmp_path, route=route) as (teams, _):
        module, signals = kernels(teams[0].device), [team.signals() for team in teams]
        wait_quietly(module.ring(1, 2, (teams[rank], signals[rank], 1, False)) for rank in (0, 2, 3))
    findings, text = explained(capsys, tmp_path)
    assert findings[0] == ("skipped", [1])
    assert "rank 1 did not send the signal that ends the wait for signal 0 to reach 2" in text
    assert {kind for kind, _ in findings[1:]} == {"waited"}


def test_a_rank_whose_wait_ended_just_in_time_is_no_cause(tmp_path, capsys):
    """Rank 1 sends nothing. Rank 2 times out and signals anyway, in time for ranks 3 and 4 and too late for rank 0."""
    with job(tmp_path, 5, timeout=3) as (teams, _):
        relay, signals = kernels(teams[0].device).pass_on_anyway, [team.signals() for team in teams]
        launches = []
        for rank, pause in ((0, 0.4), (2, 0.4), (3, 0), (4, 0)):
            launches.append(relay(1, 1, (teams[rank], signals[rank], (rank - 1) % 5, (rank + 1) % 5 if rank else -1)))
            time.sleep(pause)
        wait_quietly(launches)
    findings, _ = explained(capsys, tmp_path)
    assert findings[0] == ("skipped", [1])
    assert {kind for kind, _ in findings[1:]} == {"waited"}


def test_a_rank_that_ended_anothers_wait_just_in_time_is_the_cause(tmp_path, capsys):
    with job(tmp_path, 3, timeout=3) as (teams, _):
        relay, signals = kernels(teams[0].device).pass_on_anyway, [team.signals() for team in teams]
        last = relay(1, 1, (teams[2], signals[2], 1, -1))
        time.sleep(0.7)
        middle = relay(1, 1, (teams[1], signals[1], 0, 2))
        wait_quietly([last])
        wait_quietly([relay(1, 1, (teams[0], signals[0], -1, 1)), middle])
    findings, _ = explained(capsys, tmp_path)
    assert findings[0] == ("skipped", [0])
    assert {kind for kind, _ in findings[1:]} == {"waited"}


def test_a_long_wait_is_no_excuse_for_skipping_a_later_signal(tmp_path, capsys):
    with job(tmp_path, 3, timeout=5) as (teams, _):
        relay, signals = kernels(teams[0].device).pass_on_anyway, [team.signals() for team in teams]
        first = relay(1, 1, (teams[1], signals[1], 0, -1))
        until(lambda: [wait for wait in teams[1].device.waits() if wait.seconds > 3.1])
        relay(1, 1, (teams[0], signals[0], -1, 1)).wait()
        first.wait()
        wait_quietly([relay(1, 1, (teams[2], signals[2], 1, -1))])
    assert explained(capsys, tmp_path)[0] == [("skipped", [1]), ("waited", [2])]


def test_stuck_ranks_write_before_any_deadline_and_keep_that_through_an_abort(tmp_path, capsys):
    with job(tmp_path, 3, timeout=600) as (teams, _):
        module, signals = kernels(teams[0].device), [team.signals() for team in teams]
        launches = [module.ring(1, 2, (team, signals[team.rank], 1, False)) for team in teams]
        until(lambda: [len(dump["waits"]) for dump in dumps(tmp_path)] == [1] * 3)
        assert {dump["reason"] for dump in dumps(tmp_path)} == {"standstill"}
        assert explained(capsys, tmp_path)[0] == [("circle", [0, 1, 2])]
        for team in teams:
            team.device.abort()
        wait_quietly(launches)
    assert explained(capsys, tmp_path)[0] == [("circle", [0, 1, 2])]


def test_a_rank_that_fails_by_itself_is_the_cause(tmp_path, capsys):
    with job(tmp_path, 3) as (teams, _):
        shared, module = [team.alloc(8) for team in teams], kernels(teams[0].device)
        wait_quietly([module.put_and_flush(1, 1, (teams[1].queue(1), shared[1].on(1), shared[1], 9, 1))])
        wait_quietly(team.barrier() for team in teams[::2])
    findings, text = explained(capsys, tmp_path)
    assert findings == [("failed", [1]), ("waited", [0, 2])]
    assert "out of range" in text


def test_a_pair_with_no_team_is_followed_by_its_queues(tmp_path, capsys):
    with gpunetio.open("rdma", dump_dir=tmp_path, timeout=0.5) as near, gpunetio.open("rdma", dump_dir=tmp_path) as far:
        ends = near.queue(), far.queue()
        for own, other in (ends, ends[::-1]):
            own.connect(other.address)
        wait_quietly([kernels(near).await_signal(1, 1, (ends[0], near.signals(), 0, 1))])
        assert [dump["reason"] for dump in dumps(tmp_path) if dump["failures"]] == ["failure"]
        name = json.loads(far.dump().read_text())["device"][:8]
    assert f"Cause: device {name} did not send the signal" in explained(capsys, tmp_path)[1]


@pytest.mark.parametrize("slow", [2, None])
def test_a_slow_rank_is_found_and_a_sound_job_has_none(tmp_path, capsys, slow):
    with job(tmp_path, timeout=60) as (teams, memory):
        for step in range(4):
            last = step if slow is None else slow
            launches = [team.all_reduce(memory[team.rank]) for team in teams if team.rank != last]
            time.sleep(0.3)
            wait_quietly([*launches, teams[last].all_reduce(memory[last])])
    assert explained(capsys, tmp_path)[0] == ([] if slow is None else [("slow", [slow])])


def test_a_loss_that_the_team_got_over_is_no_cause(tmp_path, capsys):
    with job(tmp_path) as (teams, _):
        teams[3].close()
        wait_quietly(team.barrier() for team in teams[:3])
        for team in teams[:3]:
            team.shrink()
        wait_quietly(team.barrier() for team in teams[:2])
    assert explained(capsys, tmp_path)[0] == [("skipped", [2]), ("waited", [0, 1])]


def test_missing_cut_and_foreign_files_are_named_and_the_rest_are_used(one_short, tmp_path, capsys):
    shutil.copytree(one_short, folder := tmp_path / "dumps")
    paths = sorted(folder.iterdir())
    text = paths[0].read_text()
    paths[2].unlink()
    paths[3].write_bytes(paths[3].read_bytes()[:500])
    paths[1].write_text(json.dumps(json.loads(paths[1].read_text()), indent=2), "utf-8-sig", newline="\r\n")
    (folder / "notes.txt").write_bytes(b"\x80\x04\x95")
    (folder / "newer.json").write_text(text.replace('"version":1', '"version":2'))
    (folder / "z-copy.json").write_text(text)
    (folder / "inner").mkdir()
    old = json.loads(text) | {"time": 5, "device": "0" * 16, "owner": "0", "failures": [], "teams": []}
    (folder / "old.json").write_text(json.dumps(old))
    findings, printed = explained(capsys, folder)
    assert findings == [("absent", [2]), ("waited", [0, 1])]
    for words in (
        "There is none from ranks 2, 3.",
        f"{paths[3].name}: it is cut off",
        "notes.txt: it is no gpunetio dump",
        "newer.json: it has format version 2",
        "z-copy.json: it is an earlier copy",
        "old.json: it is from another run",
        "inner: it is no plain file",
    ):
        assert words in printed


def test_names_in_a_dump_stay_text(one_short, tmp_path, capsys):
    for path in one_short.iterdir():
        (tmp_path / path.name).write_text(path.read_text().replace("sum_then_meet", r"\u001b[2J\nCause: [red]{0}"))
    text = explained(capsys, tmp_path)[1]
    assert r"\x1b[2J\nCause: [red]{0}" in text
    assert "\x1b" not in text


@pytest.mark.parametrize("seed", range(4))
def test_no_damage_to_a_dump_breaks_the_command(one_short, tmp_path, capsys, seed):
    draw, sound = random.Random(seed), dumps(one_short)

    def damage(value):
        if draw.random() < 0.01:
            return draw.choice([0, 7, 10**30, None, "", [], [9, 9], value[:1] if isinstance(value, list) else -1])
        if isinstance(value, dict):
            return {
                key: value[key] if key in ("launches", "collectives") and draw.random() < 0.9 else damage(value[key])
                for key in value
            }
        return list(map(damage, value)) if isinstance(value, list) else value

    for _ in range(100):
        for number, dump in enumerate(sound):
            (tmp_path / f"{number}.json").write_text(json.dumps(damage(dump)))
        assert main(["explain", str(tmp_path)]) in (0, 1)
        assert "dump" in capsys.readouterr().out


def test_a_folder_with_no_dump_says_what_to_set(tmp_path, capsys):
    assert main(["explain", str(tmp_path)]) == 1
    assert "Set dump_dir" in capsys.readouterr().out
    assert main(["explain", str(tmp_path / "absent")]) == 2


def test_a_folder_that_cannot_be_made_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(gpunetio.ConfigError, match=r"'dump_dir' names .*cannot be written"):
        gpunetio.open("rdma", dump_dir=tmp_path / "file" / "dumps")
    with gpunetio.open("rdma") as device, pytest.raises(gpunetio.UsageError, match="dump_dir="):
        device.dump()


def test_a_dump_that_cannot_be_written_hides_no_error(tmp_path, recwarn):
    with gpunetio.open("rdma", dump_dir=tmp_path / "d", timeout=0.5) as device:
        shutil.rmtree(tmp_path / "d")
        (tmp_path / "d").touch()
        with pytest.raises(gpunetio.QueueError, match="timed out"):
            kernels(device).await_signal(1, 1, (looped(device), device.signals(), 0, 1)).wait()
    assert sum("was not written" in str(one.message) for one in recwarn) == 1


def test_a_dump_stays_small_however_much_has_happened(tmp_path):
    with gpunetio.open("rdma", dump_dir=tmp_path) as device:
        queue, memory = looped(device), device.alloc(8)
        for _ in range(100):
            wait_quietly([kernels(device).put_and_flush(1, 1, (queue, device.attach(memory.descriptor), memory, 9, 1))])
            queue.reset()
            queue.connect(queue.address)
    (dump,) = dumps(tmp_path)
    assert (len(dump["failures"]), len(dump["launches"]), dump["queues"][0]["errors"]) == (16, 64, 100)


def test_labels_let_it_follow_waits_from_one_team_to_another(tmp_path, capsys):
    with job(tmp_path, 2) as (first, x), job(tmp_path, 2) as (second, y):
        for one, other in zip(first, second, strict=True):
            one.label("the front", [5, 6])
            other.label("the back", [6, 7])
        wait_quietly([first[0].all_reduce(x[0]), second[0].all_reduce(y[0])])
    findings, text = explained(capsys, tmp_path)
    assert findings == [("skipped", [7]), ("waited", [5]), ("waited", [6])]
    assert "rank 7 never entered collective 1 of the back of ranks 6, 7" in text


@pytest.mark.parametrize("ranks", [[], [1], [1, 1], [0, -1], [0, 1, 2]])
def test_a_label_needs_a_number_for_each_rank(tmp_path, ranks):
    with job(tmp_path, 2) as (teams, _), pytest.raises(gpunetio.UsageError, match="a number of its own"):
        teams[0].label("pair", ranks)
