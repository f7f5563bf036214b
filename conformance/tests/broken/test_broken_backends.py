"""The suite passes a sound backend, and fails each flawed one under the guarantee or capability that it breaks."""

import ast
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent

# A flaw, the guarantee or capability that it breaks, a test that must catch it, and words of that test's failure.
FLAWS = [
    ("DeferredPostsNeverStart", 1, "deferred_posts_are_started_by and 1-ring", "reached only 0 of 1"),
    ("DoubledSignal", 1, "no_signal_is_lost", "assert ["),
    ("NonAtomicSignal", 1, "no_signal_is_lost", "assert ["),
    ("SignalOvertakesData", 2, "no_signal_follows_a_put_that_failed", "assert [1, 0"),
    ("EmptyPutStopsItsSignal", 2, "an_empty_put_still_signals", "assert [0, 0"),
    ("SignalOvertakesLongPut", 2, "overtake_any_part_of_a_put and 9", "after the signal"),
    # The kernel's deadline and the host's are equally long, so either may end first.
    ("OnlyTheLastOfABatchCompletes", 3, "the_send_behind_it_has_no_receive", "timed out|reach its mark"),
    ("EarlyCompletion", 3, "held_back_is_not_complete", "reported complete"),
    ("WaitReturnsAtOnce", 3, "held_back_is_not_complete", "reported complete"),
    ("FlushWaitsForNothing", 3, "held_back_is_not_complete and flush", "reported complete"),
    ("DroppedPut", 3, "a_source_may_be_reused", "differ"),
    ("DoubledPut", 3, "never_lands_again", "differ"),
    ("WrongLastByte", 3, "put_moves_exactly", "1 of 8193 elements differ"),
    ("WritePastTheEnd", 3, "put_moves_exactly", "from index 1 to 3"),
    ("SwallowedError", 4, "a_post_to_a_closed_peer_fails", "DID NOT RAISE"),
    ("RunsOnAfterAnError", 4, "nothing_after_it_moves", "'ok' != 'error'"),
    ("ReceivesSurviveReset", 4, "reset_drops_posted", "differ"),
    ("BytesMoveAfterClose", 4, "a_post_to_a_closed_peer_fails", "DID NOT RAISE"),
    ("FlushedHidesTheCause", 4, "any_lane_s_post", "flushed"),
    ("ReportsNoProgress", 4, "while_posts_complete and flush", "timed out"),
    ("SixteenBitWrap", 5, "a_held_ticket_is_not_complete_across", "reported complete"),
    ("EarlyCompletionAfterManyPosts", 5, "test_a_queue_outlasts", "differ"),
    ("ThirtyTwoBitOffset", 5, "offsets_above_four_gibibytes", "above 4 GiB"),
    ("ThirtyTwoBitSignal", 5, "signals_add_in_64_bits", "assert ["),
    ("NoBoundsCheck", 6, "too_long_for_its_receive", "DID NOT RAISE"),
    ("NoAccessCheck", 6, "a_write_to_a_read_only_buffer", "DID NOT RAISE"),
    ("ClosedBufferStillWritten", 6, "a_closed_buffer_s_descriptor", "DID NOT RAISE"),
    ("ReusedKey", 6, "a_closed_buffer_s_descriptor", "DID NOT RAISE"),
    ("BytesMoveAfterReset", 7, "stays_off_the_next_connection", "differ"),
    ("NamedDriverFallsBack", 8, "each_named_driver", "'python' == 'nic'"),
    ("NonAtomicAdd", "atomics", "another_number", "differ"),
    ("NarrowCompare", "atomics", "all_64_bits_match", "differ"),
    ("FalseCapability", "atomics", "returns_the_old_word", "invalid request"),
    ("ReceivesOutOfOrder", "send", "receives_that_were_posted_first", "assert ["),
]
# Likewise, for the team family.
TEAM_FLAWS = [
    ("WrongLastByte", 5, "any_number_of_bytes_between and network", "differ"),
    ("EarlyCompletion", 3, "though_its_link_lags and kernel", "differ"),
]
ONE_OF_EACH = list({row[1]: row for row in FLAWS}.values())  # CI's share: a flaw for each guarantee and capability


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Installs the backend as pip would."""
    site = tmp_path_factory.mktemp("site")
    info = site / "model_backend-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: model-backend\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[gpunetio.backends]\nmodel = model_backend:Model\n")
    return site


def run_suite(site, folder, flaw="", tests="", family="rdma"):
    command = [sys.executable, "-m", "gpunetio_conformance", "--backend", "model", "--report", "out.json"]
    if tests is None:
        command += ["-x"]
    elif tests:
        command += ["--family", family, "-x", "-k", tests]
    elif os.environ.get("WHOLE_SUITE") != "1":  # the tests that catch the flaws must pass without them
        command += ["-k", " or ".join(f"({row[2]})" for row in ONE_OF_EACH)]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, (site, HERE))),
        "GPUNETIO_EXECUTOR": "cpu",
        "GPUNETIO_BACKENDS__MODEL__FLAW": flaw,
    }
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=280)
    assert done.returncode in (0, 1), done.stdout + done.stderr
    report = json.loads((folder / "out.json").read_text())
    assert report["passed"] == (done.returncode == 0)
    return report


@pytest.fixture(scope="module")
def runs(request, site, tmp_path_factory):
    """The selected tests' runs, a few at a time: some spend most of theirs sitting out a deadline."""
    whole = os.environ.get("WHOLE_SUITE") == "1"
    selected = {item.name for item in request.session.items if whole or not item.get_closest_marker("thorough")}
    wanted = [()] if "test_the_sound_backend_passes" in selected else []
    wanted += [(flaw, tests) for flaw, _, tests, _ in FLAWS if f"test_a_flawed_backend_fails[{flaw}]" in selected]
    pool = ThreadPoolExecutor(3)
    yield {run: pool.submit(run_suite, site, tmp_path_factory.mktemp("run"), *run) for run in wanted}
    pool.shutdown(cancel_futures=True)


def failures(report):
    return {test["name"]: test["message"] for test in report["tests"] if test["outcome"] == "failed"}


def test_every_flaw_is_listed():
    classes = [node.name for node in ast.parse((HERE / "flaws.py").read_text()).body if isinstance(node, ast.ClassDef)]
    assert sorted(classes) == sorted(["Flaw", *(row[0] for row in FLAWS)])


def test_the_sound_backend_passes(runs):
    report = runs[()].result()
    assert (failures(report), report["passed"]) == ({}, True)
    assert [name for name, counts in report["guarantees"].items() if not counts["passed"]] == []


@pytest.mark.parametrize(
    ("flaw", "broken", "tests", "words"),
    [pytest.param(*row, id=row[0], marks=[] if row in ONE_OF_EACH else pytest.mark.thorough) for row in FLAWS],
)
def test_a_flawed_backend_fails(runs, flaw, broken, tests, words):
    report = runs[flaw, tests].result()
    counts = report["guarantees" if isinstance(broken, int) else "capabilities"][str(broken)]
    assert (report["passed"], counts["failed"]) == (False, 1), report["tests"]
    (message,) = failures(report).values()
    assert any(one in message for one in words.split("|")), message


@pytest.mark.thorough
@pytest.mark.parametrize(("flaw", "broken"), [("SignalOvertakesLongPut", "2"), ("EarlyCompletionAfterManyPosts", "5")])
def test_a_run_that_chooses_no_tests_finds_a_flaw_that_needs_size_or_age(site, tmp_path, flaw, broken):
    report = run_suite(site, tmp_path, flaw, None)
    assert (report["passed"], report["guarantees"][broken]["failed"]) == (False, 1), failures(report)


@pytest.mark.parametrize(("flaw", "broken", "tests", "words"), TEAM_FLAWS, ids=[row[0] for row in TEAM_FLAWS])
def test_a_flawed_backend_fails_the_team_family_where_the_sound_one_passes(site, tmp_path, flaw, broken, tests, words):
    assert run_suite(site, tmp_path, "", tests, "team")["passed"]
    report = run_suite(site, tmp_path, flaw, tests, "team")
    assert (report["passed"], report["guarantees"][str(broken)]["failed"]) == (False, 1), report["tests"]
    (message,) = failures(report).values()
    assert words in message
