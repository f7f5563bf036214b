// A queue that one thread or warp has to itself for a while, so that its posts need no atomics.
#pragma once

#include <gpunetio/rdma/checks.cuh>

namespace gpunetio::rdma::detail {

// For a backend that has no quicker way.
template <class Queue>
class StillShared {
public:
    GPUNETIO_DEVICE explicit StillShared(Queue queue) : queue_(queue) {}

    GPUNETIO_DEVICE Ticket put(Remote dst, Buffer src, size_t bytes, Post when = Post::now, Site site = Site::here()) {
        return queue_.put(dst, src, bytes, when, site);
    }
    GPUNETIO_DEVICE Ticket get(Buffer dst, Remote src, size_t bytes, Post when = Post::now, Site site = Site::here()) {
        return queue_.get(dst, src, bytes, when, site);
    }
    GPUNETIO_DEVICE Ticket signal(RemoteSignal word, uint64_t add = 1, Post when = Post::now, Site site = Site::here()) {
        return queue_.signal(word, add, when, site);
    }
    GPUNETIO_DEVICE Ticket put_signal(Remote dst, Buffer src, size_t bytes, RemoteSignal word, uint64_t add = 1, Post when = Post::now, Site site = Site::here()) {
        return queue_.put_signal(dst, src, bytes, word, add, when, site);
    }
    template <class T>
    GPUNETIO_DEVICE Ticket put_value(Remote dst, T value, Post when = Post::now, Site site = Site::here()) {
        return queue_.put_value(dst, value, when, site);
    }

    GPUNETIO_DEVICE void ring() { queue_.ring(); }
    GPUNETIO_DEVICE Status wait(Ticket ticket, Timeout timeout = {}, Site site = Site::here()) {
        return queue_.wait(ticket, timeout, site);
    }
    GPUNETIO_DEVICE Status flush(Timeout timeout = {}, Site site = Site::here()) {
        return queue_.flush(timeout, site);
    }
    GPUNETIO_DEVICE Status wait_signal(Signal signal, uint64_t at_least, Timeout timeout = {}, Site site = Site::here()) {
        return queue_.wait_signal(signal, at_least, timeout, site);
    }

private:
    Queue queue_;
};

// The same calls on a backend's owner. All of it stays in registers.
template <class Queue, class Owner, class Members>
class Exclusive {
public:
    GPUNETIO_DEVICE Exclusive(Queue queue, Control control, Members lanes, Owner& owner)
        : queue_(queue), control_(control), lanes_(lanes), owner_(owner),
          ends_(platform::load_pair(&platform::pointer<gpunetio_state>(queue.raw.state)->device)), is_traced_(recorder::Trace(queue.raw.state)) {}

    GPUNETIO_DEVICE Ticket put(Remote dst, Buffer src, size_t bytes, Post when = Post::now, Site site = Site::here()) {
        Target to;
        Local from;
        auto list = [&](Checks& checks) { ends_of(checks, dst, src, bytes, to, from); };
        return post(GPUNETIO_CALL_PUT, {site, bytes}, list, [&](Control control) { return owner_.put(control, to, from, bytes, when); });
    }

    GPUNETIO_DEVICE Ticket get(Buffer dst, Remote src, size_t bytes, Post when = Post::now, Site site = Site::here()) {
        Target from;
        Local to;
        auto list = [&](Checks& checks) { ends_of(checks, src, dst, bytes, from, to); };
        return post(GPUNETIO_CALL_GET, {site, bytes}, list, [&](Control control) { return owner_.get(control, to, from, bytes, when); });
    }

    GPUNETIO_DEVICE Ticket signal(RemoteSignal signal, uint64_t add = 1, Post when = Post::now, Site site = Site::here()) {
        Target word;
        auto list = [&](Checks& checks) { word = checks.signal(signal); };
        return post(GPUNETIO_CALL_SIGNAL, {site, 0, Scope::thread, signal.subject(), add}, list, [&](Control control) { return owner_.signal(control, word, add, when); });
    }

    GPUNETIO_DEVICE Ticket put_signal(Remote dst, Buffer src, size_t bytes, RemoteSignal signal, uint64_t add = 1,
                                      Post when = Post::now, Site site = Site::here()) {
        Target to, word;
        Local from;
        auto list = [&](Checks& checks) { ends_of(checks, dst, src, bytes, to, from), word = checks.signal(signal); };
        return post(GPUNETIO_CALL_PUT_SIGNAL, {site, bytes, Scope::thread, signal.subject(), add}, list, [&](Control control) {
            const Ticket data = owner_.put(control, to, from, bytes, Post::defer);
            return data.was_refused() ? data : owner_.signal(control, word, add, when);
        });
    }

    template <class T>
    GPUNETIO_DEVICE Ticket put_value(Remote dst, T value, Post when = Post::now, Site site = Site::here()) {
        static_assert(sizeof(T) <= sizeof(uint64_t), "put_value carries at most 8 bytes: use put for more.");
        uint64_t bits = 0;
        memcpy(&bits, &value, sizeof(T));
        Target to;
        auto list = [&](Checks& checks) { to = checks.remote(dst, sizeof(T)); };
        return post(GPUNETIO_CALL_PUT_VALUE, {site, sizeof(T)}, list, [&](Control control) { return owner_.put_value(control, to, bits, sizeof(T), when); });
    }

    GPUNETIO_DEVICE void ring() { owner_.ring(); }
    GPUNETIO_DEVICE Status wait(Ticket ticket, Timeout timeout = {}, Site site = Site::here()) {
        ring();
        if (!timeout.is_explicit && owner_.ends_soon(ticket)) return Status::ok;
        return record_run(), noted(queue_.wait(ticket, timeout, site));
    }
    GPUNETIO_DEVICE Status flush(Timeout timeout = {}, Site site = Site::here()) {
        const Status waited = wait(owner_.last(), timeout, site);
        return waited == Status::ok ? noted(queue_.status()) : waited;
    }
    GPUNETIO_DEVICE Status wait_signal(Signal signal, uint64_t at_least, Timeout timeout = {}, Site site = Site::here()) {
        return ring(), record_run(), noted(queue_.wait_signal(signal, at_least, timeout, site));
    }

    // Posts are counted in registers, and reach the recorder at each look and before each long wait.
    GPUNETIO_DEVICE void record_run() {
        if (!recorder::kIsOn || !posts_) return;
        recorder::count_posts(queue_.raw.state, posts_, bytes_);
        const recorder::Event run{gpunetio::detail::restamped(GPUNETIO_CALL_POSTS, queue_.raw.stamp), 0, is_traced_ ? platform::now_ns() : 0, bytes_, 0, 0, posts_};
        if (is_traced_) recorder::Trace(queue_.raw.state).write_posts(recorder::Trace::kNoPlace, run);
        posts_ = bytes_ = 0;
    }

private:
    static constexpr int kPostsBetweenLooks = 32;

    static GPUNETIO_DEVICE void ends_of(Checks& checks, Remote far, Buffer near, size_t bytes, Target& remote, Local& local) {
        remote = checks.remote(far, bytes);
        local = checks.local(near, bytes);
        checks.require_apart(far, local, bytes);
    }

    // A look at the queue's failure is a trip to memory, so it is taken only now and then, and after a call that failed.
    template <class List, class Act>
    GPUNETIO_DEVICE Ticket post(gpunetio_call call, const recorder::Posted& posted, List list, Act act) {
        const Control control = control_.during(call);
        Checks checks(queue_.raw, control, ends_);
        list(checks);
        bool sound = checks.rest_holds() & checks.handles_belong() & (--posts_to_look_ > 0);
        if (!sound) record_run(), sound = checks.pass([&] { list(checks); }), posts_to_look_ = kPostsBetweenLooks;
        const Ticket ticket = lanes_.all(sound) ? act(control) : Ticket::refused();
        if (ticket.was_refused()) {
            control.log_failure({posted.site}), gpunetio::detail::fail_launch(queue_.raw), noted(Status::error);
        } else if (posted.add && is_traced_) {  // its arrow needs an event of its own
            record_run(), recorder::record_afterwards(queue_.raw, call, recorder::Trace(queue_.raw.state), posted);
        } else {
            ++posts_, bytes_ += posted.bytes;
        }
        return ticket;
    }

    GPUNETIO_DEVICE Status noted(Status status) {
        if (status != Status::ok) posts_to_look_ = 0;
        return status;
    }

    Queue queue_;
    Control control_;
    Members lanes_;
    Owner& owner_;
    platform::Pair ends_;
    bool is_traced_;
    int posts_to_look_ = 0;
    unsigned posts_ = 0;
    uint64_t bytes_ = 0;
};

}  // namespace gpunetio::rdma::detail
