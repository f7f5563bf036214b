"""Experts as an inference engine runs them: a fixed capacity, split calls, and a rank that is lost and masked."""

import ml_dtypes
import numpy

import gpunetio

teams = gpunetio.Team.local(4)
exchanges = [
    gpunetio.moe.Exchange(team, experts=8, hidden=128, top_k=2, max_tokens=16, dtype="bfloat16", mask=True)
    for team in teams
]


def send(exchange, x, expert_ids):
    return exchange.dispatch(x, expert_ids, split=True)  # no SM is held until receive()


def answer(exchange, got, weights):
    # got.tokens is [this rank's experts, capacity, hidden], and got.counts says how many rows each has.
    y = got.tokens + got.tokens  # yours is a grouped matrix product
    return exchange.combine(y, got, weights)


def layer(living):
    """One thread serves all these ranks, so it takes each step for all before the next."""
    x = numpy.ones((3, 128), ml_dtypes.bfloat16)
    expert_ids, weights = numpy.array([[0, 7], [2, 3], [6, -1]]), numpy.full((3, 2), 0.5, "float32")
    gots = [pending.receive() for pending in [send(exchange, x, expert_ids) for exchange in living]]
    with numpy.errstate(all="ignore"):  # rows past the counts hold anything
        outs = [answer(exchange, got, weights) for exchange, got in zip(living, gots, strict=True)]
    for exchange in living:
        exchange.launch.wait()
    return outs[0][:, 0].astype("float32").tolist()


assert layer(exchanges) == [2, 2, 1]
teams[3].close()  # experts 6 and 7 go with it
assert layer(exchanges[:3]) == [1, 2, 0]
print("The layer went on without rank", *exchanges[0].masked)
for team in teams:
    team.close()
