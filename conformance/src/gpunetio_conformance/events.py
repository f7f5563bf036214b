"""What a process that runs tests tells the one that judges them, each as a line of JSON."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter

from gpunetio_conformance.facts import Facts
from gpunetio_conformance.verdict import Result, Verdict


class Started(BaseModel):
    """A test, or with no name the opening of the device."""

    kind: Literal["started"] = "started"
    pid: int
    name: str | None
    limit: float  # seconds, or 0 for none


class Opened(BaseModel):
    kind: Literal["opened"] = "opened"
    pid: int
    ends: dict[str, Facts]


class Planned(BaseModel):
    kind: Literal["planned"] = "planned"
    tests: list[Result]
    left_out: list[str]
    deselected: int
    maxfail: int


class Finished(BaseModel):
    kind: Literal["finished"] = "finished"
    pid: int
    result: Result
    spoiled: bool = False  # the process can no longer open the device


class Lost(BaseModel):
    """One of xdist's processes died in this test."""

    kind: Literal["lost"] = "lost"
    name: str


class Problem(BaseModel):
    kind: Literal["problem"] = "problem"
    message: str
    usage: bool = False


class Ended(BaseModel):
    kind: Literal["ended"] = "ended"
    status: int
    listed_only: bool = False
    limit: float  # seconds in which the process must be gone, or 0


Event = Started | Opened | Planned | Finished | Lost | Problem | Ended
EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="kind")])


def apply(event: Event, verdict: Verdict, direction: str = "", near: str = "near") -> None:
    """Each process repeats what is common to the run, so the first to say it counts."""
    match event:
        case Opened():
            for name, facts in event.ends.items():
                first = verdict.ends.setdefault(near if name == "near" else name, facts)
                if facts.identity != first.identity:
                    verdict.problems.append(
                        f"The device opened as {first.identity}, and later as {facts.identity}. "
                        "Run again with the GPU and the card to yourself."
                    )
        case Planned():
            for test in event.tests:
                test.direction = direction
                verdict.results.setdefault(test.label, test)
            verdict.left_out = list(dict.fromkeys([*verdict.left_out, *event.left_out]))
            verdict.deselected = max(verdict.deselected, event.deselected)
        case Finished():
            event.result.direction = direction
            verdict.record(event.result)
        case Problem():
            verdict.problems.append(event.message)
