"""The conformance suite in loopback. WHOLE_SUITE=1 runs all of it each time."""

import os
from pathlib import Path

import pytest
from backends.libfabric.tests.installed import run, succeeds
from gpunetio_core.tests import above_queues

from gpunetio_conformance.verdict import GUARANTEES

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

OVERTAKING = "test_a_signal_does_not_overtake_a_long_put"
# Some of every guarantee.
SUBSET = (
    OVERTAKING,
    "test_a_signal_after_a_barrier",
    "test_a_ticket_covers_the_earlier_posts",
    "test_more_senders_and_receivers_than_slots",
    "test_a_send_too_long_for_its_receive_fails_both_queues",
    "test_get_returns_what_a_completed_put_wrote",
    "test_fetch_add_gives_each_thread",
    "test_one_thread_wins_a_compare_swap",
    "test_each_thread_puts_a_value_of_its_own",
    "test_messages_stay_in_order_across",
    "test_a_write_to_a_read_only_buffer",
    "test_a_closed_buffer_s_descriptor",
    "test_reset_drops_posted_sends_and_receives",
    "test_close_ends_a_kernel_in_the_midst_of_posting",
    "test_a_named_nic_is_never_replaced",
)
ON_TCP_ALONE = ("test_ctrl_c_aborts", "test_puts_reach_another_process")


def suite(python, *arguments, lies=False, **config):
    variables = {f"GPUNETIO_BACKENDS__LIBFABRIC__{key.upper()}": value for key, value in config.items()}
    command = python, "-m", "gpunetio_conformance", "--backend", "libfabric", "-q", "-m", "not large"
    result = run(*command, *arguments, timeout=1500, **variables, **({"SHIM_LIES": "1"} if lies else {}))
    return result.returncode, result.stdout + result.stderr


def passes(python, *more, **config):
    chosen = [] if os.environ.get("WHOLE_SUITE") else ["-k", " or ".join((*SUBSET, *more))]
    status, output = suite(python, *chosen, **config)
    assert status == 0, output
    assert f"backend libfabric, driver {config['driver']} " in output
    for number in GUARANTEES:
        (row,) = (line for line in output.splitlines() if line.startswith(f"guarantee {number}:"))
        assert int(row.split()[-3]) > 0, output


def test_tcp(libfabric_python):
    passes(libfabric_python, *ON_TCP_ALONE, driver="tcp")


def test_a_provider_that_reorders_and_is_strict_about_registrations(libfabric_python, shim):
    passes(libfabric_python, driver="tcp", library=shim)


@pytest.mark.thorough
def test_net(libfabric_python):
    passes(libfabric_python, driver="net")


@pytest.mark.parametrize(("ordering", "expected"), [("auto", 1), ("none", 0)])
def test_a_false_promise_of_order_breaks_signals_unless_it_is_ignored(libfabric_python, shim, ordering, expected):
    status, output = suite(libfabric_python, "-k", OVERTAKING, lies=True, driver="tcp", library=shim, ordering=ordering)
    assert status == expected, output
    assert ("The words read after each signal" in output) == bool(expected), output


@pytest.mark.thorough
def test_gpu_memory_goes_through_the_copier(libfabric_python):
    chosen = "(_between and not gpu) or test_put_value_writes or test_fetch_add_gives or test_a_write_to_a_read_only"
    command = libfabric_python, "-m", "gpunetio_conformance", "--backend", "libfabric", "-p", "staging", "-k", chosen
    variables = {"GPUNETIO_EXECUTOR": "cpu", "GPUNETIO_BACKENDS__LIBFABRIC__DRIVER": "tcp"}
    result = run(*command, PYTHONPATH=str(Path(__file__).parent), **variables)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.thorough
def test_teams_channels_and_calls_from_python_work(libfabric_python, tmp_path, pytestconfig):
    variables = {"GPUNETIO_RDMA__BACKEND": "libfabric", "GPUNETIO_BACKENDS__LIBFABRIC__DRIVER": "tcp"}
    # Forty ranks in one process have a thousand queues, and rxm takes 17 MiB or more for each.
    command = above_queues.command(libfabric_python, tmp_path, without=["forty_ranks"])
    above_queues.assert_passed(run(*command, timeout=1500, cwd=pytestconfig.rootpath, **variables))


@pytest.mark.thorough
def test_a_thousand_queues_in_one_process_work_on_net(libfabric_python, pytestconfig):
    variables = {"GPUNETIO_RDMA__BACKEND": "libfabric", "GPUNETIO_BACKENDS__LIBFABRIC__DRIVER": "net"}
    test = above_queues.HERE / "moe/test_results.py"
    command = libfabric_python, "-m", "pytest", "-p", "no:cacheprovider", "-k", "forty_ranks", test
    output = succeeds(*command, cwd=pytestconfig.rootpath, WHOLE_SUITE="1", **variables)
    assert "2 passed" in output, output
