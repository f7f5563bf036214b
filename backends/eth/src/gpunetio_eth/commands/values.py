"""Reads the values of the commands' options."""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable, Mapping
from typing import NamedTuple

PREFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
TIMES = {"": 1, "ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
QUANTITY = re.compile(r"\s*((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*(\S*)\s*", re.IGNORECASE | re.ASCII)


class Rate(NamedTuple):
    """A packet's time is the sum of these, after the one before it."""

    file_gaps: float = 0
    ns_per_packet: float = 0
    ns_per_byte: float = 0


def number(text: str) -> int:
    try:
        return int(text, 16 if text.strip().lower().startswith("0x") else 10)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is no whole number, such as 4991 or 0x88f7") from None


def count(text: str) -> int:
    if not 1 <= (found := number(text)) < 2**62:
        raise ArgumentTypeError(f"{text} is out of range: give 1 or more, or leave it out for no limit")
    return found


def passes(text: str) -> int:
    return number(text) and count(text)


def words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


def numbers(text: str, read: Callable[[str], int] = number) -> list[range]:
    found = []
    for word in words(text):
        first, dash, last = word.partition("-")
        found.append(range(read(first), read(last if dash else first) + 1))
        if found[-1].start >= found[-1].stop:
            raise ArgumentTypeError(f"{word} runs backwards: put the lower number first")
    return found


def ethertypes(text: str) -> list[range]:
    return numbers(text, _hex)


def seconds(text: str) -> float:
    return _quantity(text, TIMES, 1e-6, 1e9, "no time, such as 30, 500ms, 5m or 2h")


def size(text: str) -> int:
    units = {prefix + unit: factor for prefix, factor in PREFIXES.items() for unit in ("", "b")}
    return round(_quantity(text, units, 1, 2**62, "no size, such as 500M or 2GiB"))


def rate(text: str) -> Rate:
    """Bits and bytes differ only in the case of their b."""
    words = "no rate, such as 10Gbps, 100MB/s, 5000pps or 2x"
    parts = re.fullmatch(r"(.*?)((?i:bit/s|bit|b/s|bps|pps|x))?", text.strip())
    amount, unit = (parts[1], parts[2] or "B/s") if parts else ("", "")
    value = _quantity(amount, PREFIXES, 1e-3, 1e15, words, text)
    if unit.lower() == "x":
        return Rate(file_gaps=1 / value)
    if unit.lower() == "pps":
        return Rate(ns_per_packet=1e9 / value)
    return Rate(ns_per_byte=(1e9 if unit in ("B/s", "B/S", "Bps") else 8e9) / value)


def _quantity(text: str, units: Mapping[str, float], least: float, most: float, words: str, shown: str = "") -> float:
    parts = QUANTITY.fullmatch(text)
    if not parts or not least <= (value := float(parts[1]) * units.get(parts[2].lower(), 0)) <= most:
        raise ArgumentTypeError(f"{shown or text!r} is {words}")
    return value


def _hex(text: str) -> int:
    """Types are known by their hex digits, so 8847 read as decimal would match nothing, and say nothing."""
    if not text.strip().lower().startswith("0x"):
        raise ArgumentTypeError(f"{text!r} should be in hex, after 0x, such as 0x0800 or 0x88f7")
    return number(text)
