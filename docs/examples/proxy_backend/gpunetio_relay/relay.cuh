// Kernels write entries to a ring, and read how many the host thread has completed.
#pragma once

#include <gpunetio/rdma/backend.cuh>
#include <gpunetio/ring.cuh>

#include "layout.h"

namespace relay {
using namespace gpunetio;

struct Queue {
    Ring slots;
    HostDoorbell doorbell;
    relay_entry* entries;
    const uint64_t* completed;

    GPUNETIO_DEVICE Ticket put(Control control, rdma::Target dst, Local src, uint64_t bytes, Post when) {
        return post(control, {false, dst.address, dst.key, src.address, src.key, bytes}, when);
    }
    GPUNETIO_DEVICE Ticket signal(Control control, rdma::Target word, uint64_t add, Post when) {
        return post(control, {true, word.address, word.key, 0, 0, add}, when);
    }
    GPUNETIO_DEVICE Ticket last(Control) { return slots.last(); }
    GPUNETIO_DEVICE void ring(Control) { slots.ring(doorbell); }
    GPUNETIO_DEVICE uint64_t progress() const { return slots.completed(); }

    GPUNETIO_DEVICE bool test(Control, Ticket ticket) {
        auto probe = [count = completed](uint64_t index) {
            return index < platform::load<platform::system>(count) ? Entry::done : Entry::pending;
        };
        return slots.reap(ticket, doorbell, probe, [](uint64_t, uint64_t) {});  // the host reports failures itself
    }

private:
    GPUNETIO_DEVICE Ticket post(Control control, relay_entry entry, Post when) {
        Claim claim = slots.reserve(control, when, [this, control](Ticket old) { return test(control, old); });
        if (!claim) return Ticket::refused();
        entries[slots.slot(claim.mine())] = entry;
        slots.publish(claim, doorbell);
        return {claim.mine() + 1};
    }
};

}  // namespace relay
