"""The conformance suite on the stand-in, alone and against verbs_open. WHOLE_SUITE=1 runs all of it each time."""

import json
import os
import sys

import pytest
from backends.verbs_open.tests.double import Double

from gpunetio_conformance.verdict import GUARANTEES

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

# Some of every guarantee. The rest of the device code is verbs_open's, whose own tests run more on the same double.
SUBSET = (
    "test_more_senders_and_receivers_than_slots",
    "test_a_send_too_long_for_its_receive_fails_both_queues",
    "test_get_returns_what_a_completed_put_wrote",
    "test_fetch_add_gives_each_thread",
    "test_one_thread_wins_a_compare_swap",
    "test_both_ends_put_at_once",
    "test_each_thread_puts_a_value_of_its_own",
    "test_a_signal_does_not_overtake_a_long_put",
    "test_a_ticket_stays_complete_after_its_slot_is_reused",
    "test_a_queue_outlasts_a_16_bit_counter",
    "test_a_write_to_a_read_only_buffer",
    "test_after_a_reset_the_same_handles_connect_again",
    "test_reset_drops_posted_sends_and_receives",
    "test_close_ends_a_kernel_in_the_midst_of_posting",
    "test_a_named_nic_is_never_replaced",
    "test_puts_reach_another_process",
)


@pytest.fixture
def suite(tmp_path, stand_in):
    """Returns what the suite printed, and how many queue pairs the SDK connected out of all."""

    def run(*arguments, doorbell="auto"):
        double, sdk, report = Double(tmp_path), stand_in(), tmp_path / "report.json"
        variables = sdk.env | {"GPUNETIO_BACKENDS__DOCA_SDK__DOORBELL": doorbell}
        for backend in ("DOCA_SDK", "VERBS_OPEN"):
            variables[f"GPUNETIO_BACKENDS__{backend}__ACK_TIMEOUT"] = "14"  # a lost peer takes half a second
        command = [sys.executable, "-m", "gpunetio_conformance", "--report", report, *arguments]
        command += ["-m", "not large"]
        if os.environ.get("WHOLE_SUITE") != "1":
            command += ["-k", " or ".join(SUBSET)]
        done = double.run(command, variables, timeout=850)
        assert done.returncode == 0, done.stdout[-20_000:] + done.stderr
        tests = json.loads(report.read_text())["tests"]
        passed = [test for test in tests if test["outcome"] == "passed"]
        assert [test for test in tests if test["capabilities"] and test["applies"] and test not in passed] == []
        assert {number for test in passed for number in test["guarantees"]} == set(GUARANTEES)

        assert sdk.violations() == double.log("stray_doorbell") == []
        assert sdk.leaks(exited_only=True) == []  # the suite kills some processes
        assert [line for line in double.leaks() if line["event"] == "close"] == []
        by_sdk, by_anyone = sdk.log("doca_verbs_qp_modify"), double.log("modify_qp")
        return done.stdout, sum("sq_psn" in line for line in by_sdk) / sum("sq_psn" in line for line in by_anyone)

    return run


@pytest.mark.parametrize("doorbell", ["regular", "no_record", pytest.param("cpu", marks=pytest.mark.thorough)])
def test_the_suite_passes(suite, doorbell):
    printed, share = suite(doorbell=doorbell)
    assert "backend doca_sdk, driver mlx5 " in printed
    assert share == 1


@pytest.mark.parametrize(
    ("near", "far"), [("doca_sdk", "verbs_open"), pytest.param("verbs_open", "doca_sdk", marks=pytest.mark.thorough)]
)
def test_the_suite_passes_between_the_two_backends(suite, near, far):
    printed, share = suite("--backend", near, "--peer-backend", far)
    assert f"\nbackend {near}, driver mlx5 " in printed
    assert f"far ends on backend {far}, driver mlx5 " in printed
    assert 0.4 < share < 0.6
