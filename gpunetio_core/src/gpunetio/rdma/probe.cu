// Fetches a peer's heartbeat. It waits for nothing, so it never holds up a free or a module's load.
#include <gpunetio/rdma.cuh>
using namespace gpunetio;

// `seen` has the heartbeat, then the last fetch's ticket.
extern "C" __global__ void probe(rdma::Queue queue, Buffer seen, rdma::Remote heartbeat) {
    uint64_t& ticket = seen.ptr<uint64_t>()[1];
    if (queue.test(Ticket{ticket})) ticket = queue.get(seen, heartbeat, sizeof(uint64_t)).value;
}
