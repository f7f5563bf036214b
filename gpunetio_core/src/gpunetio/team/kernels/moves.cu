// The kernel behind the collectives that only move data, from Python. With no source, it works in place.
#include <gpunetio/team.cuh>
using namespace gpunetio;
using namespace gpunetio::teams;

extern "C" __global__ void __launch_bounds__(512, 1) move(Team team, gpunetio_team_request request, const void* source, void* target,
                                                          const void* sent_counts, void* received_counts) {
    const auto address = [](const void* pointer) { return reinterpret_cast<uint64_t>(pointer); };
    const uint64_t in_place = address(target) + (request.kind == GPUNETIO_TEAM_ALL_GATHER ? team.rank() * request.bytes : 0);
    prepare_launch(team.raw, {request, source ? address(source) : in_place, address(target), address(sent_counts), address(received_counts)});
    platform::await_previous_kernel();
    enter_launch([] {});
    leave(run_pipeline<false>());
}
