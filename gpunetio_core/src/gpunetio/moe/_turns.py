"""When the caller's stream may wait for a call of a rank in `Team.local`."""

from collections.abc import Collection

from gpunetio._core.kernels.launch import Launch
from gpunetio._runtime._launch import CAPTURED
from gpunetio.moe._staging import Staging
from gpunetio.team._joining import Ticket
from gpunetio.team._local import LocalRanks


class Turns:
    """Once every rank that is living and not masked has made it."""

    def __init__(self, local: LocalRanks, staging: Staging) -> None:
        self._local, self._staging, self._team = local, staging, staging.team
        self._kind = f"arena {self._team._workspace._numbers}"
        self._changes: list[tuple[Launch, Collection[int], Collection[int]]] = []  # of the masks, still queued

    def will_change(self, launch: Launch, *, masks: Collection[int] = (), unmasks: Collection[int] = ()) -> None:
        if launch._state != CAPTURED:
            self._changes.append((launch, masks, unmasks))

    def add(self, launch: Launch, *, needs_peers: bool, starts_epoch: bool, blocks: bool) -> bool:
        """As `Joiner.add`."""
        joiner, tickets = self._local.joiner, []
        if needs_peers:
            (turn,), masked = self._team._turn(self._kind), set() if launch._state == CAPTURED else self._masked()
            if starts_epoch:
                joiner.forget_ended(turn.channel)
            channel = (turn.channel, "epoch") if starts_epoch else turn.channel
            tickets = [Ticket(channel, turn.side, set(turn.sides) - masked, has_launched_sides=True)]
        return joiner.add(self._team._workspace.connections.rank, launch, tickets, blocks=blocks)

    def _masked(self) -> set[int]:
        self._changes = [change for change in self._changes if not change[0].done()]
        masked = set(self._staging.masks() if self._staging.may_mask else ())
        for _, masks, unmasks in self._changes:
            masked = masked.union(masks).difference(unmasks)
        return masked
