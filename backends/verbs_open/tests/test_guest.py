"""The proxy driver on Linux's own RDMA stack. One boot runs everything, and the tests here read what it left.

WHOLE_SUITE=1 runs all of the conformance suite but its large and PyTorch tests, in place of the subset below.
"""

import io
import json
import os
import shlex
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from .guest import image, run

GUEST = Path(__file__).with_name("guest")
CHECKS = sorted(GUEST.glob("check_*.py"))
WHOLE_SUITE = os.environ.get("WHOLE_SUITE") == "1"
SECONDS = 3600 if WHOLE_SUITE else 1200

# Parts of names, for pytest's -k: each guarantee and verb, and what depends most on the card's own behaviour.
SUBSET = """
    test_writes.py test_reads.py test_messages.py test_failures.py
    closed_buffer_s_descriptor read_only_buffer private_buffer empty_buffer read_only_array
    named_backend named_nic each_named_driver
    default_deadline_fails abort_ends_endless
    advertised_limit waits_for_the_other_end connect_to_itself
    close_aborts_a_waiting midst_of_posting
    overtake_a_long_put source_may_be_reused fetched_data_replaces
    lanes_of_one_warp full_ring_starts
    random_program
"""
CHOSEN = "not pytorch" if WHOLE_SUITE else " or ".join(SUBSET.split())  # the guest takes minutes to import PyTorch

JOB = """
export GPUNETIO_BACKENDS__VERBS_OPEN__DRIVER=proxy
python -m pytest -p no:cacheprovider --junitxml "$RESULTS/checks.xml" {checks}
python {suite} --report "$RESULTS/suite.json" -m "not large" -k {subset}
ls /sys/class/net >"$RESULTS/interfaces"
exit 42
"""


def in_the_guest(test):
    """Whichever comes first waits for the boot and the whole job."""
    return pytest.mark.slow(pytest.mark.timeout(SECONDS + 600)(test))


class Boot:
    def __init__(self, folder):
        job = JOB.format(
            checks=shlex.join(map(str, CHECKS)),
            suite=shlex.quote(str(GUEST / "suite.py")),
            subset=shlex.quote(CHOSEN),
        )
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


@in_the_guest
def test_the_proxy_driver_conforms(boot):
    report = json.loads(boot.read("suite.json"))
    failures = [f"{test['name']}\n{test['message']}" for test in report["tests"] if test["outcome"] == "failed"]
    assert report["passed"], "\n\n".join([*report["objections"], *failures])
    assert (report["ends"]["near"]["driver"], report["ends"]["near"]["nic"]) == ("proxy", "rxe0:1")
    covered = report["guarantees"] | {name: report["capabilities"][name] for name in ("get", "atomics", "send")}
    assert [name for name, counts in covered.items() if not counts["passed"]] == []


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
