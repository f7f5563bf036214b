"""The proxy driver on Linux's own RDMA stack. One boot runs everything, and the tests here read what it left.

A part of the conformance suite crosses between two NICs. WHOLE_SUITE=1 widens that part, adds one with pyverbs as the
other end, and runs nearly all of the suite in loopback.
"""

import io
import json
import os
import shlex
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from conformance.tests.two_hosts import CROSSING, covered, same_report

from .guest import image, run

GUEST = Path(__file__).with_name("guest")
CHECKS = sorted(GUEST.glob("check_*.py"))
WHOLE_SUITE = os.environ.get("WHOLE_SUITE") == "1"
SECONDS = 5400 if WHOLE_SUITE else 1400

# Parts of names, for pytest's -k: each guarantee and verb, and what depends most on the card's own behaviour.
SUBSET = """
    both_ends_put each_thread_puts add_in_64_bits get_returns_what fetch_add_gives too_long_for_its late_receive
    closed_buffer_s_descriptor named_nic closed_peer same_handles_connect close_aborts_a_waiting
    overtake_a_long_put make_different_calls source_may_be_reused
    never_lands_again no_signal_is_lost put_reaches_the_last one_thread_wins more_senders reset_drops_posted
    read_only_buffer private_buffer empty_buffer named_backend default_deadline_fails abort_ends_endless
    waits_for_the_other_end connect_to_itself midst_of_posting full_ring_starts
"""
WITH_PYVERBS = """
    put_signal_moves each_thread_puts add_in_64_bits get_returns_what compare_swap_writes fetch_add_returns
    receives_match too_long_for_its read_only_buffer never_lands_again closed_peer
"""
# The whole suite through --listen and --connect would take over an hour. The guest takes minutes to import PyTorch.
THOROUGH_JOB = """
python {suite} proxy -m "not large" -k {subset}
python {suite} pyverbs -m "not large" -k {with_pyverbs}
python -m gpunetio_conformance --report "$RESULTS/whole.json" -m "not large" -k "not pytorch"
"""

# Beside other tests, the guest may get a small share of a core.
JOB = """
export GPUNETIO_BACKENDS__VERBS_OPEN__DRIVER=proxy
export GPUNETIO_BACKENDS__VERBS_OPEN__ACK_TIMEOUT=17
python -m pytest -p no:cacheprovider --timeout 900 --junitxml "$RESULTS/checks.xml" {checks}
{thorough}
ls /sys/class/net >"$RESULTS/interfaces"
exit 42
"""


def in_the_guest(test):
    """Whichever comes first waits for the boot and the whole job."""
    return pytest.mark.slow(pytest.mark.timeout(SECONDS + 600)(test))


class Boot:
    def __init__(self, folder):
        words = {
            "checks": shlex.join(map(str, CHECKS)),
            "suite": shlex.quote(str(GUEST / "suite.py")),
            "subset": shlex.quote(" or ".join(SUBSET.split())),
            "with_pyverbs": shlex.quote(" or ".join(WITH_PYVERBS.split())),
        }
        job = JOB.format(thorough=THOROUGH_JOB.format(**words) * WHOLE_SUITE, **words)
        self._folder, output = folder, io.BytesIO()
        try:
            self.status = run.run(["sh", "-c", job], seconds=SECONDS, results=folder, output=output)
        except image.LabError as error:
            self.status = run.LAB_FAILED
            output.write(str(error).encode())
        self.output = output.getvalue().decode(errors="replace")
        print(self.output)

    def read(self, name):
        if not (self._folder / name).exists():
            pytest.fail(f"The guest left no {name}. It ended with status {self.status}:\n{self.output[-8000:]}")
        return (self._folder / name).read_text()


@pytest.fixture(scope="module")
def boots():
    return []


@pytest.fixture
def boot(boots, missing_tool, tmp_path_factory):
    if not boots:
        if remedy := image.missing():
            (missing_tool if image.can_emulate() else pytest.skip)(remedy)
        boots.append(Boot(tmp_path_factory.mktemp("guest")))
    return boots[0]


@in_the_guest
def test_the_guest_has_only_its_own_cable_and_returns_the_status(boot):
    assert boot.read("interfaces").split() == ["lo", "wire0", "wire1"]
    assert boot.status == 42


def passing_report(boot, peer):
    report = same_report(*(json.loads(boot.read(f"{peer}/{end}.json")) for end in ("connector", "listener")))
    failures = [f"{test['name']}\n{test['message']}" for test in report["tests"] if test["outcome"] == "failed"]
    assert report["passed"], "\n\n".join([*report["objections"], *failures])
    outcome = json.loads(boot.read(f"{peer}/outcome.json"))
    assert outcome["statuses"] == [0, 0]
    assert outcome["packets"] > 1000
    return report


@pytest.mark.thorough
@in_the_guest
def test_the_proxy_driver_conforms_from_one_device_to_the_other_and_back(boot):
    report = passing_report(boot, "proxy")
    assert [(end["driver"], end["nic"]) for end in report["ends"].values()] == [
        ("proxy", "rxe0:1"),
        ("proxy", "rxe1:1"),
    ]
    assert [end["software"] for end in report["ends"].values()] == [True, True]  # so --strict would fail it
    for direction, alone in zip(CROSSING, ("connector alone", "listener alone"), strict=True):
        assert covered(report, direction) >= {*range(1, 8), "get", "atomics", "send"}
        assert 8 in covered(report, alone)
    assert [test for test in report["tests"] if test["applies"] and test["outcome"] != "passed"] == []


@pytest.mark.thorough
@in_the_guest
def test_the_proxy_driver_passes_the_whole_suite(boot):
    report = json.loads(boot.read("whole.json"))
    assert [test["name"] for test in report["tests"] if test["outcome"] == "failed"] == []
    assert (report["passed"], report["ends"]["near"]["driver"]) == (True, "proxy")


@pytest.mark.thorough
@in_the_guest
def test_the_proxy_driver_conforms_with_pyverbs_as_either_end(boot):
    report = passing_report(boot, "pyverbs")
    assert (report["ends"]["listener"]["backend"], report["ends"]["listener"]["nic"]) == ("pyverbs", "rxe1:1")
    assert report["ends"]["listener"]["software"]
    for direction in CROSSING:
        assert covered(report, direction) >= {"get", "atomics", "send", 3, 4, 6}
    (skipped,) = (test for test in report["tests"] if "closed_peer" in test["name"] and test["outcome"] == "skipped")
    assert (skipped["direction"], "pyverbs has only the verbs" in skipped["message"]) == (CROSSING[1], True)


@in_the_guest
@pytest.mark.parametrize("file", CHECKS, ids=lambda path: path.stem.removeprefix("check_"))
def test_the_checks_pass(boot, file):
    cases = ElementTree.fromstring(boot.read("checks.xml")).iter("testcase")
    own = [case for case in cases if case.get("classname").endswith(file.stem)]
    assert own, boot.output
    if bad := [f"{case.get('name')}\n{note.text}" for case in own for note in case]:  # failures, errors and skips
        pytest.fail("\n\n".join(bad), pytrace=False)


def test_a_missing_package_is_named(monkeypatch, capsys):
    monkeypatch.setattr(image, "can_emulate", lambda: True)
    monkeypatch.setattr(image, "PACKAGES", {"dash": "sh", "an-absent-package": "an-absent-program"})
    monkeypatch.setattr(sys, "argv", ["run.py", "true"])
    assert run.main() == run.LAB_FAILED
    assert capsys.readouterr().err.endswith("apt install --no-install-recommends an-absent-package\n")
