// Tells the race checker what a team's barrier promises, whichever way it is made.
#pragma once

#include <gpunetio/check/calls.cuh>
#include <gpunetio/team/links.cuh>

#ifdef GPUNETIO_CHECK
namespace gpunetio::check {

// The same for every member in this process. No member gets two barriers ahead of another, so two keys serve.
inline uint64_t barrier_key(const gpunetio_team& team, unsigned ahead) {
    const uint64_t number = (platform::pointer<const gpunetio_team_state>(team.state)->layout.barriers + 1) / 2 + ahead;
    return platform::pointer<const gpunetio_team_link>(team.links)->words.alias + 1 + number % 2;
}

inline void announce(const gpunetio_team& team) {
    __syncthreads();  // the block's puts come first
    if (!teams::leads_block()) return;
    for (unsigned each = 0; each < team.queues.count; ++each)
        if (const uint64_t queue = Span<rdma::Queue>{team.queues}[each].raw.state) gpunetio_check_flushed(queue);
    gpunetio_check_publish(barrier_key(team, 1), true);
}

template <class Call>
void arrive(const gpunetio_team& team, Call call) {
    announce(team), unchecked(call);
}

template <class Call>
Status await_members(const gpunetio_team& team, Call call) {
    const Status status = unchecked(call);
    if (teams::leads_block()) gpunetio_check_acquire(barrier_key(team, 0));
    __syncthreads();  // passes that on to the block
    return status;
}

template <class Call>
Status arrive_and_wait(const gpunetio_team& team, Call call) {
    return announce(team), await_members(team, call);
}

}  // namespace gpunetio::check
#endif
