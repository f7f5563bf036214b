"""What the command's options and the pytest plugin's have in common."""

import argparse
import contextlib
import math
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

SUBJECT = ("family", "backend", "peer_backend", "source", "peer")


def seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"takes a number of seconds above 0, not {text!r}")


def seed(text: str) -> int:
    with contextlib.suppress(ValueError):
        if 0 <= int(text) < 2**64:
            return int(text)
    raise argparse.ArgumentTypeError(f"takes a whole number from 0 to 2**64 - 1, not {text!r}")


def random_seed() -> int:
    return secrets.randbits(32)


def repeating_command(chosen: Mapping[str, Any], pytest_arguments: Sequence[str] = ()) -> list[str]:
    """Of pytest's arguments it keeps those that can change a test's outcome."""
    words = ["gpunetio", "conformance"]
    for name in (*SUBJECT, "soak", "seed"):
        if chosen.get(name) is not None:
            words += [f"--{name.replace('_', '-')}", str(chosen[name])]
    for before, word in zip(["", *pytest_arguments], pytest_arguments, strict=False):
        if before in ("-p", "--timeout", "-W") or word.startswith(("-p", "--timeout", "-W")):
            words.append(word)
    return words
