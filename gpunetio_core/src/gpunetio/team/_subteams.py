"""Teams of some of a team's ranks, on its queues."""

import collections
import contextlib
import hashlib
from collections.abc import Collection, Iterable
from typing import Self

from gpunetio._core.checks import whole_number
from gpunetio._core.wording import name_ranks
from gpunetio._errors import Error, TeamError, UsageError
from gpunetio._runtime.activity import ACTIVITY
from gpunetio._runtime.lifetimes import CONTROL
from gpunetio._runtime.waiting import stop, wait_for
from gpunetio.backend import Wire
from gpunetio.team import _geometry
from gpunetio.team._exchange import Scheduler, Steps, all_gather
from gpunetio.team._membership import Membership
from gpunetio.team._recording import Recording
from gpunetio.team._reports import Reports
from gpunetio.team._workspace import Workspace


class Choice(Wire):
    color: int | None
    key: int


class Subteams(Membership):
    _parent: "Subteams | None" = None
    _children: dict[Self, None]
    _made: collections.Counter[object]  # how many subteams of the same ranks
    _retired: list[Workspace]  # of closed subteams, whose other members may still post to them

    def subteam(self, ranks: Iterable[int]) -> Self:
        """A team of these ranks, numbered from 0 in this order. Only they call it, with the same list.

        It shares this team's queues and has turns of its own. Only its own ranks' deaths fail it."""
        self._check_open()
        workspace = self._settled
        chosen = tuple(map(workspace.check_rank, ranks))
        if workspace.rank not in chosen or len(set(chosen)) < len(chosen):
            raise UsageError(
                f"A subteam's ranks must differ and include this one, {workspace.rank}. Only they call it."
            )
        child = self._new_child()
        self._begin_child(child, chosen)
        if not self._local:
            child._await_peers()
        return child

    def split(self, color: int | None, key: int | None = None) -> Self | None:
        """The subteam of the ranks that give this colour, ordered by `key` and then by rank. All ranks call it; one
        that gives None gets None."""
        self._check_open()
        workspace, child = self._settled, None if color is None else self._new_child()

        def steps() -> Steps[None]:
            own = Choice(
                color=None if color is None else whole_number(color, "color"), key=whole_number(key or 0, "key")
            )
            heard = yield from all_gather(workspace.members, own, dead=self._watch())
            if missing := set(workspace.members).difference(heard):
                raise TeamError(f"split() lost {name_ranks(missing)}. Call shrink() first.", ranks=missing)
            if child:
                alike = [rank for rank in heard if heard[rank].color == own.color]
                self._begin_child(child, tuple(sorted(alike, key=lambda rank: (heard[rank].key, rank))))

        await_choices = self._start_exchange("split()", steps())

        def await_both() -> None:
            await_choices()
            if child:
                child._await_peers()  # which by now is the subteam's own

        if not self._local:
            await_both()
        elif child and not child._has_begun:
            child._await_peers = await_both
        return child

    def _new_child(self) -> Self:
        child = type(self).__new__(type(self))
        child.device, child.timeout, child._local, child._parent = self.device, self.timeout, self._local, self
        child._children, child._plans, child._made, child._retired = {}, {}, collections.Counter(), self._retired
        return child

    def _begin_child(self, child: Self, ranks: tuple[int, ...]) -> None:
        workspace = self._workspace
        self._made[self._topic, ranks] += 1
        name = hashlib.sha256(repr((self._topic, ranks, self._made[self._topic, ranks])).encode()).hexdigest()[:16]
        if dead := set(ranks).intersection(workspace.dead()):
            raise TeamError(
                f"A subteam cannot have {name_ranks(dead)}: team.dead says why. Name the living.", ranks=dead
            )
        if child._closed:
            return
        self._free_retired()
        whole, in_job = (
            [numbers[rank] for rank in ranks] for numbers in (workspace.ranks, workspace.recording.job_ranks)
        )
        recording = Recording(
            self.device._executor, ranks.index(workspace.rank), len(ranks), f"the subteam of {name_ranks(in_job)}"
        )
        recording.ranks, recording.job_ranks = whole, in_job
        reports = Reports(self.device, recording, child._find_dead)
        reports.deadline = workspace.reports.deadline
        child._workspace = Workspace(workspace.connections, whole, reports, is_subteam=True)
        child._name, child._bootstrap = (self._name, name), self._bootstrap.subset(ranks, name)
        child._scheduler = self._local.schedulers[child._name] if self._local else Scheduler()
        child._use_topic("0")
        self._children[child] = self.device._watchers[child] = None
        watch = self._watch()

        def dead_members() -> Collection[int]:
            lost = watch()
            return [number for number, rank in enumerate(ranks) if rank in lost]

        def steps() -> Steps[None]:
            try:
                yield from child._establish(range(len(ranks)), dead_members)
            except BaseException:
                child._shut()
                raise

        child._await_peers = child._start_exchange("subteam()", steps(), range(len(ranks)))

    def _leave_parent(self, parent: "Subteams") -> None:
        """A post to closed memory would fail the queue, which the parent needs. So over a network the memory stays
        until every member has said that it has closed too, and this rank's own posts have ended."""
        workspace = self._workspace
        parent._children.pop(self, None)
        if not workspace.members:
            return
        self._retired.append(workspace)
        if not (self.device.closed or workspace.connections.heartbeat.has_left):
            workspace.mark_closed()
            stop(ACTIVITY.using(workspace))
            with contextlib.suppress(Error):  # with no spare stream, the others find it late
                announce = workspace.connections.kernels.announce_closing
                threads = _geometry.threads_for(self.device._executor, workspace.size)
                wait_for([announce(1, threads, (self._as_it_is(),), self._side_stream())], 1)
            self._free_retired()

    def _free_retired(self) -> None:
        whole: Subteams = self
        while whole._parent:  # it reaches every rank, and outlives its subteams
            whole = whole._parent
        unused = [one for one in list(self._retired) if not (one.spans_hosts and one.may_get_posts())]
        posted_to = {rank for workspace in unused if workspace.spans_hosts for rank in workspace.ranks}
        is_drained = not posted_to or whole._drain(posted_to)
        with CONTROL:
            for workspace in unused:
                if workspace in self._retired and (is_drained or not workspace.spans_hosts):
                    self._retired.remove(workspace)
                    workspace.close_staging()
