from collections.abc import Iterable

from gpunetio.backend import Candidate, Finding, Request
from gpunetio.bench import Benchmark


def probe(blank: Candidate, source: object, request: Request) -> Candidate:
    return blank.unavailable("this driver is not built yet")


def diagnose(request: Request) -> Iterable[Finding]:
    return ()


def benchmarks() -> Iterable[Benchmark]:
    return ()
