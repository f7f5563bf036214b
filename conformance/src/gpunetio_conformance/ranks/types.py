"""The element types that a team reduces, and some that it only moves."""

from typing import Any

import ml_dtypes
import numpy

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = tuple(f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u"))
REDUCED = (*FLOATS, *INTEGERS, "bool")
ONLY_MOVED = ("float8_e4m3fn", "float8_e5m2")
DTYPES: dict[str, numpy.dtype[Any]] = {
    name: numpy.dtype(getattr(ml_dtypes, name, name)) for name in (*REDUCED, *ONLY_MOVED)
}
