"""The report as one HTML page."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

import gpunetio
from gpunetio_conformance.facts import Facts
from gpunetio_conformance.reports.data import VERSION, now, outcome_of
from gpunetio_conformance.reports.markup import Content, document, folded, lines, pairs, section, status, table, tag
from gpunetio_conformance.verdict import Outcome, Result, Verdict


def render(verdict: Verdict) -> str:
    objections = verdict.objections()
    title = f"gpunetio conformance, {verdict.family}"
    results = verdict.results.values()
    failed = [one for one in results if one.outcome == "failed"]
    return document(
        f"{'FAIL' if objections else 'PASS'}: {title}",
        _header(verdict, title, objections),
        *section("Guarantees and capabilities", _claims(verdict)),
        *section("Failures", (describe_failure(one) for one in failed if one.known_failure is None)),
        *section("Known failures", (describe_failure(one) for one in failed if one.known_failure is not None)),
        *section("What was tested", _ends(verdict)),
        *section("Tests", _tests(verdict)),
    )


def _header(verdict: Verdict, title: str, objections: list[str]) -> Element:
    word, kind = ("FAIL", "failed") if objections else ("PASS", "passed")
    about = ["strict" if verdict.strict else "not strict", f"seed {verdict.seed}"]
    about += [f"soak of {verdict.soak:g} s"] if verdict.soak else []
    about += [f"written {now()} by gpunetio {gpunetio.__version__}", f"report version {VERSION}"]
    notes = [
        f"{name}: {end.backend}/{end.driver} on {end.nic or 'no NIC'} ({end.tier}), {end.executor} executor"
        for name, end in verdict.ends.items()
    ]
    known = sum(one.outcome == "failed" and not one.failed_unexpectedly for one in verdict.results.values())
    notes.append(f"Tests: {_in_words(verdict.totals())}." + (f" Of the failures, {known} known." if known else ""))
    if verdict.left_out or verdict.deselected:
        notes.append(f"This was not the whole suite. Tests deselected: {verdict.deselected}.")
    return tag(
        "header",
        tag("h1", tag("b", word, kind=kind), f" {title}"),
        *(tag("p", note) for note in notes),
        *([tag("ul", *(tag("li", one) for one in objections))] if objections else []),
        tag("p", tag("small", ", ".join(about))),
        kind=kind,
    )


def _claims(verdict: Verdict) -> Iterator[Element]:
    ways = verdict.directions or [""]
    headings = [way or "Result" for way in ways]
    guarantees, capabilities = [verdict.by_guarantee(way) for way in ways], [verdict.by_capability(way) for way in ways]
    rows: list[list[Content]]
    rows = [[f"{n}. {words}", *(_cell(way[n]) for way in guarantees)] for n, words in verdict.guarantees.items()]
    yield table(["Guarantee", *headings], rows, "counts")
    rows = [[name, *(_cell(way[name]) for way in capabilities)] for name in capabilities[0]]
    if rows:
        yield table(["Capability", *headings], rows, "counts")


def _cell(counts: dict[Outcome, int]) -> Element:
    return tag("div", status(outcome_of(counts)), tag("small", _in_words(counts)))


def _in_words(counts: dict[Outcome, int]) -> str:
    return ", ".join(f"{number} {outcome}" for outcome, number in counts.items() if number) or "none run"


def describe_failure(result: Result) -> Element:
    facts: dict[str, Content] = {
        "Reason": result.known_failure or "",
        "Guarantees": ", ".join(map(str, result.guarantees)),
        "Capabilities": ", ".join(result.capabilities),
    }
    values = {"Expected": result.expected, "Actual": result.actual, "Repeat": result.command}
    facts |= {name: tag("pre", value) for name, value in values.items() if value}
    whole = folded("The whole message", tag("pre", result.message))
    kind = "failed" if result.known_failure is None else "known"
    return tag("article", tag("h3", result.label), pairs(facts), whole, kind=kind)


def _ends(verdict: Verdict) -> Iterator[Element]:
    if verdict.ends:
        yield tag("div", *(describe_end(name, end) for name, end in verdict.ends.items()), kind="ends")


def describe_end(name: str, end: Facts) -> Element:
    details = dict(end.details)
    facts = {
        "Host": end.host,
        "Versions": lines(end.versions),
        "Backend": f"{end.backend}, driver {end.driver} ({end.tier})",
        "Protocol": end.protocol,
        "GPU": f"{end.hardware} (GPU {end.gpu})" if end.gpu is not None else f"none: kernels ran on {end.hardware}",
        "NIC": end.nic or "none",
        "Firmware": details.pop("firmware", "not reported"),
        "Topology": details.pop("path", "not reported"),
        "Capabilities": ", ".join(end.capabilities),
        "Limits": lines(end.limits),
        "Details": lines(details),
        "Settings": lines(end.settings),
        "Known failures": lines(end.known_failures),
    }
    rows: list[list[Content]] = [
        [status(one.level), tag("div", f"{one.check}: {one.detail}", tag("small", one.remedy))] for one in end.findings
    ]
    findings = [table(["Doctor", "Finding"], rows)] if rows else []
    return tag("div", tag("h3", f"The {name} end"), pairs(facts), *findings)


def _tests(verdict: Verdict) -> Iterator[Element]:
    for outcome in ("skipped", "passed"):
        rows: list[list[Content]] = [
            [tag("div", one.label, tag("small", one.message))]
            for one in verdict.results.values()
            if one.outcome == outcome
        ]
        if rows:
            yield folded(f"{len(rows)} {outcome}", table([], rows))
    if verdict.left_out:
        yield folded("Claims left out", table([], [[name] for name in verdict.left_out]))
