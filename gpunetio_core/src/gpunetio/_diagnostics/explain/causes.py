"""Follows who waits for whom, to the ranks that wait for nobody."""

import collections
import functools
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from gpunetio._core.circles import find_circle
from gpunetio._diagnostics.dumps.format import Call, EarlierWait, Failed
from gpunetio._diagnostics.explain.job import Finding, Job, Rank, name_all

COUNTED = ("collective", "barrier")  # each rank's dump says how many it has entered
RECENT_LAUNCHES = 4
INNER_FRAMES = 3
_OMISSIONS = {
    "wait_signal": "did not send the signal that ends",
    "team_recv": "did not make the send for",
    "team_send": "did not make the receive for",
    "wait_receipt": "did not make the send that ends",
    "moe": "did not make",
}


class Edge(NamedTuple):
    waiter: Rank
    call: Call
    failed: Failed | None  # None if it is still waiting, or its wait has ended well
    ended: float | None = None  # when it did so

    @property
    def too_late_at(self) -> float | None:
        """When the rank that it waited for had kept it too long."""
        return self.failed.time if self.failed and self.failed.fault == "late" else self.ended


class Causes:
    def __init__(self, job: Job, explained: Collection[Rank]) -> None:
        """`explained` are causes that have been found already."""
        self._job, self._explained = job, set(explained)
        self._behind = functools.cache(self._find_behind)
        self._failures = {rank: _first_failures(rank) for rank in job.ranks}
        self._dead = self._find_dead()
        self._calls: dict[Rank, Edge] = {}  # what each was held up in
        self._edges: dict[Rank, dict[Rank, Edge]] = collections.defaultdict(dict)
        self._errors: dict[Rank, Failed] = {}
        for rank in [rank for rank in job.ranks if rank not in self._dead]:
            for failed in self._failures[rank]:
                self._add_failure(rank, failed)
            for call in (call for dump in rank.dumps for call in dump.waits):
                self._add(Edge(rank, call, None), job.awaited_by(call))
        self._add_earlier_waits()

    def find(self) -> Iterator[Finding]:
        waiters: dict[Rank, list[Edge]] = collections.defaultdict(list)
        for edges in self._edges.values():
            for awaited, edge in edges.items():
                waiters[awaited].append(edge)
        roots = {rank for rank in waiters if not self._edges.get(rank)} | self._errors.keys() | self._explained
        awaited_ranks, new_roots = set(waiters), roots - self._explained
        findings = [self._describe(rank, waiters[rank], awaited_ranks) for rank in self._job.ranks if rank in new_roots]
        reached, pending = set(roots), list(roots)
        while True:
            while pending:
                pending += (new := {edge.waiter for edge in waiters[pending.pop()]} - reached)
                reached |= new
            rest = {rank: edges.keys() - reached for rank, edges in self._edges.items() if rank not in reached}
            if not (circle := find_circle(rest)):
                break
            findings.append(found := self._describe_circle(circle, rest.keys()))
            roots.update(found.ranks)
            reached.update(pending := list(circle))
        yield from _merged(findings)
        if not roots:  # nobody is named, as when a wait is on a queue to its own rank
            yield from _merged(self._describe_alone(rank, edge) for rank, edge in self._calls.items())
        else:
            yield from _merged(self._describe_waiter(edge) for rank, edge in self._calls.items() if rank not in roots)

    def _find_dead(self) -> set[Rank]:
        """Those that were lost with no word. What they wrote before says nothing of why."""
        losses = (one for failures in self._failures.values() for one in failures if one.fault == "lost" and one.call)
        lost = {rank for failed in losses if failed.call for rank in self._job.awaited_by(failed.call)}
        return {rank for rank in lost if not rank.has_closed and not self._failures.get(rank)}

    def _add_failure(self, rank: Rank, failed: Failed) -> None:
        call = failed.call or Call(kind="none", what="a call")
        named = self._job.awaited_by(call)
        is_gone = any(not one.dumps or (one.has_closed and one.latest.time <= failed.time) for one in named)
        if failed.fault == "own" or (failed.fault == "backend" and not is_gone):
            self._errors.setdefault(rank, failed)
        elif failed.fault in ("lost", "backend"):  # a rank that gave up and left is not why this one waited
            self._add(Edge(rank, call, failed), [one for one in named if not self._gave_up(one)])
        else:
            self._add(Edge(rank, call, failed), named if failed.fault in ("late", "refused") else [])

    def _add_earlier_waits(self) -> None:
        """A rank with no failure is no cause if it was itself waiting until about when another gave up on it."""
        pending = [pair for edges in self._edges.values() for pair in edges.items()]
        while pending:
            rank, edge = pending.pop()
            has_a_part = any(rank in ranks for ranks in (self._calls, self._errors, self._explained, self._dead))
            if not has_a_part and edge.too_late_at and (wait := _waiting_at(rank, edge.too_late_at)):
                named = [one for one in self._job.awaited_by(wait.call) if one is not rank]
                if named:
                    self._add(Edge(rank, wait.call, None, wait.until), named)
                    pending += self._edges[rank].items()

    def _gave_up(self, rank: Rank) -> bool:
        has_failed = any(one.fault != "own" for one in self._failures.get(rank, ()))
        return has_failed or (rank not in self._dead and any(dump.waits for dump in rank.dumps))

    def _add(self, edge: Edge, named: list[Rank]) -> None:
        call = edge.call
        self._calls.setdefault(edge.waiter, edge)
        is_counted = call.kind in COUNTED and call.team in self._job.teams and call.number
        is_held_up = not edge.failed or edge.failed.fault in ("late", "lost")
        behind = self._behind(call.team, call.kind, call.number) if is_counted and is_held_up else []
        for rank in (*named, *behind):
            if rank is not edge.waiter:
                self._edges[edge.waiter].setdefault(rank, edge)

    def _find_behind(self, team_id: str, kind: str, number: int) -> list[Rank]:
        """In a large barrier, a rank names only its own partners."""
        team = self._job.teams[team_id]
        counts = ((rank, team.entered(place, kind)) for place, rank in team.members.items())
        return [rank for rank, entered in counts if entered is not None and entered < number]

    def _describe(self, rank: Rank, edges: list[Edge], awaited: Collection[Rank]) -> Finding:
        if failed := self._errors.get(rank):
            return Finding(
                "failed", [rank], "failed by itself", [failed.message or "Its error had not been raised yet."]
            )
        # A rank that is itself waited for is stuck in an earlier call than those who wait for it.
        counts = collections.Counter(self._name(edge.call) for edge in edges)
        edge = max(edges, key=lambda edge: (edge.waiter in awaited, counts[self._name(edge.call)]))
        is_absent = not rank.dumps or rank in self._dead
        return Finding(
            "absent" if is_absent else "skipped", [rank], self._omission(rank, edge), self._state(rank, edge)
        )

    def _omission(self, rank: Rank, edge: Edge) -> str:
        call, name = edge.call, self._name(edge.call)
        if edge.failed and edge.failed.fault == "refused":
            return f"refused {name}"
        if call.kind not in COUNTED:
            whose = f" on {edge.waiter.name}" if call.kind != "moe" else ""
            return f"{'held up' if edge.ended else _OMISSIONS.get(call.kind, 'did not answer')} {name}{whose}"
        entered = self._entered(rank, call)
        if entered is None or rank in self._dead:
            return f"did not take part in {name}"
        return f"never entered {name}" if entered < (call.number or 0) else f"came too late to {name}"

    def _entered(self, rank: Rank, call: Call) -> int | None:
        team = self._job.teams.get(call.team)
        views = (view for dump in rank.dumps for view in dump.teams if view.id == call.team)
        return next((team.entered(view.rank, call.kind) for view in views), None) if team else None

    def _state(self, rank: Rank, edge: Edge) -> list[str]:
        if not rank.dumps:
            return ["It left no dump, so its process was killed or stopped, or it writes to another folder."]
        dump, call, lines = rank.latest, edge.call, []
        if rank in self._dead:
            lines.append("The others lost it, and it wrote no last dump, so its process was killed or stopped.")
        entered = self._entered(rank, call) if call.kind in COUNTED else None
        if entered is not None and entered < (call.number or 0):
            lines.append(f"It had entered {entered}. Where calls are alike, the one that it skipped may be earlier.")
        stack = [frame for frame in dump.stack if "-packages/" not in frame] or dump.stack  # the program's own
        if rank.has_closed:
            lines.append("It has closed its device" + (f", at {stack[-1]}." if stack else ", as its program ended."))
        elif stack:
            lines.append(f"Its Python was at {', called from '.join(stack[: -INNER_FRAMES - 1 : -1])}.")
        if running := [kernel for one in rank.dumps for kernel in one.running]:
            lines.append(f"These had not ended: {', '.join(running)}.")
        launches = sorted(
            (one.time - launch.seconds_ago, launch.kernel) for one in rank.dumps for launch in one.launches
        )
        if launches:
            lines.append(f"Its last launches were {', '.join(kernel for _, kernel in launches[-RECENT_LAUNCHES:])}.")
        return [*lines, f"It is process {dump.process} on {dump.host}."]

    def _describe_circle(self, circle: list[Rank], stuck: Collection[Rank]) -> Finding:
        """Where most ranks are in one barrier or collective, those that went on to something else are at fault."""
        edges = [self._edges[rank][after] for rank, after in zip(circle, circle[1:] + circle, strict=False)]
        counts = collections.Counter(self._name(self._calls[rank].call) for rank in stuck if rank in self._calls)
        name, most = counts.most_common(1)[0]
        usual = next(
            self._calls[rank] for rank in stuck if rank in self._calls and self._name(self._calls[rank].call) == name
        )
        strays = [rank for rank in circle if self._name(self._calls[rank].call) != name]
        if usual.call.kind in COUNTED and 2 * most > counts.total() and strays:
            lines = [f"{rank.name.capitalize()} went on to {self._name(self._calls[rank].call)}." for rank in strays]
            return Finding("skipped", strays, f"skipped {name}", lines)
        lines = [
            f"{edge.waiter.name.capitalize()} waited for {after.name} in {self._name(edge.call)}."
            for edge, after in zip(edges, circle[1:] + circle, strict=False)
        ]
        return Finding("circle", circle, "waited for each other in a circle", lines)

    def _describe_alone(self, rank: Rank, edge: Edge) -> Finding:
        summary = (
            f"{'failed' if edge.failed else 'waited'} in {self._name(edge.call)}, and the dumps blame no other rank"
        )
        return Finding("failed", [rank], summary, [edge.failed.message] if edge.failed and edge.failed.message else [])

    def _describe_waiter(self, edge: Edge) -> Finding:
        is_waiting = not edge.failed or edge.failed.fault == "late"
        return Finding(
            "waited",
            [edge.waiter],
            f"only {'waited' if is_waiting else 'failed as a result,'} in {self._name(edge.call)}",
        )

    def _name(self, call: Call) -> str:
        team = self._job.teams.get(call.team)
        head, bracket, rest = call.what.partition(" (")
        of = f" of {team.first.name}" if team and call.kind in COUNTED else ""
        kernel = f" in kernel {call.kernel}" if call.kernel else ""
        return f"{head}{of}{bracket}{rest}" + (f", at {call.where}{kernel}" if call.where else "")


def _first_failures(rank: Rank) -> list[Failed]:
    """Later ones follow from it. A team that has changed its members since has got over those before."""
    teams = {team.id for dump in rank.dumps for team in dump.teams}
    every = (one for dump in rank.dumps for one in dump.failures if one.fault != "aborted")
    current = (one for one in every if not (one.call and one.call.team) or one.call.team in teams)
    return sorted(current, key=lambda one: one.time)[:1]


def _waiting_at(rank: Rank, time: float) -> EarlierWait | None:
    """Its long wait that lasted until then, or so nearly that it had no fair chance to act."""
    waits = ((wait, dump.patience) for dump in rank.dumps for wait in dump.earlier_waits)
    return next((wait for wait, patience in waits if -wait.call.seconds <= time - wait.until <= patience / 2), None)


def _merged(findings: Iterable[Finding]) -> list[Finding]:
    """Ranks of which the same is said share one finding, with the details of the first."""
    merged: dict[object, Finding] = {}
    for finding in findings:
        first = merged.setdefault((finding.kind, finding.summary, finding.kind == "circle" and id(finding)), finding)
        if first is not finding:
            if len(first.ranks) == 1 and first.details:
                first.details.insert(0, f"Of these, {name_all(first.ranks)}:")
            first.ranks += finding.ranks
    return list(merged.values())
