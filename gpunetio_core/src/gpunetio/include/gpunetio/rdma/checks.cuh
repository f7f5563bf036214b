// What the core checks before a post reaches a backend. Only the first fault is kept.
#pragma once

#include <gpunetio/rdma/backend.cuh>
#include <gpunetio/rdma/remote.cuh>

namespace gpunetio::rdma::detail {

class Checks {
public:
    GPUNETIO_DEVICE Checks(gpunetio_queue queue, Control control) : slot_(queue.slot), control_(control) {
        auto* state = platform::pointer<gpunetio_state>(queue.state);
        // Issued before status() needs its own loads, so that all of them share one trip to memory.
        device_ = platform::load<platform::gpu>(&state->device);
        peer_ = platform::load<platform::gpu>(&state->peer);
        // The queue keeps its first failure, so the cause given here is never seen.
        require(!control.has_failed(), GPUNETIO_CAUSE_ABORTED);
        require(peer_ != 0, GPUNETIO_CAUSE_UNCONNECTED);
    }

    // Fails the queue unless everything required so far holds.
    GPUNETIO_DEVICE bool passed() const {
        if (cause_ != GPUNETIO_CAUSE_NONE) control_.refuse(cause_, details_[0], details_[1], details_[2]);
        return cause_ == GPUNETIO_CAUSE_NONE;
    }

    GPUNETIO_DEVICE void require(bool holds, gpunetio_cause cause, uint64_t first = 0, uint64_t second = 0,
                                 uint64_t third = 0) {
        if (holds || cause_ != GPUNETIO_CAUSE_NONE) return;
        cause_ = cause;
        details_[0] = first;
        details_[1] = second;
        details_[2] = third;
    }

    GPUNETIO_DEVICE Local local(const Buffer& buffer, uint64_t bytes) {
        const gpunetio_buffer& raw = buffer.raw;
        require(raw.device == device_, GPUNETIO_CAUSE_FOREIGN_HANDLE);
        require(gpunetio::detail::fits(raw.offset, bytes, raw.bytes), GPUNETIO_CAUSE_LOCAL_RANGE, raw.offset, bytes,
                raw.bytes);
        return {raw.base + raw.offset, pick(raw.keys[0], raw.keys[1], raw.keys[2])};
    }

    GPUNETIO_DEVICE Target remote(const Remote& remote, uint64_t bytes) {
        const gpunetio_remote& raw = remote.raw;
        Target target = resolve(remote);
        require(gpunetio::detail::fits(raw.offset, bytes, raw.bytes), GPUNETIO_CAUSE_REMOTE_RANGE, raw.offset, bytes,
                raw.bytes);
        return target;
    }

    GPUNETIO_DEVICE Target atomic_word(const Remote& word) {
        Target target = remote(word, sizeof(uint64_t));
        require(target.address % sizeof(uint64_t) == 0, GPUNETIO_CAUSE_MISALIGNED, word.raw.offset);
        return target;
    }

    GPUNETIO_DEVICE Target signal(const RemoteSignal& signal) {
        const gpunetio_remote& raw = signal.words.raw;
        Target target = resolve(signal.words);
        require(signal.size() > 0, GPUNETIO_CAUSE_SIGNAL_RANGE, raw.offset / sizeof(uint64_t),
                raw.bytes / sizeof(uint64_t));
        return target;
    }

private:
    GPUNETIO_DEVICE Target resolve(const Remote& remote) {
        const gpunetio_remote& raw = remote.raw;
        require(raw.device == device_, GPUNETIO_CAUSE_FOREIGN_HANDLE);
        require(raw.peer == peer_, GPUNETIO_CAUSE_WRONG_PEER);
        require(raw.routed >> slot_ & 1, GPUNETIO_CAUSE_NO_ROUTE);
        return {pick(raw.routes[0].base, raw.routes[1].base, raw.routes[2].base) + raw.offset,
                pick(raw.routes[0].key, raw.routes[1].key, raw.routes[2].key), remote.ptr<char>()};
    }

    // Indexing by a run-time slot would move the whole handle from registers to the stack.
    GPUNETIO_DEVICE uint64_t pick(uint64_t first, uint64_t second, uint64_t third) const {
        static_assert(GPUNETIO_MAX_BACKENDS == 3, "one argument for each slot");
        return slot_ == 0 ? first : slot_ == 1 ? second : third;
    }

    uint32_t slot_;
    Control control_;
    uint64_t device_, peer_;
    gpunetio_cause cause_ = GPUNETIO_CAUSE_NONE;
    uint64_t details_[3] = {};
};

}  // namespace gpunetio::rdma::detail
