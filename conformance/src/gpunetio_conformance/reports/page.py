"""The report as one HTML page, with no script and no outside resource.

It is built as a tree, so no string can become markup."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

import gpunetio
from gpunetio_conformance.facts import Facts
from gpunetio_conformance.reports.data import VERSION, now, outcome_of
from gpunetio_conformance.text import printable
from gpunetio_conformance.verdict import Outcome, Result, Verdict

Content = Element | str
POLICY = {"http-equiv": "Content-Security-Policy", "content": "default-src 'none'; style-src 'unsafe-inline'"}


def render(verdict: Verdict) -> str:
    objections = verdict.objections()
    title = f"gpunetio conformance, {verdict.family}"
    head = _tag(
        "head",
        Element("meta", charset="utf-8"),
        Element("meta", POLICY),
        Element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        _tag("title", f"{'FAIL' if objections else 'PASS'}: {title}"),
        _tag("style", Path(__file__).with_suffix(".css").read_text()),
    )
    results = verdict.results.values()
    failed = [one for one in results if one.outcome == "failed"]
    body = _tag(
        "body",
        _header(verdict, title, objections),
        *_section("Guarantees and capabilities", _claims(verdict)),
        *_section("Failures", (_failure(one) for one in failed if one.known_failure is None)),
        *_section("Known failures", (_failure(one) for one in failed if one.known_failure is not None)),
        *_section("What was tested", _ends(verdict)),
        *_section("Tests", _tests(verdict)),
    )
    page = Element("html", lang="en")
    page.extend([head, body])
    return "<!doctype html>\n" + printable(tostring(page, "unicode", method="html"))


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
    return _tag(
        "header",
        _tag("h1", _tag("b", word, kind=kind), f" {title}"),
        *(_tag("p", note) for note in notes),
        *([_tag("ul", *(_tag("li", one) for one in objections))] if objections else []),
        _tag("p", _tag("small", ", ".join(about))),
        kind=kind,
    )


def _claims(verdict: Verdict) -> Iterator[Element]:
    ways = verdict.directions or [""]
    headings = [way or "Result" for way in ways]
    guarantees, capabilities = [verdict.by_guarantee(way) for way in ways], [verdict.by_capability(way) for way in ways]
    rows: list[list[Content]]
    rows = [[f"{n}. {words}", *(_cell(way[n]) for way in guarantees)] for n, words in verdict.guarantees.items()]
    yield _table(["Guarantee", *headings], rows, "counts")
    rows = [[name, *(_cell(way[name]) for way in capabilities)] for name in capabilities[0]]
    if rows:
        yield _table(["Capability", *headings], rows, "counts")


def _cell(counts: dict[Outcome, int]) -> Element:
    return _tag("div", _status(outcome_of(counts)), _tag("small", _in_words(counts)))


def _in_words(counts: dict[Outcome, int]) -> str:
    return ", ".join(f"{number} {outcome}" for outcome, number in counts.items() if number) or "none run"


def _failure(result: Result) -> Element:
    facts: dict[str, Content] = {
        "Reason": result.known_failure or "",
        "Guarantees": ", ".join(map(str, result.guarantees)),
        "Capabilities": ", ".join(result.capabilities),
    }
    values = {"Expected": result.expected, "Actual": result.actual, "Repeat": result.command}
    facts |= {name: _tag("pre", value) for name, value in values.items() if value}
    whole = _folded("The whole message", _tag("pre", result.message))
    kind = "failed" if result.known_failure is None else "known"
    return _tag("article", _tag("h3", result.label), _pairs(facts), whole, kind=kind)


def _ends(verdict: Verdict) -> Iterator[Element]:
    if verdict.ends:
        yield _tag("div", *(_end(name, end) for name, end in verdict.ends.items()), kind="ends")


def _end(name: str, end: Facts) -> Element:
    details = dict(end.details)
    facts = {
        "Host": end.host,
        "Versions": _lines(end.versions),
        "Backend": f"{end.backend}, driver {end.driver} ({end.tier})",
        "Protocol": end.protocol,
        "GPU": f"{end.hardware} (GPU {end.gpu})" if end.gpu is not None else f"none: kernels ran on {end.hardware}",
        "NIC": end.nic or "none",
        "Firmware": details.pop("firmware", "not reported"),
        "Topology": details.pop("path", "not reported"),
        "Capabilities": ", ".join(end.capabilities),
        "Limits": _lines(end.limits),
        "Details": _lines(details),
        "Settings": _lines(end.settings),
        "Known failures": _lines(end.known_failures),
    }
    rows: list[list[Content]] = [
        [_status(one.level), _tag("div", f"{one.check}: {one.detail}", _tag("small", one.remedy))]
        for one in end.findings
    ]
    findings = [_table(["Doctor", "Finding"], rows)] if rows else []
    return _tag("div", _tag("h3", f"The {name} end"), _pairs(facts), *findings)


def _tests(verdict: Verdict) -> Iterator[Element]:
    for outcome in ("skipped", "passed"):
        rows: list[list[Content]] = [
            [_tag("div", one.label, _tag("small", one.message))]
            for one in verdict.results.values()
            if one.outcome == outcome
        ]
        if rows:
            yield _folded(f"{len(rows)} {outcome}", _table([], rows))
    if verdict.left_out:
        yield _folded("Claims left out", _table([], [[name] for name in verdict.left_out]))


def _lines(values: Mapping[str, object]) -> str:
    return "\n".join(f"{name}: {value}" for name, value in values.items())


def _status(word: str) -> Element:
    return _tag("b", word, kind=word)


def _section(title: str, parts: Iterable[Element]) -> list[Element]:
    found = list(parts)
    return [_tag("section", _tag("h2", title), *found)] if found else []


def _folded(summary: str, content: Element) -> Element:
    return _tag("details", _tag("summary", summary), content)


def _pairs(values: Mapping[str, Content]) -> Element:
    shown = {name: value for name, value in values.items() if value != ""}
    return _tag("dl", *(part for name, value in shown.items() for part in (_tag("dt", name), _tag("dd", value))))


def _table(headings: list[str], rows: Iterable[Iterable[Content]], kind: str = "") -> Element:
    top = [_tag("tr", *(_tag("th", heading) for heading in headings))] if headings else []
    return _tag("table", *top, *(_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows), kind=kind)


def _tag(name: str, *contents: Content, kind: str = "") -> Element:
    element = Element(name, {"class": kind} if kind else {})
    for content in contents:
        if not isinstance(content, str):
            element.append(content)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + content
        else:
            element.text = (element.text or "") + content
    return element
