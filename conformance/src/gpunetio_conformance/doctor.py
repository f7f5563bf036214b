"""Asks `gpunetio doctor`, in a process of its own, as it runs every backend's code."""

import os
import subprocess
import sys

from pydantic import BaseModel, ValidationError

from gpunetio_conformance.facts import Finding
from gpunetio_conformance.verdict import Verdict

SECONDS = 30


class _Answer(BaseModel):
    findings: list[Finding]


def findings(rdma_backend: str | None = None) -> list[Finding]:
    """Its trial transfer goes through that backend."""
    command = [sys.executable, "-P", "-m", "gpunetio", "doctor", "--json"]
    environment = os.environ | ({"GPUNETIO_RDMA__BACKEND": rdma_backend} if rdma_backend else {})
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=environment, timeout=SECONDS)
        return _Answer.model_validate_json(done.stdout).findings
    except subprocess.TimeoutExpired:
        detail = f"It did not finish in {SECONDS} s."
    except ValidationError:
        detail = f"It ended with status {done.returncode} and no findings."
    return [Finding(check="doctor", level="failure", detail=detail, remedy="Run `gpunetio doctor` to see why.")]


def add_findings(verdict: Verdict) -> None:
    if near := verdict.ends.get("near"):
        near.findings = findings(near.backend if verdict.family in ("rdma", "team") else None)
