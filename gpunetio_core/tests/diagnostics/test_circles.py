"""Under check=True, ranks that wait for each other are reported long before their deadline."""

import random

import pytest

from gpunetio._core.circles import find_circle

from .support import KERNELS, line_of

# pytest's own threads could launch kernels, for all that the checker knows.
PROGRAM = """
import contextlib, pathlib, sys, threading, time
import gpunetio

def ranks(stack, count, seed=0, p2p=True):
    teams = gpunetio.Team.local(count, check=True, executor="cpu", timeout=600, seed=seed, p2p=p2p, also=["dma"])
    module = gpunetio.compile(pathlib.Path(sys.argv[1]), teams[0].device)
    return [stack.enter_context(team) for team in teams], [team.signals() for team in teams], module

def outcomes(launches):
    found = set()
    for launch in list(launches):
        try:
            found.add(launch.wait() or "clean")
        except gpunetio.RaceError as error:
            found.add(str(error))
    (only,) = found
    return only
"""


@pytest.fixture
def run(run_python):
    def run_after_program(text):
        result = run_python(PROGRAM + text, KERNELS)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    return run_after_program


@pytest.mark.slow
@pytest.mark.parametrize("p2p", [True, False])
def test_a_ring_is_caught_with_its_lines_and_its_twin_is_clean(run, p2p):
    printed = run(f"""
for seed in range(20):
    for opens in (False, True):
        with contextlib.ExitStack() as stack:
            teams, signals, module = ranks(stack, 3, seed, {p2p})
            print(repr(outcomes(module.ring(1, 40, (team, own, 2, opens)) for team, own in zip(teams, signals))))
""").splitlines()
    assert printed[1::2] == ["'clean'"] * 20
    assert len(printed[::2]) == 20
    for report in printed[::2]:
        assert report.count(f"at kernels.cu:{line_of('ring')},") == 3
        assert all(f"rank {rank}: Kernel ring has waited" in report for rank in range(3))
        assert all(f"on the queue to rank {rank}" in report for rank in range(3))


def test_a_barrier_that_meets_a_collective_is_a_circle(run):
    report = run("""
with contextlib.ExitStack() as stack:
    teams, _, module = ranks(stack, 2)
    arguments = [(team, team.device.alloc(4, "float32"), team.rank, True) for team in teams]
    print(outcomes(module.sum_then_meet(1, 32, own) for own in arguments))
""")
    assert f"in barrier 1, for rank 1, at kernels.cu:{line_of('meet')}" in report
    assert f"in collective 1 (all_reduce of 16 bytes), for rank 0, at kernels.cu:{line_of('sum')}" in report


def test_two_sends_from_python_are_a_circle(run):
    report = run("""
with contextlib.ExitStack() as stack:
    teams, *_ = ranks(stack, 2)
    print(outcomes(team.send(team.device.alloc(8), 1 - team.rank) for team in teams))
""")
    assert report.count("in a send of 8 bytes") == 2


@pytest.mark.parametrize(
    "opener",
    [
        "launches = [module.open_late(1, 2, (team, own, 10**9)) for team, own in zip(teams, signals)]",
        """launches = [module.open_late(1, 1, (team, own, 0)) for team, own in zip(teams, signals)]
    def open_it():
        for team, own in zip(teams, signals):
            team.queue(1 - team.rank).signal(own.on(1 - team.rank), stream=team.device.stream()).wait()
    stack.callback((timer := threading.Timer(1, open_it)).join)
    timer.start()""",
        """for team in teams:
        team.queue(1 - team.rank).inject(delay=1)
    launches = [module.open_late(1, 2, (team, own, 0)) for team, own in zip(teams, signals)]""",
    ],
    ids=["a busy thread", "a Python thread", "a post on its way"],
)
def test_a_circle_that_something_will_open_is_no_fault(run, opener):
    printed = run(f"""
with contextlib.ExitStack() as stack:
    teams, signals, module = ranks(stack, 2, p2p=False)
    {opener}
    print(outcomes(launches))
""")
    assert printed == "clean\n"


@pytest.mark.parametrize("seed", range(200))
def test_a_circle_is_found_just_where_there_is_one(seed):
    draw = random.Random(seed)
    edges = {node: draw.sample(range(8), draw.choice([0, 1, 1, 2])) for node in range(7)}
    reach = {node: set(edges[node]) - {node} for node in edges}
    for _ in edges:
        reach = {node: own.union(*(set(edges.get(one, ())) - {one} for one in own)) for node, own in reach.items()}
    circle = find_circle(edges)
    assert bool(circle) == any(node in own for node, own in reach.items())
    assert all(after in edges[node] and after != node for node, after in zip(circle, circle[1:] + circle, strict=False))
