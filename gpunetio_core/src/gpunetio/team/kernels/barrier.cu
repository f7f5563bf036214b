// The kernels behind a team's barrier from Python, and behind what its host side asks of its peers.
#include <gpunetio/team.cuh>
using namespace gpunetio;

extern "C" __global__ void __launch_bounds__(512, 1) barrier(Team team, bool withdraws) {
    teams::barrier::arrive_and_wait(team.raw, {}, {}, withdraws);
}

extern "C" __global__ void __launch_bounds__(512, 1) probe(Team team, uint64_t* first_beats, bool halts) {
    teams::probe(team.raw, first_beats);
    if (halts) teams::halt_if_any_is_dead();
}

extern "C" __global__ void __launch_bounds__(512, 1) drain(Team team, uint64_t* pending, uint64_t timeout_ns) {
    teams::drain(team.raw, pending, Timeout::ns(timeout_ns));
}

extern "C" __global__ void __launch_bounds__(512, 1) announce_closing(Team team) {
    teams::load_context(team.raw, Timeout::never());
    __syncthreads();
    teams::announce_closing();
}
