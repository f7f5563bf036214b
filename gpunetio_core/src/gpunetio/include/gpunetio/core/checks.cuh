// What the core checks in every family before a post reaches a backend. Only the first fault is kept.
#pragma once

#include <gpunetio/core/control.cuh>
#include <gpunetio/recorder/posts.cuh>

namespace gpunetio {

// Memory of this device, with the key that the backend gave it at registration.
struct Local {
    uint64_t address;
    uint64_t key;

    GPUNETIO_DEVICE Local operator+(uint64_t bytes) const { return {address + bytes, key}; }
};

// A post that has had only part of the core's checks, so that the rest can share a trip to memory with the backend's.
template <class Fits>
struct Attempt {
    Control control;
    uint64_t first_word;  // of the backend's state, when the handles were found to belong to the queue
    Fits fits;            // checks bounds and overlaps, which takes a while: start loads before calling it
};

namespace detail {

class Checks {
public:
    // `ends` are the queue's device and its peer.
    GPUNETIO_DEVICE Checks(gpunetio_queue queue, Control control, platform::Pair ends, recorder::PostRecord* record = nullptr)
        : slot_(queue.stamp & kBelowStamp), peer_(ends.second), control_(control), record_(record), device_(ends.first) {}

    // Whether the handles so far are this queue's, and so hold its backend's keys; and whether all else holds.
    GPUNETIO_DEVICE bool handles_belong() const { return !differences_; }
    GPUNETIO_DEVICE bool rest_holds() const { return holds_; }

    // Calls `list`, which says what the post requires, and fails the queue unless all of it holds. To find out what
    // did not, it calls `list` again: keeping track of that would double the instructions of every good post.
    template <class List>
    GPUNETIO_DEVICE bool pass(List list) {
        const Control::Glance glance = control_.glance();
        list();
        if (record_) record_->begin(glance.now);
        const bool is_traced = record_ && record_->is_traced();
        // The first branch needs no load, so all that leads to it is done while they are on their way.
        if (holds_) {
            // A group's counts take branches of their own, and a comparison ahead of those would hold them up.
            if (record_ && record_->counts_by_leader()) {
                platform::use_from_here(device_), platform::use_from_here(peer_);
                differences_ = 0;
                list();
            }
            if (glance.is_clear() & !differences_ & !is_traced) return true;
            if (!differences_ && (glance.is_clear() || !control_.has_failed())) {
                if (is_traced) record_->trace();
                return true;
            }
        }
        explains_ = true;
        list();
        // With no fault of the post's own, the queue has failed before, and keeps that first failure.
        control_.refuse(cause_ == GPUNETIO_CAUSE_NONE ? GPUNETIO_CAUSE_ABORTED : cause_, details_[0], details_[1], details_[2]);
        return false;
    }

    GPUNETIO_DEVICE void require(bool holds, gpunetio_cause cause, uint64_t first = 0, uint64_t second = 0,
                                 uint64_t third = 0) {
        holds_ &= holds;
        if (!explains_ || holds || cause_ != GPUNETIO_CAUSE_NONE) return;
        cause_ = cause;
        details_[0] = first;
        details_[1] = second;
        details_[2] = third;
    }

    GPUNETIO_DEVICE Local local(const Buffer& buffer, uint64_t bytes) {
        const gpunetio_buffer& raw = buffer.raw;
        require_own(raw.device);
        require(fits(raw.offset, bytes, raw.bytes), GPUNETIO_CAUSE_LOCAL_RANGE, raw.offset, bytes, raw.bytes);
        return {raw.base + raw.offset, pick(raw.keys[0], raw.keys[1], raw.keys[2])};
    }

protected:
    // For what ties a handle to the queue.
    GPUNETIO_DEVICE void require_zero(uint64_t difference, gpunetio_cause cause) {
        differences_ |= difference;
        if (explains_) require(!difference, cause);
    }
    GPUNETIO_DEVICE void require_own(uint64_t device) { require_zero(device ^ device_, GPUNETIO_CAUSE_FOREIGN_HANDLE); }

    // Indexing by a run-time slot would move the whole handle from registers to the stack.
    GPUNETIO_DEVICE uint64_t pick(uint64_t first, uint64_t second, uint64_t third) const {
        static_assert(GPUNETIO_MAX_BACKENDS == 3, "one argument for each slot");
        return slot_ == 0 ? first : slot_ == 1 ? second : third;
    }

    uint32_t slot_;
    uint64_t peer_;

private:
    Control control_;
    recorder::PostRecord* record_;
    uint64_t device_, differences_ = 0;
    bool holds_ = true, explains_ = false;
    gpunetio_cause cause_ = GPUNETIO_CAUSE_NONE;
    uint64_t details_[3] = {};
};

}  // namespace detail
}  // namespace gpunetio
