"""What a pytest worker is told of a run between two hosts."""

from pathlib import Path

from pydantic import BaseModel


class Turn(BaseModel):
    socket: Path  # of the relay
    names: list[str] | None  # the tests to run, unless pytest's arguments choose
    far_is_here: bool  # the other host runs no kernels, so this one runs its direction for it
    capabilities: list[str]  # the other host's
