"""The ranks of `Team.local` run on streams of their own. This joins the caller's stream to their calls."""

import collections
import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpunetio._core.kernels.launch import Launch
from gpunetio._runtime._launch import ENDED, FAILED
from gpunetio._runtime.lifetimes import CONTROL
from gpunetio._runtime.waiting import wait_for


class Ticket(NamedTuple):
    """A launch's part in something that needs one launch from each of `sides`."""

    channel: Hashable  # on which launches match in order
    side: Hashable
    sides: Collection[Hashable]
    has_launched_sides: bool = False  # none is made in a kernel of the user's, so each comes here


@dataclass(eq=False)
class _Call:
    launch: Launch
    callers: tuple[int, ...]  # the streams that must wait for it
    blocks: bool
    unmatched: int
    needs: list["_Call"] = field(default_factory=list)  # its counterparts, and the call ahead of it in its stream
    is_joined: bool = False

    @property
    def has_ended(self) -> bool:
        return self.launch._state in (ENDED, FAILED)


class Joiner:
    """Every rank's launch comes after the caller's stream. So that stream may wait for a call only once all that the
    call waits for has been issued: a rank that came later would wait for the others, and they for it."""

    def __init__(self) -> None:
        self._unmatched: dict[Hashable, dict[Hashable, collections.deque[_Call]]] = {}
        self._unjoined: collections.defaultdict[int, collections.deque[_Call]] = collections.defaultdict(
            collections.deque
        )

    def add(self, rank: int, launch: Launch, tickets: Sequence[Ticket], *, blocks: bool) -> bool:
        """Waits for the calls that block and can now end. True if this is one of them."""
        is_own_stream = not launch._named_stream
        callers = launch._owner.device._executor.each_caller_stream() if is_own_stream else ()
        call = _Call(launch, callers, blocks, len(tickets))
        with CONTROL:
            if is_own_stream:
                call.needs += [self._unjoined[rank][-1]] if self._unjoined[rank] else []
                self._unjoined[rank].append(call)
            for ticket in tickets:
                self._match(call, ticket)
            joined = self._join()
        wait_for([one.launch for one in joined if one.blocks], math.inf)
        return blocks and call.is_joined

    def forget_ended(self, channel: Hashable) -> None:
        """For a channel whose sides have made different numbers of calls, and start afresh."""
        with CONTROL:
            for waiting in self._unmatched.get(channel, {}).values():
                while waiting and waiting[0].has_ended:
                    waiting.popleft()

    def _match(self, call: _Call, ticket: Ticket) -> None:
        sides = self._unmatched.setdefault(ticket.channel, collections.defaultdict(collections.deque))
        for waiting in () if ticket.has_launched_sides else sides.values():
            # One that has succeeded needs no match. Its counterparts were made in kernels, and will never come here.
            while waiting and waiting[0].launch._state == ENDED and not waiting[0].launch._failure:
                waiting.popleft()
        sides[ticket.side].append(call)
        while ticket.sides and all(sides[side] for side in ticket.sides):
            first, *others = matched = [waiting.popleft() for waiting in sides.values() if waiting]
            first.needs += others
            for one in matched:
                one.unmatched -= 1
                one.needs.append(first)
        if not any(sides.values()):
            del self._unmatched[ticket.channel]

    def _join(self) -> list[_Call]:
        joined: list[_Call] = []
        while ready := [one for calls in self._unjoined.values() if calls for one in _mark_if_all_issued(calls[0])]:
            joined += ready
            for calls in self._unjoined.values():
                while calls and calls[0].is_joined:
                    calls.popleft()
        for call in joined:
            call.needs = []
            for stream in call.callers:
                call.launch._join(stream)
        return joined


def _mark_if_all_issued(call: _Call) -> list[_Call]:
    """The call and all that it waits for, now marked as joined; or none."""
    found, unseen = {call: None}, [call]
    while unseen:
        one = unseen.pop()
        if one.unmatched and not one.has_ended:
            return []
        more = [] if one.has_ended and one.unmatched else [n for n in one.needs if not n.is_joined and n not in found]
        found |= dict.fromkeys(more)
        unseen += more
    fresh = [one for one in found if not one.is_joined]
    for one in fresh:
        one.is_joined = True
    return fresh
