"""A ring exchange that works on one machine and is still wrong, and the checker that says why."""

import contextlib

import gpunetio

SOURCE = r"""#include <gpunetio/team.cuh>
using namespace gpunetio;

extern "C" __global__ void pass_on(Team team, Shared outbox, Shared inbox, int* sums, bool mended) {
    const int next = (team.rank() + 1) % team.size();
    for (int round = 0; round < 4; ++round) {
        outbox.local().ptr<int>()[threadIdx.x] = round;
        team.queue(next).put(Scope::block, inbox.on(next), outbox.local(), outbox.size());
        team.barrier();
        sums[threadIdx.x] += inbox.local().ptr<int>()[threadIdx.x];
        if (mended) team.barrier();
    }
}
"""


def exchange(mended: bool) -> None:
    with contextlib.ExitStack() as opened:
        teams = [opened.enter_context(team) for team in gpunetio.Team.local(2, check=True, executor="cpu")]
        module = gpunetio.compile(SOURCE, teams[0].device)
        memory = [(team.alloc(32, "int32"), team.alloc(32, "int32"), team.device.alloc(32, "int32")) for team in teams]
        launches = [module.pass_on(1, 32, (team, *own, mended)) for team, own in zip(teams, memory, strict=True)]
        for launch in launches:
            launch.wait()


try:
    exchange(mended=False)
except gpunetio.RaceError as error:
    print(error)
else:
    raise SystemExit("The race was missed.")
exchange(mended=True)
print("The mended kernel is clean.")
