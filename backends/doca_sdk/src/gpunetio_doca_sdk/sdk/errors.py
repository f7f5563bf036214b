"""Errors that keep cause and remedy apart: a path or the loader's message may hold a full stop of its own."""

from gpunetio import Unavailable


class Refusal(Unavailable):
    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(reason, remedy)  # all that unpickling needs
        self.reason, self.remedy = reason, remedy

    def __str__(self) -> str:
        return f"{self.reason}. {self.remedy}"


class NoSdk(Refusal):
    """None was named, and none is installed."""
