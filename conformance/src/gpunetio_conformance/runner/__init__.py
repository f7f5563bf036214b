"""Runs the suite in worker processes, so that a crash or a hang fails one test and the run goes on."""

from gpunetio_conformance.runner.conclusion import conclude
from gpunetio_conformance.runner.supervisor import supervise

__all__ = ["conclude", "supervise"]
