"""Finds the expected and the actual value in a test's failure."""

import re

import pytest

from gpunetio_conformance.text import printable

LONGEST = 1000  # characters of a value
Comparison = tuple[str, object, object]


def expected_and_actual(error: BaseException, comparison: Comparison | None) -> tuple[str, str]:
    """`comparison` is the last one that pytest explained: the operator, the left side and the right."""
    expected, actual = _find(error, comparison)
    return _shortened(expected), _shortened(actual)


def _find(error: BaseException, comparison: Comparison | None) -> tuple[str, str]:
    words = str(error)
    if not isinstance(error, AssertionError | pytest.fail.Exception):
        return "no exception", f"{type(error).__name__}: {words}"
    if isinstance(error, AssertionError) and comparison:
        operator, left, right = comparison
        if operator in ("in", "not in"):
            return f"something {'with' if operator == 'in' else 'without'} {left!r}", repr(right)
        return repr(right) if operator == "==" else f"{operator} {right!r}", repr(left)
    if found := re.search(r"[Ee]xpected (.+?), (?:got|found) (.+?)\.?$", words, re.MULTILINE):
        return found[1], found[2]
    if found := re.match(r"DID NOT RAISE (.+)", words):
        return found[1], "no exception"
    return "the check holds", words


def _shortened(value: str) -> str:
    return printable(value if len(value) <= LONGEST else f"{value[:LONGEST]}...")
