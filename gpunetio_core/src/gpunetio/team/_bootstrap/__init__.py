"""How ranks reach each other before they have queues: through a key-value store, or MPI."""

from typing import Any

from gpunetio._core.checks import whole_number
from gpunetio._errors import UsageError
from gpunetio.team._bootstrap.base import MOST_RANKS, Bootstrap, Entry
from gpunetio.team._bootstrap.keys import LocalStore
from gpunetio.team._bootstrap.store import StoreBootstrap

__all__ = ["MOST_RANKS", "Bootstrap", "Entry", "LocalStore", "StoreBootstrap", "bootstrap_for", "check_size"]


def bootstrap_for(peers: Any, rank: int | None, size: int | None) -> Bootstrap:
    if hasattr(peers, "multi_get"):
        if rank is None or size is None:
            raise TypeError("A store does not know the ranks. Pass rank= and size= with it.")
        rank, size = whole_number(rank, "rank"), check_size(size)
        if not 0 <= rank < size:
            raise UsageError(f"rank must be 0 to {size - 1}, not {rank}.")
        return StoreBootstrap(peers, rank, size, takes_back=True)
    bootstrap: Bootstrap
    if hasattr(peers, "get_group_store"):
        bootstrap = StoreBootstrap(peers.get_group_store(), peers.rank(), peers.size(), takes_back=False)
    elif hasattr(peers, "Improbe"):
        from gpunetio.team._bootstrap import mpi

        bootstrap = mpi.bootstrap_of(peers)
    else:
        raise TypeError(
            f"peers must be a torch process group, an mpi4py communicator or a torch store, not {peers!r:.60}. "
            "torch's WORLD is None until init_process_group(), and a subgroup serves only its own ranks."
        )
    if rank not in (None, bootstrap.rank) or size not in (None, bootstrap.size):
        raise UsageError(f"This is rank {bootstrap.rank} of {bootstrap.size} in that group. Leave out rank= and size=.")
    check_size(bootstrap.size)
    return bootstrap


def check_size(size: int) -> int:
    if not 1 <= (size := whole_number(size, "size")) <= MOST_RANKS:
        raise UsageError(f"A team has 1 to {MOST_RANKS} ranks, not {size}.")
    return size
