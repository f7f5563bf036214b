"""`gpunetio certify` on the ConnectX double, which it must never take for a NIC."""

import json
import os
import signal
import subprocess
import sys

import pytest
from backends.doca_sdk.tests.stand_in import StandIn
from backends.verbs_open.tests import double
from conformance.tests import two_hosts

from gpunetio_conformance.certify import plan
from gpunetio_eth.private_network import FAR, NEAR, private_network

COMMAND = [sys.executable, "-m", "gpunetio", "certify", "--report", "out.json"]

# Python imports it in every process. Under mlx5, a test's fetch_add adds one too many.
WRONG_ADD = """
import os
if os.environ.get("GPUNETIO_BACKENDS__VERBS_OPEN__DRIVER") == "mlx5":
    from gpunetio_conformance.steps import Call
    step = Call.__call__
    Call.__call__ = lambda call, **fields: step(call, **fields | ({"value": 2} if call == Call.fetch_add else {}))
"""
CRASH = """
import ctypes, os, sys
if "gpunetio_conformance.certify.trial" in sys.orig_argv and os.environ.get("GPUNETIO_BACKENDS__VERBS_OPEN__DRIVER"):
    ctypes.string_at(0)
"""


@pytest.fixture
def lab(tmp_path, missing_tool):
    """The variables of a process on the double."""
    if remedy := double.missing():
        missing_tool(remedy)
    return double.Double(tmp_path).env | {"GPUNETIO_EXECUTOR": "cpu"}


def planting(folder, code):
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))}


def certify(folder, variables, *arguments, status, seconds=280):
    command, environment = [*COMMAND, *arguments], os.environ | variables
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=seconds)
    assert done.returncode == status, done.stdout + done.stderr
    return read(folder, status)


def read(folder, status):
    report = json.loads((folder / "out.json").read_text())
    assert report["status"] == status
    assert "No NIC was tested" in report["summary"]
    assert [(one["name"], one["answer"]) for one in report["answers"]] == [
        (one.name, "not tested") for one in plan.load().questions
    ]
    return report | {key: {one["name"]: one for one in report[key]} for key in ("stages", "answers")}


def outcomes(report):
    return {name: stage["outcome"] for name, stage in report["stages"].items() if stage["outcome"] != "not run"}


@pytest.mark.slow
def test_it_goes_on_past_a_failure_and_gives_the_evidence_under_its_question(tmp_path, lab):
    (tmp_path / "gpunetio.toml").write_text("[backends.verbs_open]\ndoorbell = 'blueflame'\n")  # no stage may heed it
    stages = "--stage=sdk", "--stage=host-rings"
    report = certify(tmp_path, lab | planting(tmp_path, WRONG_ADD), "--quick", *stages, status=1)
    assert outcomes(report) == {"host-rings": "failed", "sdk": "unavailable"}
    assert [one.partition(":")[0] for one in report["objections"]] == ["The stage host-rings failed"]
    near = report["stages"]["host-rings"]["ends"]["near"]
    assert (near["driver"], near["nic"], near["details"]["doorbell"]) == ("mlx5", "mlx5_0:1", "regular")
    why = {name: one["why"] for name, one in report["answers"].items()}
    assert "no NIC took part" in why["byte-order"]
    assert "1 failed (rdma/test_reads.py::test_fetch_add_gives" in why["byte-order"]
    assert "no DOCA SDK was found" in why["sdk"]
    assert report["findings"][-1]["check"] == "transfer"


@pytest.mark.parametrize(
    ("number", "said"),
    [
        pytest.param(signal.SIGINT, "proxy", marks=pytest.mark.slow),
        pytest.param(signal.SIGHUP, "no-atomics", marks=pytest.mark.thorough),
    ],
)
def test_interrupts_leave_a_whole_report(tmp_path, lab, number, said):
    command, output = [*COMMAND, *["--quick"] * (said != "proxy")], b""
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | lab, stdout=subprocess.PIPE) as run:
        try:
            while said.encode() not in output:
                output += (more := run.stdout.read1())
                assert more, output
            assert read(tmp_path, 130)["stages"][said]["outcome"] == "not run"  # what a crash of the host would leave
            for _ in range(2):
                run.send_signal(number)
            assert run.wait(60) == 130
        finally:
            run.kill()
    assert outcomes(read(tmp_path, 130)) == {"proxy": "passed"} | {said: "cut short"}


@pytest.mark.thorough
def test_a_stage_that_overruns_fails_and_keeps_the_results_so_far(tmp_path, lab):
    report = certify(tmp_path, lab, "--stage=proxy", "--limit=15", status=1)
    stage = report["stages"]["proxy"]
    assert stage["reason"].startswith("it took over 15 s")
    assert {one["finished"] for one in stage["tests"][1:]} == {True, False}


@pytest.mark.thorough
def test_a_stage_whose_first_transfer_crashes_runs_no_more(tmp_path, lab):
    report = certify(tmp_path, lab | planting(tmp_path, CRASH), "--stage=host-rings", status=1)
    stage = report["stages"]["host-rings"]
    assert [(one["name"], one["outcome"]) for one in stage["tests"]] == [("first_transfer", "failed")]
    assert "Segmentation fault" in stage["reason"]


@pytest.mark.thorough
def test_with_no_nic_nothing_is_tested_and_a_named_one_is_a_failure(tmp_path):
    report = certify(tmp_path, {}, status=3)
    assert set(outcomes(report).values()) == {"unavailable"}
    report = certify(tmp_path, {}, "--nic=mlx5_9", "--stage=proxy", status=1)
    assert report["objections"][0].startswith("The NIC mlx5_9 does not open")


@pytest.mark.thorough
@pytest.mark.timeout(7200)
@pytest.mark.parametrize("quick", [True, False], ids=["quick", "whole"])
def test_every_stage_passes_that_needs_no_gpu(tmp_path, lab, quick):
    with private_network(mtu=9000):
        ports = {"mlx5_0": [double.Port()], "mlx5_1": [double.roce(interface=NEAR)], "mlx5_2": [double.Port()]}
        variables = lab | double.Double(tmp_path, ports, real_time=True, wait_on_time=True).env
        listen = [*two_hosts.COMMAND, "--backend=verbs_open", "--listen=127.0.0.1:0"]
        variables |= StandIn(tmp_path / "sdk").env
        with two_hosts.started(listen, tmp_path, "listener", variables) as listener:
            named = "--nic=mlx5_0:1", f"--source={NEAR}", f"--peer={FAR}", f"--connect={listener.address()}"
            named += ("--second-nic=mlx5_2:1", *["--quick"] * quick)
            report = certify(tmp_path, variables, *named, status=3, seconds=7000)
    assert outcomes(report) == {
        one.name: "unavailable" if "gpu" in one.settings.values() else "passed" for one in plan.load().stages
    }
    assert all(one["why_no_card"] for one in report["stages"].values())
    for question in plan.load().questions:
        if not quick and set(question.stages) - {one for one, word in outcomes(report).items() if word != "passed"}:
            assert "On the stand-in" in report["answers"][question.name]["why"]
