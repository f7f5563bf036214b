"""The tokens and routing that the benchmarks exchange, and what must come of them."""

from typing import Any, NamedTuple

import numpy
from numpy.typing import NDArray

from gpunetio_benchmarks.harness import verify

LARGEST = 7  # in each 128 channels, so the fp8 scale is 1/64; and every sum is exact in bfloat16
PATTERNS = 251  # distinct tokens


class Model(NamedTuple):
    experts: int
    hidden: int
    top_k: int


FULL, SMALL = Model(256, 7168, 8), Model(16, 128, 2)


def bfloat16_bits(values: NDArray[Any]) -> NDArray[numpy.uint16]:
    """Of values that it holds exactly."""
    return (values.astype(numpy.float32).view(numpy.uint32) >> 16).astype(numpy.uint16)


def on_host(array: Any) -> NDArray[Any]:
    """As unsigned integers, if it is of a type that CuPy cannot copy."""
    plain = array if array.dtype.kind in "iu" or array.dtype == "float32" else array.view(f"u{array.dtype.itemsize}")
    return numpy.asarray(plain.get() if hasattr(plain, "get") else plain)


class Batch:
    """Each token chooses different experts, at random."""

    def __init__(self, xp: Any, model: Model, ranks: int, tokens: int) -> None:
        import ml_dtypes  # not at the top, since it adds its types to NumPy

        random = numpy.random.default_rng(ranks * tokens)
        self.xp, self.model, self.ranks, self.tokens = xp, model, ranks, tokens
        self.local_experts = model.experts // ranks
        self._values = random.integers(1 - LARGEST, LARGEST, (PATTERNS, model.hidden))
        self._values[:, ::128] = LARGEST
        self._patterns = random.integers(PATTERNS, size=(ranks, tokens))
        self.choices = random.random((ranks, tokens, model.experts)).argsort()[..., : model.top_k].astype("int32")
        weights = random.integers(1, 3, self.choices.shape)
        self._factors = weights.sum(2)
        self._bfloat16, self._fp8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
        patterns = xp.asarray(bfloat16_bits(self._values))
        self.x = [patterns[xp.asarray(own)].view(self._bfloat16) for own in self._patterns]
        self.ids = [xp.asarray(own.copy()) for own in self.choices]
        self.weights = [xp.asarray(own.astype("float32")) for own in weights]
        self.out = [xp.zeros((tokens, model.hidden), "uint16").view(self._bfloat16) for _ in range(ranks)]

    @property
    def row_bytes(self) -> int:
        return 2 * self.model.hidden

    @property
    def most_rows(self) -> int:
        """That one rank's experts get."""
        return int(numpy.bincount(self.choices.ravel() // self.local_experts).max())

    def places_reached(self, experts_in_each: int) -> NDArray[numpy.bool_]:
        """By rank, token, and rank or host."""
        places = numpy.arange(self.model.experts // experts_in_each)
        return numpy.asarray((self.choices[..., None] // experts_in_each == places).any(2))

    def check_rows(self, rank: int, got: Any) -> None:
        """The counts, and the rows of that rank's first expert."""
        first = rank * self.local_experts
        counts = numpy.bincount(self.choices.ravel(), minlength=self.model.experts)[first : first + self.local_experts]
        verify(f"count of rank {rank}'s rows", on_host(got.counts), counts)
        values = self._values[self._patterns[(self.choices == first).any(2)]]
        rows = on_host((got.tokens[0] if got.tokens.ndim == 3 else got.tokens)[: counts[0]])
        if got.scales is None:
            return verify(f"value in rank {rank}'s rows", rows, bfloat16_bits(values))
        scales = on_host((got.scales[0] if got.tokens.ndim == 3 else got.scales)[: counts[0]]).repeat(128, 1)
        return verify(f"value in rank {rank}'s rows", rows.view(self._fp8).astype("float32") * scales, values)

    def check_sums(self) -> None:
        """Where the experts gave their rows back as they came. It clears the sums."""
        xp, most = self.xp, 2 * self.model.top_k
        table = xp.asarray(bfloat16_bits(numpy.arange(most + 1)[:, None, None] * self._values))
        for rank, out in enumerate(self.out):
            expected = table[xp.asarray(self._factors[rank]), xp.asarray(self._patterns[rank])]
            verify(f"number of wrong sums on rank {rank}", int((out.view("uint16") != expected).sum()), 0)
        self.clear_sums()

    def clear_sums(self) -> None:
        for out in self.out:
            out.view("uint16").fill(0)
