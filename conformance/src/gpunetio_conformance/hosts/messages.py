"""What the two hosts say to each other, apart from the packets of operations.py."""

import functools
import hashlib
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

import gpunetio
from gpunetio.backend import Wire
from gpunetio_conformance.facts import Facts, Finding
from gpunetio_conformance.hosts.operations import MAX_PACKET, Text, Word
from gpunetio_conformance.transport.channel import Protocol
from gpunetio_conformance.verdict import Result

PROTOCOL = Protocol("conformance", 1, MAX_PACKET)
MAX_TESTS = 5000
MAX_RESULT = 256 << 10  # bytes of JSON
LONGEST_SOAK = 7 * 24 * 3600

Name = Annotated[str, Field(max_length=500)]
Names = Annotated[list[Name], Field(max_length=MAX_TESTS)]


@functools.cache
def suite_version() -> str:
    """The release, and a digest of the tests and all that serves them."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(path for kind in ("py", "cu") for path in package.rglob(f"*.{kind}")):
        digest.update(path.read_bytes())
    return f"{gpunetio.__version__} ({digest.hexdigest()[:12]})"


class Version(Wire):
    """First, and alone, since another suite's next message may have any form."""

    suite: Name


class Hello(Wire):
    facts: Facts
    pyverbs: bool
    strict: bool
    reports: bool
    family: Literal["rdma", "team"] = "rdma"  # the connector's family, seed and soak count
    seed: Word
    soak: Annotated[float, Field(gt=0, le=LONGEST_SOAK)] | None


class Findings(Wire):
    findings: Annotated[list[Finding], Field(max_length=1000)]


class YourTurn(Wire):
    names: Names


class Abandon(Wire):
    """The test has ended without `Clear`. A request that still waits gets its reply now."""

    kind: Literal["abandon"] = "abandon"


class Tested(Wire):
    kind: Literal["tested"] = "tested"
    result: Result


class Over(Wire):
    kind: Literal["over"] = "over"
    problems: Annotated[list[Text], Field(max_length=MAX_TESTS)]
    left_out: Names
    cut_short: bool


class News(Wire):
    """From the host that runs the tests."""

    news: Annotated[Abandon | Tested | Over, Field(discriminator="kind")]


class Goodbye(Wire):
    """Closing a socket may discard what it has yet to send, so whoever spoke last waits for this."""

    goodbye: Literal[True] = True
