// The kernels of the recorder benchmark's all-reduce.
#include <gpunetio/team.cuh>

#include "../dma/stopwatch.cuh"
using namespace gpunetio;

// The first call shows that every rank is running.
extern "C" __global__ void __launch_bounds__(512, 1) sums(Team team, float* sums, const float* x, size_t count, unsigned calls, Stopwatch* watch) {
    for (unsigned call = 0; call <= calls; ++call) {
        if (call == 1) watch->start();
        team.all_reduce(sums, x, count);
    }
    watch->stop();
}

extern "C" __global__ void start(Stopwatch* watch) { watch->start(); }
extern "C" __global__ void stop(Stopwatch* watch) { watch->stop(); }

extern "C" __global__ void __launch_bounds__(512, 1) barriers(Team team, float* sums, const float* x, size_t count, unsigned calls, Stopwatch* watch) {
    team.all_reduce(sums, x, count);
    watch->start();
    for (unsigned call = 0; call < calls; ++call) team.barrier();
    watch->stop();
}
