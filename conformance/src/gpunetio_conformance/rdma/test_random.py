"""Seeded random programs, checked against a model of memory.

Every post has a cell of its own, so the result is the same however the threads interleave. Adds show a post that
ran twice. The seed also picks the cpu executor's pre-emption."""

import numpy
import pytest

from gpunetio_conformance.fixtures import MakeLink
from gpunetio_conformance.link import assert_same
from gpunetio_conformance.steps import Call, Step

CELL = 32  # bytes
POSTS = 1500
VERBS = {
    None: [Call.idle, Call.put, Call.put_signal, Call.signal, Call.put_value],
    "get": [Call.get],
    "atomics": [Call.fetch_add, Call.compare_swap],
}
FOLLOW_UPS = [Call.idle, Call.ring, Call.test, Call.poll, Call.wait, Call.flush]


@pytest.mark.guarantee(1, 3, 5)
@pytest.mark.parametrize("seed", range(1, 25))
def test_a_random_program_leaves_memory_as_the_model_does(make_link: MakeLink, seed: int) -> None:
    random = numpy.random.default_rng(seed)
    blocks, threads = int(random.choice([1, 2, 5])), int(random.choice([1, 7, 32, 50, 128]))
    shape = (min(200, POSTS // (blocks * threads) + 1), blocks * threads)
    link = make_link(seed=seed, nbytes=CELL * shape[0] * shape[1])
    near, far, claimed = link.near, link.far, link.near.dev.info.capabilities
    first = 2 ** int(random.choice([16, 24, 32])) - int(random.integers(300)) if "seeded_indices" in claimed else 0
    queues = [link.more_queues(depth=random.choice([1, 128]), first_index=first)[0] for _ in range(1 + seed % 3)]

    # A few verbs make warps post together, and many make them diverge.
    verbs = [verb for needs, some in VERBS.items() if needs is None or needs in claimed for verb in some]
    calls = random.choice(random.choice(verbs, random.choice([1, 2, 20])), shape)
    follow_ups = numpy.where(random.random(shape) < random.choice([0, 0.1, 1]), random.choice(FOLLOW_UPS, shape), 0)
    cells = CELL * numpy.arange(calls.size).reshape(shape)
    nbytes, index = random.integers(CELL + 1, size=shape), random.integers(len(far.signals), size=shape)
    value, queue = random.integers(2**40, size=shape, dtype=numpy.uint64), random.integers(len(queues), size=shape)
    expected = far.words[cells // 8] ^ random.integers(2, size=shape, dtype=numpy.uint64)
    defer = random.random(shape) < random.choice([0, 0.5, 1])
    awaited = numpy.isin(follow_ups, [Call.poll, Call.wait, Call.flush]) & (calls != Call.idle)

    steps, loads = [], []
    for n in range(shape[0]):
        loads.append(Call.load(local=cells[n]).only(awaited[n]))
        post = Step(calls[n], queue[n], cells[n], cells[n], nbytes[n], index[n], value[n], expected[n], defer[n])
        steps += [post, Step(follow_ups[n], queue[n]).only(calls[n] != Call.idle), loads[-1]]
    flushes = Call.flush(queue=numpy.arange(len(queues))[:, None])
    run = near.run(*steps, flushes, blocks=blocks, threads=threads, queues=queues)

    local, remote = near.before.reshape(*shape, CELL).copy(), far.before.reshape(*shape, CELL).copy()
    local_words, remote_words = local.view(numpy.uint64)[..., 0], remote.view(numpy.uint64)[..., 0]
    within = numpy.arange(CELL) < nbytes[..., None]
    numpy.copyto(remote, local, where=within & numpy.isin(calls, [Call.put, Call.put_signal])[..., None])
    numpy.copyto(local, remote, where=within & (calls == Call.get)[..., None])
    numpy.copyto(local_words, remote_words, where=numpy.isin(calls, [Call.fetch_add, Call.compare_swap]))
    swapped = (calls == Call.compare_swap) & (remote_words == expected)
    numpy.copyto(remote_words, value, where=swapped | (calls == Call.put_value))
    numpy.copyto(remote_words, remote_words + value, where=calls == Call.fetch_add)
    signalled = numpy.isin(calls, [Call.signal, Call.put_signal])

    near.expect((0, local))
    far.expect((0, remote))
    far.expect_signals(*(int(value[signalled & (index == n)].sum()) for n in range(len(far.signals))))
    assert_same([run.values(load) for load in loads], local_words * awaited, "The words read after each wait")
