// The kernel behind a short all-reduce from Python. With no source, it works in place.
#include <gpunetio/team.cuh>
using namespace gpunetio;
using namespace gpunetio::teams;

extern "C" __global__ void __launch_bounds__(512, 1) short_all_reduce(Team team, gpunetio_team_request request, const void* source, void* target) {
    request.kind = GPUNETIO_TEAM_ALL_REDUCE;  // so that the compiler knows
    prepare_launch(team.raw, {request, reinterpret_cast<uint64_t>(source ? source : target), reinterpret_cast<uint64_t>(target)});
    packets::run<true>(request.type, Reduce(request.op));
}
