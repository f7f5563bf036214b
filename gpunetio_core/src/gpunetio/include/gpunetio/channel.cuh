// Whole messages, in order, to and from the other end of a gpunetio.Channel. docs/streams.md says what each call promises.
//
// Each end has a ring of slots, which its peer fills by puts: a length, then the message. One signal counts the messages
// that have arrived, and another those that the peer has taken, which frees their slots.
#pragma once

#include <gpunetio/rdma.cuh>

namespace gpunetio {

namespace channels {

constexpr size_t kHeaderBytes = 16;  // the length, and padding that keeps messages aligned
enum Counter { kArrived, kTaken };
enum Fault : uint32_t { kQueueFailed, kTooLong, kShortSource, kShortTarget, kDamaged };

// In the executor's memory, as rdma/_channel.py packs it.
struct End {
    uint64_t sending, receiving;  // twice the messages so far, and 1 more while some thread is at the next
    uint64_t max_message, slot_bytes, depth;
    uint64_t serial, outcomes;
    gpunetio_outcome* unstamped;  // for kernels that gpunetio did not launch
    rdma::Queue messages;
    rdma::Queue receipts;  // apart, so that a peer that has left spoils none of the messages that it sent before
    Buffer slots;
    Signal counters;
    rdma::Remote far_slots;
    rdma::RemoteSignal far_counters;
};

// The number of the message that the caller may now handle alone, if the status is ok.
struct Turn {
    uint64_t word;

    static GPUNETIO_DEVICE Turn at(uint64_t number) { return {number << 3}; }
    static GPUNETIO_DEVICE Turn missed(Status status) { return {uint64_t(status)}; }
    GPUNETIO_DEVICE Status status() const { return Status(word & 7); }
    GPUNETIO_DEVICE uint64_t number() const { return word >> 3; }
};

// Waits until `counter`, with a start of `ahead`, has passed the next message. No thread has the turn while it waits for
// the peer, so one's long timeout never holds up another's short one.
inline GPUNETIO_OUTLINED Turn take_turn(End* end, uint64_t* turns, Counter counter, uint64_t ahead, Timeout timeout, Site site) {
    using namespace platform;
    const uint64_t start = now_ns();
    for (Timeout left = timeout;;) {
        const uint64_t number = load<gpu>(turns) / 2;
        const Status status = end->messages.wait_signal(end->counters[counter], detail::remaining(ahead, number + 1), left, site);
        if (status != Status::ok) return Turn::missed(status);
        if (compare_exchange(turns, 2 * number, 2 * number + 1) == 2 * number) {
            fence<gpu>();  // the last turn's posts and reads come before this one's
            return Turn::at(number);
        }
        if (end->messages.status() == Status::aborted) return Turn::missed(Status::aborted);
        left.nanoseconds = detail::remaining(now_ns() - start, timeout.nanoseconds);
        if (timeout.is_explicit && !left.nanoseconds) return Turn::missed(Status::timeout);
        pause(200);
    }
}

GPUNETIO_DEVICE void end_turn(uint64_t* turns, uint64_t messages) {
    platform::fence<platform::gpu>();  // pairs with the fence in take_turn
    platform::store<platform::gpu>(turns, 2 * messages);
}

inline GPUNETIO_OUTLINED void report(End* end, uint32_t stamp, Fault fault, uint64_t bytes, uint64_t limit) {
    gpunetio_outcome* const outcome = stamp ? detail::outcome_of(end->outcomes, stamp) : end->unstamped;
    detail::fail_launch(outcome, uint32_t(end->serial), fault, bytes, limit);
}

// One member's part. `from` is aligned to 16 bytes. Unlike a post's copy, it goes on if the queue has failed.
GPUNETIO_DEVICE void copy_out(char* to, const char* from, size_t bytes, Share share) {
    using platform::Words4;
    constexpr unsigned kLoadsAtOnce = 4;
    const size_t words = reinterpret_cast<uint64_t>(to) % sizeof(Words4) ? 0 : bytes / sizeof(Words4);
    for (size_t first = share.rank; first < words; first += kLoadsAtOnce * share.members) {
        Words4 loaded[kLoadsAtOnce] = {};
#pragma unroll
        for (size_t i = 0, at = first; i < kLoadsAtOnce; ++i, at += share.members)
            if (at < words) loaded[i] = platform::load_words(reinterpret_cast<const Words4*>(from) + at);
#pragma unroll
        for (size_t i = 0, at = first; i < kLoadsAtOnce; ++i, at += share.members)
            if (at < words) platform::store_words(reinterpret_cast<Words4*>(to) + at, loaded[i]);
    }
    for (size_t at = words * sizeof(Words4) + share.rank; at < bytes; at += share.members) to[at] = from[at];
}

inline GPUNETIO_OUTLINED Status send(End* end, uint32_t stamp, Scope scope, const Buffer& src, size_t bytes, Timeout timeout, Site site) {
    if (bytes > end->max_message || bytes > src.size()) {
        if (bytes > end->max_message) report(end, stamp, kTooLong, bytes, end->max_message);
        else report(end, stamp, kShortSource, bytes, src.size());
        return Status::error;
    }
    const Group group(scope);
    group.expect_all([&] { return end->messages.status() != Status::ok; }, end, src, bytes);
    const Turn turn{group.led([&] { return take_turn(end, &end->sending, kTaken, end->depth, timeout, site).word; })};
    if (turn.status() != Status::ok) return turn.status();

    const rdma::Queue q = end->messages;
    const rdma::Remote slot = end->far_slots + turn.number() % end->depth * end->slot_bytes;
    if (group.is_leader()) q.put_value(slot, uint64_t(bytes), Post::defer, site);
    const Ticket ticket = q.put_signal(scope, slot + kHeaderBytes, src, bytes, end->far_counters[kArrived], 1, Post::now, site);
    return Status(group.led([&] {
        end_turn(&end->sending, turn.number() + !ticket.was_refused());
        return q.wait(ticket, {}, site);
    }));
}

inline GPUNETIO_OUTLINED rdma::Received receive(End* end, uint32_t stamp, Group group, const Buffer& dst, Timeout timeout, Site site) {
    group.expect_all([&] { return end->messages.status() != Status::ok; }, end, dst);
    const Turn turn{group.led([&] { return take_turn(end, &end->receiving, kArrived, 0, timeout, site).word; })};
    if (turn.status() != Status::ok) return {turn.status(), 0};

    const Buffer slot = end->slots + turn.number() % end->depth * end->slot_bytes;
    const uint64_t bytes = group.led([&] { return platform::load<platform::system>(slot.ptr<uint64_t>()); });
    const bool is_damaged = bytes > end->max_message;
    if (is_damaged || bytes > dst.size()) {
        if (group.is_leader()) {
            report(end, stamp, is_damaged ? kDamaged : kShortTarget, bytes, is_damaged ? end->max_message : dst.size());
            end_turn(&end->receiving, turn.number());
        }
        return {Status::error, is_damaged ? 0 : size_t(bytes)};
    }
    copy_out(dst.ptr<char>(), slot.ptr<char>() + kHeaderBytes, bytes, group.share());
    group.sync();  // every member has read the slot before the peer may fill it again, and sees the whole message
    if (group.is_leader()) {
        end->receipts.signal(end->far_counters[kTaken], Post::now, site);
        end_turn(&end->receiving, turn.number() + 1);
    }
    return {Status::ok, size_t(bytes)};
}

}  // namespace channels

// Any thread may send or receive at any time. With a Scope, all of its threads make the call, and share the copying.
struct Channel {
    static constexpr const char* kHandleName = "Channel";
    channels::End* end = nullptr;
    uint32_t stamp = 0;

    GPUNETIO_DEVICE uint32_t& stamp_word() { return stamp; }
    GPUNETIO_DEVICE explicit operator bool() const { return end != nullptr; }
    GPUNETIO_DEVICE size_t max_message() const { return end ? end->max_message : 0; }
    GPUNETIO_DEVICE Status status() const { return end ? reported(end->messages.status(), {}) : Status::error; }

    // Waits for a free slot, then until the message is in it.
    GPUNETIO_DEVICE Status send(Buffer src, size_t bytes, Timeout timeout = {}, Site site = Site::here()) const {
        return send(Scope::thread, src, bytes, timeout, site);
    }
    GPUNETIO_DEVICE Status send(Scope scope, Buffer src, size_t bytes, Timeout timeout = {}, Site site = Site::here()) const {
        return end ? reported(channels::send(end, stamp, scope, src, bytes, timeout, site), timeout) : Status::error;
    }

    // If `dst` is too small, the message stays, and the result is an error with its length.
    GPUNETIO_DEVICE rdma::Received recv(Buffer dst, Timeout timeout = {}, Site site = Site::here()) const {
        return recv(Scope::thread, dst, timeout, site);
    }
    GPUNETIO_DEVICE rdma::Received recv(Scope scope, Buffer dst, Timeout timeout = {}, Site site = Site::here()) const {
        if (!end) return {Status::error, 0};
        const rdma::Received received = channels::receive(end, stamp, Group(scope), dst, timeout, site);
        return {reported(received.status, timeout), received.bytes};
    }

private:
    // A bad call has been reported where it was found, and leaves the queue working.
    GPUNETIO_DEVICE Status reported(Status status, Timeout timeout) const {
        const bool is_expiry = status == Status::timeout && timeout.is_explicit;
        if (status != Status::ok && stamp && (is_expiry ? end->messages.status() == status : end->messages.status() != Status::ok))
            channels::report(end, stamp, channels::kQueueFailed, 0, 0);
        return status;
    }
};

}  // namespace gpunetio
