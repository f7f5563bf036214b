"""What every benchmark shares: the timing loop, the check of results, and the rows that it reports.

It uses only gpunetio's public interface, so that a benchmark can be run against another release."""

import contextlib
import statistics
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Self, TypeVar

import numpy
from numpy.typing import ArrayLike

import gpunetio
from gpunetio import rdma

REPEATS = 5

Name = TypeVar("Name")


class WrongResult(gpunetio.Error):
    """The work that was timed gave a wrong result, so no figure is given."""


def verify(what: str, actual: ArrayLike, expected: ArrayLike) -> None:
    """Raises WrongResult unless the two hold the same values, in row order."""
    found, wanted = numpy.ravel(actual), numpy.ravel(expected)
    if found.size != wanted.size:
        raise WrongResult(f"Wrong {what}: {found.size} values, not {wanted.size}. Run `gpunetio conformance`.")
    if (differs := found != wanted).any():
        at = int(differs.argmax())
        place = f" at index {at}" if found.size > 1 else ""
        raise WrongResult(f"Wrong {what}{place}: {found[at]}, not {wanted[at]}. Run `gpunetio conformance`.")


class Figure(float):
    """The median of several runs. `spread` is half their interquartile range, as a share of it; None after one run."""

    spread: float | None

    @classmethod
    def of(cls, runs: Sequence[float]) -> Self:
        figure = cls(statistics.median(runs))
        low, high = numpy.percentile(runs, (25, 75))
        figure.spread = float(high - low) / 2 / figure if figure and len(runs) > 1 else None
        return figure


def spread(value: float | None) -> float | None:
    return value.spread if isinstance(value, Figure) else None


def percentiles(nanoseconds: ArrayLike) -> list[float]:
    """The median and the p99 in microseconds, for rows named by PERCENTILES."""
    return [float(value) / 1e3 for value in numpy.percentile(numpy.asarray(nanoseconds), (50, 99))]


PERCENTILES = "median", "p99"


@dataclass(frozen=True)
class Row:
    case: str
    value: float
    unit: str
    _: KW_ONLY
    baseline: float | None = None
    against: str = ""  # whose that is, in a benchmark with several baselines
    series: str = ""  # rows of one series make one curve
    note: str = ""

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {"spread": spread(self.value), "baseline_spread": spread(self.baseline)}


NOT_RUN = "not run"


def not_run(reason: object, series: str = "") -> Row:
    """For what this machine lacks the means to measure."""
    return Row(NOT_RUN, 0, "", series=series, note=" ".join(str(reason).split()))


@dataclass(frozen=True)
class Benchmark:
    name: str
    method: str  # a sentence or two: what is measured, and what stands in for what
    baseline: str
    run: Callable[["Session"], Iterable[Row]]
    runs_on: str = ""  # its backend and driver, if it opens devices of its own in place of the session's
    echoes: bool = False  # each row also goes to standard error as it comes


class Session:
    def __init__(self, device: rdma.Device, quick: bool, against: Collection[str] | None = None) -> None:
        self.device = device
        self.quick = quick
        self._against = against
        self.on_gpu = device.info.executor == "cuda"
        self.own_memory: Literal["gpu", "host"] = "gpu" if self.on_gpu else "host"
        # Keywords of gpunetio.open, for another device on this executor.
        self.where: dict[str, Any] = {"executor": device.info.executor, "gpu": device.info.gpu}

    def races(self, baseline: str) -> bool:
        """Whether --against leaves it in."""
        return self._against is None or baseline.lower() in self._against

    def scaled(self, count: int, least: int = 1) -> int:
        """`count` on a GPU. The cpu executor and --quick each do a thirty-second of it."""
        return max(count // (1 if self.on_gpu else 32) // (32 if self.quick else 1), least)

    def measure_several(
        self,
        sides: Mapping[Name, Callable[[], Sequence[float]]],
        check: Callable[[Name], object] = lambda _: None,
        repeats: int = REPEATS,
    ) -> dict[Name, list[Figure]]:
        """The timing loop, for sides whose run gives several values.

        Each side runs once to warm up, and is then given to `check`. After that the sides take turns, in an order that
        reverses each time, so that the machine's drift falls on all alike. With --quick the warm-up is the only run."""
        runs: dict[Name, list[Sequence[float]]] = {}
        for name, side in sides.items():
            first = side()
            check(name)
            runs[name] = [first] if self.quick else []
        for repeat in range(0 if self.quick else repeats):
            for name in list(sides)[:: -1 if repeat % 2 else 1]:
                runs[name].append(sides[name]())
        return {name: [Figure.of(values) for values in zip(*own, strict=True)] for name, own in runs.items()}

    def measure(
        self,
        sides: Mapping[Name, Callable[[], float]],
        check: Callable[[Name], object] = lambda _: None,
        repeats: int = REPEATS,
    ) -> dict[Name, Figure]:
        """As `measure_several`, for sides whose run gives one value."""

        def listed(side: Callable[[], float]) -> Callable[[], list[float]]:
            return lambda: [side()]

        found = self.measure_several({name: listed(side) for name, side in sides.items()}, check, repeats)
        return {name: figure for name, (figure,) in found.items()}

    def open_p2p(self) -> rdma.Device:
        return gpunetio.open("rdma", backend="dma", also=(), require=(), nic="auto", **self.where)


@contextlib.contextmanager
def loopback(device: rdma.Device, *depth: int) -> Iterator[tuple[rdma.Queue, rdma.Queue]]:
    """Two queues of one device, connected to each other."""
    with device.queue(*depth) as near, device.queue(*depth) as far:
        near.connect(far.address)
        far.connect(near.address)
        yield near, far
