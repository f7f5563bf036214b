"""Pages whose every word says where it came from."""

import time
from collections.abc import Callable
from typing import Any

import numpy
from numpy.typing import NDArray

from gpunetio_benchmarks.harness import WrongResult

Indices = NDArray[numpy.int32]


def scattered(pages: int, count: int) -> tuple[Indices, Indices]:
    """Destinations and sources, the same in every process."""
    random = numpy.random.default_rng(count)
    return random.permutation(pages)[:count].astype("int32"), random.permutation(pages)[:count].astype("int32")


def numbered(xp: Any, shape: tuple[int, ...], owner: int) -> Any:
    return (xp.arange(shape[0] * shape[1], dtype="uint64") + (owner + 1 << 48)).reshape(shape)


def verify_moved(xp: Any, found: Any, owner: int, sender: int, dst: Indices, src: Indices) -> None:
    """Those pages must be the sender's, and all others still the owner's."""
    expected = numbered(xp, found.shape, owner)
    expected[xp.asarray(dst)] = numbered(xp, found.shape, sender)[xp.asarray(src)]
    if wrong := int((found != expected).any(axis=1).sum()):
        raise WrongResult(f"Wrong words in {wrong} pages. Run `gpunetio conformance`.")


def milliseconds(call: Callable[..., object], *arguments: object) -> Callable[[], float]:
    def run() -> float:
        start = time.perf_counter()
        call(*arguments)
        return (time.perf_counter() - start) * 1e3

    return run
