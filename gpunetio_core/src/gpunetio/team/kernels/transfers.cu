// The kernels behind send, recv and exchange from Python. A launch with a long list is slower, so there are two.
#include <gpunetio/team.cuh>
using namespace gpunetio;
using namespace gpunetio::teams;

template <unsigned most>
struct List {
    gpunetio_team_transfer items[most];
};

template <unsigned most>
__device__ void exchange(const Team& team, const List<most>& list, unsigned count) {
    __shared__ transfers::Progress all[most];
    each_index(count, [&](unsigned index) { all[index].given = list.items[index]; });
    load_context(team.raw, {});
    __syncthreads();
    transfers::run(all, count);
}

extern "C" __global__ void __launch_bounds__(512, 1) exchange_few(Team team, const __grid_constant__ List<GPUNETIO_TEAM_FEW_TRANSFERS> list, unsigned count) {
    exchange(team, list, count);
}

extern "C" __global__ void __launch_bounds__(512, 1) exchange_many(Team team, const __grid_constant__ List<GPUNETIO_TEAM_MOST_TRANSFERS> list, unsigned count) {
    exchange(team, list, count);
}
