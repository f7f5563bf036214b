"""What each collective must give, worked out by NumPy."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy
from numpy.typing import NDArray

from gpunetio_conformance.ranks.types import DTYPES, FLOATS

Array = NDArray[Any]

COLLECTIVES = ("all_reduce", "reduce_scatter", "all_gather", "broadcast", "all_to_all")
UFUNCS = {"sum": numpy.add, "avg": numpy.add, "prod": numpy.multiply, "min": numpy.minimum, "max": numpy.maximum}
BITWISE = {"and": numpy.bitwise_and, "or": numpy.bitwise_or, "xor": numpy.bitwise_xor}


def random_values(random: numpy.random.Generator, shape: int | Sequence[int], dtype: str) -> Array:
    """Floats are of many magnitudes, so that another order of adding gives other bits. Integers use every bit."""
    count = int(numpy.prod(shape))
    values: Array
    if dtype in FLOATS:
        values = random.random(count, numpy.float64 if dtype == "float64" else numpy.float32) - 0.4
        values = (values * values * values * 64).astype(DTYPES[dtype])
        values[values == 0] = 1  # which of two zeros is the lesser is left open
    elif dtype == "bool":
        values = random.random(count) < 0.5
    else:
        values = random.integers(256, size=count * DTYPES[dtype].itemsize, dtype=numpy.uint8).view(DTYPES[dtype])
    return values.reshape(shape)


def combine(inputs: Mapping[int, Array], op: str, hosts: Sequence[Sequence[int]] = ()) -> Array:
    """In rank order, or within each of `hosts` first. NumPy's sum and product of bools are or and and."""
    dtype = next(iter(inputs.values())).dtype
    wide = numpy.dtype(numpy.float32) if dtype.name in ("float16", "bfloat16") else dtype

    def fold(arrays: Sequence[Array]) -> Array:
        return functools.reduce((UFUNCS | BITWISE)[op], (array.astype(wide) for array in arrays))

    with numpy.errstate(all="ignore"):
        if living := sorted(filter(None, (sorted(inputs.keys() & set(host)) for host in hosts))):
            total = fold([fold([inputs[rank] for rank in host]).astype(dtype) for host in living])
        else:
            total = fold([inputs[rank] for rank in sorted(inputs)])
        if op == "avg" and dtype.name in FLOATS:
            total = total / wide.type(len(inputs))
        elif op == "avg":
            total = (total - numpy.fmod(total, len(inputs))) // len(inputs)  # toward zero
        return total.astype(dtype)


def results(
    name: str,
    inputs: Mapping[int, Array],
    before: Mapping[int, Array],
    size: int,
    op: str = "sum",
    root: int = 0,
    hosts: Sequence[Sequence[int]] = (),
) -> dict[int, Array]:
    """What each living rank's target holds afterwards. `inputs` has the living, and `before` the targets wanted."""
    if name == "broadcast":
        return dict.fromkeys(before, inputs[root])
    if name == "all_reduce":
        return dict.fromkeys(before, combine(inputs, op, hosts))
    if name == "reduce_scatter":
        total = combine(inputs, op, hosts)
        return {rank: part(total, rank, size) for rank in before}
    after = {rank: target.copy() for rank, target in before.items()}
    for rank, target in after.items():
        for source, given in inputs.items():
            if name == "all_to_all":
                given = part(given, rank, size)
            elif given.size == target.size:  # in place
                given = part(given, source, size)
            part(target, source, size)[:] = given.reshape(-1)
    return after


def part(array: Array, rank: int, size: int) -> Array:
    """A flat view."""
    each = array.size // size
    return array.reshape(-1)[rank * each : (rank + 1) * each]


def spoiled(name: str, rank: int, before: Array, size: int, root: int = 0) -> NDArray[numpy.bool_]:
    """The elements of a rank's floating-point target that a death or a timeout fills with NaN."""
    filled = numpy.full(before.shape, name != "broadcast" or rank != root)
    if name == "all_gather":
        part(filled, rank, size)[:] = False
    return filled
