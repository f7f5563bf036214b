"""One buffer for a very long transfer from its first half to its second, checked with no further copy of it."""

from collections.abc import Iterator

import numpy
from numpy.random import Generator
from numpy.typing import NDArray

from gpunetio_conformance.link import assert_same

PIECE = (4 << 20) + 13  # the pattern's period, which no power of two is a multiple of
GUARD = 64


class Halves:
    def __init__(self, random: Generator, nbytes: int) -> None:
        self.nbytes = nbytes
        self.target = nbytes + GUARD + int(random.integers(16))
        self.array = numpy.zeros(self.target + nbytes + GUARD, numpy.uint8)
        self._random = random

    def refill(self) -> None:
        """Gives the source bytes that the target has not seen."""
        self._pattern = self._random.integers(256, size=PIECE, dtype=numpy.uint8)
        for start, piece in self._pieces():
            self.array[start : start + piece.size] = piece

    def expect_copied(self, what: str) -> None:
        for start, piece in self._pieces():
            assert_same(self.array[self.target + start :][: piece.size], piece, f"The bytes of {what}, from {start}")
        for guard in self.array[self.nbytes : self.target], self.array[-GUARD:]:
            assert_same(guard, numpy.zeros_like(guard), f"The bytes around {what}")

    def _pieces(self) -> Iterator[tuple[int, NDArray[numpy.uint8]]]:
        for number, start in enumerate(range(0, self.nbytes, PIECE)):
            yield start, self._pattern[: self.nbytes - start] + numpy.uint8(number % 256)
