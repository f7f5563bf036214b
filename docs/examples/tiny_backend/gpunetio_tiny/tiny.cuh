// A post has been carried out when it returns, so every ticket is the same and is complete.
#pragma once

#include <gpunetio/copy.cuh>
#include <gpunetio/permit.cuh>
#include <gpunetio/rdma/backend.cuh>

namespace tiny {
using namespace gpunetio;

struct Queue {
    uint64_t peer_key;

    GPUNETIO_DEVICE Ticket put(Control control, rdma::Target dst, Local src, uint64_t bytes, Post) {
        if (uint32_t code = permits(src.key, Right::open) ? obstacle(dst) : 3) return refuse(control, code);
        if (!copy_among_lanes(control, {dst.address, src.address, bytes})) return Ticket::refused();
        platform::fence<platform::system>();  // the bytes land before any later signal or completed ticket
        return {1};
    }

    GPUNETIO_DEVICE Ticket signal(Control control, rdma::Target word, uint64_t add, Post) {
        if (uint32_t code = obstacle(word)) return refuse(control, code);
        platform::fence<platform::system>();  // who sees the sum sees the puts that a barrier ordered before it
        platform::add_system(platform::pointer<uint64_t>(word.address), add);
        platform::fence<platform::system>();  // the sum lands before its ticket is complete
        return {1};
    }

    GPUNETIO_DEVICE Ticket last(Control) { return {1}; }
    GPUNETIO_DEVICE bool test(Control, Ticket) { return true; }

private:
    // A code in Python's FAILURES, or 0. The host may connect while a kernel runs, hence the load.
    GPUNETIO_DEVICE uint32_t obstacle(rdma::Target dst) const {
        if (!permits(platform::load<platform::gpu>(&peer_key), Right::open)) return 1;
        return permits(dst.key, Right::write) ? 0 : 2;
    }

    static GPUNETIO_DEVICE Ticket refuse(Control control, uint32_t code) {
        control.fail(code);
        return Ticket::refused();
    }
};

}  // namespace tiny
