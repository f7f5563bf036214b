"""Benchmarks. Each verifies what it moved, and measures its baseline in the same run."""

from gpunetio.bench.session import Benchmark, Row, Session, WrongResult

__all__ = ["Benchmark", "Row", "Session", "WrongResult"]
