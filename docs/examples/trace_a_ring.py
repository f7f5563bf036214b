"""Three ranks pass a token round a ring and then add up, and Perfetto shows it: open ring.json at ui.perfetto.dev."""

import contextlib
import json
from pathlib import Path

import gpunetio

SOURCE = r"""#include <gpunetio/team.cuh>
using namespace gpunetio;

extern "C" __global__ void ring(Team team, Shared token, SharedSignal arrived, int first_lap, int laps) {
    const int next = (team.rank() + 1) % team.size(), before = (team.rank() + team.size() - 1) % team.size();
    team.barrier();
    for (int lap = first_lap; lap < first_lap + laps && threadIdx.x == 0; ++lap) {
        if (team.rank() > 0) team.queue(before).wait_signal(arrived.local(), lap);
        team.queue(next).wait(team.queue(next).put_signal(token.on(next), token.local() + 8, 8, arrived.on(next)));
        if (team.rank() == 0) team.queue(before).wait_signal(arrived.local(), lap);
    }
    team.all_reduce(token.local().ptr<float>(), 2);
}
"""

with contextlib.ExitStack() as opened:
    teams = [opened.enter_context(team) for team in gpunetio.Team.local(3)]
    module = gpunetio.compile(SOURCE, teams[0].device)
    memory = [(team.alloc(4, "float32"), team.signals()) for team in teams]

    def run(first_lap: int, laps: int) -> None:
        for launch in [module.ring(1, 32, (team, *memory[team.rank], first_lap, laps)) for team in teams]:
            launch.wait()

    run(first_lap=1, laps=1)
    with gpunetio.trace("ring.json"):
        run(first_lap=2, laps=3)
    print(teams[0].stats()[1])

arrows = sum("flow_in" in event for event in json.loads(Path("ring.json").read_text())["traceEvents"])
print(f"ring.json has {arrows} arrows.")
assert arrows == 9
