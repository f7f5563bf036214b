"""Four ranks average their gradients. One leaves, and the others shrink the team and repeat that step."""

import contextlib

import numpy as np

import gpunetio


def average(teams, gradients):
    """Gives each rank's result, or None where the call failed."""
    results = [team.device.alloc(1024, "float32") for team in teams]
    launches = [team.all_reduce(gradients[team.rank], "avg", out=out) for team, out in zip(teams, results, strict=True)]
    outcomes = []
    for launch, result in zip(launches, results, strict=True):
        try:
            launch.wait()
            outcomes.append(float(result.read()[0]))
        except gpunetio.TeamError:
            assert np.isnan(result.read()).all()  # never a partial sum
            outcomes.append(None)
    return outcomes


with contextlib.ExitStack() as stack:
    teams = [stack.enter_context(team) for team in gpunetio.Team.local(4)]
    gradients = [team.device.alloc(1024, "float32") for team in teams]
    for team in teams:
        gradients[team.rank].write(team.rank)
    assert average(teams, gradients) == [1.5] * 4

    teams.pop().close()
    assert average(teams, gradients) == [None] * 3
    assert [team.shrink() for team in teams] == [[0, 1, 2]] * 3
    assert average(teams, gradients) == [1.0] * 3
    print(f"ranks 0 to 2 went on without {sorted(teams[0].dead)}")
