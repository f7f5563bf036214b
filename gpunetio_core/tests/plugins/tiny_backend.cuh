// The four required calls and no more. The posting thread copies, so a post is done when it returns.
#pragma once

#include <gpunetio/rdma/backend.cuh>

namespace tiny {

using namespace gpunetio;

struct Queue {
    uint64_t posted;
    uint64_t lock;

    GPUNETIO_DEVICE Ticket put(Control control, rdma::Target dst, rdma::Local src, uint64_t bytes, Post) {
        if (!dst.key) {
            control.fail(13);
            return Ticket::refused();
        }
        for (uint64_t i = 0; i < bytes; ++i)
            platform::pointer<volatile char>(dst.address)[i] = platform::pointer<volatile char>(src.address)[i];
        return finish();
    }

    // The word may be in host memory, where a GPU has no atomics.
    GPUNETIO_DEVICE Ticket signal(Control control, rdma::Target word, uint64_t add, Post) {
        if (control.wait_until([&] { return !platform::exchange(&lock, 1); }) != Status::ok) return Ticket::refused();
        platform::fence<platform::system>();  // acquires the last holder's sum, and releases earlier puts
        uint64_t* at = platform::pointer<uint64_t>(word.address);
        platform::store<platform::system>(at, platform::load<platform::system>(at) + add);
        Ticket ticket = finish();
        platform::exchange(&lock, 0);
        return ticket;
    }

    GPUNETIO_DEVICE Ticket last(Control) { return {platform::load<platform::gpu>(&posted)}; }
    GPUNETIO_DEVICE bool test(Control, Ticket) { return true; }

private:
    GPUNETIO_DEVICE Ticket finish() {
        platform::fence<platform::system>();  // the bytes land before the post counts as done
        return {platform::fetch_add(&posted, 1) + 1};
    }
};

}  // namespace tiny
