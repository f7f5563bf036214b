"""Benchmarks of gpunetio.moe."""

from gpunetio_benchmarks.moe import exchange, host_time, traffic

BENCHMARKS = exchange.BENCHMARK, host_time.BENCHMARK, traffic.BENCHMARK
