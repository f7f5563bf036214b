"""Writes a verdict to a file, in the format that its extension names."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import gpunetio
from gpunetio_conformance.verdict import Verdict

VERSION = 1

# XML 1.0 has no way to write these, and a backend's message may hold any.
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def check_path(path: Path) -> None:
    """Raises UsageError now for what `write` would find after the run. Leaves the file as it was."""
    if path.suffix.lower() not in _FORMATS:
        raise gpunetio.UsageError(f"The report {path} has no known format. End its name in .json, or .xml for JUnit.")
    try:
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            path.open("a").close()
        else:
            path.unlink()
    except OSError as error:
        raise _unwritable(path, error) from None


def write(verdict: Verdict, path: Path) -> None:
    try:
        path.write_text(_FORMATS[path.suffix.lower()](verdict) + "\n", encoding="utf-8")
    except OSError as error:
        raise _unwritable(path, error) from None


def _unwritable(path: Path, error: OSError) -> gpunetio.UsageError:
    return gpunetio.UsageError(f"The report {path} cannot be written: {error.strerror}. Name another file.")


def _device(verdict: Verdict) -> dict[str, str | None]:
    return {
        name: getattr(verdict.ends.get("near"), name, None)
        for name in ("backend", "driver", "tier", "nic", "executor", "hardware")
    }


def _json(verdict: Verdict) -> str:
    objections = verdict.objections()
    document = {
        "version": VERSION,
        "gpunetio": gpunetio.__version__,
        "family": verdict.family,
        "passed": not objections,
        "objections": objections,
        "strict": verdict.strict,
        "seed": verdict.seed,
        "soak": verdict.soak,
        "ends": {name: end.model_dump() for name, end in verdict.ends.items()},
        "totals": verdict.totals(),
        "guarantees": verdict.by_guarantee(),
        "capabilities": verdict.by_capability(),
        "tests": [result.model_dump() for result in verdict.results.values()],
    }
    return json.dumps(document, indent=2)


def _junit(verdict: Verdict) -> str:
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="gpunetio conformance")
    properties = ElementTree.SubElement(suite, "properties")
    about = {"version": VERSION, "gpunetio": gpunetio.__version__, "family": verdict.family, **_device(verdict)}
    for name, value in about.items():
        ElementTree.SubElement(properties, "property", name=name, value=str(value or ""))

    cases = [(one.name, one.outcome, one.message, one.seconds) for one in verdict.results.values()]
    # A reader of JUnit sees only test cases, so a run that fails for another reason needs one.
    if not verdict.totals()["failed"] and (objections := verdict.objections()):
        cases.append(("conformance::verdict", "failed", "\n".join(objections), 0))
    for test, outcome, message, seconds in cases:
        file, _, name = test.partition("::")
        case = ElementTree.SubElement(suite, "testcase", classname=file, name=name, time=f"{seconds:.3f}")
        if outcome != "passed":
            ElementTree.SubElement(case, "failure" if outcome == "failed" else "skipped").text = message
    outcomes = [case[1] for case in cases]
    suite.attrib.update(
        tests=str(len(cases)), failures=str(outcomes.count("failed")), skipped=str(outcomes.count("skipped"))
    )
    ElementTree.indent(root)
    return _NOT_XML.sub("\ufffd", ElementTree.tostring(root, "unicode"))


_FORMATS = {".json": _json, ".xml": _junit}
