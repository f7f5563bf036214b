"""What the calls of one or more exchanges share: memory, kernels, masks, and their order."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy

from gpunetio._core.kernels.compile import compile
from gpunetio._core.kernels.launch import Launch
from gpunetio._errors import UsageError
from gpunetio._native import lib
from gpunetio._runtime._launch import CAPTURED, Argument
from gpunetio._runtime.waiting import wait_for
from gpunetio.moe._sizes import LINE, round_up, within
from gpunetio.moe._staging import Staging
from gpunetio.moe._turns import Turns
from gpunetio.team import Team

SOURCE = Path(__file__).with_name("kernels.cu")
KERNELS = [f"gpunetio::moe::{name}" for name in ("dispatch", "combine", "meet", "mask")]
THREADS = {"cuda": 512, "cpu": 1}
CPU_BLOCKS = 1
SPARE_SMS = 2  # so that the team can look for dead ranks beside a call that waits
MOST_BYTES = 1 << 40


class Arena:
    """The memory through which exchanges' calls pass, and the ranks that they have masked.

    An `Exchange` on a team makes its own. Make one yourself where the sizes become known only later: all ranks make
    the arena together, and an exchange on it then needs no other rank. Exchanges that share one take turns in it."""

    def __init__(self, team: Team, nbytes: int, *, output_bytes: int = 0, mask: bool = False) -> None:
        """`staging_bytes` gives `nbytes`. There are also two buffers of `output_bytes`, for `Dispatched.outputs`."""
        self._begin(team, nbytes, output_bytes, mask, {}, {})

    @property
    def masked(self) -> list[int]:
        """The ranks that this one skips, after the work on the caller's stream."""
        self._check_open()
        self.team.device._await_caller(reading=True)
        return self._staging.masks()

    @property
    def mask_flags(self) -> Any:
        """The same with no wait, as a `dev.xp` array of int32 that is not 0 for each masked rank. Only read it."""
        executor = self.team.device._executor
        return executor.view(self._staging.local["masks"], (self.team.size,), numpy.dtype(numpy.int32))

    @property
    def outputs(self) -> Any:
        """The two buffers in which `Dispatched.outputs` lie, as a `dev.xp` array of bytes. They hold no state."""
        staging = self._staging
        return staging.memory[staging.outputs_at : staging.outputs_at + 2 * staging.output_bytes].array

    @property
    def nbytes(self) -> int:
        """All the memory that it shares with other ranks."""
        return self._staging.memory.nbytes

    def mask(self, rank: int, stream: object = None) -> Launch:
        """Skips that rank from the next call on, as if it had missed its deadline. It waits for no other rank."""
        if not self._staging.may_mask or (rank := self.team._settled.check_rank(rank)) == self.team.rank:
            raise UsageError("Only another rank can be masked, and only with mask=True.")
        self._clear_way()
        launch = self._mask(1, self._few_threads, (*self._handles, self._staging.plan(), rank), stream)
        if self._turns:
            self._turns.will_change(launch, masks=[rank])
        return self._issued(launch, False)

    def unmask(self, rank: int | None = None, stream: object = None) -> Launch:
        """Takes back that rank, or all. Every rank calls it at the same place among its calls, the returning one too,
        which names none. One that does not come within the deadline is masked again."""
        which = self.team.size if rank is None else self.team._settled.check_rank(rank)
        return self._meeting(self._staging.plan(), stream, unmasks=which)

    def resume(self, stream: object = None) -> Launch:
        """Lets calls work again after one timed out. Every rank calls it. It is `unmask()` by another name."""
        return self.unmask(None, stream)

    def barrier(self, stream: object = None) -> Launch:
        """A call that moves nothing. As any other, it waits for every rank that is not masked."""
        return self._meeting(self._staging.plan(), stream)

    def close(self) -> None:
        """Frees its memory, once its own calls have ended and ranks on this host have taken their part of the last."""
        if not self._staging.memory.closed:
            self._clear_way()
            wait_for([self.launch] if self.launch and self.launch._state != CAPTURED else [], math.inf)
            self._staging.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _begin(
        self,
        team: Team,
        nbytes: int,
        output_bytes: int,
        mask: bool,
        facts: Mapping[str, object],
        known: Mapping[str, int],
    ) -> None:
        """`known` has the sizes of the one exchange that will use it."""
        if not isinstance(team, Team):
            raise TypeError(f"An exchange needs a gpunetio.Team, not {team!r:.60}.")
        within("The number of ranks", team.size, lib.GPUNETIO_MOE_MOST_RANKS)
        slot_bytes = round_up(within("nbytes", nbytes, MOST_BYTES, 2 * LINE) // 2)
        output_bytes = round_up(within("output_bytes", output_bytes, MOST_BYTES, 0))
        self.team, self._is_private = team, bool(known)
        self.launch: Any = None
        """Of the latest call. Its `wait()` raises that call's failure."""
        self._unfinished: Callable[[], object] | None = None  # completes the call that has only sent
        self._dispatches = 0
        self._staging = staging = Staging(team, slot_bytes, output_bytes, bool(mask), facts)
        staging.on_restart = lambda: setattr(self, "_unfinished", None)
        self._handles = team, staging.memory, staging.words
        self._turns = Turns(team._local, staging) if team._local else None

        executor = team.device._executor
        defines: dict[str, int] = {"GPUNETIO_TEAM_NETWORK": staging.routes.spans_hosts}
        if executor.gpu is not None and not staging.routes.spans_hosts:  # elsewhere, a build for each would gain little
            defines |= {f"GPUNETIO_MOE_{name.upper()}": value for name, value in known.items()}
        module = compile(SOURCE, team.device, defines=defines, name_expressions=KERNELS)
        self._dispatch, self._combine, self._meet, self._mask = (module[name] for name in KERNELS)
        for kernel in (self._dispatch, self._combine):
            kernel._starts_early = (executor.architecture or 0) >= 90
        self._threads = THREADS[executor.name]
        self._few_threads = min(self._threads, 64)
        # Ranks that share a GPU wait for each other, so all of their blocks must fit it together.
        fair = (executor.multiprocessors - SPARE_SMS) // team._workspace.connections.ranks_sharing_sms
        self._most_blocks = max(fair, 1) if executor.multiprocessors else CPU_BLOCKS

    def _check_open(self) -> None:
        if self._staging.memory.closed:
            self._staging.words._await_peers()  # in `Team.local`, this raises why it could not be made
            raise UsageError("The exchange, its arena or its team is closed. Make a new one.")

    def _clear_way(self) -> None:
        """A rank sends a call only when it has taken the last."""
        self._check_open()
        while self._unfinished:
            self._unfinished()

    def _meeting(self, plan: Argument, stream: object, *, unmasks: int = -1, detail: int = 0) -> Launch:
        self._clear_way()
        launch = self._meet(1, self._few_threads, (*self._handles, plan, unmasks, detail), stream)
        if self._turns and unmasks >= 0:
            self._turns.will_change(launch, unmasks=range(unmasks) if unmasks == self.team.size else [unmasks])
        return self._issued(launch, True, starts_epoch=unmasks >= 0)

    def _withdraw(self, layout: Mapping[str, int], fault: int, detail: int, stream: object) -> None:
        """A call that raises still takes its turn, so that it fails on every rank, and they stay in step."""
        if self._staging.memory.closed:
            return
        plan = self._staging.plan(**layout, fault=fault)
        try:
            self._meeting(plan, stream, detail=detail)
        except (TypeError, UsageError):  # the stream itself is what was wrong
            self._meeting(plan, None, detail=detail)

    def _issued(self, launch: Launch, needs_peers: bool, blocks: bool = False, starts_epoch: bool = False) -> Launch:
        """As a team's call, one on plain host arrays `blocks`. Its failure is left for whoever asks."""
        self.launch = launch
        if self._turns:
            blocks = self._turns.add(launch, needs_peers=needs_peers, starts_epoch=starts_epoch, blocks=blocks)
        if blocks:
            try:
                wait_for([launch], math.inf)  # its kernel has a deadline
            except KeyboardInterrupt:
                launch._abort()
                raise
            self.team.device._executor.tidy()  # unpins the arrays
        return launch
