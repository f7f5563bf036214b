"""How `gpunetio certify` weighs its evidence, and that its questions fit the suite, the config and the manual."""

import contextlib
import json
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import gpunetio
from gpunetio.cli._main import main
from gpunetio_conformance import cards
from gpunetio_conformance.certify import page, plan
from gpunetio_conformance.certify.record import Record, StageRecord
from gpunetio_conformance.certify.session import conclude
from gpunetio_conformance.facts import Facts
from gpunetio_conformance.verdict import Result

PLAN = plan.load()
HARDWARE = Path(__file__).parents[2] / "docs/hardware.md"


def test_the_manual_lists_what_the_command_does(capsys):
    assert main(["certify", "--list"]) == 0
    assert HARDWARE.read_text().endswith(capsys.readouterr().out), "Paste in the output of `gpunetio certify --list`."


def test_every_stage_serves_a_question_and_every_question_has_a_method():
    assert {name for one in PLAN.questions for name in one.stages} == {one.name for one in PLAN.stages}
    assert {name for one in PLAN.questions for name in one.needs} == set(PLAN.needs)
    assert [one.name for one in PLAN.questions if bool(one.stages) == bool(one.by_hand)] == []
    assert len({one.name for one in PLAN.questions}) == len(PLAN.questions)


@pytest.mark.parametrize("stage", [one for one in PLAN.stages if one.backend], ids=lambda stage: stage.name)
def test_a_stage_s_settings_are_valid(monkeypatch, stage):
    for name, value in PLAN.variables(stage).items():
        monkeypatch.setenv(name, value)
    where = {"source": "absent.pcap"} if stage.kind == "eth" else {}
    with contextlib.suppress(gpunetio.Unavailable):  # and not ConfigError
        gpunetio.open("eth" if where else "rdma", backend=stage.backend, **where).close()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["rdma", "eth", pytest.param("team", marks=pytest.mark.thorough)])
def test_every_choice_of_tests_selects_some(family):
    command = [sys.executable, "-m", "gpunetio_conformance", "--family", family, "--collect-only", "-q"]
    listed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    names = [plan.FIRST_TRANSFER, *re.findall(rf"{family}/test_.*", listed)]
    stages = {one.name for one in PLAN.stages if one.family == family}
    choices = [choice for one in PLAN.questions if stages & set(one.stages) for choice in one.tests]
    assert [one for one in (*choices, *PLAN.quick[family]) if not any(plan.selects(one, name) for name in names)] == []


def ran(name="host-rings", *, executor="cuda", outcomes=("passed", "passed"), **fields):
    """A stage on a NIC, with the tests of the question "doorbell"."""
    near = Facts(backend="verbs_open", driver="mlx5", tier="direct", executor=executor, hardware="", why_no_card="")
    names = plan.FIRST_TRANSFER, "rdma/test_posting.py::test_<b>"
    tests = [
        Result(name=test, outcome=outcome or "skipped", finished=bool(outcome))
        for test, outcome in zip(names, outcomes, strict=True)
    ]
    usual = {"ends": {"near": near}, "why_no_card": "", "is_whole": True, "tests": tests, "command": "x", "reason": ""}
    return StageRecord(name=name, **usual | {"outcome": "failed" if "failed" in outcomes else "passed"} | fields)


def concluded(*stages):
    given = {one.name: one for one in stages}
    every = [given.get(one.name, StageRecord(name=one.name)) for one in PLAN.stages]
    record = Record(gpunetio="0", command="", stages=every, finished=True)
    conclude(record, PLAN, [])
    return record, {one.name: one for one in record.answers}


FAILING = "passed", "failed"


@pytest.mark.parametrize(
    ("stages", "answer", "words", "status"),
    [
        ([ran()], "confirmed", "in host-rings", 0),
        ([ran(outcomes=FAILING)], "refuted", "in host-rings", 1),
        ([ran(), ran("gpu-rings", outcomes=FAILING)], "refuted", "in gpu-rings", 1),
        ([ran(why_no_card="rxe0 is software")], "not tested", "rxe0 is software", 3),
        ([ran(why_no_card="rxe0 is software", outcomes=FAILING)], "not tested", "1 failed", 1),
        ([ran(executor="cpu")], "not tested", "needs a GPU", 3),
        ([ran(is_whole=False)], "not tested", "only some", 3),
        ([ran(outcomes=("passed", None))], "not tested", "only some", 0),
        ([ran(outcomes=("passed", "skipped"))], "not tested", "did not run", 0),
        ([ran("proxy", outcomes=FAILING)], "not tested", "none of its tests ran", 1),
    ],
)
def test_only_a_whole_run_on_a_nic_confirms_and_only_a_nic_refutes(stages, answer, words, status):
    record, answers = concluded(*stages)
    assert (answers["doorbell"].answer, record.status) == (answer, status)
    assert words in answers["doorbell"].why
    assert ("No NIC was tested" in record.summary) == bool(stages[0].why_no_card)


@pytest.mark.parametrize(
    ("reason", "why_no_card", "answer"),
    [("Bad address.", "", "refuted"), ("Bad address.", "a double", "not tested"), ("It is down.", "", "not tested")],
)
def test_a_refusal_to_open_refutes_only_if_it_is_the_expected_one_from_a_nic(reason, why_no_card, answer):
    stage = StageRecord(name="host-rings", outcome="unavailable", reason=reason, why_no_card=why_no_card)
    assert concluded(stage)[1]["host-memory"].answer == answer


def test_tests_that_each_host_ran_alone_say_nothing_of_the_link():
    alone = Result(name="rdma/test_x.py::test_x", direction="listener alone", outcome="passed", finished=True)
    crossing = alone.model_copy(update={"direction": "listener to connector", "crosses": True})
    assert concluded(ran("link", tests=[alone]))[1]["fabric"].answer == "not tested"
    assert concluded(ran("link", tests=[alone, crossing]))[1]["fabric"].answer == "confirmed"


def test_the_page_has_every_answer_and_failure_and_no_foreign_markup():
    record, _ = concluded(ran(outcomes=FAILING))
    text = page.render(record)
    assert len(re.findall('<b class="(?:confirmed|refuted|not tested)">', text)) == len(PLAN.questions)
    assert "<h3>rdma/test_posting.py::test_&lt;b&gt;</h3>" in text
    assert json.loads(record.model_dump_json())["version"] == 1


@pytest.mark.parametrize(
    ("info", "driver", "variable", "words"),
    [
        ({}, "mlx5_core", None, ""),
        ({}, "mlx5_core", "SYSFS_PATH", "SYSFS_PATH is set"),
        ({}, "mlx5_core", "LD_PRELOAD", "LD_PRELOAD is set"),
        ({}, "vmw_pvrdma", None, "a hypervisor's"),
        ({"nic": "mlx5_1:1"}, "mlx5_core", None, "no PCI function"),
        ({"software": True}, "mlx5_core", None, "is software"),
        ({"tier": "host_only"}, "mlx5_core", None, "uses no NIC"),
    ],
)
def test_a_card_is_a_pci_function_that_nothing_may_stand_in_for(tmp_path, monkeypatch, info, driver, variable, words):
    (device := tmp_path / "class/infiniband/mlx5_0/device").mkdir(parents=True)
    (device / "subsystem").symlink_to(tmp_path / "bus/pci")
    (device / "driver").symlink_to(tmp_path / "bus/pci/drivers" / driver)
    monkeypatch.setattr(cards, "SYSFS", tmp_path)
    for name in "SYSFS_PATH", "LD_PRELOAD":
        monkeypatch.setenv(name, "x" * (name == variable))
    usual = {"tier": "direct", "driver": "mlx5", "nic": "mlx5_0:1", "software": False}
    why = cards.why_no_card(SimpleNamespace(**usual | info))
    assert (words in why, bool(why)) == (True, bool(words))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--report out.txt", "no known format"),
        ("--report absent/out.json", "cannot be written"),
        ("--source lo", "two ends of one cable"),
        ("--source lo --peer lo", "two ends of one cable"),
        ("--connect nowhere", "HOST:PORT"),
        ("--second-nic mlx5_1", "goes with --nic"),
        ("--stage prox", "Did you mean 'proxy'"),
        ("--stage link", "no other host was named"),
        ("--stage eth", "no ports were named"),
    ],
)
def test_bad_usage_runs_nothing_and_writes_nothing(tmp_path, monkeypatch, capsys, arguments, words):
    monkeypatch.chdir(tmp_path)
    assert main(["certify", *arguments.split()]) == 2
    assert words in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []
