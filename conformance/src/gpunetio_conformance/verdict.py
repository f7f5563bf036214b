"""What each test showed, and what that says of the backend."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from gpunetio import DeviceInfo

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
FAMILIES = {"rdma": GUARANTEES, "eth": ETH_GUARANTEES, "dma": DMA_GUARANTEES}


@dataclass
class Result:
    name: str
    guarantees: list[int]
    capabilities: list[str]
    applies: bool  # the device offers all that the test's markers ask for
    outcome: Outcome = "skipped"
    message: str = "the test did not run"
    seconds: float = 0


def count(results: Iterable[Result]) -> dict[Outcome, int]:
    outcomes = [result.outcome for result in results]
    return {outcome: outcomes.count(outcome) for outcome in OUTCOMES}


@dataclass
class Verdict:
    info: DeviceInfo
    strict: bool
    results: dict[str, Result] = field(default_factory=dict)
    cut_short: bool = False
    peer: DeviceInfo | None = None  # if the far ends are on a backend of their own

    @property
    def guarantees(self) -> dict[int, str]:
        return FAMILIES[self.info.family]

    def totals(self) -> dict[Outcome, int]:
        return count(self.results.values())

    def by_guarantee(self) -> dict[int, dict[Outcome, int]]:
        return {n: count(one for one in self.results.values() if n in one.guarantees) for n in self.guarantees}

    def by_capability(self) -> dict[str, dict[Outcome, int]]:
        names = sorted({name for one in self.results.values() for name in one.capabilities})
        return {name: count(one for one in self.results.values() if name in one.capabilities) for name in names}

    def objections(self) -> list[str]:
        """Why the run does not pass. Empty if it does."""
        totals, found = self.totals(), []
        if totals["failed"]:
            found.append(f"{totals['failed']} of {len(self.results)} tests failed.")
        elif not totals["passed"]:
            found.append("No test ran.")
        elif self.cut_short:
            found.append("The run was cut short.")
        if self.strict and self.info.family == "dma":  # which never leaves its host
            if self.info.executor != "cuda":
                found.append("Strict: software stood in for a GPU, as the kernels ran on the CPU.")
        elif self.strict and self.info.tier == "host_only":
            found.append(f"Strict: software stood in for a card, as {self.info.driver} reaches only this host.")
        if self.strict:
            found += [
                f"Strict: {one.name} was skipped, though the device claims {', '.join(one.capabilities)}."
                for one in self.results.values()
                if one.outcome == "skipped" and one.capabilities and one.applies
            ]
        return found

    def summary(self) -> Iterator[str]:
        info = self.info
        yield f"backend {info.backend}, driver {info.driver} ({info.tier}), NIC {info.nic or 'none'}"
        if peer := self.peer:
            yield f"far ends on backend {peer.backend}, driver {peer.driver} ({peer.tier}), NIC {peer.nic or 'none'}"
        yield f"executor {info.executor}, on {info.hardware}"
        yield f"family {info.family}"
        rows = {f"guarantee {n}: {self.guarantees[n]}": counts for n, counts in self.by_guarantee().items()}
        rows |= {f"capability {name}": counts for name, counts in self.by_capability().items()}
        rows["all tests"] = self.totals()
        width = max(map(len, rows))
        yield " " * width + "".join(f"{outcome:>9}" for outcome in OUTCOMES)
        for label, counts in rows.items():
            yield label.ljust(width) + "".join(f"{counts[outcome]:>9}" for outcome in OUTCOMES)
