"""The conformance suite on the ConnectX double, for each doorbell and for the proxy. WHOLE_SUITE=1 runs all of it."""

import json
import os
import sys

import pytest
from gpunetio_core.tests import above_queues

from gpunetio_conformance.verdict import GUARANTEES

from .double import Double, missing

# The tests in which a card's path differs most from the soft driver's, and some of every guarantee.
SUBSET = (
    "test_messages.py",
    "test_reads.py",
    "test_writes.py",
    "test_ordering.py",
    "test_wraps.py",
    "test_deferred_posts_are_started_by",
    "test_kernels_on_different_streams_share_a_queue",
    "test_lanes_",
    "no_receive",
    "test_exclusive.py",
    "test_who_sees_a_groups_signal",
    "test_depth_is_rounded_up",
    "test_a_queue_may_connect_to_itself",
    "test_a_post_waits_for_the_other_end_to_connect",
    "test_a_closed_buffer_s_descriptor",
    "test_a_write_to_a_read_only_buffer",
    "test_a_post_to_a_closed_peer_fails",
    "reset",
    "test_close_",
    "test_each_named_driver_opens_or_raises",
    "test_a_named_nic_is_never_replaced",
    "test_puts_reach_another_process",
)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def choosing(driver, doorbell="auto"):
    config = {"DRIVER": driver, "DOORBELL": doorbell, "ACK_TIMEOUT": "14"}  # a lost peer takes 1 s
    return {f"GPUNETIO_BACKENDS__VERBS_OPEN__{key}": value for key, value in config.items()}


@pytest.mark.parametrize(
    ("driver", "doorbell"),
    [
        ("mlx5", "regular"),
        ("proxy", "auto"),
        *(pytest.param("mlx5", doorbell, marks=pytest.mark.thorough) for doorbell in ("blueflame", "cpu")),
    ],
)
def test_the_suite_passes(tmp_path, missing_tool, driver, doorbell):
    if remedy := missing():
        missing_tool(remedy)
    double = Double(tmp_path)
    report = tmp_path / "report.json"
    command = [sys.executable, "-m", "gpunetio_conformance", "--report", report, "-m", "not large"]
    if os.environ.get("WHOLE_SUITE") != "1":
        command += ["-k", " or ".join(SUBSET)]
    done = double.run(command, choosing(driver, doorbell), timeout=850)
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr
    assert f"driver {driver} " in done.stdout
    tests = json.loads(report.read_text())["tests"]
    passed = [test for test in tests if test["outcome"] == "passed"]
    assert [test for test in tests if test["capabilities"] and test["applies"] and test not in passed] == []
    assert {number for test in passed for number in test["guarantees"]} == set(GUARANTEES)
    assert not double.log("stray_doorbell")
    assert not [line for line in double.leaks() if line["event"] == "close"]  # the suite kills some processes


@pytest.mark.parametrize("driver", ["mlx5", pytest.param("proxy", marks=pytest.mark.thorough)])
def test_teams_channels_and_calls_from_python_work(tmp_path, missing_tool, driver):
    if remedy := missing():
        missing_tool(remedy)
    double = Double(tmp_path)
    above_queues.assert_passed(
        double.run(above_queues.command(sys.executable, tmp_path), choosing(driver), timeout=850)
    )
    assert double.log("modify_qp")
    assert not double.log("stray_doorbell")
