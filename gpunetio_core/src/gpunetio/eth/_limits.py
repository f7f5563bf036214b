"""Checks of the numbers that streams take."""

import numbers

from gpunetio._core.checks import whole_number
from gpunetio._errors import UsageError

MOST_PACKETS = 1 << 20  # in a batch or a block
LONGEST_LINGER = 86400  # seconds


def check_count(name: str, value: int, least: int, most: int) -> int:
    if not least <= (value := whole_number(value, name)) <= most:
        raise UsageError(f"{name} must be {least:,} to {most:,}, not {value:,}.")
    return value


def check_linger(linger: float | None) -> float | None:
    if linger is not None and not (isinstance(linger, numbers.Real) and 0 <= float(linger) <= LONGEST_LINGER):
        raise UsageError(f"linger must be 0 to {LONGEST_LINGER:,} seconds, or None to wait for ever, not {linger!r}.")
    return None if linger is None else float(linger)
