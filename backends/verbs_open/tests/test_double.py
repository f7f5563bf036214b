"""The double itself, judged by stock tools and a plain verbs program. None of the product runs here."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from .double import Double, Port, compiled, missing

# enum ibv_wc_status and enum ibv_event_type
OK, LOCAL_LENGTH, LOCAL_OPERATION, LOCAL_PROTECTION, FLUSHED = 0, 1, 2, 4, 5
REMOTE_REQUEST, REMOTE_ACCESS, RETRIES, RNR_RETRIES = 9, 10, 12, 13
CQ_ERROR, QP_FATAL, QP_REQUEST_ERROR, QP_ACCESS_ERROR = range(4)

FOLDER = Path(__file__).with_name("double")
within_and_between_processes = pytest.mark.parametrize("fork", [0, 1], ids=["one process", "two processes"])


@pytest.fixture
def double(tmp_path, missing_tool):
    if remedy := missing():
        missing_tool(remedy)
    return Double(tmp_path, {"mlx5_0": [Port(pkeys=(0xFFFF, 0x8001))]})


@pytest.fixture
def client(double, missing_tool):
    if not Path("/usr/include/infiniband/mlx5dv.h").exists():
        missing_tool("needs rdma-core's headers: apt install libibverbs-dev")
    program = compiled("client", [FOLDER / "client.cpp"], "-libverbs", "-lmlx5")

    def run(verb, knobs=None, **options):
        """What the initiator and the target each report."""
        done = double.run([program, verb, *(f"{name}={value}" for name, value in options.items())], knobs)
        if done.returncode:
            raise OSError(done.stderr)
        return map(json.loads, done.stdout.splitlines())

    return run


def outcome(statuses=(), holds="own", *, events=(), failed=False):
    return {"statuses": list(statuses), "events": list(events), "failed": failed, "holds": holds}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("knobs", "tool", "verdict"),
    [
        ([], "ibv_rc_pingpong -e -c -n 100", "100 iters"),
        (["--link", "ethernet"], "ibv_rc_pingpong -g 3 -s 16 -n 20", "20 iters"),
        ([], "ib_write_bw -F -n 200", "65536      200"),
    ],
)
def test_stock_tools_run(double, missing_tool, knobs, tool, verdict):
    if not all(map(shutil.which, [tool.split()[0], "ip", "ss"])):
        missing_tool("needs the stock tools: apt install ibverbs-utils perftest iproute2")
    # They listen on every address, so they get a network of their own.
    isolated = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child"]
    if subprocess.run([*isolated, "true"], capture_output=True).returncode:
        missing_tool("needs to make a network namespace: allow unprivileged user namespaces")
    script = f"ip link set lo up; {tool} & until ss -Hlt | grep -q .; do sleep 0.02; done; {tool} 127.0.0.1 && wait $!"
    command = [sys.executable, FOLDER / "run.py", "--log", double.log_path, *knobs, *isolated, "sh", "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(verdict) == 2
    assert len(double.log("destroy_qp")) == 2
    assert not double.leaks()


@within_and_between_processes
@pytest.mark.parametrize(
    ("verb", "nbytes", "count"),
    [
        *[(verb, *size) for verb in ("write", "read", "send") for size in [(3, 4000), (1_500_001, 2)]],
        ("inline", 200, 50),
        ("by_hand", 100, 1),
    ],
)
def test_payloads_arrive(client, fork, verb, nbytes, count):
    initiator, target = client(verb, bytes=nbytes, count=count, fork=fork)
    assert initiator == outcome([OK] * count, "peer's" if verb == "read" else "own")
    assert target == outcome([OK] * count if verb == "send" else [], "own" if verb == "read" else "peer's")


@within_and_between_processes
def test_atomics_fetch_and_add(client, fork):
    assert list(client("fetch_add", count=40, fork=fork)) == [outcome([OK] * 40, "peer's"), outcome(holds="sums")]


@pytest.mark.parametrize("left_out", ["doorbell", "record"])
def test_nothing_moves_without_both_record_and_doorbell(client, left_out):
    assert list(client("by_hand", patience=200, **{left_out: 0})) == [outcome(), outcome()]


def test_a_doorbell_that_names_another_queue_starts_nothing(client, double):
    assert list(client("by_hand", patience=200, misnamed=1)) == [outcome(), outcome()]
    assert len(double.log("stray_doorbell")) == 1


def test_an_entry_with_the_wrong_index_fails(client):
    assert list(client("by_hand", index=1)) == [outcome([LOCAL_OPERATION], failed=True), outcome()]


def test_a_record_beyond_the_ring_is_fatal(client):
    initiator, _ = client("by_hand", record=5000, patience=200)
    assert initiator == outcome(events=[QP_FATAL], failed=True)


@within_and_between_processes
@pytest.mark.parametrize("wrong", [{"rkey": 1}, {"shift": -1}, {"access": 5}], ids=str)
def test_a_bad_remote_key_range_or_right_fails_both_ends(client, fork, wrong):
    initiator, target = client("write", count=3, fork=fork, **wrong)
    assert initiator == outcome([REMOTE_ACCESS, FLUSHED, FLUSHED], failed=True)
    assert target == outcome(events=[QP_ACCESS_ERROR], failed=True)


def test_a_bad_local_key_fails_only_its_own_end(client):
    assert list(client("write", count=2, lkey=1)) == [outcome([LOCAL_PROTECTION, FLUSHED], failed=True), outcome()]


def test_a_completion_queue_overruns_unless_told_not_to_mind(client):
    initiator, _ = client("write", count=16, cq=3, patience=200)
    assert initiator == outcome([OK] * 4, events=[CQ_ERROR, QP_FATAL], failed=True)
    assert list(client("write", count=16, cq=3, ignore_overrun=1)) == [outcome(), outcome(holds="peer's")]


@within_and_between_processes
@pytest.mark.parametrize(
    ("wrong", "why"),
    [("psn", "sequence"), ("lid", "LID"), ("qpn", "another"), ("pkey_index", "partition"), ("never_ready", "ready")],
)
def test_a_mismatched_connection_runs_out_of_retries(client, double, fork, wrong, why):
    initiator, target = client("write", fork=fork, timeout=8, **{wrong: 1})
    assert (initiator, target) == (outcome([RETRIES], failed=True), outcome())
    assert [why in line["why"] for line in double.log("dropped")] == [True] * 8


def test_different_mtus_fail_only_long_messages(client):
    assert next(client("write", bytes=512, mtu=2)) == outcome([OK])
    initiator, target = client("write", bytes=513, mtu=2)
    assert initiator == outcome([REMOTE_REQUEST], failed=True)
    assert target == outcome(events=[QP_REQUEST_ERROR], failed=True)


def test_a_send_waits_for_a_late_peer_and_its_late_receive(client):
    assert list(client("send", fork=1, late=1, timeout=16)) == [outcome([OK]), outcome([OK], "peer's")]


def test_a_send_with_few_retries_gives_up_on_a_receive(client):
    assert list(client("send", receives=0, rnr_retry=2)) == [outcome([RNR_RETRIES], failed=True), outcome()]


def test_a_short_receive_fails_both_ends(client):
    initiator, target = client("send", short_by=1)
    assert (initiator, target) == (outcome([REMOTE_REQUEST], failed=True), outcome([LOCAL_LENGTH], failed=True))


@pytest.mark.parametrize(
    "wrong", [{"skip_state": 1}, {"skip_state": 2}, {"flip_mask": 1 << 5}, {"flip_mask": 1 << 6}], ids=str
)
def test_illegal_moves_and_masks_are_refused(client, wrong):
    with pytest.raises(OSError, match="modify_qp: Invalid argument"):
        client("write", **wrong)


def test_the_log_shows_what_was_never_freed(client, double):
    client("write")
    assert [(line["contexts"], line["qps"], line["mrs"]) for line in double.leaks()] == [(2, 2, 2)]


def test_the_log_shows_the_rights_asked_for(client, double):
    relaxed_ordering = 1 << 20
    client("write", access=15 | relaxed_ordering)
    assert [line["access"] for line in double.log("reg_mr")] == [15, 15 | relaxed_ordering]


def test_memory_may_be_registered_by_dmabuf(client):
    assert list(client("write", bytes=5000, dmabuf=1)) == [outcome([OK]), outcome(holds="peer's")]


@pytest.mark.parametrize(
    ("knobs", "error"),
    [
        ({"DOUBLE_DMABUF": "0"}, "register: Operation not supported"),
        ({"DOUBLE_MEMORY_LIMIT": "150000"}, "register: Cannot allocate memory"),
        ({"DOUBLE_FAIL": "create_cq:2"}, "create_cq: Input/output error"),
        ({"DOUBLE_DOORBELL_PAGES": "1"}, "create_qp: "),
    ],
)
def test_knobs_make_commands_fail(client, knobs, error):
    with pytest.raises(OSError, match=error):
        client("write", knobs, bytes=100_000, dmabuf=1)
