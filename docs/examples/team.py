"""Four ranks in one process: each passes a vector to the next from a kernel, then they all-reduce from Python."""

import contextlib

import gpunetio

SOURCE = r"""
#include <gpunetio/team.cuh>
using namespace gpunetio;

extern "C" __global__ void shift(Team team, Shared inbox, Buffer mine) {
    int next = (team.rank() + 1) % team.size();
    if (threadIdx.x == 0) team.queue(next).put(inbox.on(next), mine, mine.size());
    team.barrier();  // the whole block: every rank's puts have landed
}
"""


def prepare(team):
    inbox, mine = team.alloc(1024, "float32"), team.device.alloc(1024, "float32")
    mine.write(team.rank)
    return gpunetio.compile(SOURCE, team.device), inbox, mine


def start(team, module, inbox, mine):
    module.shift((1,), (32,), (team, inbox, mine))
    return team.all_reduce(inbox)  # after the kernel, on the same stream


with contextlib.ExitStack() as stack:
    teams = [stack.enter_context(team) for team in gpunetio.Team.local(4)]
    prepared = [prepare(team) for team in teams]
    for launch in [start(team, *prepared[team.rank]) for team in teams]:  # start every rank before waiting for any
        launch.wait()
    assert all((inbox.read() == 0 + 1 + 2 + 3).all() for _, inbox, _ in prepared)
    print(f"{len(teams)} ranks agree, through {teams[0].queue(1).backend} on {teams[0].device.info.hardware}")
