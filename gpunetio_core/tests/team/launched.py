"""What each rank runs under a launcher: `launched.py torch | crash | mpi | STORE_FILE RANK SIZE`."""

import os
import sys
import time

import numpy

import gpunetio
from gpunetio.backend import Wire
from gpunetio.team._bootstrap import bootstrap_for
from gpunetio.team._exchange import Exchange, Scheduler, all_to_all


def exercise(team):
    rank, size = team.rank, team.size
    total, parts = team.alloc(100_000, "float32"), team.alloc(size, "int32")
    total.write(numpy.arange(100_000) * (rank + 1))
    parts.write(rank)
    team.all_reduce(total)
    team.all_gather(parts)
    team.barrier().wait()
    assert numpy.array_equal(total.read(), numpy.arange(100_000) * size * (size + 1) // 2)
    assert parts.read().tolist() == list(range(size))
    try:
        team.alloc(1 + (rank == 1))
    except gpunetio.TeamError as error:
        odd = error.ranks
    team.barrier().wait()
    backends = ",".join(team.queue(peer).backend for peer in range(size))
    sys.stdout.write(f"rank {rank} of {size} through {backends}, with {odd} odd\n")


class Note(Wire):
    text: str


def exercise_views(peers, keywords):
    """Views and their parent, begun in another order on each rank; and a round that leaves rank 1 out."""
    parent = bootstrap_for(peers, keywords.get("rank"), keywords.get("size"))
    topic, scheduler = parent.enter(200).topic, Scheduler()

    def swap(view, name, dead):
        notes = {rank: Note(text=f"{name} {view.rank} {rank}".ljust(100_000)) for rank in range(view.size)}
        heard = yield from all_to_all(Wire(), notes, dead=lambda: dead)
        expected = [f"{name} {rank} {view.rank}" for rank in range(view.size) if rank not in dead]
        assert [note.text.strip() for _, note in heard.values()] == expected

    views = [(parent, "all", ()), (parent.subset(range(4), f"{topic}.1"), "twin", () if parent.rank == 1 else (1,))]
    if parent.rank != 1:
        views.append((some := parent.subset([3, 0, 2], f"{topic}.2"), "some", ()))
    if parent.rank > 1:
        views.append((some.subset([2, 0], "1"), "nested", ()))
    exchanges = [Exchange(view, topic, "call", range(view.size), swap(view, *rest)) for view, *rest in views]
    for exchange in exchanges[:: -1 if parent.rank % 2 else 1]:
        scheduler.add(parent.rank, exchange)
    for exchange in exchanges:
        scheduler.wait(exchange, 200)


def crash_at_first(peers):
    """In the first attempt rank 1 ends before Team(), once the others are in it. In the second it ends after."""
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    if attempt == 2:
        return
    if (attempt, peers.rank()) == (0, 1):
        while not peers.get_group_store().check([f"gpunetio/hello/{rank}" for rank in (0, 2, 3)]):
            time.sleep(0.01)
        os._exit(3)
    team = gpunetio.Team(gpunetio.open("rdma", executor="cpu"), peers, timeout=200, depth=64)
    if team.rank == 1:
        os._exit(3)
    team.alloc(1)
    time.sleep(200)  # until the launcher ends it


def main(how, *place):
    keywords = {}
    if how == "mpi":
        from mpi4py.MPI import COMM_WORLD as peers
    else:
        import torch.distributed

        if how in ("torch", "crash"):
            torch.distributed.init_process_group("gloo")
            peers = torch.distributed.group.WORLD
        else:
            peers, keywords = torch.distributed.FileStore(how, -1), {"rank": int(place[0]), "size": int(place[1])}
    if how == "crash":
        crash_at_first(peers)
    exercise_views(peers, keywords)
    with gpunetio.open("rdma", executor="cpu") as dev:
        for _ in range(2):  # a second team must not read the first one's mail
            with gpunetio.Team(dev, peers, timeout=200, depth=64, **keywords) as team:
                exercise(team)
    if how in ("torch", "crash"):
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
