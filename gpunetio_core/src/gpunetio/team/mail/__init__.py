"""How ranks reach each other before they have queues: through a key-value store, or MPI."""

from typing import Any

from gpunetio.errors import UsageError
from gpunetio.handles.base import whole_number
from gpunetio.team.mail.base import Entry, Mailbox
from gpunetio.team.mail.store import LocalStore, StoreMailbox

__all__ = ["MOST_RANKS", "Entry", "LocalStore", "Mailbox", "StoreMailbox", "check_size", "mailbox_for"]

MOST_RANKS = 4096


def mailbox_for(peers: Any, rank: int | None, size: int | None) -> Mailbox:
    if hasattr(peers, "multi_get"):
        if rank is None or size is None:
            raise TypeError("A store does not know the ranks. Pass rank= and size= with it.")
        rank, size = whole_number(rank, "rank"), check_size(size)
        if not 0 <= rank < size:
            raise UsageError(f"rank must be 0 to {size - 1}, not {rank}.")
        return StoreMailbox(peers, rank, size, takes_back=True)
    mailbox: Mailbox
    if hasattr(peers, "get_group_store"):
        mailbox = StoreMailbox(peers.get_group_store(), peers.rank(), peers.size(), takes_back=False)
    elif hasattr(peers, "Improbe"):
        from gpunetio.team.mail import mpi

        mailbox = mpi.mailbox_of(peers)
    else:
        raise TypeError(
            f"peers must be a torch process group, an mpi4py communicator or a torch store, not {peers!r:.60}. "
            "torch's WORLD is None until init_process_group(), and a subgroup serves only its own ranks."
        )
    if rank not in (None, mailbox.rank) or size not in (None, mailbox.size):
        raise UsageError(f"This is rank {mailbox.rank} of {mailbox.size} in that group. Leave out rank= and size=.")
    check_size(mailbox.size)
    return mailbox


def check_size(size: int) -> int:
    if not 1 <= (size := whole_number(size, "size")) <= MOST_RANKS:
        raise UsageError(f"A team has 1 to {MOST_RANKS} ranks, not {size}.")
    return size
