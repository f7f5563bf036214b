"""Scattered pages, moved by one call from Python."""

from gpunetio_benchmarks.pages import between, from_host, memory

BENCHMARKS = between.BENCHMARK, from_host.BENCHMARK, memory.BENCHMARK
