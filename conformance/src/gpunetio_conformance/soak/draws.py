"""Random shapes, sizes and places."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy
from numpy.random import Generator
from numpy.typing import NDArray

from gpunetio_conformance.soak.rounds import WRAP_BITS

Numbers = NDArray[numpy.int64]
T = TypeVar("T")

SHAPES = [(1, 1), (1, 7), (1, 32), (2, 50), (1, 256), (5, 33), (4, 128)]  # blocks and threads; all fit a GPU at once
MARGIN = 32  # bytes that a cell takes beyond its size, at most


def pick(random: Generator, choices: Sequence[T]) -> T:
    return choices[int(random.integers(len(choices)))]


def shape(random: Generator, round_number: int) -> tuple[int, int]:
    """The first rounds take each in turn, so that whatever a shape needs exists once the soak is warm."""
    return SHAPES[-round_number] if round_number <= len(SHAPES) else pick(random, SHAPES)


def chance(random: Generator, count: Any) -> NDArray[numpy.bool_]:
    """A mask of none, a few, half or all."""
    return numpy.asarray(random.random(count) < pick(random, [0, 0.1, 0.5, 1]))


def before_a_wrap(random: Generator, within: int, bits: int | None = None) -> int:
    return (1 << (bits or pick(random, WRAP_BITS))) - 1 - int(random.integers(within))


def sizes(random: Generator, wanted: NDArray[numpy.bool_], room: int) -> Numbers:
    """Of every magnitude from 0, and often beside a power of two. Their cells fit `room`."""
    powers = random.uniform(-1, pick(random, [5, 9, 13, 17, 22]), wanted.shape)
    beside = 2 ** powers.round().clip(0) + random.integers(-1, 2, wanted.shape)
    drawn = numpy.where(random.random(wanted.shape) < 0.3, beside, 2**powers).astype(numpy.int64) * wanted
    order = random.permutation(drawn.size)
    spare = room - (MARGIN + 32) * drawn.size
    drawn.flat[order[drawn.flat[order].cumsum() > spare]] %= 32  # those that came too late for the room
    return drawn


def cells(random: Generator, lengths: Numbers, room: int) -> Numbers:
    """Multiples of 16, apart enough for a word, or for these lengths at a skew of up to 15."""
    widths = (lengths + MARGIN) // 16 * 16
    start = 16 * random.integers((room - widths.sum()) // 16 + 1)
    return numpy.asarray(start + widths.cumsum().reshape(widths.shape) - widths)
