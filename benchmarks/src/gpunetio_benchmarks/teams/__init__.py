"""Benchmarks of teams."""

from gpunetio_benchmarks.teams import all_reduce, barrier, experts, on_the_cpu, scale, start

BENCHMARKS = tuple(module.BENCHMARK for module in (barrier, all_reduce, on_the_cpu, start, scale, experts))
