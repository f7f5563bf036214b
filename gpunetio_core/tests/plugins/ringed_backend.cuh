// The four required calls, on the core's ring and host doorbell.
#pragma once

#include <gpunetio/rdma/backend.cuh>
#include <gpunetio/ring.cuh>

#include "ringed_backend.h"

namespace ringed {

using namespace gpunetio;

struct Queue {
    Ring slots;
    HostDoorbell doorbell;
    Shared* shared;

    GPUNETIO_DEVICE Ticket put(Control control, rdma::Target dst, rdma::Local src, uint64_t bytes, Post when) {
        return post(control, {0, dst.address, dst.key, src.address, bytes}, when);
    }
    GPUNETIO_DEVICE Ticket signal(Control control, rdma::Target word, uint64_t add, Post when) {
        return post(control, {1, word.address, word.key, 0, add}, when);
    }
    GPUNETIO_DEVICE Ticket last(Control) { return slots.last(); }

    GPUNETIO_DEVICE bool test(Control, Ticket ticket) {
        const uint64_t* completed = &shared->completed;
        auto probe = [=](uint64_t index) {
            return index < platform::load<platform::system>(completed) ? Entry::done : Entry::pending;
        };
        return slots.reap(ticket, doorbell, probe, [](uint64_t, uint64_t) {});
    }

private:
    GPUNETIO_DEVICE Ticket post(Control control, Work work, Post when) {
        Claim claim = slots.reserve(control, when, [this, control](Ticket old) { return test(control, old); });
        if (!claim) return Ticket::refused();
        reinterpret_cast<Work*>(shared + 1)[slots.slot(claim.mine())] = work;
        slots.publish(claim, doorbell);
        return {claim.mine() + 1};
    }
};

}  // namespace ringed
