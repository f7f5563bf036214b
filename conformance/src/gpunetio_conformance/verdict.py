"""What each test showed, and what that says of the backend. These models may cross a wire as JSON."""

import shlex
from collections.abc import Iterable, Iterator
from typing import Literal

from pydantic import BaseModel, Field

from gpunetio_conformance.facts import Facts, Family, settings

Outcome = Literal["passed", "failed", "skipped"]
OUTCOMES: tuple[Outcome, ...] = ("passed", "failed", "skipped")

GUARANTEES = {
    1: "any thread may post, at any time",
    2: "a signal follows earlier puts",
    3: "a ticket covers earlier posts",
    4: "no wait is endless, no error lost",
    5: "indices and offsets are 64 bits",
    6: "a bad call changes no byte",
    7: "close, Ctrl-C and exit are prompt",
    8: "a named backend works or raises",
}
ETH_GUARANTEES = GUARANTEES | {
    1: "any thread may receive or send, at any time",
    2: "frames keep their order",
    3: "a ticket covers earlier sends",
    5: "indices are 64 bits",
    6: "a bad send sends nothing",
    9: "each packet is delivered once or counted",
    10: "a packet is the kernel's until released",
    11: "filters and views follow the headers",
    12: "one clock, and no timed send is early",
}
DMA_GUARANTEES = GUARANTEES | {
    1: "any thread, warp or block may post, at any time",
    2: "a copy moves its bytes and no others",
    9: "a read or write is whole, or fails",
}
TEAM_GUARANTEES = {
    1: "a collective takes any tensor",
    2: "sums keep their order and their bits",
    3: "a barrier covers every rank's puts",
    4: "no wait is endless, no result partial",
    5: "sends match in order, by peer and tag",
    6: "a bad call changes no byte",
    7: "only the program changes the ranks",
    8: "the named backend carries the traffic",
}
FAMILIES = {"rdma": GUARANTEES, "eth": ETH_GUARANTEES, "dma": DMA_GUARANTEES, "team": TEAM_GUARANTEES}


class Result(BaseModel):
    name: str  # as in rdma/test_writes.py::test_x[host]
    direction: str = ""  # empty on one host
    crosses: bool = False  # its two ends are on two hosts
    guarantees: list[int] = []
    capabilities: list[str] = []
    applies: bool = True  # the device offers all that the test's markers ask for
    outcome: Outcome = "skipped"
    finished: bool = False
    message: str = "the test did not run"
    seconds: float = Field(default=0, ge=0, allow_inf_nan=False)
    known_failure: str | None = None  # the driver's reason, if it declares that this test fails
    expected: str = ""  # these three are for a failure
    actual: str = ""
    command: str = ""

    @property
    def label(self) -> str:
        return f"{self.name} ({self.direction})" if self.direction else self.name

    @property
    def failed_unexpectedly(self) -> bool:
        return self.outcome == "failed" and self.known_failure is None


def count(results: Iterable[Result]) -> dict[Outcome, int]:
    outcomes = [result.outcome for result in results]
    return {outcome: outcomes.count(outcome) for outcome in OUTCOMES}


class Verdict(BaseModel):
    family: Family
    strict: bool = False
    seed: int = 0
    soak: float | None = None  # seconds
    command: list[str] = []  # the words that repeat the run, less its choice of tests
    ends: dict[str, Facts] = {}  # on one host "near", and "far" if that is on a backend of its own
    results: dict[str, Result] = {}  # by label
    left_out: list[str] = []  # the files not collected, and the deselected tests of claimed capabilities
    deselected: int = 0  # tests of any kind, in the direction that lost most
    problems: list[str] = []  # failures that belong to no test, each a sentence
    cut_short: bool = False

    def record(self, result: Result) -> None:
        """Replaces any earlier result of that test and direction."""
        if result.outcome == "failed" and not result.command and self.command:
            variables = [f"{name}={shlex.quote(value)}" for name, value in settings().items()]
            result.command = " ".join([*variables, shlex.join([*self.command, "--test", result.name])])
        self.results[result.label] = result

    @property
    def guarantees(self) -> dict[int, str]:
        return FAMILIES[self.family]

    @property
    def directions(self) -> list[str]:
        return list(dict.fromkeys(one.direction for one in self.results.values()))

    def totals(self, direction: str | None = None) -> dict[Outcome, int]:
        return count(self._going(direction))

    def by_guarantee(self, direction: str | None = None) -> dict[int, dict[Outcome, int]]:
        return {n: count(one for one in self._going(direction) if n in one.guarantees) for n in self.guarantees}

    def by_capability(self, direction: str | None = None) -> dict[str, dict[Outcome, int]]:
        lists = [one.capabilities for one in self.results.values()] + [end.capabilities for end in self.ends.values()]
        names = sorted({name for capabilities in lists for name in capabilities})
        return {name: count(one for one in self._going(direction) if name in one.capabilities) for name in names}

    def objections(self) -> list[str]:
        """Why the run does not pass. Empty if it does."""
        results, found = self.results.values(), list(dict.fromkeys(self.problems))
        if failed := sum(one.failed_unexpectedly for one in results):
            found.append(f"{failed} of {len(results)} tests failed.")
        else:
            applicable = [way for way in self.directions if any(one.applies for one in self._going(way))]
            for direction in applicable or self.directions or [""]:
                if not (totals := self.totals(direction))["passed"]:
                    words = "No test passed" if totals["failed"] else "No test ran"
                    found.append(f"{words} ({direction})." if direction else f"{words}.")
        if self.cut_short or not all(one.finished for one in results):
            found.append("The run was cut short.")
        found += [
            f"{one.label} passed, though it is a known failure. Take it out of the driver's known_failures."
            for one in results
            if one.outcome == "passed" and one.known_failure is not None
        ]
        if self.strict:
            found += [f"Strict: {objection}" for objection in (*self._stand_ins(), *self._untested_claims())]
        return found

    def _going(self, direction: str | None) -> list[Result]:
        return [one for one in self.results.values() if direction in (None, one.direction)]

    def _stand_ins(self) -> Iterator[str]:
        for name, end in self.ends.items():
            where = f" at the {name} end" if len(self.ends) > 1 else ""
            if self.family == "dma":  # which never leaves its host
                if end.executor != "cuda":
                    yield f"software stood in for a GPU{where}, as the kernels ran on the CPU."
            elif end.tier == "host_only":
                yield f"software stood in for a NIC{where}, as {end.driver} reaches only this host."
            elif end.software:
                port = f" on {end.nic}" if end.nic else ""
                yield f"software stood in for a NIC{where}, as {end.driver}{port} uses none."

    def _untested_claims(self) -> Iterator[str]:
        claims = [one for one in self.results.values() if one.outcome == "skipped" and one.capabilities and one.applies]
        for one in claims:
            if one.finished:
                yield f"{one.label} was skipped, though the device claims {', '.join(one.capabilities)}."
        if unreached := [one.label for one in claims if not one.finished]:
            yield f"tests of claimed capabilities never ran: {_some(unreached)}."
        if self.left_out:
            yield f"tests were left out, so not every claim was checked: {_some(self.left_out)}."


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
