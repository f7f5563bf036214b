// The rdma family: what a kernel includes. docs/kernels.md says what each call promises.
#pragma once

#include <gpunetio/core/signals.cuh>
#include <gpunetio/rdma/checks.cuh>

// Written for each compile: the backends' headers, and detail::Backends, their list.
#include <gpunetio/generated/rdma.cuh>

namespace gpunetio::rdma {

// Any thread may make any call at any time. A queue that tests false does nothing and reports `error`.
struct Queue {
    static constexpr const char* kHandleName = "rdma::Queue";
    gpunetio_queue raw = {};

    GPUNETIO_DEVICE explicit operator bool() const { return raw.state != 0; }

    GPUNETIO_DEVICE Ticket put(Remote dst, Buffer src, size_t bytes, Post when = Post::now) const {
        return post(GPUNETIO_CALL_PUT, [&](auto* backend, Control control, detail::Checks& checks) {
            Target to = checks.remote(dst, bytes);
            Local from = checks.local(src, bytes);
            return checks.passed() ? backend->put(control, to, from, bytes, when) : Ticket::refused();
        });
    }

    GPUNETIO_DEVICE Ticket put_signal(Remote dst, Buffer src, size_t bytes, RemoteSignal signal, uint64_t add = 1,
                                      Post when = Post::now) const {
        return post(GPUNETIO_CALL_PUT_SIGNAL, [&](auto* backend, Control control, detail::Checks& checks) {
            Target to = checks.remote(dst, bytes);
            Local from = checks.local(src, bytes);
            Target word = checks.signal(signal);
            if (!checks.passed()) return Ticket::refused();
            if constexpr (offers<detail::has_put_signal, decltype(backend)>) {
                return backend->put_signal(control, to, from, bytes, word, add, when);
            } else {
                Ticket data = backend->put(control, to, from, bytes, Post::defer);
                return data.was_refused() ? data : backend->signal(control, word, add, when);
            }
        });
    }
    GPUNETIO_DEVICE Ticket put_signal(Remote dst, Buffer src, size_t bytes, RemoteSignal signal, Post when) const {
        return put_signal(dst, src, bytes, signal, 1, when);
    }

    GPUNETIO_DEVICE Ticket signal(RemoteSignal signal, uint64_t add = 1, Post when = Post::now) const {
        return post(GPUNETIO_CALL_SIGNAL, [&](auto* backend, Control control, detail::Checks& checks) {
            Target word = checks.signal(signal);
            return checks.passed() ? backend->signal(control, word, add, when) : Ticket::refused();
        });
    }
    GPUNETIO_DEVICE Ticket signal(RemoteSignal word, Post when) const { return signal(word, 1, when); }

    template <class T>
    GPUNETIO_DEVICE Ticket put_value(Remote dst, T value, Post when = Post::now) const {
        static_assert(sizeof(T) <= sizeof(uint64_t), "put_value carries at most 8 bytes: use put for more.");
        uint64_t bits = 0;
        memcpy(&bits, &value, sizeof(T));
        return post(GPUNETIO_CALL_PUT_VALUE, [&](auto* backend, Control control, detail::Checks& checks) {
            Target to = checks.remote(dst, sizeof(T));
            if (!checks.passed()) return Ticket::refused();
            if constexpr (offers<detail::has_put_value, decltype(backend)>)
                return backend->put_value(control, to, bits, sizeof(T), when);
            else
                return put_through_scratch(backend, control, to, bits, sizeof(T));
        });
    }

    GPUNETIO_DEVICE Ticket get(Buffer dst, Remote src, size_t bytes, Post when = Post::now) const {
        return post(GPUNETIO_CALL_GET, [&](auto* backend, Control control, detail::Checks& checks) {
            if constexpr (offers<detail::has_get, decltype(backend)>) {
                Local to = checks.local(dst, bytes);
                Target from = checks.remote(src, bytes);
                if (checks.passed()) return backend->get(control, to, from, bytes, when);
            } else {
                control.refuse(GPUNETIO_CAUSE_UNSUPPORTED);
            }
            return Ticket::refused();
        });
    }

    GPUNETIO_DEVICE Ticket fetch_add(Buffer old, Remote word, uint64_t add, Post when = Post::now) const {
        return post(GPUNETIO_CALL_FETCH_ADD, [&](auto* backend, Control control, detail::Checks& checks) {
            if constexpr (offers<detail::has_fetch_add, decltype(backend)>) {
                Local result = checks.local(old, sizeof(uint64_t));
                Target target = checks.atomic_word(word);
                if (checks.passed()) return backend->fetch_add(control, result, target, add, when);
            } else {
                control.refuse(GPUNETIO_CAUSE_UNSUPPORTED);
            }
            return Ticket::refused();
        });
    }

    GPUNETIO_DEVICE Ticket compare_swap(Buffer old, Remote word, uint64_t expected, uint64_t desired,
                                        Post when = Post::now) const {
        return post(GPUNETIO_CALL_COMPARE_SWAP, [&](auto* backend, Control control, detail::Checks& checks) {
            if constexpr (offers<detail::has_compare_swap, decltype(backend)>) {
                Local result = checks.local(old, sizeof(uint64_t));
                Target target = checks.atomic_word(word);
                if (checks.passed()) return backend->compare_swap(control, result, target, expected, desired, when);
            } else {
                control.refuse(GPUNETIO_CAUSE_UNSUPPORTED);
            }
            return Ticket::refused();
        });
    }

    GPUNETIO_DEVICE Ticket send(Buffer src, size_t bytes, Post when = Post::now) const {
        return post(GPUNETIO_CALL_SEND, [&](auto* backend, Control control, detail::Checks& checks) {
            if constexpr (offers<detail::has_send, decltype(backend)>) {
                Local from = checks.local(src, bytes);
                uint64_t longest = state()->max_send_bytes;
                checks.require(bytes <= longest, GPUNETIO_CAUSE_TOO_LONG, bytes, longest);
                if (checks.passed()) return backend->send(control, from, bytes, when);
            } else {
                control.refuse(GPUNETIO_CAUSE_UNSUPPORTED);
            }
            return Ticket::refused();
        });
    }

    GPUNETIO_DEVICE Receipt recv(Buffer dst, size_t capacity) const {
        return post<Receipt>(GPUNETIO_CALL_RECV, [&](auto* backend, Control control, detail::Checks& checks) {
            if constexpr (offers<detail::has_recv, decltype(backend)>) {
                Local to = checks.local(dst, capacity);
                uint64_t longest = state()->max_send_bytes;
                if (checks.passed()) return backend->recv(control, to, capacity < longest ? capacity : longest);
            } else {
                control.refuse(GPUNETIO_CAUSE_UNSUPPORTED);
            }
            return Receipt::refused();
        });
    }

    // Starts deferred posts.
    GPUNETIO_DEVICE void ring() const {
        visit(GPUNETIO_CALL_NONE, [&](auto* backend, Control control) { start_deferred(backend, control); });
    }

    // True once wait would not block, failure included.
    GPUNETIO_DEVICE bool test(Ticket ticket) const {
        bool over = true;
        visit(GPUNETIO_CALL_TEST, [&](auto* backend, Control control) {
            over = ticket.was_refused() || backend->test(control, ticket) || control.has_failed();
        });
        return over;
    }

    GPUNETIO_DEVICE Status wait(Ticket ticket, Timeout timeout = {}) const {
        return await(GPUNETIO_CALL_WAIT, [&](auto* backend, Control control) {
            if (ticket.was_refused()) return control.refusal();
            return control.wait_until([&] { return backend->test(control, ticket); }, timeout);
        });
    }

    GPUNETIO_DEVICE Received wait(Receipt receipt, Timeout timeout = {}) const {
        uint64_t bytes = 0;
        Status status = await(GPUNETIO_CALL_WAIT_RECEIPT, [&](auto* backend, Control control) {
            if constexpr (offers<detail::has_recv, decltype(backend)>) {
                start_deferred(backend, control);
                auto arrived = [&] { return backend->test_receipt(control, receipt, &bytes); };
                if (!receipt.was_refused()) return with_data(backend, control, control.wait_until(arrived, timeout));
            }
            return control.refusal();
        });
        return {status, status == Status::ok ? size_t(bytes) : 0};
    }

    // Waits for every post made so far. It is ok only if the queue has refused none.
    GPUNETIO_DEVICE Status flush(Timeout timeout = {}) const {
        return await(GPUNETIO_CALL_FLUSH, [&](auto* backend, Control control) {
            Ticket last = backend->last(control);
            Status waited = control.wait_until([&] { return backend->test(control, last); }, timeout);
            return waited == Status::ok ? control.status() : waited;
        });
    }

    GPUNETIO_DEVICE uint64_t read_signal(Signal signal) const {
        uint64_t value = 0;
        visit(GPUNETIO_CALL_READ_SIGNAL, [&](auto* backend, Control control) {
            if (!gpunetio::detail::check_signal(control, state()->device, signal.raw)) return;
            value = gpunetio::detail::read_signal(signal.raw);
            if (value && with_data(backend, control, Status::ok) != Status::ok) value = 0;
        });
        return value;
    }

    GPUNETIO_DEVICE Status wait_signal(Signal signal, uint64_t at_least, Timeout timeout = {}) const {
        return await(GPUNETIO_CALL_WAIT_SIGNAL, [&](auto* backend, Control control) {
            if (!gpunetio::detail::check_signal(control, state()->device, signal.raw)) return control.refusal();
            start_deferred(backend, control);
            return with_data(backend, control, gpunetio::detail::wait_signal(control, signal.raw, at_least, timeout));
        });
    }

    GPUNETIO_DEVICE Status status() const {
        return *this ? Control(state(), GPUNETIO_CALL_NONE).status() : Status::error;
    }

private:
    template <template <class, class> class Has, class Pointer>
    static constexpr bool offers = Has<typename detail::Pointee<Pointer>::Type, void>::value;

    GPUNETIO_DEVICE gpunetio_state* state() const { return platform::pointer<gpunetio_state>(raw.state); }

    template <class Visit>
    GPUNETIO_DEVICE void visit(gpunetio_call call, Visit visit) const {
        if (!*this) return;
        Control control(state(), call);
        auto with_control = [&](auto* backend) { visit(backend, control); };
        if (!detail::Backends::dispatch(raw.tag, raw.state + GPUNETIO_STATE_BYTES, with_control))
            control.refuse(GPUNETIO_CAUSE_UNKNOWN_BACKEND, GPUNETIO_ABI_VERSION);
    }

    template <class Result = Ticket, class Body>
    GPUNETIO_DEVICE Result post(gpunetio_call call, Body body) const {
        Result result = Result::refused();
        visit(call, [&](auto* backend, Control control) {
            detail::Checks checks(raw, control);
            result = body(backend, control, checks);
        });
        return result;
    }

    template <class Body>
    GPUNETIO_DEVICE Status await(gpunetio_call call, Body body) const {
        Status status = Status::error;
        visit(call, [&](auto* backend, Control control) { status = body(backend, control); });
        return status;
    }

    template <class Backend>
    static GPUNETIO_DEVICE void start_deferred(Backend* backend, Control control) {
        if constexpr (detail::has_ring<Backend>::value) backend->ring(control);
        else backend->test(control, Ticket{});
    }

    // A signal or message has been seen, if `status` is ok. Some cards need more before its data can be read.
    template <class Backend>
    static GPUNETIO_DEVICE Status with_data(Backend* backend, Control control, Status status) {
        if constexpr (detail::has_acquire_incoming<Backend>::value)
            if (status == Status::ok) return backend->acquire_incoming(control);
        return status;
    }

    // For a backend with no inline data: one value at a time goes through the queue's scratch word.
    template <class Backend>
    GPUNETIO_DEVICE Ticket put_through_scratch(Backend* backend, Control control, Target dst, uint64_t bits,
                                               uint32_t bytes) const {
        using namespace platform;
        uint32_t* lock = &state()->scratch_lock;
        if (control.wait_until([&] { return !load<gpu>(lock) && !compare_exchange(lock, 0u, 1u); }) != Status::ok)
            return Ticket::refused();
        fence<gpu>();  // the last holder's put has read the word before we overwrite it
        store<platform::system>(pointer<uint64_t>(state()->scratch), bits);
        Ticket ticket = backend->put(control, dst, Local{state()->scratch, state()->scratch_key}, bytes, Post::now);
        if (!ticket.was_refused()) control.wait_until([&] { return backend->test(control, ticket); });
        fence<gpu>();  // pairs with the fence above
        store<gpu>(lock, 0u);
        return ticket;
    }
};

}  // namespace gpunetio::rdma
