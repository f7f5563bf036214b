// The kernel behind every other reduction from Python. With no source, it works in place.
#include <gpunetio/team.cuh>
using namespace gpunetio;
using namespace gpunetio::teams;

extern "C" __global__ void __launch_bounds__(512, 1) reduction(Team team, gpunetio_team_request request, const void* source, void* target) {
    prepare_launch(team.raw, {request, reinterpret_cast<uint64_t>(source ? source : target), reinterpret_cast<uint64_t>(target)});
    platform::await_previous_kernel();
    enter_launch([] {});
    leave(run_pipeline<true>());
}
