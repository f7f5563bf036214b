// The kernel behind a long sum of floats among few ranks from Python. With no source, it works in place.
#include <gpunetio/team.cuh>
#include <gpunetio/team/direct.cuh>
using namespace gpunetio;
using namespace gpunetio::teams;

extern "C" __global__ void __launch_bounds__(512, 1) long_all_reduce(Team team, gpunetio_team_request request, const void* source, void* target) {
    request.kind = GPUNETIO_TEAM_ALL_REDUCE;  // so that the compiler knows
    prepare_launch(team.raw, {request, reinterpret_cast<uint64_t>(source ? source : target), reinterpret_cast<uint64_t>(target)});
    if (leads_block()) call().identity = request.identity;
    if (request.identity) pipeline::find_sources();
    const direct::AllReduce all_reduce;
    few::Steps steps;
    platform::await_previous_kernel();
    enter_launch([&] { steps.check_link(); });
    steps.begin(call().number);
    if (may_start() ? (record_entry(), all_reduce.run(steps)) : refuse()) leave_among_few(steps);
    else leave(false);
}
