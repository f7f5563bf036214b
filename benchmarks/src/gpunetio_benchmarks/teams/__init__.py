"""Benchmarks of teams."""

from gpunetio_benchmarks.teams import all_reduce, barrier, on_the_cpu, scale, start, under_torch

BENCHMARKS = (
    *(module.BENCHMARK for module in (barrier, all_reduce, on_the_cpu, start, scale)),
    *under_torch.BENCHMARKS,
)
