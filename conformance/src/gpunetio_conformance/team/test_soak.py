"""Random collectives, for as long as --soak says."""

import pytest
from numpy.random import Generator

from gpunetio_conformance.ranks.types import DTYPES, REDUCED
from gpunetio_conformance.soak.rounds import soaking
from gpunetio_conformance.team import model
from gpunetio_conformance.team.forming import GROUPS, MakeGroup
from gpunetio_conformance.team.trials import Trial

CALLS = 8  # in a round, all under way together
LONGEST_BITS = 18  # of a part's bytes
# Every buffer has this size. An allocator keeps a pool for each size, whose slow growth would look like a leak.
ROOM = (GROUPS.size << LONGEST_BITS) + 4096


@pytest.mark.soak
@pytest.mark.guarantee(1, 2)
def test_random_collectives_match_the_model_and_leak_nothing(
    request: pytest.FixtureRequest, make_group: MakeGroup
) -> None:
    def draw(random: Generator) -> Trial:
        name, dtype, op = (str(random.choice(list(some))) for some in (model.COLLECTIVES, REDUCED, model.UFUNCS))
        count = int(2 ** random.uniform(0, LONGEST_BITS)) // DTYPES[dtype].itemsize
        places = tuple(map(str, random.choice(["view", "buffer"], group.size)))
        leads, root = tuple(map(int, random.integers(8, size=group.size))), int(random.integers(group.size))
        op = "sum" if (op, dtype) == ("avg", "bool") else op
        return Trial(group, name, count, dtype, places, lead=leads, room=ROOM, op=op, rank=root)

    def one_round(random: Generator) -> None:
        group.random = random
        trials = [draw(random) for _ in range(CALLS)]
        sizes = [trial.inputs[0].before.nbytes for trial in trials]
        soak.describe(trial.what.encode() for trial in trials)
        for trial in trials:
            trial.start()
        for trial in trials:
            group.finish(what=trial.what)
        for trial in trials:
            trial.expect_result()
        group.tidy()
        soak.moved(CALLS, sum(sizes), max(sizes))

    with soaking(request) as soak:
        group = make_group(GROUPS)
        soak.play(one_round)
