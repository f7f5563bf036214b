"""The report as JUnit XML."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import gpunetio
from gpunetio_conformance.reports.data import VERSION, now, outcome_of
from gpunetio_conformance.text import printable
from gpunetio_conformance.verdict import Result, Verdict


def render(verdict: Verdict) -> str:
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name="gpunetio conformance", timestamp=now())
    properties = SubElement(suite, "properties")
    for name, value in _properties(verdict):
        SubElement(properties, "property", name=name, value="" if value is None else str(value))
    for result in verdict.results.values():
        _add_case(suite, result)
    # A reader of JUnit sees only test cases, so what else is wrong with the run needs one.
    objections = verdict.objections()
    if len(objections) > any(one.failed_unexpectedly for one in verdict.results.values()):
        case = SubElement(suite, "testcase", classname="conformance", name="verdict", time="0")
        SubElement(case, "failure", message=objections[0]).text = "\n".join(objections)
    for name, path in ("tests", "testcase"), ("failures", "*/failure"), ("skipped", "*/skipped"):
        suite.set(name, str(len(suite.findall(path))))
    suite.set("errors", "0")
    indent(root)
    return printable(tostring(root, "unicode"))


def _properties(verdict: Verdict) -> Iterator[tuple[str, object]]:
    yield from (("version", VERSION), ("gpunetio", gpunetio.__version__), ("family", verdict.family))
    yield from (("strict", str(verdict.strict).lower()), ("seed", verdict.seed), ("soak", verdict.soak))
    yield "deselected", verdict.deselected
    for end, facts in verdict.ends.items():
        for name, value in facts.model_dump(exclude={"findings"}).items():
            if isinstance(value, dict):
                yield from ((f"{end}.{name}.{key}", one) for key, one in value.items())
            else:
                yield f"{end}.{name}", " ".join(value) if isinstance(value, list) else value
        for place, one in enumerate(facts.findings):
            yield f"{end}.findings.{place}", f"{one.level}: {one.check}: {one.detail} {one.remedy}".rstrip()
    yield from ((f"guarantee.{number}", outcome_of(counts)) for number, counts in verdict.by_guarantee().items())
    yield from ((f"capability.{name}", outcome_of(counts)) for name, counts in verdict.by_capability().items())


def _add_case(suite: Element, result: Result) -> None:
    file, _, name = result.label.partition("::")
    case = SubElement(suite, "testcase", classname=file, name=name, time=f"{result.seconds:.3f}")
    if result.outcome == "skipped":
        SubElement(case, "skipped", message=result.message)
    elif result.outcome == "failed":
        if result.known_failure is None:
            element = SubElement(case, "failure", message=f"expected {result.expected}, got {result.actual}")
        else:
            element = SubElement(case, "skipped", message=f"known failure: {result.known_failure}")
        element.text = f"expected: {result.expected}\nactual: {result.actual}\nrepeat: {result.command}\n\n"
        element.text += result.message
