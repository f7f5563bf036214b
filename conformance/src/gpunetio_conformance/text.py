"""Makes the words of a backend or a peer safe to show."""

import re

# Control characters but tab and newline, those that reorder a line, and those that XML or UTF-8 cannot hold.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """With each character that a terminal would obey written as its escape."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    """So that it cannot pass for a line of ours."""
    return " ".join(printable(text).split("\n"))
