"""What each rank runs under a launcher: `launched.py torch | mpi | STORE_FILE RANK SIZE`."""

import sys

import numpy

import gpunetio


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


def main(how, *place):
    keywords = {}
    if how == "mpi":
        from mpi4py.MPI import COMM_WORLD as peers
    else:
        import torch.distributed

        if how == "torch":
            torch.distributed.init_process_group("gloo")
            peers = torch.distributed.group.WORLD
        else:
            peers, keywords = torch.distributed.FileStore(how, -1), {"rank": int(place[0]), "size": int(place[1])}
    with gpunetio.open("rdma", executor="cpu") as dev:
        for _ in range(2):  # a second team must not read the first one's mail
            with gpunetio.Team(dev, peers, timeout=200, depth=64, **keywords) as team:
                exercise(team)
    if how == "torch":
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
