"""What all sides share: the cases, their random data, the check of a result, and the stopwatch."""

import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy
from numpy.typing import NDArray

from gpunetio_benchmarks.harness import WrongResult, verify

Floats = NDArray[numpy.float32]

KIB, MIB = 1 << 10, 1 << 20
MESSAGE_BYTES = 64  # of a round trip, as in the kernels
# Each sum in place multiplies the values by the number of ranks. From this scale, 64 sums by 8 ranks stay finite.
SCALE, MOST_SUMS = 2.0**-96, 64
TOLERANCE = 1e-3  # as a share of one operand's range, for a baseline, which may add in any order
STAGGER = 1021  # values between the starts of two ranks' operands, which are cut from one pool


@dataclass(frozen=True)
class Place:
    rank: int
    size: int
    gather: Callable[[Any], list[Any]]  # every rank's JSON value; also a barrier


@dataclass(frozen=True)
class Case:
    exchange: Literal["barrier", "put and barrier", "round trip", "all-reduce", "DDP", "FSDP2"]
    nbytes: int
    calls: int  # in one kernel, graph or loop
    plays: int  # of that, in a timed run
    mode: Literal["kernel", "eager", "graph", "host"] = "kernel"  # "host" times only the calling thread
    plain: bool = False  # on an ordinary tensor, which peers cannot reach

    @property
    def count(self) -> int:
        return self.nbytes // 4


@dataclass(frozen=True)
class Form:
    """One way to do a case."""

    play: Callable[[], object]  # queues the case's calls
    reset: Callable[[Floats], object]  # takes this rank's operand, and spoils the last result
    result: Callable[[], Floats]
    in_place: bool = True
    trial: Callable[[], object] | None = None  # is checked in place of `play`, if that leaves nothing to check


def size_name(nbytes: int) -> str:
    return f"{nbytes // MIB} MiB" if nbytes >= MIB else f"{nbytes // KIB} KiB"


class Operands:
    def __init__(self, seed: int, ranks: int, count: int) -> None:
        pool = numpy.random.default_rng(seed).random(count + ranks * STAGGER, numpy.float32)
        # Thirds fill the mantissa, so that the order of a sum shows in its bits.
        pool = (pool - numpy.float32(0.5)) * numpy.float32(SCALE / 3)
        self.of_rank: list[Floats] = [pool[rank * STAGGER :][:count] for rank in range(ranks)]
        self._totals: dict[int, Floats] = {}

    def total(self, sums: int) -> Floats:
        """After so many all-reduces in place, each in rank order."""
        if sums not in self._totals:
            terms = self.of_rank if sums == 1 else [self.total(sums - 1)] * len(self.of_rank)
            self._totals[sums] = total = terms[0].copy()
            for term in terms[1:]:
                total += term
        return self._totals[sums]

    def verify_bits(self, what: str, result: Floats, sums: int) -> None:
        verify(f"bits of the {what}", result.view("uint32"), self.total(sums).view("uint32"))

    def verify_roughly(self, what: str, result: Floats, sums: int) -> None:
        expected, allowed = self.total(sums), TOLERANCE * SCALE / 3 * float(len(self.of_rank)) ** (sums - 1)
        verify(what, numpy.where(abs(result - expected) <= allowed, expected, result), expected)


class Side(ABC):
    """A job calls the public methods, on all ranks at once."""

    in_rank_order = False  # so that its sums are checked bit for bit

    def __init__(self, place: Place) -> None:
        self.place = place

    def ready(self) -> None:  # noqa: B027
        """Its answer shows that the imports are done."""

    def open(self, on_gpu: bool, seed: int, **settings: Any) -> int:
        """Gives the number of SMs that this rank has."""
        self.on_gpu, self._operands = on_gpu, functools.cache(functools.partial(Operands, seed, self.place.size))
        return self._open(**settings)

    def prepare(self, **case: Any) -> list[str]:
        self._case = Case(**case)
        self._prepared = self._forms(self._case)
        return list(self._prepared)

    def check(self, form: str) -> str:
        """Runs it once on random data, and says what is wrong, if anything."""
        chosen, operands = self._prepared[form], self._operands(self._case.count)
        chosen.reset(operands.of_rank[self.place.rank])
        self._synchronize()
        self.place.gather(None)
        (chosen.trial or chosen.play)()
        self._synchronize()
        self._raise_failure()
        try:
            self._verify(chosen, operands)
        except WrongResult as error:
            return str(error)
        return ""

    def microseconds(self, form: str) -> float:
        play, case = self._prepared[form].play, self._case
        play()  # lines the ranks up, which the command reached at different times
        self._synchronize()
        start = time.perf_counter()
        for _ in range(case.plays):
            play()
        self._synchronize()
        seconds = time.perf_counter() - start
        self._raise_failure()
        return seconds / case.plays / case.calls * 1e6

    def close(self) -> None:  # noqa: B027
        """Frees what the end of the process would not."""

    @abstractmethod
    def _open(self, *settings: Any, **more: Any) -> int: ...

    @abstractmethod
    def _forms(self, case: Case) -> dict[str, Form]: ...

    @abstractmethod
    def _synchronize(self) -> None: ...

    def _raise_failure(self) -> None:  # noqa: B027
        """Of a call that has ended."""

    def _verify(self, form: Form, operands: Operands) -> None:
        rank, case = self.place.rank, self._case
        if case.exchange == "all-reduce":
            compare = operands.verify_bits if self.in_rank_order else operands.verify_roughly
            compare(f"sum at rank {rank}", form.result(), case.calls if form.in_place else 1)
        elif case.exchange != "round trip":
            verify(f"word that rank {rank} read after a barrier", form.result(), operands.of_rank[rank - 1])
        elif rank < 2:
            verify(f"word of a message at rank {rank}", form.result(), operands.of_rank[0])
