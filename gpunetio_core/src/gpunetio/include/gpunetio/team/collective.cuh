// Any collective, by the pipeline.
#pragma once

#include <gpunetio/team/turns.cuh>

namespace gpunetio::teams {

// After the call has its turn. True once the block has voted.
template <bool reduces>
inline GPUNETIO_OUTLINED bool run_pipeline() {
    const Context& c = context();
    Call& own = call();
    const gpunetio_team_request& request = own.request;
    if (!may_start()) return refuse();
    if (!reduces && request.kind == GPUNETIO_TEAM_ALL_TO_ALL_COUNTED) return record_entry(), counts::run();
    if (leads_block()) {
        if (request.kind == GPUNETIO_TEAM_BROADCAST && c.place_of(request.root) == c.layout.count) own.request.fault = GPUNETIO_TEAM_FAULT_NOT_MEMBER;
        if (c.layout.hosts == 1 && c.layout.count <= GPUNETIO_TEAM_CACHED_ROUTES && (own.source | request.bytes) % kWide == 0)
            own.identity = request.identity;
    }
    __syncthreads();
    if (request.fault) return refuse();
    record_entry();
    const bool is_sliced = request.kind == GPUNETIO_TEAM_ALL_REDUCE || request.kind == GPUNETIO_TEAM_BROADCAST;
    return pipeline::run<reduces>(is_sliced ? divide_up<uint64_t>(request.bytes, c.layout.count) : request.bytes, kHello);
}

}  // namespace gpunetio::teams
