// How kernels take packets: a loop that releases each in turn, or one at a time to hold.
#pragma once

#include <gpunetio/core/group.cuh>
#include <gpunetio/eth/inbox.cuh>
#include <gpunetio/eth/packet.cuh>

// Written for each compile: the backends' headers, and detail::Backends, their list.
#include <gpunetio/generated/eth.cuh>

namespace gpunetio::eth {

namespace detail {

template <class Visit>
GPUNETIO_DEVICE void visit_inbox(gpunetio_queue queue, Visit visit) {
    visit_queue<Inbox, Backends>(queue, GPUNETIO_CALL_RECV, visit);
}

// The source's end is no failure.
GPUNETIO_DEVICE Status reported(gpunetio_queue queue, Status status) {
    if (status != Status::ok && status != Status::closed) gpunetio::detail::fail_launch(queue);
    return status;
}

GPUNETIO_DEVICE bool leads(Scope scope) {
    if (scope == Scope::warp) return Lanes::warp().is_leader();
    return scope == Scope::thread || Lanes::thread_in_block() == 0;
}

GPUNETIO_DEVICE Taken from_leader(Lanes lanes, Taken taken) {
    uint32_t both = lanes.from_leader(taken.count | uint32_t(taken.status) << 16);
    return {lanes.from_leader(taken.first), both & 0xffff, Status(both >> 16)};
}

GPUNETIO_DEVICE Taken from_block_leader(Taken taken) {
    __shared__ Taken shared;
    __syncthreads();  // everyone has read the last one
    if (leads(Scope::block)) shared = taken;
    __syncthreads();
    return shared;
}

}  // namespace detail

// A packet that is the caller's until `release()`, or until this goes out of scope. It tests false if none came.
// In a warp or block scope, every member makes each of these calls together.
class HeldPacket : public Packet {
public:
    GPUNETIO_DEVICE HeldPacket() {}
    GPUNETIO_DEVICE HeldPacket(HeldPacket&& other) { *this = static_cast<HeldPacket&&>(other); }
    GPUNETIO_DEVICE HeldPacket& operator=(HeldPacket&& other) {
        if (this == &other) return *this;
        release();
        packet() = other.packet();
        queue_ = other.queue_, scope_ = other.scope_, status_ = other.status_;
        other.packet() = {};
        return *this;
    }
    GPUNETIO_DEVICE ~HeldPacket() { release(); }

    // Why none came: timeout, closed at the source's end, aborted or error.
    GPUNETIO_DEVICE Status status() const { return status_; }

    GPUNETIO_DEVICE void release() {
        if (!*this) return;
        // Every member has finished with the packet before its slot goes back.
        if (scope_ == Scope::warp) Lanes::warp().sync();
        if (scope_ == Scope::block) __syncthreads();
        if (detail::leads(scope_)) release_with(Lanes::alone());
        packet() = {};
    }

private:
    friend class Packets;
    friend struct Receiver;

    GPUNETIO_DEVICE HeldPacket(gpunetio_queue queue, Scope scope) : queue_(queue), scope_(scope) {}
    GPUNETIO_DEVICE Packet& packet() { return *this; }

    GPUNETIO_DEVICE detail::Taken take(uint32_t wanted, Timeout timeout, Site site) const {
        detail::Taken taken{0, 0, Status::error};
        detail::visit_inbox(queue_, [&](auto* inbox, Control control) {
            taken = inbox->take(control, wanted, control.nanoseconds(timeout));
            if (taken.status == Status::timeout && !timeout.is_explicit) control.refuse(GPUNETIO_CAUSE_DEADLINE), control.log_failure({site});
            if (taken.status == Status::timeout && control.has_failed()) gpunetio::detail::fail_launch(queue_);
        });
        if (taken.status != Status::timeout) detail::reported(queue_, taken.status);
        return taken;
    }

    GPUNETIO_DEVICE void adopt(detail::Taken taken, uint32_t rank) {
        status_ = taken.status;
        packet() = {};
        if (rank < taken.count)
            detail::visit_inbox(queue_, [&](auto* inbox, Control) {
                packet() = Packet(inbox->frame(taken.first + rank), taken.first + rank);
            });
    }

    // One packet for the whole scope.
    GPUNETIO_DEVICE void receive(Timeout timeout, Site site) {
        auto has_failed = [&] { return !queue_.state || Control(platform::pointer<gpunetio_state>(queue_.state), GPUNETIO_CALL_RECV).has_failed(); };
        Group(scope_).expect_all(has_failed, queue_.state);
        detail::Taken taken{};
        if (detail::leads(scope_)) taken = take(1, timeout, site);
        if (scope_ == Scope::warp) taken = detail::from_leader(Lanes::warp(), taken);
        if (scope_ == Scope::block) taken = detail::from_block_leader(taken);
        adopt(taken, 0);
    }

    GPUNETIO_DEVICE void release_with(Lanes lanes) const {
        detail::visit_inbox(queue_, [&](auto* inbox, Control) { inbox->release(lanes, bool(*this), index()); });
    }

    gpunetio_queue queue_ = {};
    Scope scope_ = Scope::thread;
    Status status_ = Status::error;
};

// From Receiver::each. In thread scope, the lanes that start the loop together take every turn together: lanes
// that drift apart on a GPU never meet again by themselves, and each would then pay for a turn alone.
class Packets {
public:
    struct End {};
    struct Iterator {
        Packets* packets;

        GPUNETIO_DEVICE Packet operator*() const { return packets->held_; }
        GPUNETIO_DEVICE void operator++() const { packets->next(); }
        GPUNETIO_DEVICE bool operator!=(End) const { return bool(packets->held_); }
    };

    Packets(const Packets&) = delete;
    GPUNETIO_DEVICE ~Packets() {
        if (held_.scope_ != Scope::thread || !held_) return;
        held_.release();
        lanes_.agreeing(kLeaving);
    }

    GPUNETIO_DEVICE Iterator begin() {
        if (!held_ && held_.scope_ == Scope::thread) lanes_ = Lanes::sharing(held_.queue_.state).agreeing(timeout_key());
        next();
        return {this};
    }
    GPUNETIO_DEVICE End end() const { return {}; }

    // Why the loop ended: timeout, closed at the source's end, aborted or error. After a break it is ok.
    GPUNETIO_DEVICE Status status() const { return held_.status(); }

private:
    friend struct Receiver;
    static constexpr uint64_t kStaying = 0, kLeaving = 1;

    GPUNETIO_DEVICE Packets(gpunetio_queue queue, Scope scope, Timeout timeout, Site site) : held_(queue, scope), timeout_(timeout), site_(site) {}
    GPUNETIO_DEVICE uint64_t timeout_key() const { return timeout_.nanoseconds << 1 | timeout_.is_explicit; }

    GPUNETIO_DEVICE void next() {
        if (held_.scope_ != Scope::thread) {
            held_.release();
            return held_.receive(timeout_, site_);
        }
        do {  // a lane that gets no packet comes round again, and waits here for those that did
            lanes_ = lanes_.agreeing(kStaying);
            if (!lanes_.all(!held_)) held_.release_with(lanes_);
            detail::Taken taken{};
            if (lanes_.is_leader()) taken = held_.take(lanes_.count(), timeout_, site_);
            held_.adopt(detail::from_leader(lanes_, taken), lanes_.rank());
        } while (!held_ && held_.status() == Status::ok);
    }

    HeldPacket held_;
    Timeout timeout_;
    Site site_;
    Lanes lanes_ = Lanes::alone();
};

// Any number of threads and kernels may receive at once; each packet goes to one of them. A timeout is of silence
// on the whole receiver: an explicit one only ends the wait, and the configured deadline fails the receiver. One that
// tests false gives nothing, and reports `error`.
struct Receiver {
    static constexpr const char* kHandleName = "eth::Receiver";
    gpunetio_queue raw = {};

    GPUNETIO_DEVICE explicit operator bool() const { return raw.state != 0; }
    GPUNETIO_DEVICE uint32_t& stamp_word() { return raw.stamp; }

    // For a range-based for. Each packet is the caller's until the next turn, or until it leaves the loop.
    GPUNETIO_DEVICE Packets each(Scope scope = Scope::thread, Timeout timeout = {}, Site site = Site::here()) const { return {raw, scope, timeout, site}; }
    GPUNETIO_DEVICE Packets each(Timeout timeout, Site site = Site::here()) const { return each(Scope::thread, timeout, site); }

    GPUNETIO_DEVICE HeldPacket receive(Scope scope = Scope::thread, Timeout timeout = {}, Site site = Site::here()) const {
        HeldPacket held(raw, scope);
        held.receive(timeout, site);
        return held;
    }
    GPUNETIO_DEVICE HeldPacket receive(Timeout timeout, Site site = Site::here()) const { return receive(Scope::thread, timeout, site); }

    // `closed` once a receive has found the source's end, and every packet has been taken.
    GPUNETIO_DEVICE Status status() const {
        Status status = Status::error;
        detail::visit_inbox(raw, [&](auto* inbox, Control control) { status = inbox->status(control); });
        return detail::reported(raw, status);
    }
};

}  // namespace gpunetio::eth
