"""One of four ranks skips an all-reduce. The flight recorder shows who waits, and `gpunetio explain` says why."""

import contextlib
import subprocess
import sys
import tempfile
import time

import gpunetio

SOURCE = r"""#include <gpunetio/team.cuh>

extern "C" __global__ void train(gpunetio::Team team, float* gradients, int batches) {
    for (int batch = 0; batch < batches; ++batch)
        team.all_reduce(gradients, 256);
}
"""

with tempfile.TemporaryDirectory() as dumps:
    with contextlib.ExitStack() as opened:
        teams = [opened.enter_context(team) for team in gpunetio.Team.local(4, timeout=4, dump_dir=dumps)]
        module = gpunetio.compile(SOURCE, teams[0].device)
        gradients = [team.device.alloc(256, "float32") for team in teams]
        batches = [8, 8, 7, 8]  # the data did not divide evenly
        launches = [module.train(1, 128, (team, gradients[team.rank], batches[team.rank])) for team in teams]

        launches[2].wait()
        time.sleep(0.5)
        for wait in teams[0].device.waits():
            print(wait)

        for launch in launches:
            try:
                launch.wait()
            except gpunetio.TeamError as error:
                last = error
        print(last)

    report = subprocess.check_output([sys.executable, "-m", "gpunetio", "explain", dumps], text=True)
    print(report)
    assert report.startswith("Cause: rank 2 never entered collective 8")
