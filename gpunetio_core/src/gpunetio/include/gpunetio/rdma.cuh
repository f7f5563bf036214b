// The rdma family: what a kernel includes. docs/kernels.md says what each call promises.
#pragma once

#include <gpunetio/core/signals.cuh>
#include <gpunetio/rdma/checks.cuh>
#include <gpunetio/rdma/exclusive.cuh>

// Written for each compile: the backends' headers, and detail::Backends, their list.
#include <gpunetio/generated/rdma.cuh>

namespace gpunetio::rdma {

// ring, test, wait, flush and status are in core/queue.cuh.
struct Queue : gpunetio::detail::Queue<detail::Backends, detail::Checks> {
    static constexpr const char* kHandleName = "rdma::Queue";

    GPUNETIO_DEVICE Ticket put(Remote dst, Buffer src, size_t bytes, Post when = Post::now, Site site = Site::here()) const {
        GPUNETIO_CHECKED(post(raw, Scope::thread, {GPUNETIO_CHECK_PUT, check::at(src, bytes), check::at(dst, bytes), bytes},
                              [&] { return put(dst, src, bytes, when, site); }))
        return post(GPUNETIO_CALL_PUT, {site, bytes}, [&](auto* backend, Control control, detail::Checks& checks) {
            Target to;
            Local from;
            const bool sound = checks.pass([&] {
                to = checks.remote(dst, bytes);
                from = checks.local(src, bytes);
                checks.require_apart(dst, from, bytes);
            });
            return sound ? backend->put(control, to, from, bytes, when) : Ticket::refused();
        });
    }

    GPUNETIO_DEVICE Ticket put_signal(Remote dst, Buffer src, size_t bytes, RemoteSignal signal, uint64_t add = 1,
                                      Post when = Post::now, Site site = Site::here()) const {
        GPUNETIO_CHECKED(post(raw, Scope::thread, {GPUNETIO_CHECK_PUT, check::at(src, bytes), check::at(dst, bytes), bytes, check::at(signal.words, 8), add},
                              [&] { return put_signal(dst, src, bytes, signal, add, when, site); }))
        Target to, word;
        Local from;
        auto list = [&](detail::Checks& checks) {
            to = checks.remote(dst, bytes);
            from = checks.local(src, bytes);
            checks.require_apart(dst, from, bytes);
            word = checks.signal(signal);
        };
        auto attempt = [&](auto* backend, auto terms) { return backend->try_put_signal(terms, to, from, bytes, word, add); };
        const recorder::Posted posted{site, bytes, Scope::thread, signal.subject(), add};
        const Ticket tried = try_post<detail::has_try_put_signal>(GPUNETIO_CALL_PUT_SIGNAL, posted, list, attempt);
        if (!tried.was_refused()) return tried;
        return post(GPUNETIO_CALL_PUT_SIGNAL, posted, [&](auto* backend, Control control, detail::Checks& checks) {
            const bool sound = checks.pass([&] { list(checks); });
            return sound ? put_then_signal(backend, control, to, from, bytes, word, add, when) : Ticket::refused();
        });
    }
    GPUNETIO_DEVICE Ticket put_signal(Remote dst, Buffer src, size_t bytes, RemoteSignal signal, Post when, Site site = Site::here()) const {
        return put_signal(dst, src, bytes, signal, 1, when, site);
    }

    GPUNETIO_DEVICE Ticket signal(RemoteSignal signal, uint64_t add = 1, Post when = Post::now, Site site = Site::here()) const {
        GPUNETIO_CHECKED(post(raw, Scope::thread, {GPUNETIO_CHECK_SIGNAL, 0, 0, 0, check::at(signal.words, 8), add},
                              [&] { return this->signal(signal, add, when, site); }))
        return post(GPUNETIO_CALL_SIGNAL, {site, 0, Scope::thread, signal.subject(), add}, [&](auto* backend, Control control, detail::Checks& checks) {
            Target word;
            const bool sound = checks.pass([&] { word = checks.signal(signal); });
            return sound ? backend->signal(control, word, add, when) : Ticket::refused();
        });
    }
    GPUNETIO_DEVICE Ticket signal(RemoteSignal word, Post when, Site site = Site::here()) const { return signal(word, 1, when, site); }

    template <class T>
    GPUNETIO_DEVICE Ticket put_value(Remote dst, T value, Post when = Post::now, Site site = Site::here()) const {
        GPUNETIO_CHECKED(post(raw, Scope::thread, {GPUNETIO_CHECK_PUT_VALUE, 0, check::at(dst, sizeof(T)), sizeof(T)},
                              [&] { return put_value(dst, value, when, site); }))
        static_assert(sizeof(T) <= sizeof(uint64_t), "put_value carries at most 8 bytes: use put for more.");
        uint64_t bits = 0;
        memcpy(&bits, &value, sizeof(T));
        return post(GPUNETIO_CALL_PUT_VALUE, {site, sizeof(T)}, [&](auto* backend, Control control, detail::Checks& checks) {
            Target to;
            const bool sound = checks.pass([&] { to = checks.remote(dst, sizeof(T)); });
            if (!sound) return Ticket::refused();
            if constexpr (detail::offers<detail::has_put_value, decltype(backend)>)
                return backend->put_value(control, to, bits, sizeof(T), when);
            else
                return put_through_scratch(backend, control, to, bits, sizeof(T), when);
        });
    }

    GPUNETIO_DEVICE Ticket get(Buffer dst, Remote src, size_t bytes, Post when = Post::now, Site site = Site::here()) const {
        GPUNETIO_CHECKED(post(raw, Scope::thread, {GPUNETIO_CHECK_GET, check::at(src, bytes), check::at(dst, bytes), bytes},
                              [&] { return get(dst, src, bytes, when, site); }))
        return post(GPUNETIO_CALL_GET, {site, bytes}, [&](auto* backend, Control control, detail::Checks& checks) {
            if constexpr (detail::offers<detail::has_get, decltype(backend)>) {
                Local to;
                Target from;
                const bool sound = checks.pass([&] {
                    to = checks.local(dst, bytes);
                    from = checks.remote(src, bytes);
                    checks.require_apart(src, to, bytes);
                });
                if (sound) return backend->get(control, to, from, bytes, when);
            } else {
                control.refuse(GPUNETIO_CAUSE_UNSUPPORTED);
            }
            return Ticket::refused();
        });
    }

    GPUNETIO_DEVICE Ticket fetch_add(Buffer old, Remote word, uint64_t add, Post when = Post::now, Site site = Site::here()) const {
        GPUNETIO_CHECKED(post(raw, Scope::thread, {GPUNETIO_CHECK_ATOMIC, 0, check::at(old, 8), 8, check::at(word, 8)},
                              [&] { return fetch_add(old, word, add, when, site); }))
        return post(GPUNETIO_CALL_FETCH_ADD, {site, sizeof(uint64_t)}, [&](auto* backend, Control control, detail::Checks& checks) {
            if constexpr (detail::offers<detail::has_fetch_add, decltype(backend)>) {
                Local result;
                Target target;
                const bool sound = checks.pass([&] {
                    result = checks.local(old, sizeof(uint64_t));
                    target = checks.atomic_word(word);
                });
                if (sound) return backend->fetch_add(control, result, target, add, when);
            } else {
                control.refuse(GPUNETIO_CAUSE_UNSUPPORTED);
            }
            return Ticket::refused();
        });
    }

    GPUNETIO_DEVICE Ticket compare_swap(Buffer old, Remote word, uint64_t expected, uint64_t desired,
                                        Post when = Post::now, Site site = Site::here()) const {
        GPUNETIO_CHECKED(post(raw, Scope::thread, {GPUNETIO_CHECK_ATOMIC, 0, check::at(old, 8), 8, check::at(word, 8)},
                              [&] { return compare_swap(old, word, expected, desired, when, site); }))
        return post(GPUNETIO_CALL_COMPARE_SWAP, {site, sizeof(uint64_t)}, [&](auto* backend, Control control, detail::Checks& checks) {
            if constexpr (detail::offers<detail::has_compare_swap, decltype(backend)>) {
                Local result;
                Target target;
                const bool sound = checks.pass([&] {
                    result = checks.local(old, sizeof(uint64_t));
                    target = checks.atomic_word(word);
                });
                if (sound) return backend->compare_swap(control, result, target, expected, desired, when);
            } else {
                control.refuse(GPUNETIO_CAUSE_UNSUPPORTED);
            }
            return Ticket::refused();
        });
    }

    GPUNETIO_DEVICE Ticket send(Buffer src, size_t bytes, Post when = Post::now, Site site = Site::here()) const {
        GPUNETIO_CHECKED(post(raw, Scope::thread, {GPUNETIO_CHECK_SEND, check::at(src, bytes), 0, bytes},
                              [&] { return send(src, bytes, when, site); }))
        return post(GPUNETIO_CALL_SEND, {site, bytes}, [&](auto* backend, Control control, detail::Checks& checks) {
            if constexpr (detail::offers<detail::has_send, decltype(backend)>) {
                uint64_t longest = state()->max_send_bytes;
                Local from;
                const bool sound = checks.pass([&] {
                    from = checks.local(src, bytes);
                    checks.require(bytes <= longest, GPUNETIO_CAUSE_TOO_LONG, bytes, longest);
                });
                if (sound) return backend->send(control, from, bytes, when);
            } else {
                control.refuse(GPUNETIO_CAUSE_UNSUPPORTED);
            }
            return Ticket::refused();
        });
    }

    GPUNETIO_DEVICE Receipt recv(Buffer dst, size_t capacity, Site site = Site::here()) const {
        GPUNETIO_CHECKED(post(raw, Scope::thread, {GPUNETIO_CHECK_RECV, 0, check::at(dst, capacity), capacity},
                              [&] { return recv(dst, capacity, site); }))
        return post<Receipt>(GPUNETIO_CALL_RECV, {site}, [&](auto* backend, Control control, detail::Checks& checks) {
            if constexpr (detail::offers<detail::has_recv, decltype(backend)>) {
                uint64_t longest = state()->max_send_bytes;
                Local to;
                const bool sound = checks.pass([&] { to = checks.local(dst, capacity); });
                if (sound) return backend->recv(control, to, capacity < longest ? capacity : longest);
            } else {
                control.refuse(GPUNETIO_CAUSE_UNSUPPORTED);
            }
            return Receipt::refused();
        });
    }

    // Every thread of the scope makes these calls together, with the same arguments. Each is one post, which
    // releases all members' writes. Where kernels move the bytes themselves, the members share the work.
    GPUNETIO_DEVICE Ticket put(Scope scope, Remote dst, Buffer src, size_t bytes, Post when = Post::now, Site site = Site::here()) const {
        GPUNETIO_CHECKED(post(raw, scope, {GPUNETIO_CHECK_PUT, check::at(src, bytes), check::at(dst, bytes), bytes},
                              [&] { return put(scope, dst, src, bytes, when, site); }))
        return post(GPUNETIO_CALL_PUT, {site, bytes, scope}, [&](auto* backend, Control control, detail::Checks& checks) {
            Group group(scope);
            group.expect_all([&] { return control.has_failed(); }, raw.state, dst, src, bytes);
            Target to;
            Local from;
            const bool sound = checks.pass([&] {
                to = checks.remote(dst, bytes);
                from = checks.local(src, bytes);
                checks.require_apart(dst, from, bytes);
            });
            if (!group.all(sound)) return Ticket::refused();
            if constexpr (detail::offers<detail::has_put_together, decltype(backend)>)
                return backend->put_together(control, group, to, from, bytes, when);
            else
                return by_leader(group, [&] { return backend->put(control, to, from, bytes, when); });
        });
    }

    GPUNETIO_DEVICE Ticket put_signal(Scope scope, Remote dst, Buffer src, size_t bytes, RemoteSignal signal,
                                      uint64_t add = 1, Post when = Post::now, Site site = Site::here()) const {
        GPUNETIO_CHECKED(post(raw, scope, {GPUNETIO_CHECK_PUT, check::at(src, bytes), check::at(dst, bytes), bytes, check::at(signal.words, 8), add},
                              [&] { return put_signal(scope, dst, src, bytes, signal, add, when, site); }))
        return post(GPUNETIO_CALL_PUT_SIGNAL, {site, bytes, scope, signal.subject(), add}, [&](auto* backend, Control control, detail::Checks& checks) {
            Group group(scope);
            group.expect_all([&] { return control.has_failed(); }, raw.state, dst, src, bytes, signal, add);
            Target to, word;
            Local from;
            const bool sound = checks.pass([&] {
                to = checks.remote(dst, bytes);
                from = checks.local(src, bytes);
                checks.require_apart(dst, from, bytes);
                word = checks.signal(signal);
            });
            if (!group.all(sound)) return Ticket::refused();
            if constexpr (detail::offers<detail::has_put_signal_together, decltype(backend)>)
                return backend->put_signal_together(control, group, to, from, bytes, word, add, when);
            else
                return by_leader(group, [&] { return put_then_signal(backend, control, to, from, bytes, word, add, when); });
        });
    }

    GPUNETIO_DEVICE Ticket get(Scope scope, Buffer dst, Remote src, size_t bytes, Post when = Post::now, Site site = Site::here()) const {
        GPUNETIO_CHECKED(post(raw, scope, {GPUNETIO_CHECK_GET, check::at(src, bytes), check::at(dst, bytes), bytes},
                              [&] { return get(scope, dst, src, bytes, when, site); }))
        return post(GPUNETIO_CALL_GET, {site, bytes, scope}, [&](auto* backend, Control control, detail::Checks& checks) {
            Group group(scope);
            group.expect_all([&] { return control.has_failed(); }, raw.state, dst, src, bytes);
            Local to;
            Target from;
            const bool sound = checks.pass([&] {
                to = checks.local(dst, bytes);
                from = checks.remote(src, bytes);
                checks.require_apart(src, to, bytes);
                checks.require(detail::offers<detail::has_get, decltype(backend)>, GPUNETIO_CAUSE_UNSUPPORTED);
            });
            if (!group.all(sound)) return Ticket::refused();
            if constexpr (detail::offers<detail::has_get_together, decltype(backend)>)
                return backend->get_together(control, group, to, from, bytes, when);
            else if constexpr (detail::offers<detail::has_get, decltype(backend)>)
                return by_leader(group, [&] { return backend->get(control, to, from, bytes, when); });
            else
                return Ticket::refused();
        });
    }

    using gpunetio::detail::Queue<detail::Backends, detail::Checks>::wait;
    GPUNETIO_DEVICE Received wait(Receipt receipt, Timeout timeout = {}, Site site = Site::here()) const {
        GPUNETIO_CHECKED(receive(*this, receipt, timeout, site))
        uint64_t bytes = 0;
        Status status = await(GPUNETIO_CALL_WAIT_RECEIPT, timeout, {site}, [&](auto* backend, Control control) {
            if constexpr (detail::offers<detail::has_recv, decltype(backend)>) {
                start_deferred(backend, control);
                auto arrived = [&] { return backend->test_receipt(control, receipt, &bytes); };
                auto idle = [&] { assist(backend, control); };
                if (!receipt.was_refused())
                    return with_data(backend, control, control.wait_until(arrived, timeout, {}, {}, idle, {site}));
            }
            return control.refusal();
        });
        return {status, status == Status::ok ? size_t(bytes) : 0};
    }

    GPUNETIO_DEVICE uint64_t read_signal(Signal signal) const {
        GPUNETIO_CHECKED(read_signal(*this, signal))
        uint64_t value = 0;
        visit(GPUNETIO_CALL_READ_SIGNAL, [&](auto* backend, Control control) {
            using namespace gpunetio::detail;
            if (!check_signal(control, state()->device, signal.raw)) return fail_launch(raw);
            assist(backend, control);
            value = gpunetio::detail::read_signal(signal.raw);
            if (value && with_data(backend, control, Status::ok) != Status::ok) value = 0, fail_launch(raw);
        });
        return value;
    }

    GPUNETIO_DEVICE Status wait_signal(Signal signal, uint64_t at_least, Timeout timeout = {}, Site site = Site::here()) const {
        GPUNETIO_CHECKED(wait_signal(*this, signal, at_least, timeout, site))
        using namespace gpunetio::detail;
        const recorder::About about{site, signal_subject(signal.raw.identity, signal.raw.index), at_least};
        auto wait = [&](auto* backend, Control control) {
            if (!check_signal(control, state()->device, signal.raw)) return control.refusal();
            start_deferred(backend, control);
            auto idle = [&] { assist(backend, control); };
            return with_data(backend, control, gpunetio::detail::wait_signal(control, signal.raw, at_least, timeout, idle, about));
        };
        auto seen = [&] { return signal.raw.index < signal.raw.count && signal.raw.device == state()->device ? poll_signal(signal.raw) : 0; };
        return await(GPUNETIO_CALL_WAIT_SIGNAL, timeout, about, wait, seen);
    }

    // Calls `body(own)`, during which only this thread may post, and only through `own`.
    template <class Body>
    GPUNETIO_DEVICE void exclusively(Body body) const { run_as_owner(OneLane{}, body); }

    // The same for a whole warp. Its lanes make each call of `own` together, each with arguments of its own.
    template <class Body>
    GPUNETIO_DEVICE void exclusively_by_warp(Body body) const { run_as_owner(Lanes::warp(), body); }

private:
    template <class Members, class Body>
    GPUNETIO_DEVICE void run_as_owner(Members lanes, Body& body) const {
        GPUNETIO_CHECKED(share(detail::StillShared<Queue>(*this), body))
        bool has_run = false;
        visit(GPUNETIO_CALL_NONE, [&](auto* backend, Control control) {
            if constexpr (detail::offers<detail::has_can_be_owned, decltype(backend)>) {
                if (!backend->can_be_owned()) return;
                lanes.sync();  // every lane's earlier posts have returned
                auto owner = backend->own(control, lanes);
                if (!owner) return gpunetio::detail::fail_launch(raw);
                detail::Exclusive<Queue, decltype(owner), Members> own(*this, control, lanes, owner);
                body(own);
                owner.hand_back();
                own.record_run();
                has_run = true;
            }
        });
        if (detail::StillShared<Queue> own(*this); !has_run) body(own);
    }

    template <class Backend>
    static GPUNETIO_DEVICE Ticket put_then_signal(Backend* backend, Control control, Target dst, Local src,
                                                  uint64_t bytes, Target word, uint64_t add, Post when) {
        if constexpr (detail::has_put_signal<Backend>::value) {
            return backend->put_signal(control, dst, src, bytes, word, add, when);
        } else {
            Ticket data = backend->put(control, dst, src, bytes, Post::defer);
            return data.was_refused() ? data : backend->signal(control, word, add, when);
        }
    }

    // A signal or message has been seen, if `status` is ok. Some cards need more before its data can be read.
    template <class Backend>
    static GPUNETIO_DEVICE Status with_data(Backend* backend, Control control, Status status) {
        if constexpr (detail::has_acquire_incoming<Backend>::value)
            if (status == Status::ok) return backend->acquire_incoming(control);
        return status;
    }

    // For a backend with no inline data. Threads get each scratch word in the order in which they came, so none starves.
    template <class Backend>
    GPUNETIO_DEVICE Ticket put_through_scratch(Backend* backend, Control control, Target dst, uint64_t bits,
                                               uint32_t bytes, Post when) const {
        using namespace platform;
        auto* scratch = pointer<gpunetio_scratch>(state()->scratch);
        const uint64_t number = platform::fetch_add(&scratch->taken, 1);
        const uint64_t place = number % GPUNETIO_SCRATCH_WORDS, lap = number / GPUNETIO_SCRATCH_WORDS;
        gpunetio_scratch_slot* slot = scratch->slots + place;
        auto is_free = [&] {
            return load_acquire<gpu>(&slot->lap) == lap && backend->test(control, Ticket{load<gpu>(&slot->ticket)});
        };
        auto progress = [&] {
            if constexpr (gpunetio::detail::has_progress<Backend>::value) return load<gpu>(&slot->lap) + backend->progress();
            else return load<gpu>(&slot->lap);
        };
        auto idle = [&] { assist(backend, control); };
        if (control.during(GPUNETIO_CALL_WAIT_ROOM).wait_until(is_free, {}, {}, progress, idle) != Status::ok)
            return Ticket::refused();

        const Local word{scratch->words + place * sizeof bits, scratch->key};
        store<platform::system>(pointer<uint64_t>(word.address), bits);
        const Ticket ticket = backend->put(control, dst, word, bytes, when);
        if (ticket.was_refused()) return ticket;  // the queue has failed, which ends the later threads' waits
        store<gpu>(&slot->ticket, ticket.value);
        fence<gpu>();  // the next thread sees the ticket once it sees its lap
        store<gpu>(&slot->lap, lap + 1);
        return ticket;
    }
};

}  // namespace gpunetio::rdma
