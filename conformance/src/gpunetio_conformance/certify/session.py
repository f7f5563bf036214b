"""`gpunetio certify`, from the arguments to the exit status."""

import argparse
import collections
import shlex
import socket
import sys
from pathlib import Path

import gpunetio
from gpunetio.backend import suggest
from gpunetio_conformance import reports
from gpunetio_conformance.certify import machine, page, plan
from gpunetio_conformance.certify.answers import answer
from gpunetio_conformance.certify.children import Children
from gpunetio_conformance.certify.record import FAILED, INTERRUPTED, NOTHING_CONFIRMED, PASSED, Record, StageRecord
from gpunetio_conformance.certify.stages import Runner
from gpunetio_conformance.reports.data import now
from gpunetio_conformance.text import one_line, show
from gpunetio_conformance.transport.sockets import Endpoint


def run(arguments: argparse.Namespace) -> int:
    whole, children = plan.load(), Children()
    _check(arguments, whole)
    record = Record(
        gpunetio=gpunetio.__version__,
        command=shlex.join(["gpunetio", *sys.argv[1:]]),
        machine=machine.describe(),
        stages=[StageRecord(name=stage.name) for stage in whole.stages],
    )
    runner, problems = Runner(whole, arguments, children), list[str]()
    for stage, entry in zip(whole.stages, record.stages, strict=True):
        entry.reason = runner.why_not(stage) or entry.reason

    def save() -> None:
        """After each step, since a faulty driver may take the host down."""
        conclude(record, whole, problems)
        _write(record, arguments.report)

    with children.noting_interrupts():
        if refusal := runner.choose_nic():
            problems.append(f"The NIC {arguments.nic} does not open: {refusal}")
        record.machine["nic"] = runner.nic or "none"
        if not children.interrupted:
            record.findings = machine.ask_doctor(children, runner.variables)
        for stage, entry in zip(whole.stages, record.stages, strict=True):
            if not children.interrupted and not runner.why_not(stage):
                save()
                show(f"{stage.name:<16}")
                runner.run(stage, entry)
                show(
                    one_line(f"{entry.outcome} in {entry.seconds:g} s" + (entry.reason and f": {entry.reason}")) + "\n"
                )
        record.tools = machine.ask_tools(children)
        record.finished = not children.interrupted
        save()
        lines = [f"{one.answer}: {one.assumption}" for one in record.answers if one.answer == "refuted"]
        lines += [*(f"FAIL: {one}" for one in record.objections), record.summary, f"The report is {arguments.report}."]
        show("\n" + "".join(f"{one_line(line)}\n" for line in lines))
    return record.status


def conclude(record: Record, whole: plan.Plan, problems: list[str]) -> None:
    record.written = now()
    record.answers = [answer(question, whole, record.stages) for question in whole.questions]
    counts = collections.Counter(one.answer for one in record.answers)
    record.objections = [
        *problems,
        *(f"doctor's check '{one.check}' failed: {one.detail}" for one in record.findings if one.level == "failure"),
        *(f"The stage {one.name} failed: {one.reason}" for one in record.stages if one.outcome == "failed"),
        *([f"Assumptions refuted: {counts['refuted']}."] if counts["refuted"] else []),
    ]
    for kind, option in ("eth", "--source"), ("link", "--connect"), ("nics", "--second-nic"):
        asked = [
            one for one, stage in zip(record.stages, whole.stages, strict=True) if stage.kind == kind and one.command
        ]
        if record.finished and asked and all(one.outcome == "unavailable" for one in asked):
            record.objections.append(f"No device opened for {option}: {asked[0].reason}")
    record.summary = ", ".join(f"{counts[word]} {word}" for word in ("confirmed", "refuted", "not tested")) + "."
    if not any(one.tests and not one.why_no_card for one in record.stages):
        record.summary += " No NIC was tested."
    if not record.finished:
        record.summary += " The run was cut short."
        record.status = INTERRUPTED
    else:
        record.status = FAILED if record.objections else PASSED if counts["confirmed"] else NOTHING_CONFIRMED


def _write(record: Record, path: Path) -> None:
    text = record.model_dump_json(indent=1) if path.suffix.lower() == ".json" else page.render(record)
    reports.write_whole(text + "\n", path)


def _check(arguments: argparse.Namespace, whole: plan.Plan) -> None:
    if arguments.report.suffix.lower() not in (".html", ".json"):
        raise gpunetio.UsageError(f"The report {arguments.report} has no known format. End its name in .html or .json.")
    reports.check_writable(arguments.report)
    if arguments.source is not None or arguments.peer is not None:
        interfaces = [name for _, name in socket.if_nameindex()]
        if arguments.source == arguments.peer or not {arguments.source, arguments.peer} <= set(interfaces):
            raise gpunetio.UsageError(
                f"--source and --peer name the two ends of one cable. This machine has {', '.join(interfaces)}."
            )
    if arguments.second_nic and arguments.nic in (None, arguments.second_nic):
        raise gpunetio.UsageError("--second-nic goes with --nic, which names another port.")
    if arguments.connect is not None:
        Endpoint.parse(arguments.connect, listening=False)
    stages = {stage.name: stage for stage in whole.stages}
    for name in arguments.stage or ():
        if name not in stages:
            raise gpunetio.UsageError(f"There is no stage {name!r}. {suggest(name, stages)}")
        if reason := Runner(whole, arguments, Children()).why_not(stages[name]):
            raise gpunetio.UsageError(f"The stage {name} cannot run: {reason}.")
