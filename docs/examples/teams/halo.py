"""Heat spreads over a torus, of which each rank has a band. One kernel runs every step, halo exchange included.

mpirun -n 4 python halo.py

With several GPUs in a host, give each rank its own by GPUNETIO_GPU.
"""

import numpy
from mpi4py import MPI

import gpunetio

SOURCE = r"""
#include <gpunetio/team.cuh>
using namespace gpunetio;

__device__ void relax(float* next, const float* now, int first_row, int rows, int width) {
    for (int at = first_row * width + threadIdx.x; at < (first_row + rows) * width; at += blockDim.x) {
        const int x = at % width, left = at - x + (x + width - 1) % width, right = at - x + (x + 1) % width;
        next[at] = (now[at - width] + now[at + width] + now[left] + now[right]) / 4;
    }
}

// One block. Rows 1 to `rows` are this rank's; the one before and the one after are its neighbours' edges.
extern "C" __global__ void diffuse(Team team, Shared even, Shared odd, int rows, int width, int steps) {
    const int above = (team.rank() + team.size() - 1) % team.size(), below = (team.rank() + 1) % team.size();
    const size_t row = width * sizeof(float);
    for (int step = 0; step < steps; ++step) {
        // With two grids, a neighbour that is a step ahead writes to the halo that this rank is not reading.
        const Shared grid = step % 2 ? odd : even;
        float *now = grid.local().ptr<float>(), *next = (step % 2 ? even : odd).local().ptr<float>();
        team.queue(above).put(Scope::block, grid.on(above) + (rows + 1) * row, grid.local() + row, row);
        team.queue(below).put(Scope::block, grid.on(below), grid.local() + rows * row, row);
        team.arrive();
        relax(next, now, 2, rows - 2, width);  // the interior needs no halo, so it hides the exchange
        if (team.wait() != Status::ok) return;
        relax(next, now, 1, 1, width);
        relax(next, now, rows, 1, width);
    }
}
"""
ROWS, WIDTH, STEPS = 16, 128, 25


def in_numpy(heat):
    for _ in range(STEPS):
        heat = sum(numpy.roll(heat, shift, axis) for axis in (0, 1) for shift in (1, -1)) / 4
    return heat


with gpunetio.open("rdma") as dev, gpunetio.Team(dev, MPI.COMM_WORLD) as team:
    start = numpy.random.default_rng(0).random((team.size * ROWS, WIDTH), "float32")
    band = slice(team.rank * ROWS, (team.rank + 1) * ROWS)
    diffuse = gpunetio.compile(SOURCE, dev).diffuse
    grids = [team.alloc((ROWS + 2, WIDTH), "float32") for _ in range(2)]
    grids[0].write(numpy.pad(start[band], ((1, 1), (0, 0))))
    team.barrier().wait()  # or that write could wipe out a quicker neighbour's first edge

    diffuse(1, 256, (team, *grids, ROWS, WIDTH, STEPS)).wait()
    numpy.testing.assert_allclose(grids[STEPS % 2].read()[1:-1], in_numpy(start)[band], rtol=1e-5)
    print(f"Rank {team.rank} of {team.size}: {STEPS} steps match NumPy.\n", end="")  # one write, so lines stay whole
