"""gpunetio::Ring alone, under seeded schedules, with a doorbell that checks what a NIC relies on."""

from pathlib import Path

import numpy
import pytest

import gpunetio
from gpunetio._core.kernels.compile import make_program
from gpunetio._runtime.program import read_signatures

SOURCE = r"""
#include <gpunetio/ring.cuh>
using namespace gpunetio;
using namespace gpunetio::platform;

struct Record {
    uint32_t end, went_backwards, unfilled;
};

struct CheckingDoorbell {
    const Ring* slots;
    const uint32_t* entries;
    Record* record;

    __device__ void ring(uint32_t end) const {
        fence<gpu>();  // the entries, before they are read here
        const uint32_t before = atomicExch(&record->end, end);
        if (int32_t(end - before) < 0) atomicAdd(&record->went_backwards, 1);
        for (uint32_t index = before; int32_t(end - index) > 0; ++index)
            if (load<gpu>(entries + slots->slot(index)) != index) atomicAdd(&record->unfilled, 1);
        fence<gpu>();  // this doorbell, before the next ringer's
        pause(0);      // others ask for the doorbell meanwhile
    }
};

// Each thread waits for its own post, so the ring is never full and no Control is used.
extern "C" __global__ void post(uint64_t* state, uint64_t* marks, uint32_t* entries, uint32_t* record, uint32_t depth,
                                unsigned lanes, unsigned rounds, uint32_t seed) {
    const uint64_t first = *record;
    if (!threadIdx.x) *reinterpret_cast<gpunetio_ring*>(state) = {first, first << 32, first, uint64_t(marks), depth, 0};
    __syncthreads();
    if (lane() >= lanes) return;
    const Control unused(nullptr, GPUNETIO_CALL_WAIT_ROOM);
    Ring& ring = *reinterpret_cast<Ring*>(state);
    const CheckingDoorbell doorbell{&ring, entries, reinterpret_cast<Record*>(record)};
    auto probe = [=](uint64_t index) { return int32_t(load<gpu>(record) - index) > 0 ? Entry::done : Entry::pending; };
    auto test = [=, &ring](Ticket ticket) { return ring.reap(ticket, doorbell, probe, [](uint64_t, uint64_t) {}); };
    uint32_t random = seed + threadIdx.x * 0x9e3779b9;
    for (unsigned round = 0; round < rounds; ++round) {
        random = random * 1664525 + 1013904223;
        for (unsigned idle = random >> 20 & 15; idle; --idle) pause(0);  // so that claims are often first in line
        const Claim claim = ring.reserve<2>(unused, random >> 28 ? Post::now : Post::defer, test);
        for (uint64_t index = claim.mine(); index < claim.mine() + 2; ++index)
            store<gpu>(entries + ring.slot(index), uint32_t(index));
        ring.publish(claim, doorbell);
        while (!test(Ticket{claim.mine() + 2})) pause(0);
    }
}
"""
WARPS, LANES, ROUNDS = 4, 5, 20_000


@pytest.mark.parametrize("executor", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("seed", "depth", "first"), [(1, 64, 1), (2, 128, 2**32 - 1001), (3, 1024, 2**16 - 1)])
def test_the_doorbell_only_moves_forward_and_over_filled_entries(executor, seed, depth, first):
    """An odd first index makes claims straddle the words of the bitmap."""
    with gpunetio.open("rdma", executor=executor, seed=seed) as dev:
        marks, entries = dev.alloc(depth // 64, "uint64"), dev.alloc(depth, "uint32")
        record, state = dev.alloc(3, "uint32"), dev.alloc(8, "uint64")
        record.write(numpy.array([first, 0, 0], "uint32"))

        arguments = state, marks, entries, record, depth, LANES, ROUNDS, seed
        gpunetio.compile(SOURCE, dev).post(1, 32 * WARPS, arguments).wait(60)

        assert record.read().tolist() == [(first + 2 * WARPS * LANES * ROUNDS) % 2**32, 0, 0]
        assert not marks.read().any()


def test_the_kernel_builds_for_a_gpu(nvrtc):
    program = make_program(SOURCE, tuple(map(Path, gpunetio.include_dirs())), {}, ())
    assert "post" in read_signatures(nvrtc.build(program))
