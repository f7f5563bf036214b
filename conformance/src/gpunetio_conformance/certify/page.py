"""The report as one HTML page."""

import itertools
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from gpunetio_conformance.certify.record import PASSED, Record, StageRecord
from gpunetio_conformance.reports.markup import Content, document, folded, pairs, section, status, table, tag
from gpunetio_conformance.reports.page import describe_end, describe_failure
from gpunetio_conformance.verdict import count


def render(record: Record) -> str:
    header = tag(
        "header",
        tag("h1", "gpunetio certify"),
        tag("p", record.summary),
        tag("ul", *(tag("li", one) for one in record.objections)),
        tag("p", tag("small", f"{record.command}, written {record.written} by gpunetio {record.gpunetio}")),
        kind="failed" if record.objections else "passed" if record.status == PASSED else "",
    )
    return document(
        f"gpunetio certify: {record.summary}",
        header,
        *section("Questions", _answers(record)),
        *section("Stages", map(_stage, record.stages)),
        *section("The machine", _machine(record)),
    )


def _answers(record: Record) -> Iterator[Element]:
    for topic, answers in itertools.groupby(record.answers, lambda one: one.topic):
        rows: list[list[Content]] = []
        for one in answers:
            notes = [one.why, *([f"The usual signs: {one.if_wrong}."] if one.answer == "refuted" else [])]
            evidence = [folded("Evidence", tag("pre", "\n".join(one.evidence)))] if one.evidence else []
            rows.append([status(one.answer), tag("div", one.assumption, *(tag("small", x) for x in notes), *evidence)])
        yield table(["Answer", topic], rows)


def _stage(stage: StageRecord) -> Element:
    facts: dict[str, Content] = {"Reason": stage.reason}
    if stage.tests:
        facts["Tests"] = ", ".join(f"{number} {outcome}" for outcome, number in count(stage.tests).items())
        facts["Ran on"] = f"no NIC, as {stage.why_no_card}" if stage.why_no_card else "a NIC"
    if stage.command:
        facts |= {"Seconds": f"{stage.seconds:g}", "Repeat": tag("pre", stage.command)}
    return tag(
        "article",
        tag("h3", f"{stage.name}: ", status(stage.outcome)),
        pairs(facts),
        *(folded(f"The {name} end", describe_end(name, end)) for name, end in stage.ends.items()),
        *(describe_failure(one) for one in stage.tests if one.outcome == "failed"),
        *([folded("The end of its output", tag("pre", stage.output))] if stage.output else []),
        kind=stage.outcome,
    )


def _machine(record: Record) -> Iterator[Element]:
    yield pairs(record.machine)
    rows: list[list[Content]] = [
        [status(one.level), tag("div", f"{one.check}: {one.detail}", tag("small", one.remedy))]
        for one in record.findings
    ]
    yield table(["Doctor", "Finding"], rows)
    yield from (folded(tool, tag("pre", output)) for tool, output in record.tools.items())
